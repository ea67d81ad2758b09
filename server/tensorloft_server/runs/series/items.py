"""Items, the tensors and blobs of points. The small lie in the catalog, the large in contents."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import NotFound, Unavailable
from tensorloft._core.limits import KIB
from tensorloft._values.blocks import View
from tensorloft_server.contents import pieces
from tensorloft_server.contents.pieces import Unreadable
from tensorloft_server.contents.service import Contents
from tensorloft_server.contents.tables import contents as content_rows
from tensorloft_server.runs.series.batch import Batch, InContent, Item
from tensorloft_server.runs.series.columns import Columns, checksum
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.series.stored_points import damaged
from tensorloft_server.runs.tables import items
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.catalog import AnyRow, batches

# A board fetches a blob at a time, but hundreds of a series' tensors, each from another pack.
MOST_INLINE_BYTES: Final = {SeriesKind.BLOBS: 4 * KIB, SeriesKind.TENSOR: 64 * KIB}
_POINT_BYTES: Final = 24
_POINTS_AT_ONCE: Final = 16
_PARALLEL_READS: Final = 8

ITEM_ROWS: Final = sa.select(items, content_rows.c.size_bytes).outerjoin(content_rows)


class ItemStore:
    """Puts large items in the byte store, and reads them back. Call it outside any transaction."""

    def __init__(self, runtime: Runtime, contents: Contents) -> None:
        self._catalog = runtime.catalog
        self._contents = contents
        self._is_remote = runtime.blobs.local_path("") is None

    @contextmanager
    def storing(
        self, workspace_id: int | None, batch: Batch
    ) -> Iterator[tuple[sa.Connection, Batch]]:
        """Yield the transaction in which to append `batch`, and that with its large items stored.

        Only scalars need no `workspace_id`, and then no trash makes way for them.
        Raises `StorageFull` or `QuotaExceeded`.
        """
        large: list[View] = []
        inline_bytes = _POINT_BYTES * len(batch.points.points)
        for slot, own in batch.items.items():
            for item in (item for parts in own for item in parts):
                assert not isinstance(item, InContent)
                if is_large(batch.names.keys[slot][1], item):
                    large.append(item)
                else:
                    inline_bytes += len(item)
        self._contents.room.require_in_catalog(inline_bytes, workspace_id)
        if batch.items:
            assert workspace_id is not None
            self._contents.room.require(workspace_id, inline_bytes)
        with self.referring_to(workspace_id, large) as (connection, stored):
            yield connection, _with_stored(batch, iter(stored)) if large else batch

    def require_in_catalog(self, size_bytes: int, workspace_id: int) -> None:
        """Raise `StorageFull` unless the catalog has room for so many more bytes."""
        self._contents.room.require_in_catalog(size_bytes, workspace_id)

    @contextmanager
    def referring_to(
        self, workspace_id: int | None, values: Sequence[View]
    ) -> Iterator[tuple[sa.Connection, list[InContent]]]:
        """Make `values` durable contents, and yield a transaction that may refer to them."""
        if not values:
            with self._catalog.write() as connection:
                yield connection, []
            if workspace_id is not None:
                self._contents.room.written(workspace_id)
            return
        assert workspace_id is not None
        leases = self._contents.leases
        with leases.held(workspace_id, "upload") as lease:
            ids = self._contents.values.store(lease, values)
            with leases.transaction() as connection:
                if len(_blob_ids(connection, ids)) < len(set(ids)):
                    raise Unavailable("the server was too slow to store this; send it again")
                yield connection, [*map(InContent, ids, map(len, values))]
                leases.end(connection, lease)
        self._contents.room.written(workspace_id)

    def load(self, series_id: int, wanted: Sequence[Item]) -> list[bytes]:
        """Return the verified bytes of items of a series, with one request for neighbours.

        Raises `CorruptData`, or `NotFound` if the series has been deleted meanwhile.
        """
        ids = {each.content_id for each in wanted if isinstance(each, InContent)}
        with self._naming_damage(series_id):
            found = self._read(sorted(ids))
        return [found[e.content_id] if isinstance(e, InContent) else bytes(e) for e in wanted]

    def stream(self, series_id: int, item: Item) -> Iterator[bytes]:
        """Like `load` for one item, which is never all in memory."""
        if isinstance(item, InContent):
            with self._naming_damage(series_id):
                yield from self.stream_content(item.content_id)
        else:
            yield bytes(item)

    def stream_content(self, content_id: int) -> Iterator[bytes]:
        """Yield a content's verified bytes. Raises `Unreadable` or `NotFound`."""
        with self._catalog.read() as connection:
            content = pieces.by_id(connection, [content_id]).get(content_id)
        if content is None:
            raise NotFound("what was being read has been deleted")
        yield from self._contents.values.stream(content)

    def _read(self, ids: Sequence[int]) -> dict[int, bytes]:
        def read(some: Sequence[int]) -> Iterable[tuple[int, bytes]]:
            return zip(some, self._contents.values.read(some), strict=True)

        if len(ids) <= 1 or not self._is_remote:
            return dict(read(ids)) if ids else {}
        with self._catalog.read() as connection:
            blob_ids = _blob_ids(connection, ids)
        by_blob = defaultdict(list)
        for content_id in ids:
            by_blob[blob_ids.get(content_id)].append(content_id)
        with ThreadPoolExecutor(_PARALLEL_READS, "reading media") as threads:
            return {k: v for pairs in threads.map(read, by_blob.values()) for k, v in pairs}

    @contextmanager
    def _naming_damage(self, series_id: int) -> Iterator[None]:
        try:
            yield
        except Unreadable:
            with self._catalog.read() as connection:
                raise damaged(connection, series_id) from None


