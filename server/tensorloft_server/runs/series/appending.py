"""Writing a batch of points, in the transaction that moves its writer's position."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft_server.runs.series import scalar_summaries
from tensorloft_server.runs.series.batch import (
    Batch,
    InContent,
    Item,
    NewPoints,
    latest,
    tag_digest,
)
from tensorloft_server.runs.series.columns import Columns, checksum, joined, pack, unpack
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import (
    attempts,
    chunks,
    items,
    series,
    trials,
    writers,
)
from tensorloft_server.runs.trials.attempts import Attempt
from tensorloft_server.storage.catalog import AnyRow, batches
from tensorloft_server.storage.schema import now_us

# Small appends are stored as they come and merged every so often, so each point is rewritten a
# bounded number of times and a series has about one row for every `_SEALED_POINTS`.
_MOST_OPEN_CHUNKS: Final = 16
_SEALED_POINTS: Final = 4096
_CHUNK_POINTS: Final = 1 << 16

_COUNTERS: Final = ("point_count", "max_step", "max_wall_time", "max_length")
_TOUCH_TRIAL: Final = trials.update().where(trials.c.id == sa.bindparam("row"))
_UPDATE_WRITER: Final = writers.update().where(writers.c.id == sa.bindparam("row"))
_UPDATE_SERIES: Final = (
    series.update()
    .where(series.c.id == sa.bindparam("row"))
    .values(stored_bytes=series.c.stored_bytes + sa.bindparam("more_bytes"))
)
_FIND_WRITER: Final = sa.select(writers).filter_by(
    **{name: sa.bindparam(name) for name in ("trial_id", "is_file", "name", "generation")}
)
_FIND_SERIES: Final = sa.select(
    *series.c["tag_digest", "kind", "plugin", "id"],
    *series.c[_COUNTERS],
    *series.c[scalar_summaries.COLUMNS],
).where(
    series.c.trial_id == sa.bindparam("trial_id"),
    series.c.tag_digest.in_(sa.bindparam("digests", expanding=True)),
)
# Whether a writer that can hide this one's points began after a time, and whether there are others.
_OTHERS: Final = sa.select(
    sa.exists().where(
        writers.c.trial_id == sa.bindparam("trial"),
        writers.c.attempt_id.is_(None),
        writers.c.id != sa.bindparam("writer"),
        writers.c.begin_time >= sa.bindparam("time"),
    )
    | sa.exists().where(
        attempts.c.trial_id == sa.bindparam("trial"),
        attempts.c.begin_time >= sa.bindparam("time"),
        attempts.c.id != sa.bindparam("attempt"),
        attempts.c.trains,
    ),
    sa.exists().where(
        writers.c.trial_id == sa.bindparam("trial"), writers.c.id != sa.bindparam("writer")
    ),
)
_IS_OPEN: Final = sa.and_(
    chunks.c.writer_id == sa.bindparam("writer"), chunks.c.sealed == sa.false()
)
_OPEN_SIZES: Final = (
    sa.select(chunks.c.series_id, sa.func.count(), sa.func.sum(chunks.c.point_count))
    .where(_IS_OPEN)
    .group_by(chunks.c.series_id)
)
_OPEN_CHUNKS: Final = sa.select(*chunks.c["id", "series_id", "checksum", "data"]).where(
    _IS_OPEN, chunks.c.series_id.in_(sa.bindparam("series_ids", expanding=True))
)


def find_writer(
    connection: sa.Connection, trial_id: int, is_file: bool, name: str, generation: int
) -> "AnyRow | None":
    key = {"trial_id": trial_id, "is_file": is_file, "name": name, "generation": generation}
    return connection.execute(_FIND_WRITER, key).first()


def generation_of(attempt: Attempt | None) -> int:
    """Return the generation of a logging client's writer."""
    return attempt.id % 2**31 if attempt else 0


def lock_trial(connection: sa.Connection, trial_id: int) -> None:
    """Note that the trial receives data, which locks it until the transaction ends."""
    if not connection.execute(_TOUCH_TRIAL, {"row": trial_id, "updated_us": now_us()}).rowcount:
        raise NotFound(f"trial {trial_id} was deleted; open it again to start it anew")


