"""Copying the start of a trial into its fork, so that the fork outlives it.

A long copy takes many short transactions, each of which notes how far it has got. Every report of
the fork's attempts finishes what is left, so a copy survives a crash.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import groupby
from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft_server.runs.series import appending, run_hparams, scalar_summaries, upkeep
from tensorloft_server.runs.series.batch import Batch, InContent, SeriesKey
from tensorloft_server.runs.series.batch_builder import BatchBuilder
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.curves import Curve, Curves
from tensorloft_server.runs.series.items import item_batches
from tensorloft_server.runs.series.point_sets import PointSet
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.series.summaries import Datum
from tensorloft_server.runs.tables import fork_copies, series, trials, writers
from tensorloft_server.runs.trash import GIVEN_UP
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.attempts import Attempt
from tensorloft_server.runs.trials.lineage import FORK_WRITER, LEAST_STEP, Line
from tensorloft_server.storage.catalog import AnyRow, Catalog

_SERIES_AT_ONCE: Final = 1024
_POINTS_AT_ONCE: Final = 1 << 19
_ITEM_POINTS: Final = 128
"""As many points of a scalar take as long to write as the row of an item, or as 1 kB of it."""

_UNFINISHED: Final = (
    sa.select(fork_copies, writers.c.attempt_id)
    .join(writers)
    .where(writers.c.trial_id == sa.bindparam("trial_id"))
    .order_by(fork_copies.c.writer_id)
)


class _Place(NamedTuple):
    """The first point of the parent that has not been copied."""

    next_number: int = 0
    next_step: int = LEAST_STEP


def begin(connection: sa.Connection, fork: Attempt, parent_id: int) -> None:
    """Copy the parent's hyperparameters, and the first points that led to the fork's checkpoint."""
    assert fork.resumed_step is not None
    ours = trials.update().where(trials.c.id == fork.trial_id)
    connection.execute(ours.values(forked_from=fork.resumed_ref))
    earlier = [each for each in attempts.of_trial(connection, fork.trial_id) if each.id != fork.id]
    if any(each.is_fork and _is_same_start(each, fork) for each in earlier):
        return  # Another rank, or an earlier launch, has begun the copy.
    line = Line(connection, parent_id, as_resumed_by=fork)
    _write(connection, fork, parent_id, *_Piece(connection, line).read(_Place()))
    if inherited := run_hparams.shown(connection, parent_id, line):
        run_hparams.record(connection, _writer(connection, fork), inherited)


def is_unfinished(connection: sa.Connection, trial_id: int) -> bool:
    return connection.execute(_UNFINISHED, {"trial_id": trial_id}).first() is not None


def finish(
    catalog: Catalog,
    transaction: Callable[[], AbstractContextManager[sa.Connection]],
    trial_id: int,
) -> None:
    """Copy the rest. `transaction` gives one that may refer to the parent's contents."""
    while True:
        with catalog.read() as connection:
            if not (copy := connection.execute(_UNFINISHED, {"trial_id": trial_id}).first()):
                return
            fork = attempts.by_id(connection, [copy.attempt_id])[copy.attempt_id]
            piece: tuple[Batch, _Place | None] = Batch(), None
            if fork.is_fork and _is_whole(connection, copy.parent_id):
                line = Line(connection, copy.parent_id, as_resumed_by=fork)
                piece = _Piece(connection, line).read(_Place(copy.next_number, copy.next_step))
        with transaction() as connection:
            appending.lock_trial(connection, trial_id)
            if connection.execute(_UNFINISHED, {"trial_id": trial_id}).first() != copy:
                continue  # Another rank has copied this piece.
            if piece[0].items and not _is_whole(connection, copy.parent_id):
                continue
            _write(connection, fork, copy.parent_id, *piece)
        upkeep.tidy(catalog, trial_id)


def _is_whole(connection: sa.Connection, trial_id: int) -> bool:
    query = sa.select(trials.c.id).where(trials.c.id == trial_id, trials.c.id.not_in(GIVEN_UP))
    return connection.scalar(query) is not None


def _writer(connection: sa.Connection, fork: Attempt) -> AnyRow:
    return appending.take_writer(connection, fork.trial_id, False, FORK_WRITER, attempt=fork)


