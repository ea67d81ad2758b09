"""Saving and loading trees."""

from tensorloft._base import LoftBase


class TreeMethods(LoftBase):
    pass