def take_writer(
    connection: sa.Connection,
    trial_id: int,
    is_file: bool,
    name: str,
    generation: int = 0,
    attempt: Attempt | None = None,
) -> AnyRow:
    """Return the row of a writer of a locked trial, made if it is new."""
    generation = generation_of(attempt) if attempt else generation
    if writer := find_writer(connection, trial_id, is_file, name, generation):
        return writer
    key = {"trial_id": trial_id, "is_file": is_file, "name": name, "generation": generation}
    blank = {"position": 0, "head": b"", "tail": b"", "damage_count": 0, "damage_json": "[]"}
    row = {**key, **blank, "attempt_id": attempt and attempt.id}
    return connection.execute(writers.insert().returning(writers), row).one()


def append(
    connection: sa.Connection,
    writer: AnyRow,
    batch: Batch,
    attempt: Attempt | None = None,
    **progress: Any,
) -> list[int]:
    """Store `batch`, and set the columns in `progress` on the writer from `take_writer`.

    Returns:
        The ids of the series in which it went back to a step that had been reached.
    """
    went_back = add_series(connection, writer, batch)
    if batch.series:
        progress["last_point_time"] = max(writer.last_point_time or 0.0, batch.last_point_time)
    if _may_change_what_is_shown(connection, writer, batch, attempt):
        scalar_summaries.invalidate(connection, writer.trial_id)
    if writer.begin_time is None:
        progress["begin_time"] = batch.begin_time
    if markers := [step for step in (writer.start_step, batch.start_step) if step is not None]:
        progress["start_step"] = min(markers)
    if progress:
        connection.execute(_UPDATE_WRITER, {"row": writer.id, **progress})
    return went_back


def add_series(connection: sa.Connection, writer: AnyRow, batch: Batch) -> list[int]:
    """Store the points of `batch` alone, and return what `append` does."""
    added, counters, new_items, went_back, is_stale = {}, [], [], [], False
    rows = _series_rows(connection, writer.trial_id, batch.series)
    for new, row in zip(batch.series, rows, strict=True):
        added[row.id] = points = new.points
        summary = scalar_summaries.STALE
        if new.items:
            numbers = range(row.point_count, row.point_count + len(points))
            added[row.id] = replace(points, values=np.array(numbers, np.float64))
            new_items += _item_rows(row.id, numbers, new.items)
        elif new.key.kind == SeriesKind.SCALAR:
            stored = dict(zip(summary, row[-len(summary) :], strict=True))
            # Where a launch takes a series up again can move the cut of the launch before it.
            is_cut = row.point_count and row.last_step != row.max_step
            if not (is_cut and row.max_wall_time < batch.begin_time):
                summary = scalar_summaries.extended(stored, points)
            is_stale |= summary["shown_count"] is None
        if row.point_count and points.steps[0] <= row.max_step:
            went_back.append(row.id)
        counters.append(
            {
                "row": row.id,
                "point_count": row.point_count + len(points),
                "max_step": max(row.max_step, int(points.steps.max())),
                "max_wall_time": max(row.max_wall_time, latest(points.wall_times)),
                "max_length": max([row.max_length, *map(len, new.items)]),
                **summary,
            }
        )
    if added:
        more_bytes = _add_chunks(connection, writer.id, added)
        for item in new_items:
            more_bytes[item["series_id"]] += len(item["data"])
        connection.execute(
            _UPDATE_SERIES, [each | {"more_bytes": more_bytes[each["row"]]} for each in counters]
        )
    if is_stale:
        scalar_summaries.mark_trial(connection, writer.trial_id)
    if new_items:
        connection.execute(items.insert(), new_items)
    return went_back


def _may_change_what_is_shown(
    connection: sa.Connection, writer: AnyRow, batch: Batch, attempt: Attempt | None
) -> bool:
    """Say whether the batch may be hidden itself, or may hide or reveal others' points."""
    if attempt:
        last_write_time = attempt.last_write_time
        is_unsure = attempt.resumed_step is not None and not attempt.trains
    else:
        last_write_time = writer.last_point_time or 0.0
        is_unsure = batch.start_step is not None or writer.begin_time is None
    key = {"trial": writer.trial_id, "writer": writer.id, "attempt": writer.attempt_id or 0}
    is_overtaken, has_others = connection.execute(_OTHERS, {**key, "time": last_write_time}).one()
    return bool(is_overtaken or (has_others and is_unsure))


