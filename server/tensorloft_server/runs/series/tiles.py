"""A tile: the points of many series of one trial in one row, and the bytes that it is stored as.

A tile is a list of sheets. A sheet is one writer's points in neighbouring series that all have the
same steps, so the steps are stored once, and so are the wall times if those are the same too. The
`outline` describes each sheet as the fields of `Sheet`, in little-endian 64-bit integers. The
`data` is `_HEADER`, and then all steps, all wall times and all values, series after series. A step,
and the bits of a wall time, are stored as the difference from the least of them.
"""

import struct
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from tensorloft_server.runs.series.columns import Columns, checksum, narrowed
from tensorloft_server.runs.series.point_sets import Integers, PointSet, spans
from tensorloft_server.runs.tables import tiles

WHOLE: Final = 1 << 30
"""The width of the one band that has all of a trial's series. Batches are stored there."""
WIDTHS: Final = 16, 256, WHOLE
"""A series is in one band of each width. Its older points are in the narrower ones."""

# The least step and time, how many steps, times and values there are, and the bytes of each.
_HEADER: Final = struct.Struct("<qqIIIBBBx")


class Sheet(NamedTuple):
    """Some series, from the number `low` to before `high`, each with `count` points."""

    low: int
    high: int
    writer_id: int
    count: int  # type: ignore[assignment]
    first_step: int
    min_step: int
    max_step: int
    shares_times: int
    steps_at: int
    times_at: int
    values_at: int


class DamagedTile(Exception):
    """A part of a tile fails its checksum."""


_DESCRIBED: Final = tiles.c["id", "width", "revision", "outline_checksum", "checksum", "outline"]
WITH_DATA: Final = sa.select(*_DESCRIBED, tiles.c.data)
"""Gives the arguments of `Tile`."""
OUTLINES: Final = sa.select(*_DESCRIBED)
WITH_OPEN_DATA: Final = sa.select(*_DESCRIBED, sa.case((~tiles.c.sealed, tiles.c.data)))
"""Leaves out the data of the sealed tiles, of which a band can have any number."""


