"""Logging and reading runs."""

from tensorloft._base import LoftBase


class RunMethods(LoftBase):
    pass
