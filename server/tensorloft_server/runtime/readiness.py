"""Whether this server should be sent work: its database answers, and it is not about to stop."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import TensorloftError
from tensorloft_server.runtime import metrics
from tensorloft_server.storage import schema
from tensorloft_server.storage.blobs import MissingBlob, promptly
from tensorloft_server.storage.store import MARKER_KEY, Store

log = logging.getLogger(__name__)

_INTERVAL_S: Final = 2.0
_PROBE_TIMEOUT_S: Final = 15.0


class Readiness:
    """Tracks whether the database and the blobs answer.

    Probes run in the background, so that asking never waits on storage that hangs.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._probes = {"database": self._probe_database, "blobs": self._probe_blobs}
        self._good_until = dict.fromkeys(self._probes, math.inf)
        self._draining = threading.Event()

    def start(self) -> None:
        for part, probe in self._probes.items():
            metrics.READY.labels(part).set(1)
            name = f"probing the {part}"
            threading.Thread(target=self._watch, args=(part, probe), name=name, daemon=True).start()

    def drain(self) -> None:
        """Report not ready from now on."""
        self._draining.set()

    def is_ready(self) -> bool:
        """Say whether this server should be sent work.

        A fault of the blobs does not count. Every replica has the same fault, and logins, scalars
        and boards work without the blobs.
        """
        return set(self.problems()) <= {"blobs"}

    def problems(self) -> list[str]:
        """Return what is wrong, of "database", "blobs" and "stopping"."""
        now = time.monotonic()
        failing = [part for part, until in self._good_until.items() if until < now]
        return [*failing, "stopping"] if self._draining.is_set() else failing

    def _watch(self, part: str, probe: Callable[[], None]) -> None:
        worked = True
        while not self._draining.wait(_INTERVAL_S):
            if worked:
                self._good_until[part] = time.monotonic() + _PROBE_TIMEOUT_S
            try:
                probe()
            except Exception as error:
                if worked:
                    expected = isinstance(error, TensorloftError | MissingBlob)
                    log.warning("the %s cannot be used: %r", part, error, exc_info=not expected)
                worked = False
            else:
                if not worked:
                    log.info("the %s can be used again", part)
                worked = True
            self._good_until[part] = math.inf if worked else -math.inf
            metrics.READY.labels(part).set(worked)

    def _probe_database(self) -> None:
        with self._store.catalog.read() as connection:
            connection.execute(sa.select(schema.store.c.id))

    def _probe_blobs(self) -> None:
        with promptly():
            list(self._store.blobs.read(MARKER_KEY, 0, 1, 1))
        free_bytes = self._store.blobs.free_bytes()
        metrics.FREE_BYTES.set(math.nan if free_bytes is None else free_bytes)
