"""Users, tokens and workspaces."""

from tensorloft._base import LoftBase


class AccessMethods(LoftBase):
    pass
