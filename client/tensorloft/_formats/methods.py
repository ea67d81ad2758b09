"""Pushing and pulling weights files."""

from tensorloft._base import LoftBase


class FileMethods(LoftBase):
    pass