def is_large(kind: SeriesKind, item: Item) -> bool:
    """Say whether an item's bytes are at hand, and too many for the catalog."""
    return not isinstance(item, InContent) and len(item) > MOST_INLINE_BYTES[kind]


def item_of(connection: sa.Connection, row: AnyRow) -> Item:
    """Return the item in a row of `ITEM_ROWS`. Raises `CorruptData`."""
    if row.content_id is not None:
        return InContent(row.content_id, row.size_bytes)
    if checksum(row.data) != row.checksum:
        raise damaged(connection, row.series_id)
    return bytes(row.data)


def items_at(connection: sa.Connection, series_id: int, numbers: Sequence[int]) -> list[list[Item]]:
    """Return the items of each of these points, without reading any from the byte store."""
    found: dict[int, list[Item]] = {number: [] for number in numbers}
    query = ITEM_ROWS.where(items.c.series_id == series_id)
    for part in batches(numbers):
        rows = connection.execute(query.where(items.c.number.in_(part)))
        for row in sorted(rows, key=lambda row: row.position):
            found[row.number].append(item_of(connection, row))
    return list(found.values())


def item_batches(
    connection: sa.Connection, series_id: int, points: Columns
) -> Iterator[tuple[Columns, list[list[Item]]]]:
    """Yield a few points of a tensor or blob series at a time, with each one's items."""
    for start in range(0, len(points), _POINTS_AT_ONCE):
        part = points[start : start + _POINTS_AT_ONCE]
        yield part, items_at(connection, series_id, part.values.astype(int).tolist())


def _with_stored(batch: Batch, stored: Iterator[InContent]) -> Batch:
    found = {}
    for slot, own in batch.items.items():
        kind = batch.names.keys[slot][1]
        found[slot] = [[next(stored) if is_large(kind, e) else e for e in parts] for parts in own]
    return replace(batch, items=found)


def _blob_ids(connection: sa.Connection, content_ids: Sequence[int]) -> dict[int, int]:
    query = sa.select(content_rows.c.id, content_rows.c.blob_id)
    queries = (query.where(content_rows.c.id.in_(part)) for part in batches(content_ids))
    return {row.id: row.blob_id for each in queries for row in connection.execute(each)}
