"""Writing a batch of points, in the transaction that moves its writer's position."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft_server.runs.series import directory, ledgers, merging, sampling, scalar_summaries
from tensorloft_server.runs.series.batch import Batch, InContent, Item
from tensorloft_server.runs.series.columns import checksum
from tensorloft_server.runs.series.ledgers import NARROW
from tensorloft_server.runs.series.point_sets import Integers, PointSet, concatenated
from tensorloft_server.runs.series.tallies import Tally
from tensorloft_server.runs.tables import attempts, items, series, trials, writers
from tensorloft_server.runs.trials.attempts import Attempt
from tensorloft_server.storage import bulk
from tensorloft_server.storage.catalog import AnyRow, batches
from tensorloft_server.storage.schema import now_us

_SAMPLED_SERIES: Final = 32
_NONE: Final = np.empty(0, np.int64)
_NO_POINTS: Final = concatenated([])

_TOUCH_TRIAL: Final = trials.update().where(trials.c.id == sa.bindparam("row"))
_UPDATE_WRITER: Final = writers.update().where(writers.c.id == sa.bindparam("row"))
_FIND_WRITER: Final = sa.select(writers).filter_by(
    **{name: sa.bindparam(name) for name in ("trial_id", "is_file", "name", "generation")}
)
_ITEM_COUNTERS: Final = sa.select(
    *series.c["number", "id", "point_count", "max_length", "stored_bytes"]
).where(
    series.c.trial_id == sa.bindparam("trial_id"),
    series.c.number.in_(sa.bindparam("numbers", expanding=True)),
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


class Appended(NamedTuple):
    """What storing a batch has found."""

    numbers: Integers = _NONE
    """Those of the series in its slots."""
    went_back: Integers = _NONE
    """The numbers of series in which it went back to a step that had been reached. Of a wide batch
    only a sample is looked at, and only if the writer may hide others' points."""
    needs_tidying: bool = False
    uncounted_points: int = 0
    """Those of the trial's wide batches that its series' rows do not show yet."""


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
        raise NotFound(f"trial {trial_id} was deleted; open the trial again to start from scratch")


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
) -> Appended:
    """Store `batch`, and set the columns in `progress` on the writer from `take_writer`."""
    has_others, may_change = _effect_on_others(connection, writer, batch, attempt)
    may_hide = bool(has_others and attempt and not attempt.is_declared)
    appended = add_points(connection, writer, batch, may_hide)
    if len(batch.points):
        progress["last_point_time"] = max(writer.last_point_time or 0.0, batch.last_point_time)
    if len(batch.scalars):
        least = int(batch.scalars.points.steps.min())
        if writer.least_step is None or least < writer.least_step:
            progress["least_step"] = least
    if may_change:
        scalar_summaries.invalidate(connection, writer.trial_id)
    if writer.begin_time is None:
        progress["begin_time"] = batch.begin_time
    if markers := [step for step in (writer.start_step, batch.start_step) if step is not None]:
        progress["start_step"] = min(markers)
    if progress:
        connection.execute(_UPDATE_WRITER, {"row": writer.id, **progress})
    return appended


def add_points(
    connection: sa.Connection, writer: AnyRow, batch: Batch, may_hide: bool = False
) -> Appended:
    """Store the points of `batch` alone, as one row however many series they are in."""
    if not len(batch.points):
        return Appended()
    ledger, numbers = ledgers.of(connection, writer.trial_id), batch.numbers
    if numbers is None:
        numbers = directory.find_or_make(connection, ledger, batch.names)
        ledger = ledger._replace(series_count=max(ledger.series_count, int(numbers.max()) + 1))
    writer_ids = np.full(len(batch.points), writer.id)
    points = replace(batch.points, numbers=numbers[batch.points.numbers], writer_ids=writer_ids)
    if batch.items:
        points = _add_items(connection, ledger.id, points, batch)
    points, revision, went_back = points.grouped(), ledger.revision + 1, _NONE
    changes = {"revision": revision}

    if len(points) <= NARROW and not ledger.uncounted_points:
        counted, changes["counted_revision"] = points, revision
    else:  # The next item's number is its series' count of points, so that never waits.
        of_items = points.numbers.searchsorted(np.sort(numbers[list(batch.items)]))
        counted = points.take(of_items) if batch.items else _NO_POINTS
        changes["uncounted_points"] = ledger.uncounted_points + len(points.points)
        if may_hide:
            some = points.take(sample_of(np.arange(len(points))))
            went_back = _going_back(Tally(connection, ledger, some.numbers), some)
    if len(counted):
        tally = Tally(connection, ledger, counted.numbers)
        went_back = np.union1d(went_back, _going_back(tally, counted))
        tally.count(counted, writer.begin_time or batch.begin_time or 0.0)
        if tally.store(connection, revision):
            changes["summaries_stale"] = True
    ledgers.update(connection, ledger.id, **changes)
    ledger = ledger._replace(**changes)  # type: ignore[arg-type]
    needs_tidying = merging.store(connection, ledger, points)
    return Appended(numbers, went_back, needs_tidying, ledger.uncounted_points)


def sample_of(numbers: Integers) -> Integers:
    """Return all of a few series, or some of many, for a check that reads each."""
    if len(numbers) <= NARROW:
        return numbers
    return numbers[sampling.evenly(len(numbers), _SAMPLED_SERIES)]


def _going_back(tally: Tally, new: PointSet) -> Integers:
    has_points, max_steps = tally.rows["point_count"] > 0, tally.rows["max_step"]
    return np.asarray(new.numbers[has_points & (new.points.steps[new.starts] <= max_steps)])


def _effect_on_others(
    connection: sa.Connection, writer: AnyRow, batch: Batch, attempt: Attempt | None
) -> tuple[bool, bool]:
    """Say whether there are other writers, and whether the batch may change whose points show."""
    if attempt:
        last_write_time = attempt.last_write_time
        is_unsure = attempt.resumed_step is not None and not attempt.trains
    else:
        last_write_time = writer.last_point_time or 0.0
        is_unsure = batch.start_step is not None or writer.begin_time is None
    key = {"trial": writer.trial_id, "writer": writer.id, "attempt": writer.attempt_id or 0}
    is_overtaken, has_others = connection.execute(_OTHERS, {**key, "time": last_write_time}).one()
    return bool(has_others), bool(is_overtaken or (has_others and is_unsure))


def _add_items(
    connection: sa.Connection, trial_id: int, points: PointSet, batch: Batch
) -> PointSet:
    """Store a batch's items, and return its points with the numbers of those as their values."""
    values, new_items, changes = points.points.values.copy(), [], []
    slots = {int(points.numbers[slot]): slot for slot in batch.items}
    for part in batches(list(slots)):
        for row in connection.execute(
            _ITEM_COUNTERS, {"trial_id": trial_id, "numbers": part}
        ).all():
            own = batch.items[slot := slots[row.number]]
            numbers = range(row.point_count, row.point_count + len(own))
            values[points.starts[slot] :][: len(own)] = numbers
            new_items += (rows := _item_rows(row.id, numbers, own))
            size_bytes = row.stored_bytes + sum(len(each["data"]) for each in rows)
            changes.append((row.id, max(row.max_length, *map(len, own)), size_bytes))
    names = "id", "max_length", "stored_bytes"
    bulk.update(connection, series, dict(zip(names, zip(*changes, strict=True), strict=True)))
    if new_items:
        connection.execute(items.insert(), new_items)
    return replace(points, points=replace(points.points, values=values))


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
