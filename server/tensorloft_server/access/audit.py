"""Writing the audit record: who did what, and when."""

import json
from collections.abc import Iterable, Mapping
from typing import Final

import sqlalchemy as sa

from tensorloft._core.text import printable
from tensorloft_server.access.caller import Caller
from tensorloft_server.access.tables import audit_entries
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us

_LONGEST_TEXT: Final = 2048
_HOUR_US: Final = 3600 * 10**6


def record(
    connection: sa.Connection,
    caller: Caller | int | None,
    action: str,
    target: str,
    *,
    workspace_id: int | None = None,
    details: Mapping[str, object] | None = None,
) -> None:
    """Add an entry in the transaction of the deed itself, so that both last or neither does.

    Args:
        caller: Who did it, or their user id. None is the server itself, or a stranger.
        action: `noun.verb`, such as "trial.delete".
        target: What it was done to, by the name that people know.
        workspace_id: The workspace whose admins see the entry. Server admins see every entry.
        details: Further facts, kept as text; those that are None are left out. Never a secret.
    """
    record_each(connection, caller, action, [(target, workspace_id, details or {})])


def record_each(
    connection: sa.Connection,
    caller: Caller | int | None,
    action: str,
    targets: Iterable[tuple[str, int | None, Mapping[str, object]]],
) -> None:
    """Like `record`, in one statement for many targets, each with its workspace and details."""
    rows = [
        {
            "time_us": now_us(),
            "user_id": caller.user_id if isinstance(caller, Caller) else caller,
            "action": action,
            "target": _text(target),
            "workspace_id": workspace_id,
            "details": json.dumps({k: _text(v) for k, v in details.items() if v is not None}),
        }
        for target, workspace_id, details in targets
    ]
    if rows:
        connection.execute(audit_entries.insert(), rows)


def record_failed_login(catalog: Catalog, username: str, reason: str) -> None:
    """Count a failure in one entry for each user, reason and hour, as anyone can cause one.

    `username` is empty unless it is a user's, since people type their password as their name now
    and then. `reason` is one of a few fixed texts.
    """
    entry = audit_entries.c
    recent = sa.select(entry.id, entry.details).filter_by(action="login.fail", target=username)
    with catalog.write() as connection:
        catalog.lock(connection, "failed logins")
        for row in connection.execute(recent.where(entry.time_us > now_us() - _HOUR_US)).all():
            facts = json.loads(row.details)
            if facts["reason"] == reason:
                counted = json.dumps({**facts, "count": str(int(facts["count"]) + 1)})
                connection.execute(
                    audit_entries.update().filter_by(id=row.id).values(details=counted)
                )
                return
        record(connection, None, "login.fail", username, details={"reason": reason, "count": 1})


def _text(value: object) -> str:
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    return printable(text[:_LONGEST_TEXT])
