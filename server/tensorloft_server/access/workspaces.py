"""Workspaces, and who has which role in them."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tensorloft._core.errors import AlreadyExists, InvalidInput, NotFound
from tensorloft._core.text import trimmed
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.members import set_member
from tensorloft_server.access.names import clean_name, folded, stored_request_id
from tensorloft_server.access.tables import members, users, workspaces
from tensorloft_server.access.users import existing_user
from tensorloft_server.storage import paging
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us


@dataclass(frozen=True)
class Workspace:
    """A workspace, as one caller sees it."""

    id: int
    name: str
    role: Role
    """The caller's."""
    created_us: int
    quota_bytes: int | None


@dataclass(frozen=True)
class Member:
    """A user who has a role in a workspace."""

    user_id: int
    username: str
    display_name: str
    role: Role


class Workspaces:
    """Creates, lists and renames workspaces, and grants roles in them.

    A `workspace` argument is a name or an id, or empty for the workspace of the call.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def create(self, caller: Caller, name: str, request_id: str = "") -> Workspace:
        caller.require_admin()
        values = {**new_workspace(name), "request_id": stored_request_id(request_id)}
        with self._catalog.write() as connection:
            row = self._find_by_name(connection, name)
            if row is None:
                insert = workspaces.insert().values(values)
                row = connection.execute(insert.returning(workspaces)).one()
                record(connection, caller, "workspace.create", row.name, workspace_id=row.id)
            elif not request_id or row.request_id != request_id:
                raise _name_taken(row)
        return _as_workspace(caller, row)

    def get(self, caller: Caller, workspace: str = "") -> Workspace:
        with self._catalog.read() as connection:
            return _as_workspace(caller, find_with_role(connection, caller, workspace, Role.VIEWER))

    def page(self, caller: Caller, page_size: int, page_token: str) -> tuple[list[Workspace], str]:
        """List the workspaces in which the caller has a role, oldest first."""
        with self._catalog.read() as connection:
            rows, token = paging.page_by_id(
                connection, _select_visible(caller), workspaces.c.id, page_size, page_token
            )
        return [_as_workspace(caller, row) for row in rows], token

    def visible(self, caller: Caller) -> list[Workspace]:
        """Return all the pages of `page`."""
        with self._catalog.read() as connection:
            rows = connection.execute(_select_visible(caller).order_by(workspaces.c.id))
            return [_as_workspace(caller, row) for row in rows]

    def rename(self, caller: Caller, workspace: str, name: str) -> Workspace:
        with self._catalog.write() as connection:
            row = find_with_role(connection, caller, workspace, Role.ADMIN)
            existing = self._find_by_name(connection, name)
            if existing and existing.id != row.id:
                raise _name_taken(existing)
            names = _names(name)
            if names["name"] != row.name:
                details = {"to": names["name"]}
                record(
                    connection,
                    caller,
                    "workspace.rename",
                    row.name,
                    workspace_id=row.id,
                    details=details,
                )
            update = workspaces.update().where(workspaces.c.id == row.id).values(names)
            return _as_workspace(caller, connection.execute(update.returning(workspaces)).one())

    def set_quota(self, caller: Caller, workspace: str, size_bytes: int | None) -> Workspace:
        """Limit what a workspace may store, or with None lift the limit."""
        caller.require_admin()
        if size_bytes is not None and size_bytes < 0:
            raise InvalidInput(
                f"the quota is {size_bytes} bytes; pass 0 or more, or none to remove the quota"
            )
        self._catalog.make_room()
        with self._catalog.write() as connection:
            row = find_with_role(connection, caller, workspace, Role.ADMIN)
            if size_bytes != row.quota_bytes:
                details = {"bytes": "none" if size_bytes is None else size_bytes}
                record(
                    connection,
                    caller,
                    "workspace.quota",
                    row.name,
                    workspace_id=row.id,
                    details=details,
                )
            update = workspaces.update().filter_by(id=row.id).values(quota_bytes=size_bytes)
            return _as_workspace(caller, connection.execute(update.returning(workspaces)).one())

    def set_role(self, caller: Caller, workspace: str, username: str, role: Role | None) -> None:
        """Give a user `role`, or with None take theirs away."""
        with self._catalog.write() as connection:
            workspace_id = find_with_role(connection, caller, workspace, Role.ADMIN).id
            user = existing_user(connection, username)
            set_member(connection, caller, user, workspace_id, role)

    def members(
        self, caller: Caller, workspace: str, page_size: int, page_token: str
    ) -> tuple[list[Member], str]:
        columns = users.c.id, users.c.name, users.c.display_name, members.c.role
        with self._catalog.read() as connection:
            workspace_id = find_with_role(connection, caller, workspace, Role.VIEWER).id
            query = sa.select(*columns).join(members).where(members.c.workspace_id == workspace_id)
            rows, token = paging.page_by_id(connection, query, users.c.id, page_size, page_token)
        return [Member(row.id, row.name, row.display_name, Role(row.role)) for row in rows], token

    def _find_by_name(self, connection: sa.Connection, name: str) -> sa.Row[Any] | None:
        """Return the workspace that has `name`; until the transaction ends, no other takes it."""
        self._catalog.lock(connection, "workspace names")
        named = workspaces.select().filter_by(folded_name=_names(name)["folded_name"])
        return connection.execute(named).first()


def new_workspace(name: str) -> dict[str, object]:
    return {**_names(name), "created_us": now_us()}


def workspace_key(workspace: str) -> tuple[int | None, str | None]:
    """Return the id or the folded name that `workspace` spells; the other is None."""
    text = trimmed(workspace)
    if _is_number(text) and len(text) <= 10 and int(text) < 2**31:
        return int(text), None
    return None, folded(text, "workspace")


def unknown_workspace(workspace: str) -> NotFound:
    return NotFound(f"workspace {workspace!r} not found; see `tensorloft workspace list`")


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit()


def _names(name: str) -> dict[str, str]:
    if _is_number(trimmed(name)):
        raise InvalidInput(
            f"the workspace name {name!r} would be mistaken for an id; add a letter to the name"
        )
    return {"name": clean_name(name, "workspace"), "folded_name": folded(name, "workspace")}


def _name_taken(existing: sa.Row[Any]) -> AlreadyExists:
    return AlreadyExists(f"workspace {existing.name!r} already exists; choose another name")


def _select_visible(caller: Caller) -> sa.Select[Any]:
    query = workspaces.select()
    return query if caller.is_admin else query.where(workspaces.c.id.in_(list(caller.roles)))


def workspace_row(connection: sa.Connection, workspace: str) -> sa.Row[Any]:
    """Return the workspace with that name or id, or raise `NotFound`."""
    workspace_id, name = workspace_key(workspace)
    matches = workspaces.c.folded_name == name if name else workspaces.c.id == workspace_id
    row = connection.execute(workspaces.select().where(matches)).first()
    if row is None:
        raise unknown_workspace(workspace)
    return row


def find_with_role(
    connection: sa.Connection, caller: Caller, workspace: str, role: Role
) -> sa.Row[Any]:
    row = workspace_row(connection, workspace or str(caller.workspace_id))
    caller.require(role, row.id)
    return row


def _as_workspace(caller: Caller, row: sa.Row[Any]) -> Workspace:
    role = Role.ADMIN if caller.is_admin else caller.roles[row.id]
    return Workspace(row.id, row.name, role, row.created_us, row.quota_bytes)
