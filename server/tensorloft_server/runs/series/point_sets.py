"""The points of many series in three arrays, so that no work is done for each series."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorloft_server.runs.series.columns import Columns, joined

Integers: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class PointSet:
    """Stretches of points, one after another.

    A stretch is some points of one writer in one series, in the order written, and is never empty.
    `numbers`, `writer_ids` and `counts` have a value for each stretch.
    """

    numbers: Integers
    writer_ids: Integers
    counts: Integers
    points: Columns

    @classmethod
    def of_table(cls, numbers: Sequence[int] | Integers, table: Columns) -> Self:
        """Return the points of a table with a row for each step and a column for each series."""
        count, shape = len(numbers), table.values.shape
        wall_times = np.broadcast_to(table.wall_times.reshape(len(table), -1), shape)
        steps = np.broadcast_to(table.steps[:, None], shape)
        points = Columns(steps.T.ravel(), wall_times.T.ravel(), table.values.T.ravel())
        return cls(
            np.array(numbers, np.int64), np.zeros(count, np.int64), np.full(count, shape[0]), points
        )

    def __len__(self) -> int:
        """Return the number of stretches."""
        return len(self.numbers)

    @cached_property
    def starts(self) -> Integers:
        starts: Integers = self.counts.cumsum() - self.counts
        return starts

    def take(self, which: NDArray[Any]) -> "PointSet":
        """Return the stretches that an array of indices, or a mask, selects."""
        if which.dtype == bool and which.all():
            return self
        counts = self.counts[which]
        points = self.points[spans(self.starts[which], counts)]
        return PointSet(self.numbers[which], self.writer_ids[which], counts, points)

    def part(self, start: int, stop: int) -> "PointSet":
        """Return some neighbouring stretches, at least one, with no copy."""
        own = slice(start, stop)
        points = self.points[self.starts[start] : self.starts[stop - 1] + self.counts[stop - 1]]
        return PointSet(self.numbers[own], self.writer_ids[own], self.counts[own], points)

    def grouped(self, width: int | None = None) -> "PointSet":
        """Return one stretch for each writer and series, sorted by band, writer and number."""
        numbers, writer_ids = self.numbers, self.writer_ids
        if (numbers[:-1] < numbers[1:]).all() and (writer_ids[:-1] == writer_ids[1:]).all():
            return self
        ordered = self.take(
            np.lexsort([numbers, writer_ids, *([numbers // width] if width else [])])
        )
        heads = heads_of(ordered.numbers, ordered.writer_ids)
        counts = np.add.reduceat(ordered.counts, heads)
        return PointSet(ordered.numbers[heads], ordered.writer_ids[heads], counts, ordered.points)

    def bands(self, width: int) -> Iterator[tuple[int, "PointSet"]]:
        """Yield each band of `width` numbers that has points, with those points `grouped`."""
        if len(self):
            ordered = self.grouped(width)
            bands = ordered.numbers // width
            for start, stop in pairwise([*heads_of(bands).tolist(), len(bands)]):
                yield int(bands[start]), ordered.part(start, stop)


def concatenated(parts: Sequence[PointSet]) -> PointSet:
    if len(parts) == 1:
        return parts[0]
    none = np.empty(0, np.int64)
    return PointSet(
        np.concatenate([none, *(each.numbers for each in parts)]),
        np.concatenate([none, *(each.writer_ids for each in parts)]),
        np.concatenate([none, *(each.counts for each in parts)]),
        joined([each.points for each in parts]),
    )


def merged(parts: Sequence[PointSet]) -> PointSet:
    """Return the points of consecutive sets, `grouped`."""
    parts = [each for each in parts if len(each)]
    if len(parts) < 2 or not all(_is_table_like(each, parts[0]) for each in parts):
        return concatenated(parts).grouped()
    first, size = parts[0], len(parts[0])
    columns = zip(
        *((e.points.steps, e.points.wall_times, e.points.values) for e in parts), strict=True
    )
    steps, wall_times, values = (
        np.hstack([e.reshape(size, -1) for e in own]).ravel() for own in columns
    )
    counts = np.full(size, len(steps) // size)
    points = Columns(steps, wall_times, values)
    return PointSet(first.numbers, first.writer_ids, counts, points).grouped()


def _is_table_like(one: PointSet, other: PointSet) -> bool:
    """Say whether a set has the other's series, each once and with as many points."""
    return bool(
        len(one) == len(other)
        and (one.counts == one.counts[0]).all()
        and (one.numbers == other.numbers).all()
        and (one.numbers[:-1] < one.numbers[1:]).all()
        and (one.writer_ids == other.writer_ids).all()
    )


def spans(starts: Integers, counts: Integers) -> Integers:
    """Return the ranges with these starts and lengths, joined."""
    ends = counts.cumsum()
    found: Integers = (starts - ends + counts).repeat(counts)
    found += np.arange(len(found))
    return found


def heads_of(*columns: NDArray[Any]) -> Integers:
    """Return the indices at which any of the columns differs from its value before."""
    differs = np.zeros(len(columns[0]), bool)
    differs[:1] = True
    for column in columns:
        differs[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(differs)
