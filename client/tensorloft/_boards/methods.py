"""Boards."""

from tensorloft._base import LoftBase


class BoardMethods(LoftBase):
    pass
