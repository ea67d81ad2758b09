"""Questions that the server answers."""

from tensorloft._base import LoftBase


class QuestionMethods(LoftBase):
    pass
