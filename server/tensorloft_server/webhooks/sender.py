"""Sending the queued messages, behind every call, and trying again."""

import json
import logging
import threading
import time
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import TensorloftError
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.storage.catalog import AnyRow
from tensorloft_server.storage.schema import now_us
from tensorloft_server.webhooks import posting
from tensorloft_server.webhooks.events import NEWS_US
from tensorloft_server.webhooks.tables import deliveries, webhooks

log = logging.getLogger(__name__)

_POLL_S: Final = 0.5
_CLAIM_US: Final = 3 * posting.TIMEOUT_S * 10**6
_LONGEST_PAUSE_S: Final = 600
_STOP_WAIT_S: Final = 2


class Sender:
    """Gives each webhook that has messages due a thread, so that a dead one delays no other.

    Every replica runs one. A message is claimed in the catalog before each try, and a claim whose
    replica has died runs out.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._catalog = runtime.catalog
        self._threads: dict[int, threading.Thread] = {}
        self._polling = Periodic("sending to webhooks", _POLL_S, self._poll)

    def start(self) -> None:
        self._polling.start()

    def stop(self) -> None:
        """Wait briefly for the tries under way. One that is cut off is made again."""
        self._polling.stop()
        deadline = time.monotonic() + _STOP_WAIT_S
        for thread in self._threads.values():
            thread.join(max(0, deadline - time.monotonic()))

    def _poll(self) -> None:
        due = sa.select(deliveries.c.webhook_id).where(deliveries.c.due_us <= now_us()).distinct()
        with self._catalog.read() as connection:
            ids = set(connection.scalars(due))
        self._threads = {key: each for key, each in self._threads.items() if each.is_alive()}
        for webhook_id in ids - self._threads.keys():
            thread = threading.Thread(
                target=self._drain, args=(webhook_id,), name=f"webhook {webhook_id}", daemon=True
            )
            self._threads[webhook_id] = thread
            thread.start()

    def _drain(self, webhook_id: int) -> None:
        stopping = self._runtime.stopping
        try:
            while not stopping.is_set() and (row := self._claim(webhook_id)):
                message, console = json.loads(row.message_json), self._runtime.endpoints.public_http
                outcome = posting.post(row.url, row.secret, message, console)
                self._settle(row, outcome)
                if outcome.error:  # The next message would most likely fail too.
                    stopping.wait(min(outcome.retry_after_s, _LONGEST_PAUSE_S))
                    return
        except TensorloftError as error:
            log.warning(
                "delivery to webhook %d failed, and will be tried again: %s", webhook_id, error
            )
            stopping.wait(posting.TIMEOUT_S)

    def _claim(self, webhook_id: int) -> "AnyRow | None":
        """Drop the messages that are too old, and take the oldest other one that is due."""
        now = now_us()
        is_due = (deliveries.c.webhook_id == webhook_id) & (deliveries.c.due_us <= now)
        stale = deliveries.delete().where(is_due, deliveries.c.created_us < now - NEWS_US)
        oldest = sa.select(deliveries, webhooks.c.url, webhooks.c.secret).join(webhooks)
        with self._catalog.write() as connection:
            if not _lock(connection, webhook_id):
                return None
            if count := connection.execute(stale).rowcount:
                log.warning(
                    "webhook %d missed %d messages, which were dropped because they could not be "
                    "delivered within a day",
                    webhook_id,
                    count,
                )
                own = webhooks.update().filter_by(id=webhook_id)
                connection.execute(own.values(dropped_count=webhooks.c.dropped_count + count))
            oldest = oldest.where(is_due).order_by(deliveries.c.id).limit(1)
            if row := connection.execute(oldest).first():
                claim = {"due_us": now + _CLAIM_US, "tries": row.tries + 1}
                connection.execute(deliveries.update().filter_by(id=row.id), claim)
            return row

    def _settle(self, row: AnyRow, outcome: posting.Outcome) -> None:
        with self._catalog.write() as connection:
            record_try(connection, row.webhook_id, outcome)
            if outcome.error:
                pause_s = min(max(2**row.tries, outcome.retry_after_s), _LONGEST_PAUSE_S)
                later = {"due_us": now_us() + pause_s * 10**6}
                connection.execute(deliveries.update().filter_by(id=row.id), later)
            else:
                connection.execute(deliveries.delete().filter_by(id=row.id))
        if outcome.error and not row.tries:
            log.warning(
                "delivery to webhook %d failed, and will be tried again: %s",
                row.webhook_id,
                outcome.error,
            )


def record_try(connection: sa.Connection, webhook_id: int, outcome: posting.Outcome) -> None:
    tried = {"tried_us": now_us(), "error": outcome.error}
    connection.execute(webhooks.update().filter_by(id=webhook_id), tried)


def _lock(connection: sa.Connection, webhook_id: int) -> bool:
    """Keep other replicas from the webhook's messages, and say whether it is still there."""
    query = sa.select(webhooks.c.id).filter_by(id=webhook_id).with_for_update(key_share=True)
    return connection.scalar(query) is not None
