"""Checking that a stream's caller may still read, since it can outlast their token or role."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import sqlalchemy as sa

from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.service import Access
from tensorloft_server.access.tables import members, tokens, users
from tensorloft_server.access.tokens import unexpired

_Key: TypeAlias = tuple[int, int | None]
"""A user's id and their token's."""


class Permit:
    """A caller's leave to read one workspace."""

    def __init__(self, access: Access, caller: Caller, workspace_id: int) -> None:
        self._access = access
        self._key = caller.user_id, caller.token_id
        self.workspace_id = workspace_id
        self.topic = _rights, self._key
        """What a `Wait` names, to be resumed when the outcome of `check` may have changed."""

    def check(self) -> None:
        """Raise `Unauthenticated` or `PermissionDenied` if the leave has ended."""
        self._access.caller_for(*self._key).require(Role.VIEWER, self.workspace_id)


def _rights(connection: sa.Connection, keys: Sequence[_Key]) -> Mapping[_Key, object]:
    """The feed of callers: the roles of each one whose account and token still work."""
    roles = sa.select(users.c.id, users.c.is_admin, members.c.workspace_id, members.c.role)
    roles = roles.select_from(users.outerjoin(members))
    roles = roles.where(users.c.active, users.c.id.in_({user_id for user_id, _ in keys}))
    held = defaultdict(set)
    for user_id, *role in connection.execute(roles):
        held[user_id].add(tuple(role))
    working = sa.select(tokens.c.id).where(unexpired())
    working = working.where(tokens.c.id.in_({token_id for _, token_id in keys if token_id}))
    token_ids = {None, *connection.scalars(working)}
    return {key: held[key[0]] for key in keys if key[1] in token_ids}
