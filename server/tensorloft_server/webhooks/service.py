"""The rules of webhooks, which only server admins manage."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import AlreadyExists, InvalidInput, NotFound
from tensorloft._core.text import trimmed
from tensorloft._core.webhook_events import DEFAULT_EVENTS, DEFAULT_STALL_S, EVENTS
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import DEFAULT_WORKSPACE_ID, Caller
from tensorloft_server.access.names import clean_label, stored_request_id
from tensorloft_server.access.tables import workspaces
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.catalog import AnyRow
from tensorloft_server.storage.paging import page_by_id
from tensorloft_server.storage.schema import now_us
from tensorloft_server.webhooks import posting
from tensorloft_server.webhooks.events import Event, compose
from tensorloft_server.webhooks.sender import Sender, record_try
from tensorloft_server.webhooks.tables import deliveries, webhooks

_LONGEST_STALL_S: Final = 30 * 86_400
_WAITING: Final = sa.select(sa.func.count()).where(deliveries.c.webhook_id == webhooks.c.id)
_ALL: Final = sa.select(
    webhooks, workspaces.c.name.label("workspace"), _WAITING.scalar_subquery().label("waiting")
).select_from(webhooks.outerjoin(workspaces))


@dataclass(frozen=True)
class Webhook:
    """A webhook as an admin sees it: without its secret, and with only the start of its URL."""

    id: int
    url: str
    description: str
    workspace: str
    """Empty for every workspace."""
    events: list[str]
    stall_s: float
    created_us: int
    tried_us: int | None
    error: str
    waiting_count: int
    dropped_count: int


class Webhooks:
    """Adds, lists, tests and removes webhooks, and sends what other domains announce."""

    def __init__(self, runtime: Runtime) -> None:
        self._catalog = runtime.catalog
        self._endpoints = runtime.endpoints
        self._sender = Sender(runtime)

    def start(self) -> None:
        self._sender.start()

    def stop(self) -> None:
        self._sender.stop()

    def add(
        self,
        caller: Caller,
        url: str,
        *,
        all_workspaces: bool = False,
        events: Collection[str] = (),
        stall_s: float = 0,
        description: str = "",
        request_id: str = "",
    ) -> tuple[Webhook, str]:
        """Add a webhook to the caller's workspace, or to all, and return it with its secret."""
        caller.require_admin()
        if not 0 <= stall_s <= _LONGEST_STALL_S:
            raise InvalidInput(
                f"the stall time is {stall_s:g} seconds; pass a time from 0 to 30 days"
            )
        place = {
            "url": posting.clean_url(url),
            "workspace_id": None if all_workspaces else caller.workspace_id,
        }
        values = {
            "secret": secrets.token_bytes(32),
            "description": clean_label(description, "webhook"),
            "events": " ".join(_checked(events)),
            "stall_s": stall_s or DEFAULT_STALL_S,
            "request_id": stored_request_id(request_id),
            "created_us": now_us(),
        }
        same = _ALL.where(*(webhooks.c[name] == value for name, value in place.items()))
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "webhooks")
            if (row := connection.execute(same).first()) is None:
                connection.execute(webhooks.insert(), {**place, **values})
                row = connection.execute(same).one()
                _audit(connection, caller, "webhook.add", row)
            elif not request_id or row.request_id != request_id:
                raise AlreadyExists(
                    f"webhook {row.id} has that URL already; to change the webhook, remove it and "
                    "add it again"
                )
        return _shown(row), posting.shown_secret(row.secret)

    def page(self, caller: Caller, page_size: int, page_token: str) -> tuple[list[Webhook], str]:
        """List the webhooks of every workspace, oldest first."""
        caller.require_admin()
        with self._catalog.read() as connection:
            rows, token = page_by_id(connection, _ALL, webhooks.c.id, page_size, page_token)
        return [_shown(row) for row in rows], token

    def get(self, caller: Caller, webhook_id: int) -> Webhook:
        caller.require_admin()
        with self._catalog.read() as connection:
            return _shown(_row(connection, webhook_id))

    def test(self, caller: Caller, webhook_id: int) -> str:
        """Send one message now, and return why that failed, or "" if it worked."""
        caller.require_admin()
        text = f"{caller.username} is testing Tensorloft's webhook {webhook_id}. It works."
        with self._catalog.read() as connection:
            row = _row(connection, webhook_id)
            event = Event("test", row.workspace_id or DEFAULT_WORKSPACE_ID, text, "experiments")
            message = compose(connection, event, names_workspace=False)
        outcome = posting.post(row.url, row.secret, message, self._endpoints.public_http)
        with self._catalog.write() as connection:
            record_try(connection, row.id, outcome)
        return outcome.error

    def remove(self, caller: Caller, webhook_id: int) -> None:
        """Remove a webhook, and the messages that wait for it."""
        caller.require_admin()
        self._catalog.make_room()
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "webhooks")
            _audit(connection, caller, "webhook.remove", _row(connection, webhook_id))
            connection.execute(webhooks.delete().filter_by(id=webhook_id))


def _checked(events: Collection[str]) -> list[str]:
    wanted = {trimmed(each).lower() for each in events} or set(DEFAULT_EVENTS)
    if unknown := sorted(wanted - EVENTS.keys()):
        raise InvalidInput(f"{unknown[0][:40]!r} is not an event; choose from {', '.join(EVENTS)}")
    return [each for each in EVENTS if each in wanted]


def _row(connection: sa.Connection, webhook_id: int) -> AnyRow:
    query = _ALL.where(webhooks.c.id == sa.literal(webhook_id, sa.BigInteger))
    if row := connection.execute(query).first():
        return row
    raise NotFound(f"there is no webhook {webhook_id}; see `tensorloft webhook list`")


def _shown(row: AnyRow) -> Webhook:
    return Webhook(
        id=row.id,
        url=posting.shown_url(row.url),
        description=row.description,
        workspace=row.workspace or "",
        events=row.events.split(),
        stall_s=row.stall_s,
        created_us=row.created_us,
        tried_us=row.tried_us,
        error=row.error,
        waiting_count=row.waiting,
        dropped_count=row.dropped_count,
    )


def _audit(connection: sa.Connection, caller: Caller, action: str, row: AnyRow) -> None:
    details = {"url": posting.shown_url(row.url), "events": row.events}
    target = f"webhook {row.id}"
    record(connection, caller, action, target, workspace_id=row.workspace_id, details=details)
