"""Moving the media that an older release kept in the catalog to the byte store."""

import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import StorageFull
from tensorloft._core.limits import MIB
from tensorloft._core.units import human_bytes
from tensorloft_server.contents.room import Room
from tensorloft_server.runs.embeddings import embedding_parts, embeddings
from tensorloft_server.runs.series.columns import checksum
from tensorloft_server.runs.series.items import MOST_INLINE_BYTES, ItemStore
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import items, series, trials, unmoved_series
from tensorloft_server.runs.trash import ANY_TRIALS
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.catalog import AnyRow

log = logging.getLogger(__name__)

_BATCH_BYTES: Final = 8 * MIB
_SHRINK_EVERY_BYTES: Final = 32 * MIB
_BATCH_ROWS: Final = 200

_WORKSPACE_ID: Final = ANY_TRIALS.selected_columns.workspace_id
_SERIES: Final = (
    ANY_TRIALS.join(series, series.c.trial_id == trials.c.id)
    .where(series.c.id.in_(sa.select(unmoved_series)), _WORKSPACE_ID.is_not(None))
    .with_only_columns(_WORKSPACE_ID, *series.c["id", "kind", "stored_bytes"])
)
_EMBEDDINGS: Final = (
    ANY_TRIALS.join(embeddings, embeddings.c.trial_id == trials.c.id)
    .join(embedding_parts)
    .where(embedding_parts.c.content_id.is_(None), _WORKSPACE_ID.is_not(None))
    .with_only_columns(
        _WORKSPACE_ID,
        embeddings.c.id,
        sa.func.sum(sa.func.length(embedding_parts.c.data)).label("stored_bytes"),
    )
    .group_by(_WORKSPACE_ID, embeddings.c.id)
)


class MediaMover:
    """Moves large items and embeddings in short transactions, each of which stands alone."""

    def __init__(self, runtime: Runtime, store: ItemStore, room: Room) -> None:
        self._catalog = runtime.catalog
        self._stopping = runtime.stopping
        self._store = store
        self._room = room
        self._lock = threading.Lock()

    def run(self) -> int:
        """Move what there is room for, and return its size. The caller then shrinks the catalog."""
        moved_bytes = shrunk_at_bytes = 0
        with self._lock:
            try:
                for size_bytes in self._move_all():
                    moved_bytes += size_bytes
                    if moved_bytes - shrunk_at_bytes >= _SHRINK_EVERY_BYTES:
                        shrunk_at_bytes = moved_bytes
                        if self._catalog.is_sqlite and not self._catalog.rebuild_bytes():
                            self._catalog.shrink(self._stopping)  # So the move needs little room.
            except StorageFull as error:
                log.info("media stays in the database for now: %s", error)
        if moved_bytes:
            log.info("moved %s of media out of the database", human_bytes(moved_bytes))
        return moved_bytes

    def _move_all(self) -> Iterator[int]:
        with self._catalog.read() as connection:
            due_series = connection.execute(_SERIES).all()
            due_embeddings = connection.execute(_EMBEDDINGS).all()
        due_bytes = sum(int(each.stored_bytes) for each in (*due_series, *due_embeddings))
        if due_bytes and (used_bytes := self._catalog.rebuild_bytes()):
            # Such a file gives nothing back until it is rebuilt, so half a move would fill a disk.
            self._room.check(due_bytes + 2 * max(0, used_bytes - due_bytes))
        for each in due_series:
            is_large = sa.func.length(items.c.data) > MOST_INLINE_BYTES[SeriesKind(each.kind)]
            yield from self._move(each.workspace_id, items, is_large, items.c.series_id == each.id)
            if self._stopping.is_set():
                return
            with self._catalog.write() as connection:
                connection.execute(unmoved_series.delete().filter_by(series_id=each.id))
        for each in due_embeddings:
            its_own = embedding_parts.c.embedding_id == each.id
            yield from self._move(each.workspace_id, embedding_parts, its_own)

    def _move(
        self, workspace_id: int, table: sa.Table, *which: sa.ColumnElement[bool]
    ) -> Iterator[int]:
        """Move some rows of a table, and yield the size of each batch. Damaged ones stay."""
        key = list(table.primary_key)
        query = sa.select(table).where(table.c.content_id.is_(None), *which).order_by(*key)
        rest = query
        while not self._stopping.is_set():
            rows, size_bytes = [], 0
            with self._catalog.read() as connection:
                some = rest.limit(_BATCH_ROWS).execution_options(yield_per=1)
                with connection.execute(some) as found:
                    for row in found:
                        rows.append(row)
                        if (size_bytes := size_bytes + len(row.data)) >= _BATCH_BYTES:
                            break
            if not rows:
                return
            last = (sa.literal(getattr(rows[-1], each.name), each.type) for each in key)
            rest = query.where(sa.tuple_(*key) > sa.tuple_(*last))
            sound = [row for row in rows if checksum(row.data) == row.checksum]
            yield self._replace(workspace_id, table, sound) if sound else 0

    def _replace(self, workspace_id: int, table: sa.Table, rows: Sequence[AnyRow]) -> int:
        """Point rows at contents, unless they have been moved or deleted meanwhile."""
        values, moved_bytes = [row.data for row in rows], 0
        with self._store.referring_to(workspace_id, values, "rewriting") as (connection, stored):
            for row, (content_id, size_bytes) in zip(rows, stored, strict=True):
                key = {each.name: getattr(row, each.name) for each in table.primary_key}
                update = table.update().filter_by(**key, content_id=None)
                done = connection.execute(
                    update.values(content_id=content_id, data=b"", checksum=0)
                )
                moved_bytes += size_bytes * done.rowcount
            if table is items:
                owner = series.update().filter_by(id=rows[0].series_id)
                connection.execute(owner.values(stored_bytes=series.c.stored_bytes - moved_bytes))
        return moved_bytes
