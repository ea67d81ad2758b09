"""Getting space back: as time passes, when an admin asks, and when the disk runs short."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Final, get_args

import sqlalchemy as sa

from tensorloft._core.units import human_bytes
from tensorloft_server.access.caller import Caller
from tensorloft_server.access.tables import workspaces
from tensorloft_server.admin.holdings import trash_bytes
from tensorloft_server.admin.trash import Trash
from tensorloft_server.contents.collector import Collected
from tensorloft_server.contents.room import Disk
from tensorloft_server.contents.service import Contents
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees.service import Trees

log = logging.getLogger(__name__)

_REST_S: Final = 5
"""After freeing too little. Callers that try again and again then cost no more collections."""


class Cleaner:
    """Empties the trash, runs the collector and shrinks the catalog, one run at a time."""

    def __init__(self, runtime: Runtime, contents: Contents, trees: Trees, trash: Trash) -> None:
        self._catalog = runtime.catalog
        self._stopping = runtime.stopping
        self._collector = contents.collector
        self._room = contents.room
        self._trees = trees
        self._trash = trash
        self._lock = threading.Lock()
        self._rests_until = 0.0
        self._counted: tuple[list[int], int, int] | None = None
        """The trash's deletion times at the last count, and its bytes in blobs and catalog."""

    def collect_due(self) -> None:
        """Remove what has been in the trash for its time, and the garbage."""
        with self._lock:
            self._trash.empty(now_us() - self._trash.kept_us, "expired")
            self._collect()
        for disk in get_args(Disk):
            self.free_up(disk, partial(self._room.lacking_bytes, disk))

    def collect_all(self, caller: Caller) -> Collected:
        """Empty the trash, and remove the garbage and the blobs that the catalog does not list.

        No other run removes those blobs, since someone may have put back an old database.
        """
        with self._lock:
            count = self._trash.empty(max(self._trash.deletion_times(), default=0), "gc", caller)
            done = self._collect(requested=True, thorough=self._room.is_tight())
        done.emptied_count = count
        return done

    def free_up(self, disk: Disk, lacking_bytes: Callable[[], int]) -> None:
        """Free space while some is lacking: the garbage, and then the trash, the oldest first.

        The trash is left alone if all that it has on that disk would not be enough.
        """
        with self._lock:
            if not lacking_bytes():
                return
            if time.monotonic() >= self._rests_until:
                self._counted = None
                self._collect(thorough=True)
            times, step = self._trash.deletion_times(), 1
            if times and 0 < lacking_bytes() <= self._trash_bytes(disk, times):
                while times and lacking_bytes() and not self._collector.is_paused():
                    count = self._trash.empty(times[:step][-1], "disk full")
                    log.warning("the disk is full, so %d of the trash's entries have gone", count)
                    self._collect(thorough=True)
                    times, step = times[step:], 2 * step
            if not lacking_bytes():
                self._rests_until = 0
            elif time.monotonic() >= self._rests_until:
                self._rests_until = time.monotonic() + _REST_S

    def _collect(self, *, requested: bool = False, thorough: bool = False) -> Collected:
        done = self._collector.collect(unknown_blobs=requested, thorough=thorough)
        self._trees.expire_deletion_records()
        if self._catalog.is_sqlite or requested:  # PostgreSQL vacuums by itself in time.
            done.catalog_freed_bytes = self._catalog.shrink(self._stopping)
        if done.removed_blob_count:
            log.info("collected %s of garbage", human_bytes(done.freed_bytes))
        return done

    def _trash_bytes(self, disk: Disk, times: list[int]) -> int:
        """Return what emptying the trash would free on a disk. A count serves for one rest."""
        if not self._counted or self._counted[0] != times:
            with self._catalog.read() as connection:
                ids = connection.scalars(sa.select(workspaces.c.id)).all()
                sizes = [trash_bytes(connection, each) for each in ids]
            self._counted = times, sum(each[0] for each in sizes), sum(each[1] for each in sizes)
        _, in_blobs, in_catalog = self._counted
        if self._room.is_one_disk():
            return in_blobs + in_catalog
        return in_blobs if disk == "blobs" else in_catalog
