"""Who is calling, and what they may do."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from tensorloft._core.errors import PermissionDenied

DEFAULT_WORKSPACE_ID: Final = 1


class Role(enum.IntEnum):
    """What a user may do in a workspace. Each role includes those before it."""

    VIEWER = 1
    EDITOR = 2
    ADMIN = 3


@dataclass(frozen=True)
class Caller:
    """The authenticated user behind a call, with their roles."""

    user_id: int
    username: str
    display_name: str
    is_admin: bool
    """A server admin, who is an admin of every workspace too."""
    roles: Mapping[int, Role]
    """By workspace id."""
    workspace_id: int
    """The workspace that the call acts on. The caller may have no role in it: use `require`."""
    token_id: int | None = None
    """The token that the call came with."""
    workspace_identity: str = ""
    """What a client can hold the call's workspace by, whatever becomes of its name and its id."""

    def has(self, role: Role, workspace_id: int | None = None) -> bool:
        chosen = self.workspace_id if workspace_id is None else workspace_id
        return self.is_admin or self.roles.get(chosen, 0) >= role

    def require(self, role: Role, workspace_id: int | None = None) -> int:
        """Return the id of the workspace, the call's by default, or raise `PermissionDenied`."""
        chosen = self.workspace_id if workspace_id is None else workspace_id
        if not self.has(role, chosen):
            raise PermissionDenied(
                f"{self.username} needs the {role.name.lower()} role in workspace {chosen}; ask an "
                "admin of that workspace for the role, or choose another workspace"
            )
        return chosen

    def require_admin(self) -> None:
        if not self.is_admin:
            raise PermissionDenied(
                f"{self.username} is not a server admin; ask a server admin to do this"
            )