def _write(
    connection: sa.Connection, fork: Attempt, parent_id: int, batch: Batch, rest: _Place | None
) -> None:
    writer = _writer(connection, fork)
    if len(batch.points):
        appending.append(connection, writer, replace(batch, begin_time=fork.begin_time), fork)
    connection.execute(fork_copies.delete().filter_by(writer_id=writer.id))
    if rest:
        row = {"writer_id": writer.id, "parent_id": parent_id, **rest._asdict()}
        connection.execute(fork_copies.insert(), row)
    scalar_summaries.invalidate(connection, fork.trial_id)


class _Piece:
    """As much of the parent's points as one short transaction can write."""

    def __init__(self, connection: sa.Connection, line: Line) -> None:
        self._connection, self._parent_id = connection, line.trial_id
        self._curves = Curves(connection, line)
        self._builder = BatchBuilder()
        self._size = 0

    def read(self, start: _Place) -> tuple[Batch, _Place | None]:
        """Return the points from `start`, and where the rest begins, if there is any."""
        wanted = series.c["id", "trial_id", "number", "tag", "kind", "plugin", "summary_metadata"]
        query = sa.select(*wanted).filter_by(trial_id=self._parent_id).order_by(series.c.number)
        query = query.where(series.c.number >= start.next_number, series.c.plugin != "hparams")
        rows = list(self._connection.execute(query.limit(_SERIES_AT_ONCE + 1)))
        rest = _Place(rows.pop().number) if len(rows) > _SERIES_AT_ONCE else None
        for alike, curve in self._groups(rows, start):
            low = start.next_step if alike[0].number == start.next_number else LEAST_STEP
            if self._size >= _POINTS_AT_ONCE:
                return self._builder.batch(), _Place(alike[0].number)
            if (step := self._add(alike, curve, low)) is not None:
                return self._builder.batch(), _Place(alike[0].number, step)
        return self._builder.batch(), rest

    def _groups(
        self, rows: Sequence[AnyRow], start: _Place
    ) -> Iterator[tuple[list[AnyRow], Curve]]:
        """Yield scalars together as long as they fit in one piece, since a `_Place` is in one."""
        by_number = {row.number: row for row in rows}
        for (kind, plugin, _), some in groupby(rows, lambda e: (e.kind, e.plugin, e[-1])):
            if kind != SeriesKind.SCALAR:
                yield from (([row], self._curves.of(row, plugin=plugin)) for row in some)
                continue
            for members, curve in self._curves.in_groups(list(some)):
                alike = [by_number[each.number] for each in members]
                is_begun = start.next_step != LEAST_STEP and alike[0].number == start.next_number
                if is_begun or curve.stored_count * len(alike) > _POINTS_AT_ONCE:
                    yield from (([row], self._curves.of(row)) for row in alike)
                else:
                    yield alike, curve

    def _add(self, alike: Sequence[AnyRow], curve: Curve, low: int) -> int | None:
        """Add points from the step `low`, and return the step at which it stopped, if it did."""
        first, tags = alike[0], [row.tag.decode() for row in alike]
        like = Datum(SeriesKey(tags[0], SeriesKind(first.kind), first.plugin), first[-1], 0.0)
        for block in curve.blocks(low):
            if first.kind != SeriesKind.SCALAR:
                if (step := self._add_items(like, first.id, block)) is not None:
                    return step
            elif len(alike) == 1 and self._size >= _POINTS_AT_ONCE:
                return int(block.steps[0])
            else:
                table = Columns(block.steps, block.wall_times, block.values.reshape(len(block), -1))
                points = PointSet.of_table(range(len(alike)), table).points
                places = np.arange(self._size, self._size + len(points))
                self._builder.add_stretches(like, tags, [len(block)] * len(tags), points, places)
                self._size += len(points)
        return None

    def _add_items(self, like: Datum, series_id: int, block: Columns) -> int | None:
        last_step = None
        for points, values in item_batches(self._connection, series_id, block):
            columns = points.steps.tolist(), points.wall_times.tolist(), values
            for step, wall_time, parts in zip(*columns, strict=True):
                if self._size >= _POINTS_AT_ONCE and step != last_step:
                    return int(step)
                self._builder.add(like._replace(value=parts), step, wall_time, self._size)
                size_kb = sum(len(e) for e in parts if not isinstance(e, InContent)) // 1000
                self._size += _ITEM_POINTS * (1 + len(parts) + size_kb)
                last_step = step
        return None


def _is_same_start(one: Attempt, other: Attempt) -> bool:
    if one.resumed_version_id and other.resumed_version_id:
        return one.resumed_version_id == other.resumed_version_id
    return one.resumed_ref == other.resumed_ref
