"""Collecting garbage, beside writers, readers and other collectors.

A blob with no contents and no pin can never gain either, so it is safe to remove. A reader who
still wanted it plans again, and an array that is mapped keeps its file alive.
"""

import logging
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import StorageFull
from tensorloft._values.tensors.memory import ALIGNMENT
from tensorloft_server.contents import pieces
from tensorloft_server.contents.leases import Leases
from tensorloft_server.contents.packs import BLOB_FOLDER, BLOB_KEY, Packs
from tensorloft_server.contents.pieces import Content, Unreadable
from tensorloft_server.contents.rewriting import Rewriter
from tensorloft_server.contents.scanning import read_in_order
from tensorloft_server.contents.tables import (
    ENCODING_HOLDS,
    STORED_BYTES,
    WITH_ENCODINGS,
    blobs,
    contents,
    encodings,
    leases,
    pins,
)
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.catalog import batches
from tensorloft_server.storage.schema import metadata, now_us

log = logging.getLogger(__name__)

_ROWS_AT_ONCE: Final = 1000
_IS_UNPINNED: Final = ~sa.exists().where(pins.c.blob_id == blobs.c.id)
_A_BACKUP: Final = sa.select(leases.c.id).where(leases.c.workspace_id.is_(None)).limit(1)


@dataclass
class Collected:
    """What one collection did."""

    freed_bytes: int = 0
    removed_blob_count: int = 0
    rewritten_pack_count: int = 0
    abandoned_upload_count: int = 0
    paused: bool = False
    emptied_count: int = 0
    catalog_freed_bytes: int = 0