def _series_rows(
    connection: sa.Connection, trial_id: int, wanted: Sequence[NewPoints]
) -> list[AnyRow]:
    keys = [(tag_digest(new.key.tag), int(new.key.kind), new.key.plugin) for new in wanted]

    def find() -> dict[tuple[Any, ...], AnyRow]:
        return {
            row[:3]: row
            for part in batches([key[0] for key in keys])
            for row in connection.execute(_FIND_SERIES, {"trial_id": trial_id, "digests": part})
        }

    found = find()
    missing = [
        {
            **dict.fromkeys(_COUNTERS, 0),
            **dict(zip(("tag_digest", "kind", "plugin"), key, strict=True)),
            "trial_id": trial_id,
            "shown_count": 0,
            "tag": new.key.tag.encode(),
            "max_step": int(new.points.steps[0]),
            "summary_metadata": new.summary_metadata,
        }
        for key, new in zip(keys, wanted, strict=True)
        if key not in found
    ]
    if missing:
        connection.execute(series.insert(), missing)
        found = find()
    return [found[key] for key in keys]


def _item_rows(
    series_id: int, numbers: range, values: Sequence[Sequence[Item]]
) -> list[dict[str, Any]]:
    return [
        {"series_id": series_id, "number": number, "position": position, **item_columns(item)}
        for number, parts in zip(numbers, values, strict=True)
        for position, item in enumerate(parts)
    ]


def item_columns(item: Item) -> dict[str, Any]:
    if isinstance(item, InContent):
        return {"checksum": 0, "data": b"", "content_id": item.content_id}
    data = bytes(item)
    return {"checksum": checksum(data), "data": data, "content_id": None}


def _add_chunks(
    connection: sa.Connection, writer_id: int, added: Mapping[int, Columns]
) -> Counter[int]:
    """Store the points of each series, and return how many bytes it has grown by."""
    due = [
        series_id
        for series_id, count, points in connection.execute(_OPEN_SIZES, {"writer": writer_id})
        if series_id in added
        and (count >= _MOST_OPEN_CHUNKS or points + len(added[series_id]) >= _SEALED_POINTS)
    ]
    more_bytes: Counter[int] = Counter()
    earlier = _take_open_chunks(connection, writer_id, due, more_bytes)
    rows = [
        {"series_id": series_id, "writer_id": writer_id, **row}
        for series_id, points in added.items()
        for row in _chunk_rows(joined([*earlier.get(series_id, ()), points]))
    ]
    connection.execute(chunks.insert(), rows)
    for row in rows:
        more_bytes[row["series_id"]] += len(row["data"])
    return more_bytes


def _take_open_chunks(
    connection: sa.Connection, writer_id: int, series_ids: Sequence[int], more_bytes: Counter[int]
) -> dict[int, list[Columns]]:
    """Delete the writer's open chunks, take them off `more_bytes`, and return their points."""
    found = defaultdict(list)
    for part in batches(series_ids):
        for row in connection.execute(_OPEN_CHUNKS, {"writer": writer_id, "series_ids": part}):
            found[row.series_id].append(row)
    taken, deleted = {}, []
    for series_id, rows in found.items():
        ids = [row.id for row in rows]
        if all(checksum(row.data) == row.checksum for row in rows):
            taken[series_id] = [unpack(row.data) for row in sorted(rows, key=lambda row: row.id)]
            deleted += ids
            more_bytes[series_id] -= sum(len(row.data) for row in rows)
        else:  # Damage must neither get a fresh checksum nor stop the run from logging.
            connection.execute(chunks.update().where(chunks.c.id.in_(ids)).values(sealed=True))
    for part in batches(deleted):
        connection.execute(chunks.delete().where(chunks.c.id.in_(part)))
    return taken


def _chunk_rows(points: Columns) -> Iterator[dict[str, Any]]:
    for start in range(0, len(points), _CHUNK_POINTS):
        part = points[start : start + _CHUNK_POINTS]
        data = pack(part)
        yield {
            **chunk_outline(part),
            "sealed": len(part) >= _SEALED_POINTS,
            "checksum": checksum(data),
            "data": data,
        }


def chunk_outline(points: Columns) -> dict[str, int]:
    """Return the columns that let a reader skip a chunk without loading it."""
    return {
        "point_count": len(points),
        "first_step": int(points.steps[0]),
        "min_step": int(points.steps.min()),
        "max_step": int(points.steps.max()),
    }
