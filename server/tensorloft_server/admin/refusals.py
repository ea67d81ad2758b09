"""Recording that a workspace's writes are being refused, so that its admins can see it."""

import math
import threading
import time
from contextlib import suppress
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import TensorloftError
from tensorloft_server.access.audit import record
from tensorloft_server.access.tables import audit_entries
from tensorloft_server.admin.holdings import is_in
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us

_ACTION: Final = "write.refuse"
_EVERY_S: Final = 600
"""A job sends a refused save again and again, so one entry stands for so long."""
_SHOWN_US: Final = 86_400 * 10**6


class Refusals:
    """Adds refusals to the audit record, in the background: their own transactions are undone."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._noted_at: dict[tuple[int, str], float] = {}
        self._waiting: set[tuple[int, str]] = set()
        self._lock = threading.Lock()
        self.writer = Periodic("recording refused writes", _EVERY_S, self.flush)

    def note(self, workspace_id: int, reason: str) -> None:
        """Note a refusal for "quota" or "disk full". It may be called inside a transaction."""
        key = workspace_id, reason
        if time.monotonic() - self._noted_at.get(key, -math.inf) > _EVERY_S:
            self._noted_at[key] = time.monotonic()
            self._waiting.add(key)
            self.writer.wake()

    def flush(self) -> None:
        """Write what has been noted. What the database cannot take waits for the next call."""
        with self._lock, suppress(TensorloftError):
            for workspace_id, reason in self._waiting.copy():
                with self._catalog.write() as connection:
                    record(connection, None, _ACTION, reason, workspace_id=workspace_id)
                self._waiting.remove((workspace_id, reason))


def last_refusals(
    connection: sa.Connection, workspace_id: int | None
) -> dict[int, tuple[int, str]]:
    """Return the time and the reason of each workspace's last refusal, if that was within a day."""
    entry = audit_entries.c
    query = sa.select(entry.workspace_id, entry.time_us, entry.target).filter_by(action=_ACTION)
    query = query.where(
        is_in(entry.workspace_id, workspace_id), entry.time_us > now_us() - _SHOWN_US
    )
    rows = connection.execute(query.order_by(entry.time_us))
    return {row.workspace_id: (row.time_us, row.target) for row in rows}
