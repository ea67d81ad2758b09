"""Reading the audit record, and removing its old entries."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import PermissionDenied
from tensorloft._core.text import printable, trimmed
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.names import folded
from tensorloft_server.access.tables import audit_entries, users, workspaces
from tensorloft_server.access.workspaces import find_with_role
from tensorloft_server.storage import paging
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us

_EXPIRED_AT_ONCE: Final = 1000
_MOST_WORDS: Final = 50
_ENTRY: Final = audit_entries.c
_WITH_NAMES: Final = sa.select(
    audit_entries, users.c.name.label("username"), workspaces.c.name.label("workspace")
).select_from(audit_entries.outerjoin(users).outerjoin(workspaces))


@dataclass(frozen=True)
class AuditEntry:
    """One deed. `username` and `workspace` are empty where it has none."""

    id: int
    time_us: int
    username: str
    action: str
    target: str
    workspace: str
    details: Mapping[str, str]


@dataclass(frozen=True)
class AuditFilter:
    """Which entries to list. A field that is empty or None lets all through."""

    workspace: str = ""
    username: str = ""
    action: str = ""
    """A whole action, or the noun before its dot."""
    target: str = ""
    """How the target begins."""
    since_us: int | None = None
    until_us: int | None = None
    by_parts: bool = False
    """Each word of `action` and `target` may instead be any part of it, in any case."""


class AuditLog:
    """Lists the entries that `audit.record` wrote, and removes them after `keep_days`."""

    def __init__(self, catalog: Catalog, keep_days: float) -> None:
        self._catalog = catalog
        self._keep_us = round(keep_days * 86_400e6)

    def page(
        self, caller: Caller, wanted: AuditFilter, page_size: int, page_token: str
    ) -> tuple[list[AuditEntry], str]:
        """List entries, newest first: all for a server admin, else their workspaces' for an admin.

        Raises `PermissionDenied` for anyone else.
        """
        most = paging.page_size(page_size)
        query = _WITH_NAMES.where(*_conditions(wanted))
        if after := paging.after_key(page_token, int):
            query = query.where(_ENTRY.id < sa.literal(after[0], sa.BigInteger))
        with self._catalog.read() as connection:
            query = query.where(_readable(connection, caller, wanted.workspace))
            rows = connection.execute(query.order_by(_ENTRY.id.desc()).limit(most + 1)).all()
        entries = [
            AuditEntry(
                row.id,
                row.time_us,
                row.username or "",
                row.action,
                row.target,
                row.workspace or "",
                json.loads(row.details),
            )
            for row in rows[:most]
        ]
        return entries, paging.page_token(entries[-1].id) if len(rows) > most else ""

    def actions(self, caller: Caller, workspace: str) -> list[str]:
        """Return the actions of the entries that `page` could list, sorted."""
        query = sa.select(_ENTRY.action).distinct().order_by(_ENTRY.action)
        with self._catalog.read() as connection:
            return list(connection.scalars(query.where(_readable(connection, caller, workspace))))

    def expire(self) -> None:
        """Remove the entries that are too old, in short transactions."""
        old = sa.select(_ENTRY.id).where(_ENTRY.time_us < now_us() - self._keep_us)
        delete = audit_entries.delete().where(_ENTRY.id.in_(old.limit(_EXPIRED_AT_ONCE)))
        while self._keep_us:
            with self._catalog.write() as connection:
                if connection.execute(delete).rowcount < _EXPIRED_AT_ONCE:
                    return


def _readable(connection: sa.Connection, caller: Caller, workspace: str) -> sa.ColumnElement[bool]:
    if workspace:
        chosen: int = find_with_role(connection, caller, workspace, Role.ADMIN).id
        return _ENTRY.workspace_id == chosen
    return sa.true() if caller.is_admin else _ENTRY.workspace_id.in_(_administered(caller))


def _administered(caller: Caller) -> list[int]:
    workspace_ids = [each for each, role in caller.roles.items() if role is Role.ADMIN]
    if not workspace_ids:
        raise PermissionDenied(
            f"{caller.username} is not an admin of the server or of any workspace; ask an admin to "
            "read the audit record"
        )
    return workspace_ids


def _conditions(wanted: AuditFilter) -> list[sa.ColumnElement[bool]]:
    conditions = []
    if wanted.username:
        conditions.append(users.c.folded_name == folded(wanted.username, "user"))
    if wanted.by_parts:
        for column, text in (_ENTRY.action, wanted.action), (_ENTRY.target, wanted.target):
            words = trimmed(text).split()[:_MOST_WORDS]
            conditions += [column.icontains(printable(word), autoescape=True) for word in words]
    else:
        if action := trimmed(wanted.action).lower():
            conditions.append(_begins(_ENTRY.action + ".", f"{action}."))
        if wanted.target:
            conditions.append(_begins(_ENTRY.target, wanted.target))
    if wanted.since_us is not None:
        conditions.append(_ENTRY.time_us >= wanted.since_us)
    if wanted.until_us is not None:
        conditions.append(_ENTRY.time_us < wanted.until_us)
    return conditions


def _begins(column: sa.ColumnElement[str], text: str) -> sa.ColumnElement[bool]:
    """LIKE would ignore letter case on one database and not on the other."""
    stored = printable(text)
    return sa.func.substr(column, 1, len(stored)) == stored
