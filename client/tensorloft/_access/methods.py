"""Users, tokens and workspaces."""

from typing import TYPE_CHECKING

from tensorloft._base import LoftBase

if TYPE_CHECKING:
    from tensorloft._access.client import Access


class AccessMethods(LoftBase):
    @property
    def access(self) -> "Access":
        """Manages users, tokens and workspaces."""
        from tensorloft._access.client import Access

        return Access(self._connection)