class Tile:
    """A row of `tiles`. Whatever reads its outline or its data may raise `DamagedTile`."""

    def __init__(
        self,
        id: int,
        width: int,
        revision: int,
        outline_checksum: int,
        checksum: int,
        outline: bytes,
        data: bytes | None = None,
    ) -> None:
        self.id, self.width, self.revision, self.checksum = id, width, revision, checksum
        self._outline, self._outline_checksum = outline, outline_checksum
        self.data = data

    @cached_property
    def sheets(self) -> Integers:
        """A row for each sheet, with the fields of `Sheet`."""
        if checksum(self._outline) != self._outline_checksum:
            raise DamagedTile
        return np.frombuffer(self._outline, "<i8").reshape(-1, len(Sheet._fields))

    @property
    def is_sound(self) -> bool:
        try:
            return bool(len(self.sheets) and self._arrays)
        except DamagedTile:
            return False

    def with_data(self, data: bytes) -> "Tile":
        described = self.id, self.width, self.revision, self._outline_checksum, self.checksum
        return Tile(*described, self._outline, data)

    def overlapping(self, low: int, high: int) -> list[Sheet]:
        """Return the sheets that have any of the numbers from `low` to before `high`."""
        sheets = self.sheets
        if len(sheets) > 8:
            sheets = sheets[(sheets[:, 0] < high) & (low < sheets[:, 1])]
        return [Sheet(*each) for each in sheets.tolist() if each[0] < high and low < each[1]]

    def table(
        self, sheet: Sheet, low: int, high: int
    ) -> tuple[Integers, NDArray[Any], NDArray[Any]]:
        """Return a sheet's steps, and its wall times and values with a row for each series.

        Wall times that the series share are one row.
        """
        least_step, steps, least_time, times, values = self._arrays
        count, skipped = sheet.count, (low - sheet.low) * sheet.count
        size = (high - low) * count
        if sheet.shares_times:
            times = times[sheet.times_at :][:count]
        else:
            times = times[sheet.times_at + skipped :][:size]
        return (
            _widened(steps[sheet.steps_at :][:count], least_step),
            _widened(times, least_time).view(np.float64).reshape(-1, count),
            values[sheet.values_at + skipped :][:size].reshape(-1, count),
        )

    def stretches(self, low: int = 0, high: int = WHOLE) -> tuple[Integers, Integers]:
        """Return the number of each stretch between two numbers, and the index of its sheet."""
        lows = self.sheets[:, 0].clip(low, high)
        widths = self.sheets[:, 1].clip(low, high) - lows
        return spans(lows, widths), np.repeat(np.arange(len(lows)), widths)

    def point_set(self, low: int = 0, high: int = WHOLE) -> PointSet:
        """Return the points of the series from the number `low` to before `high`."""
        if len(self.sheets) == 1 and (found := self.overlapping(low, high)):
            return self._whole_sheet(found[0], max(low, found[0].low), min(high, found[0].high))
        least_step, steps, least_time, times, values = self._arrays
        numbers, which = self.stretches(low, high)
        sheet = Sheet(*self.sheets.T)
        counts = self.sheets[:, 3][which]
        skipped = (numbers - np.take(sheet.low, which)) * counts
        own_times = skipped * (1 - np.take(sheet.shares_times, which))
        within = spans(np.zeros(len(counts), np.int64), counts)

        def gathered(column: NDArray[Any], at: Any, more: Any = 0) -> NDArray[Any]:
            return np.asarray(column[np.repeat(np.take(at, which) + more, counts) + within])

        points = Columns.of(
            _widened(gathered(steps, sheet.steps_at), least_step),
            _widened(gathered(times, sheet.times_at, own_times), least_time).view(np.float64),
            gathered(values, sheet.values_at, skipped),
        )
        return PointSet(numbers, np.take(sheet.writer_id, which), counts, points)

    def _whole_sheet(self, sheet: Sheet, low: int, high: int) -> PointSet:
        steps, times, values = self.table(sheet, low, high)
        size = high - low
        times = times.repeat(size // len(times), axis=0)
        points = Columns.of(steps[None].repeat(size, axis=0).ravel(), times.ravel(), values.ravel())
        writer_ids, counts = np.full(size, sheet.writer_id), np.full(size, sheet.count)
        return PointSet(np.arange(low, high), writer_ids, counts, points)

    @cached_property
    def _arrays(self) -> tuple[int, NDArray[Any], int, NDArray[Any], NDArray[Any]]:
        assert self.data is not None
        if checksum(self.data) != self.checksum:
            raise DamagedTile
        least_step, least_time, *sizes = _HEADER.unpack_from(self.data)
        arrays, at = [], _HEADER.size
        for kind, count, size in zip("uuf", sizes[:3], sizes[3:], strict=True):
            arrays.append(np.frombuffer(self.data, f"<{kind}{size}", count, at))
            at += count * size
        return least_step, arrays[0], least_time, arrays[1], arrays[2]


def encode(points: PointSet) -> dict[str, Any]:
    """Return the columns of the tile that holds `points`, which are grouped and not empty."""
    numbers, writer_ids, counts = points.numbers, points.writer_ids, points.counts
    steps, times = points.points.steps, points.points.wall_times.view(np.int64)
    same_steps, same_times = _like_the_last(points, [steps, times])
    same_steps[1:] &= (numbers[1:] == numbers[:-1] + 1) & (writer_ids[1:] == writer_ids[:-1])
    heads = np.flatnonzero(~same_steps)
    widths, lengths = np.append(heads[1:], len(numbers)) - heads, counts[heads]
    shares_times = np.logical_and.reduceat(same_times | ~same_steps, heads)
    values_at, steps_at = points.starts[heads], np.cumsum(lengths) - lengths
    time_counts = np.where(shares_times, lengths, lengths * widths)
    steps, times = steps[spans(values_at, lengths)], times[spans(values_at, time_counts)]
    fields = [
        numbers[heads],
        numbers[heads] + widths,
        writer_ids[heads],
        lengths,
        steps[steps_at],
        np.minimum.reduceat(steps, steps_at),
        np.maximum.reduceat(steps, steps_at),
        shares_times,
        steps_at,
        np.cumsum(time_counts) - time_counts,
        values_at,
    ]
    outline = np.array(fields, "<i8").T.tobytes()
    least_step, least_time = int(steps.min()), int(times.min())
    with np.errstate(all="ignore"):
        values = narrowed(points.points.values.astype("<f8", copy=False), "<f4")
    arrays = _differences(steps, least_step), _differences(times, least_time), values
    header = _HEADER.pack(least_step, least_time, *map(len, arrays), *(e.itemsize for e in arrays))
    data = b"".join([header, *(each.tobytes() for each in arrays)])
    return {
        "point_count": len(values),
        "min_step": least_step,
        "max_step": int(steps.max()),
        "outline_checksum": checksum(outline),
        "checksum": checksum(data),
        "outline": outline,
        "data": data,
    }


def _like_the_last(points: PointSet, columns: Sequence[Integers]) -> list[NDArray[np.bool_]]:
    """Say, for each column, which stretches are equal in it to the stretch before."""
    counts = points.counts
    is_as_long = np.append(False, counts[1:] == counts[:-1])
    if is_as_long[1:].all():
        tables = (column.reshape(len(counts), -1) for column in columns)
        return [np.append(False, (each[1:] == each[:-1]).all(axis=1)) for each in tables]
    earlier = spans(points.starts - counts * is_as_long, counts)
    return [
        is_as_long & np.logical_and.reduceat(column == column[earlier], points.starts)
        for column in columns
    ]


def _differences(numbers: Integers, least: int) -> NDArray[Any]:
    size_bytes = np.min_scalar_type(int(numbers.max()) - least).itemsize
    return (numbers - least).astype(f"<u{size_bytes}")


def _widened(differences: NDArray[Any], least: int) -> Integers:
    numbers = differences.astype(np.int64)
    numbers += least
    return numbers
