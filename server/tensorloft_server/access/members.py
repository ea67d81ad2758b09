"""Changing who has which role in a workspace."""

from typing import Any

import sqlalchemy as sa

from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.tables import members, users


def set_member(
    connection: sa.Connection,
    caller: Caller | None,
    user: sa.Row[Any],
    workspace_id: int,
    role: Role | None,
) -> None:
    """Give `user` a role in place of any that they had, or with None take theirs away."""
    # Changes to one user's roles take turns.
    connection.execute(sa.select(users.c.id).filter_by(id=user.id).with_for_update(key_share=True))
    key = {"user_id": user.id, "workspace_id": workspace_id}
    before = connection.scalar(members.delete().filter_by(**key).returning(members.c.role))
    if role:
        connection.execute(members.insert().values(role=role.value, **key))
    if role != before:
        action = "role.grant" if role else "role.revoke"
        details = {"role": role and role.name.lower(), "was": before and Role(before).name.lower()}
        record(connection, caller, action, user.name, workspace_id=workspace_id, details=details)