class Collector:
    """Removes expired leases, unused contents and empty blobs, and rewrites sparse packs."""

    def __init__(self, runtime: Runtime, leases: Leases, packs: Packs, rewriter: Rewriter) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._stopping = runtime.stopping
        self._leases = leases
        self._packs = packs
        self._rewriter = rewriter
        self.before_deleting: Callable[[], None] = lambda: None
        """Set by `Findings`, which reads checkpoints that retention has only just deleted. What
        becomes garbage after this call has begun is left for the next collection."""

    def collect(self, *, requested: bool = False, thorough: bool = False) -> Collected:
        """Run once. If `thorough`, less garbage is worth a rewrite.

        If an admin has `requested` it, any garbage is, because a pack's signed URL reads all of
        the pack. The blobs that the catalog does not list are then removed too.
        """
        done = Collected()
        self._catalog.make_room()
        self._expire_leases(done)
        self._delete_unused_contents(is_urgent=thorough)
        self._remove_empty_blobs(done)  # First, so that rewriting has room.
        if not done.paused:
            self._rewrite_sparse_packs(done, _IS_UNPINNED, 2)
        if thorough and not done.paused:
            self._rewrite_sparse_packs(done, _IS_UNPINNED, 16)
        if requested and not done.paused:
            self._rewrite_sparse_packs(done, _IS_UNPINNED, None)
            self._remove_unknown_blobs(done)
        # A rewritten pack may be held by a save, or have been removed by another collector.
        done.freed_bytes = max(0, done.freed_bytes)
        self._catalog.make_room()
        return done

    def reclaim(self, blob_ids: Collection[int], *, thorough: bool) -> Collected:
        """Free the space that contents have left in these blobs.

        If `thorough`, bases that lost their patches go too, and less garbage is worth a rewrite.
        """
        done = Collected()
        if thorough:
            self._delete_unused_contents(is_urgent=False)
        self._remove_empty_blobs(done)
        for batch in () if done.paused else batches(list(blob_ids)):
            chosen = _IS_UNPINNED & blobs.c.id.in_(batch)
            self._rewrite_sparse_packs(done, chosen, 16 if thorough else 2)
        return done

    def free_workspace(self, workspace_id: int) -> None:
        """Remove one workspace's unused contents, and the blobs that are then empty."""
        self._delete_unused_contents(contents.c.workspace_id == workspace_id, is_urgent=True)
        self._remove_empty_blobs(Collected())

    def is_paused(self) -> bool:
        """Say whether a backup is being taken, which keeps every blob."""
        with self._catalog.read() as connection:
            return connection.scalar(_A_BACKUP) is not None

    def _expire_leases(self, done: Collected) -> None:
        with self._leases.transaction(collecting=True) as connection:
            expired = leases.delete().where(leases.c.expires_us < now_us())
            done.abandoned_upload_count = connection.execute(expired).rowcount

    def _delete_unused_contents(self, *chosen: sa.ColumnElement[bool], is_urgent: bool) -> None:
        """Delete those that are unused now, and then the bases that only they have used.

        It `is_urgent` if a write is waiting for the space.
        """
        is_stale = ~sa.exists().where(ENCODING_HOLDS).correlate(encodings)
        self._delete(encodings.c.content_id, self._find(encodings.c.content_id, is_stale), is_stale)
        ids = self._find(contents.c.id, _is_unused(), *chosen)
        if not is_urgent:
            self.before_deleting()
        while ids:
            bases = {
                base_id
                for batch in batches(ids)
                for base_id in self._find(encodings.c.base_id, encodings.c.content_id.in_(batch))
                if base_id is not None
            }
            is_any_gone = self._delete(contents.c.id, ids, _is_unused())
            ids = sorted(bases) if is_any_gone else []

    def _find(self, key: sa.Column[int], *conditions: sa.ColumnElement[bool]) -> Sequence[int]:
        with self._catalog.read() as connection:  # The scan holds nobody up.
            return connection.scalars(sa.select(key).where(*conditions)).all()

    def _delete(
        self, key: sa.Column[int], ids: Sequence[int], condition: sa.ColumnElement[bool]
    ) -> int:
        count = 0
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            batch = ids[start : start + _ROWS_AT_ONCE]
            with self._leases.transaction(collecting=True) as connection:
                gone = key.table.delete().where(key.in_(batch), condition)
                count += connection.execute(gone).rowcount
        return count

    def _remove_empty_blobs(self, done: Collected) -> None:
        is_empty = ~sa.exists().where(contents.c.blob_id == blobs.c.id)
        with self._catalog.read() as connection:
            # A backup that begins after this snapshot will not need these blobs.
            done.paused = connection.scalar(_A_BACKUP) is not None
            empty = connection.execute(sa.select(blobs).where(is_empty, _IS_UNPINNED)).all()
        for batch in () if done.paused else batches(empty):
            for blob in batch:
                self._blobs.delete(blob.key)
            with self._leases.transaction(collecting=True) as connection:
                gone = blobs.delete().where(
                    blobs.c.id.in_([blob.id for blob in batch]), _IS_UNPINNED
                )
                sizes = connection.scalars(gone.returning(blobs.c.size_bytes)).all()
            done.removed_blob_count += len(sizes)
            done.freed_bytes += sum(sizes)

    def _rewrite_sparse_packs(
        self, done: Collected, chosen: sa.ColumnElement[bool], one_in: int | None
    ) -> None:
        """Rewrite the `chosen` blobs in which `one_in` so many bytes is garbage, or any byte."""
        padded_bytes = (STORED_BYTES + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        garbage_bytes = blobs.c.size_bytes - sa.func.sum(padded_bytes)
        query = (
            sa.select(blobs)
            .join(WITH_ENCODINGS, contents.c.blob_id == blobs.c.id)
            .where(chosen)
            .group_by(blobs.c.id)
            .having(one_in * garbage_bytes >= blobs.c.size_bytes if one_in else garbage_bytes > 0)
            .having(sa.func.max(sa.cast(contents.c.damaged, sa.Integer)) == 0)
            .order_by(sa.func.sum(STORED_BYTES))  # On a full disk, each makes room for the next.
        )
        with self._catalog.read() as connection:
            sparse = connection.execute(query).all()
        for blob in sparse:
            if self._stopping.is_set():
                return
            try:
                done.freed_bytes -= self._rewrite(blob.id, blob.workspace_id)
                done.rewritten_pack_count += 1
            except StorageFull:
                log.warning(
                    "there is not enough free space to rewrite a pack that is mostly garbage"
                )
            except Unreadable as error:
                pieces.mark(self._catalog, [error.content], damaged=True)
            self._remove_empty_blobs(done)

    def _rewrite(self, blob_id: int, workspace_id: int) -> int:
        """Move a blob's contents to a new one, and return the size of that."""
        with self._catalog.read() as connection:
            live = pieces.in_blob(connection, blob_id)
        if any(content.encoding for content in live):
            return self._rewrite_encoded(live, workspace_id)
        size_bytes = sum(content.size_bytes for content in live)
        with (
            self._leases.held(workspace_id, "collecting") as lease,
            self._packs.writing(lease, size_bytes, replacing=blob_id) as pack,
        ):
            for content, chunks in read_in_order(self._blobs, live):
                if pack.add(chunks, content.size_bytes)[0] != content.digest:
                    raise Unreadable(content, pieces.CHANGED)
        return pack.size_bytes

    def _rewrite_encoded(self, live: Sequence[Content], workspace_id: int) -> int:
        with self._leases.held(workspace_id, "collecting") as lease:
            with self._rewriter.writing(lease, sum(each.stored_bytes for each in live)) as copies:
                in_order = read_in_order(self._blobs, live)
                moves = [(old, copies.add(old, chunks)) for old, chunks in in_order]
            moved = {old.id for old, _ in self._rewriter.move(lease, moves)}
        for content in live:
            if content.id not in moved:  # Raises, if that was for damage.
                deque(pieces.read_whole(self._blobs, content), 0)
        return copies.size_bytes

    def _remove_unknown_blobs(self, done: Collected) -> None:
        """Remove what a writer finished after its lease had been collected."""
        listed = [info for info in self._blobs.list(BLOB_FOLDER) if BLOB_KEY.fullmatch(info.key)]
        with self._catalog.read() as connection:  # After the listing: a row precedes its file.
            known = set(connection.scalars(sa.select(blobs.c.key)))
        for info in listed:
            if info.key not in known:
                self._blobs.delete(info.key)
                done.removed_blob_count += 1
                done.freed_bytes += info.size_bytes


def is_referenced() -> sa.ColumnElement[bool]:
    """Return the condition that a restricting foreign key points at a content."""
    references = (
        key.parent
        for table in metadata.tables.values()
        for key in table.foreign_keys
        if key.references(contents) and key.ondelete != "CASCADE"
    )
    return sa.or_(
        *(sa.exists().where(each == contents.c.id).correlate(contents) for each in references)
    )


def _is_unused() -> sa.ColumnElement[bool]:
    return ~is_referenced() & ~sa.exists().where(pins.c.blob_id == contents.c.blob_id)
