"""Changing who has which role in a workspace, by hand or by their groups."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.tables import members, users, workspaces


def has_one_workspace(connection: sa.Connection) -> bool:
    """Whether everyone shares one workspace. Only then does a new user get a role unasked."""
    return connection.scalar(sa.select(sa.func.count()).select_from(workspaces)) == 1


def set_member(
    connection: sa.Connection,
    caller: Caller | None,
    user: sa.Row[Any],
    workspace_id: int,
    role: Role | None,
    role_by_hand: int | None = None,
) -> None:
    """Give `user` a role in place of any that they had, or with None take theirs away.

    `caller` is None if their groups decide it, and `role_by_hand` is then the column of `members`.
    """
    # Changes to one user's roles take turns.
    connection.execute(sa.select(users.c.id).filter_by(id=user.id).with_for_update(key_share=True))
    key = {"user_id": user.id, "workspace_id": workspace_id}
    before = connection.scalar(members.delete().filter_by(**key).returning(members.c.role))
    if role:
        connection.execute(
            members.insert().values(role=role.value, role_by_hand=role_by_hand, **key)
        )
    if role != before:
        details = {
            "role": role and role.name.lower(),
            "was": before and Role(before).name.lower(),
            "by": None if caller else "groups",
        }
        action = "role.grant" if role else "role.revoke"
        record(connection, caller, action, user.name, workspace_id=workspace_id, details=details)


def set_group_roles(
    connection: sa.Connection, user: sa.Row[Any], roles: Mapping[int, Role]
) -> None:
    """Make `roles`, by workspace id, all that groups give `user`. A higher one by hand wins."""
    by_hand = {
        row.workspace_id: row.role if row.role_by_hand is None else row.role_by_hand
        for row in connection.execute(members.select().filter_by(user_id=user.id))
    }
    for workspace_id in sorted({*by_hand, *roles}):
        own = by_hand.get(workspace_id, 0)
        if roles.get(workspace_id, 0) > own:
            set_member(connection, None, user, workspace_id, roles[workspace_id], own)
        else:
            set_member(connection, None, user, workspace_id, Role(own) if own else None)
