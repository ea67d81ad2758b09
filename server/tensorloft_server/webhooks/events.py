"""Announcing an event, in the transaction of the change that it tells of."""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from html import escape
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.text import printable
from tensorloft_server.access.tables import workspaces
from tensorloft_server.storage.schema import now_us
from tensorloft_server.webhooks.tables import deliveries, webhooks

NEWS_US: Final = 86_400 * 10**6
"""How long after an event it is still worth a message."""

_SKEW_US: Final = 5 * 10**6  # A job's clock is trusted this far.
_LONGEST_TEXT: Final = 1500
# Slack needs `<` for a mention, but Mattermost and Discord find them in plain text.
_MENTION: Final = re.compile(r"(?<![^\W_])@|@(?=everyone|here|channel|all\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Event:
    """Something that happened in a workspace. Its texts are plain, and may hold users' words."""

    kind: str
    """One of `tensorloft._core.webhook_events.EVENTS`."""
    workspace_id: int
    text: str
    """A sentence or two for people."""
    page: str
    """The console's page about it within the workspace, such as "trials/12", already quoted."""
    experiment: str | None = None
    trial: str | None = None
    quote: str = ""
    """Shown below the text in fixed width, as suits an error message."""
    details: Mapping[str, object] = field(default_factory=dict)
    """Further members of the JSON object."""
    time_us: int = field(default_factory=now_us)


def covers(workspace_id: int | sa.ColumnElement[int]) -> sa.ColumnElement[bool]:
    return webhooks.c.workspace_id.is_(None) | (webhooks.c.workspace_id == workspace_id)


def announce(connection: sa.Connection, event: Event, webhook_id: int | None = None) -> None:
    """Queue a message for each webhook that wants the event, or only for `webhook_id`.

    The message is sent if and only if the caller's transaction commits. An event that is over a
    day old, or older than a webhook, is not sent.
    """
    now = now_us()
    if event.time_us < now - NEWS_US:
        return
    query = sa.select(*webhooks.c["id", "workspace_id", "url", "events"]).order_by(webhooks.c.id)
    query = query.where(covers(event.workspace_id))
    query = query.where(webhooks.c.created_us <= event.time_us + _SKEW_US)
    if webhook_id is not None:
        query = query.where(webhooks.c.id == webhook_id)
    rows = connection.execute(query.with_for_update(read=True, key_share=True)).all()
    # A workspace's own webhook may have the same URL as one for all workspaces.
    for row in {row.url: row for row in rows if event.kind in row.events.split()}.values():
        message = compose(connection, event, names_workspace=row.workspace_id is None)
        queued = {"webhook_id": row.id, "created_us": now, "due_us": now, "tries": 0}
        connection.execute(deliveries.insert(), {**queued, "message_json": json.dumps(message)})


def compose(connection: sa.Connection, event: Event, names_workspace: bool) -> dict[str, Any]:
    """Return the message. Its `url` is only a path, which the sender completes."""
    name = connection.scalar(sa.select(workspaces.c.name).filter_by(id=event.workspace_id))
    text = for_chat(f"[{name}] {event.text}" if names_workspace else event.text)
    if event.quote:
        text += "\n```\n{}\n```".format(for_chat(event.quote).replace("`", "'"))
    return {
        **event.details,
        "id": f"msg_{secrets.token_hex(12)}",
        "event": event.kind,
        "time": datetime.fromtimestamp(event.time_us / 1e6, UTC).isoformat(),
        "workspace": name,
        "experiment": event.experiment,
        "trial": event.trial,
        "text": text,
        "url": f"/w/{event.workspace_id}/{event.page}",
    }


def for_chat(text: str) -> str:
    """Return text that a chat service shows as it is, and that mentions nobody."""
    shown = printable(text[:_LONGEST_TEXT], keep_lines=True) + "…" * (len(text) > _LONGEST_TEXT)
    return _MENTION.sub("@\u200b", escape(shown, quote=False))
