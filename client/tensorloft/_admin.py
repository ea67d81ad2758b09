"""Care of the store."""

from tensorloft._base import LoftBase


class AdminMethods(LoftBase):
    pass
