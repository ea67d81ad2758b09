"""Boards."""

from typing import TYPE_CHECKING

from tensorloft._base import LoftBase

if TYPE_CHECKING:
    from tensorloft._boards.client import Boards


class BoardMethods(LoftBase):
    @property
    def boards(self) -> "Boards":
        """Launches, finds and ends this workspace's TensorBoards."""
        from tensorloft._boards.client import Boards

        return Boards(self._connection)
