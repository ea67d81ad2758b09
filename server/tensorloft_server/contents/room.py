"""Whether there is room for a write: within its workspace's quota, and on the disks."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final, Literal, Protocol, TypeAlias

import sqlalchemy as sa

from tensorloft._core.errors import StorageFull, TensorloftError
from tensorloft._core.limits import MIB
from tensorloft._core.units import human_bytes
from tensorloft_server.contents.tables import blobs, leases, pins
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.schema import now_us

_KEPT_FROM_COLLECTOR_BYTES: Final = 4 * MIB
_UNDER_WAY_BYTES: Final = 256 * MIB

Disk: TypeAlias = Literal["blobs", "catalog"]


class Quotas(Protocol):
    """What the byte store needs of quotas, which count what the domains above it keep."""

    def admit(self, workspace_id: int, size_bytes: int) -> None:
        """Raise `QuotaExceeded` if so much more would take the workspace past its quota."""

    def check(self, connection: sa.Connection, workspace_id: int, *, recount: bool = False) -> None:
        """Raise `QuotaExceeded` if this transaction leaves the workspace past its quota."""


class Room:
    """Refuses writes that do not fit, after making room for them if it can."""

    quotas: Quotas
    """Set by `Admin`, as it is made."""
    free_up: Callable[[Disk, Callable[[], int], int | None], None]
    """Set by `Admin`. Frees space on a disk while the function says that some bytes are lacking.

    It takes garbage, and the trash of the given workspace alone.
    """
    trim_trash: Callable[[int], None]
    """Set by `Admin`. Empties a workspace's trash as far as its quota needs."""
    note_refusal: Callable[[int, str], None]
    """Set by `Admin`. Records that a workspace's write was refused, and why."""

    def __init__(self, runtime: Runtime) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._reserve_bytes = runtime.settings.reserve_mb * 1_000_000
        self._expected: dict[int, int] = {}
        """By id, the size of each blob that this replica has let an upload begin."""

    def require(self, workspace_id: int, size_bytes: int) -> None:
        """Make sure of room for a user's bytes in the blobs. Call it outside any transaction.

        Raises `QuotaExceeded` or `StorageFull`.
        """
        self.quotas.admit(workspace_id, size_bytes)
        self.require_on_disk(size_bytes, workspace_id)

    def require_on_disk(self, size_bytes: int, workspace_id: int) -> None:
        """Like `require`, for bytes that the quota has already admitted."""
        self._require("blobs", size_bytes, workspace_id)

    def written(self, workspace_id: int) -> None:
        """Call after a write has committed, so that the oldest trash makes way for it.

        That waits until now so that a write which is refused halfway costs no trash.
        """
        with suppress(TensorloftError):  # The write stands, and the next one tries again.
            self.trim_trash(workspace_id)

    def expect(self, workspace_id: int, blob_id: int, size_bytes: int) -> None:
        """Note a blob that has been begun, and free room for it beside the others under way.

        Nothing is refused for their sake, as part of them is on the disk already.
        """
        if self._blobs.free_bytes() is None:
            return
        self._expected[blob_id] = size_bytes

        def lacking_bytes() -> int:
            needed_bytes = sum(self._expected.copy().values()) + self._reserve_bytes
            return _lacking(self._blobs.free_bytes(), needed_bytes)

        if lacking_bytes():
            self._forget_abandoned()
        if lacking_bytes():
            self.free_up("blobs", lacking_bytes, workspace_id)

    def arrived(self, blob_id: int) -> None:
        self._expected.pop(blob_id, None)

    def require_in_catalog(self, size_bytes: int, workspace_id: int | None) -> None:
        """Like `require_on_disk`, for bytes that go to the catalog."""
        self._require("catalog", size_bytes, workspace_id)

    def check(self, size_bytes: int, *, use_reserve: bool = False) -> None:
        """Raise `StorageFull` unless the blobs have room now, for the server's own rewriting.

        The reserve is for the writes that must come before space can be freed.
        """
        kept_bytes = self._reserve_bytes
        if use_reserve:
            kept_bytes = min(kept_bytes, _KEPT_FROM_COLLECTOR_BYTES)
        if _lacking(free_bytes := self._blobs.free_bytes(), size_bytes + kept_bytes):
            raise self._full(free_bytes, size_bytes)

    def lacking_bytes(self, disk: Disk, size_bytes: int = 0) -> int:
        """Return how far into a disk's reserve so much more would reach."""
        return _lacking(self._free_bytes(disk), size_bytes + self._reserve_bytes)

    def is_one_disk(self) -> bool:
        """Say whether the blobs and the catalog share their room."""
        if not (self._catalog.is_sqlite and (folder := self._blobs.local_path(""))):
            return False
        return folder.stat().st_dev == Path(self._catalog.url.database or "").stat().st_dev

    def is_tight(self) -> bool:
        """Say whether the blobs' disk has room for no more than a few packs."""
        return _lacking(self._blobs.free_bytes(), self._reserve_bytes + _UNDER_WAY_BYTES) > 0

    def _forget_abandoned(self) -> None:
        noted = set(self._expected.copy())
        held = sa.select(pins.c.blob_id).join_from(pins, leases).join_from(pins, blobs)
        held = held.where(leases.c.expires_us > now_us(), blobs.c.size_bytes == 0)
        with self._catalog.read() as connection:
            for blob_id in noted.difference(connection.scalars(held)):
                self.arrived(blob_id)

    def _free_bytes(self, disk: Disk) -> int | None:
        return (self._blobs if disk == "blobs" else self._catalog).free_bytes()

    def _require(self, disk: Disk, size_bytes: int, workspace_id: int | None) -> None:
        lacking_bytes = partial(self.lacking_bytes, disk, size_bytes)
        if lacking_bytes():
            self.free_up(disk, lacking_bytes, workspace_id)
            if lacking_bytes():
                if workspace_id is not None:
                    self.note_refusal(workspace_id, "disk full")
                raise self._full(self._free_bytes(disk), size_bytes)

    def _full(self, free_bytes: int | None, size_bytes: int) -> StorageFull:
        return StorageFull(
            f"the server's disk has {human_bytes(free_bytes or 0)} free, which is not enough to "
            f"write {human_bytes(size_bytes)} and keep a reserve of "
            f"{human_bytes(self._reserve_bytes)}; delete versions or trials and run "
            "`tensorloft gc --empty-trash`, or add disk space"
        )


def _lacking(free_bytes: int | None, needed_bytes: int) -> int:
    return 0 if free_bytes is None else max(0, needed_bytes - free_bytes)
