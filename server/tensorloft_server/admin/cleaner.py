"""Getting space back: as time passes, when an admin asks, and when a write needs it."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Final, get_args

from tensorloft._core.units import human_bytes
from tensorloft_server.access.caller import Caller
from tensorloft_server.admin.holdings import trash_bytes
from tensorloft_server.admin.quotas import Quotas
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

    def __init__(
        self, runtime: Runtime, contents: Contents, trees: Trees, trash: Trash, quotas: Quotas
    ) -> None:
        self._quotas = quotas
        self._catalog = runtime.catalog
        self._stopping = runtime.stopping
        self._collector = contents.collector
        self._room = contents.room
        self._trees = trees
        self._trash = trash
        self._lock = threading.Lock()
        self._rests_until = 0.0
        self._counted: dict[int, tuple[list[int], int, int]] = {}
        """By workspace, its trash's deletion times, and that trash's bytes in blobs and catalog."""
        self._trimming: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def collect_due(self) -> None:
        """Remove what has been in the trash for its time, and the garbage."""
        with self._lock:
            self._trash.empty(now_us() - self._trash.kept_us, "expired")
            self._collect()
        for disk in get_args(Disk):
            self.free_up(disk, partial(self._room.lacking_bytes, disk), None)

    def collect_all(self, caller: Caller, empty_trash: bool) -> Collected:
        """Remove the expired trash or all of it, all garbage, and the blobs that are not listed.

        No other run removes those blobs, since someone may have put back an old database.
        """
        with self._lock:
            if empty_trash:
                count = self._trash.empty(
                    max(self._trash.deletion_times(), default=0), "gc", caller
                )
            else:
                count = self._trash.empty(now_us() - self._trash.kept_us, "expired")
            self._trees.history.release_deleted_bases()
            done = self._collect(requested=True)
        done.emptied_count = count
        return done

    def trim_trash(self, workspace_id: int) -> None:
        """Remove the oldest of a workspace's trash, as far as its quota needs.

        It does not wait for a collection of the whole store, as a write waits for it.
        """
        with self._trimming[workspace_id]:
            if (until_us := self._quotas.trash_to_empty(workspace_id)) is not None:
                self._trash.empty(until_us, "quota", workspace_id=workspace_id)
                self._collector.free_workspace(workspace_id)

    def free_up(
        self, disk: Disk, lacking_bytes: Callable[[], int], workspace_id: int | None
    ) -> None:
        """Free space while some is lacking: the garbage, and then the workspace's oldest trash.

        The trash is left alone if all that it has on that disk would not be enough.
        """
        with self._lock:
            if not lacking_bytes():
                return
            if time.monotonic() >= self._rests_until:
                self._counted.clear()
                self._collect(thorough=True)
            if workspace_id is not None:
                self._take_from_trash(disk, lacking_bytes, workspace_id)
            if not lacking_bytes():
                self._rests_until = 0
            elif time.monotonic() >= self._rests_until:
                self._rests_until = time.monotonic() + _REST_S

    def _take_from_trash(
        self, disk: Disk, lacking_bytes: Callable[[], int], workspace_id: int
    ) -> None:
        times, step = self._trash.deletion_times(workspace_id), 1
        if times and 0 < lacking_bytes() <= self._trash_bytes(disk, workspace_id, times):
            while times and lacking_bytes() and not self._collector.is_paused():
                count = self._trash.empty(times[:step][-1], "disk full", workspace_id=workspace_id)
                log.warning(
                    "the disk is full, so %d entries in the trash were deleted permanently", count
                )
                self._collect(thorough=True)
                times, step = times[step:], 2 * step

    def _collect(self, *, requested: bool = False, thorough: bool = False) -> Collected:
        self._trees.remove_given_up()
        done = self._collector.collect(requested=requested, thorough=thorough)
        self._trees.expire_deletion_records()
        if self._catalog.is_sqlite or requested:  # PostgreSQL vacuums by itself in time.
            done.catalog_freed_bytes = self._catalog.shrink(self._stopping)
        if done.removed_blob_count:
            log.info("garbage collection freed %s", human_bytes(done.freed_bytes))
        return done

    def _trash_bytes(self, disk: Disk, workspace_id: int, times: list[int]) -> int:
        """Return what emptying a trash would free on a disk. A count serves for one rest."""
        if workspace_id not in self._counted or self._counted[workspace_id][0] != times:
            with self._catalog.read() as connection:
                of_blobs, of_catalog = trash_bytes(connection, workspace_id)
            self._counted[workspace_id] = times, of_blobs.total(), of_catalog.total()
        _, in_blobs, in_catalog = self._counted[workspace_id]
        if self._room.is_one_disk():
            return in_blobs + in_catalog
        return in_blobs if disk == "blobs" else in_catalog
