"""Decoding scalar events as NumPy columns.

Nearly all events of a file repeat an earlier one byte for byte, but for the time, the step and the
numbers. The first of such a family is left to protobuf, which decides what it means; the numbers
of the rest are lifted from the same places. A wide run has thousands of families that differ only
by their tags, or else thousands of values in each event, and protobuf sees only a few of those.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Final, Self

import numpy as np
from numpy.typing import NDArray

from tensorloft._values.blocks import View
from tensorloft_server.runs.event_files.records import Table
from tensorloft_server.runs.series.columns import Columns

_LEAST_ROWS: Final = 32
LEAST_TAGS_OF_CROWD: Final = 64
_MOST_MISSES: Final = 8
_MOST_STEP_BYTES: Final = 9  # A tenth holds the sign.

# Protobuf keys, each a field's number and wire type.
_WALL_TIME, _STEP, _SUMMARY = 1 << 3 | 1, 2 << 3, 5 << 3 | 2
_VALUE = _TAG = 1 << 3 | 2
_SIMPLE_VALUE, _TENSOR, _METADATA = 2 << 3 | 5, 8 << 3 | 2, 9 << 3 | 2
_DTYPE, _SHAPE = 1 << 3, 2 << 3 | 2
_CONTENT, _FLOATS, _DOUBLES = 4 << 3 | 2, 5 << 3 | 2, 6 << 3 | 2
# By a tensor's dtype and the field that holds its number.
_NUMBER_BYTES: Final = {
    (b"\1", _CONTENT): 4,
    (b"\1", _FLOATS): 4,
    (b"\2", _CONTENT): 8,
    (b"\2", _DOUBLES): 8,
}


@dataclass(frozen=True)
class Repeats:
    """The later events of a family: their offsets, and the points of each value in them."""

    offsets: NDArray[np.intp]
    values: list[Columns]
    _rows: NDArray[np.uint8]
    _members: NDArray[np.intp]

    def one_by_one(self) -> Iterator[tuple[int, bytes]]:
        for offset, member in zip(self.offsets.tolist(), self._members, strict=True):
            yield offset, self._rows[member].tobytes()


@dataclass(frozen=True)
class Crowd:
    """The later events of one layout, with one scalar each, sorted by their many tags."""

    tags: list[str]
    counts: list[int]
    offsets: NDArray[np.intp]
    points: Columns
    _table: Table
    _layout: "_Layout"

    def by_family(self) -> Iterator["Found"]:
        return _families(*self._table, self._layout, may_crowd=False)


Found = tuple[int, View, Repeats | Crowd | None]
"""The offset and payload of an event that protobuf must parse, and the events that are like it."""


@dataclass(frozen=True)
class WideSummary:
    """A summary of many scalars, which later events may repeat but for the numbers."""

    _model: NDArray[np.uint8]
    _fixed: NDArray[np.uint8]
    _number_bytes: NDArray[np.intp]

    @classmethod
    def of(cls, event: bytes) -> Self | None:
        """Return the event's summary, if that is plainly scalars of one size."""
        if (layout := _layout(event)) is None:
            return None
        starts, stops = np.array([(each.start, each.stop) for each in layout.numbers]).T
        if (stops - starts != stops[0] - starts[0]).any():
            return None
        summary = _top(event)[_SUMMARY]
        number_bytes = starts[:, None] - summary.start + np.arange(stops[0] - starts[0])
        model = np.frombuffer(event, np.uint8)[summary]
        fixed = np.full(len(model), 0xFF, np.uint8)
        fixed[number_bytes] = 0
        return cls(model & fixed, fixed, number_bytes)

    def points_in(self, event: View) -> Columns | None:
        """Return a point for each value, or None unless the event repeats this summary."""
        try:
            top = _top(event)
            summary, step = np.frombuffer(event, np.uint8)[top[_SUMMARY]], top.get(_STEP)
            (wall_time,) = struct.unpack("<d", event[top[_WALL_TIME]])
        except (LookupError, ValueError):
            return None
        if len(summary) != len(self._model) or (step and step.stop - step.start > _MOST_STEP_BYTES):
            return None
        if not np.array_equal(summary & self._fixed, self._model):
            return None
        count, size = self._number_bytes.shape
        steps = np.full(count, _varint(event, step.start)[0] if step else 0)
        values = summary[self._number_bytes].view(f"<f{size}")[:, 0]
        return Columns.of(steps, np.full(count, wall_time), values)


@dataclass(frozen=True)
class _Layout:
    """The bytes that records of one shape share, and where their numbers lie."""

    wall_time: slice
    step: slice
    tags: list[slice]
    numbers: list[slice]


def split(table: Table) -> Iterator[Found]:
    offsets, rows = table
    misses = 0
    while len(rows) >= _LEAST_ROWS and misses < _MOST_MISSES:
        middle = rows[len(rows) // 2]
        layout = _layout(middle.tobytes())
        if layout is None:
            break
        alike = _alike(rows, middle, layout)
        if alike.all():
            yield from _families(offsets, rows, layout)
            return
        yield from _families(offsets[alike], rows.compress(alike, axis=0), layout)
        misses += 4 * int(np.count_nonzero(alike)) < len(rows)
        offsets, rows = offsets[~alike], rows.compress(~alike, axis=0)
    for offset, row in zip(offsets.tolist(), rows, strict=True):
        yield offset, row.tobytes(), None


def _alike(rows: NDArray[np.uint8], model: NDArray[np.uint8], layout: _Layout) -> NDArray[np.bool_]:
    fixed = np.full(len(model), 0xFF, np.uint8)
    fixed[layout.step] = 0x80
    for span in layout.wall_time, *layout.tags, *layout.numbers:
        fixed[span] = 0
    alike = np.ones(len(rows), bool)
    # Eight columns at a time; the last eight may overlap those before.
    for start in {*range(0, len(model) - 8, 8), len(model) - 8}:
        word = slice(start, start + 8)
        if mask := fixed[word].view("<u8")[0]:
            alike &= rows[:, word].view("<u8")[:, 0] & mask == model[word].view("<u8")[0] & mask
    return alike


def _families(
    offsets: NDArray[np.intp], rows: NDArray[np.uint8], layout: _Layout, may_crowd: bool = True
) -> Iterator[Found]:
    """Group rows of one layout by their tags."""
    steps = np.zeros(len(rows), np.int64)
    for place, column in enumerate(range(layout.step.start, layout.step.stop)):
        steps |= (rows[:, column] & 0x7F).astype(np.int64) << 7 * place
    wall_times = rows[:, layout.wall_time].view("<f8")[:, 0]
    numbers = [rows[:, span].view(f"<f{span.stop - span.start}")[:, 0] for span in layout.numbers]
    letters = np.ascontiguousarray(np.vstack([rows[:, span].T for span in layout.tags]))
    letters = letters[(letters != letters[:, :1]).any(axis=1)]
    order = np.lexsort(letters) if len(letters) else np.arange(len(rows))
    letters = letters[:, order]
    firsts = np.flatnonzero((letters[:, 1:] != letters[:, :-1]).any(axis=0)) + 1
    if may_crowd and len(numbers) == 1 and len(firsts) >= LEAST_TAGS_OF_CROWD:
        starts = np.append(0, firsts)
        counts = np.diff(starts, append=len(order)) - (order[starts] == 0)
        spelled = np.ascontiguousarray(rows[order[starts[counts > 0]], layout.tags[0]])
        with suppress(UnicodeDecodeError):
            tags = list(map(bytes.decode, spelled.view(f"V{spelled.shape[1]}")[:, 0].tolist()))
            rest, table = order[order > 0], Table(offsets[1:], rows[1:])
            points = Columns.of(steps[rest], wall_times[rest], numbers[0][rest])
            crowd = Crowd(tags, counts[counts > 0].tolist(), offsets[rest], points, table, layout)
            yield int(offsets[0]), rows[0].tobytes(), crowd
            return
    for members in np.split(order, firsts):
        first, rest = members[0], members[1:]
        shared = steps[rest], wall_times[rest]
        values = [Columns.of(*shared, column[rest]) for column in numbers]
        yield int(offsets[first]), rows[first].tobytes(), Repeats(offsets[rest], values, rows, rest)


def _layout(event: bytes) -> _Layout | None:
    """Return where the event's parts lie, if it is plainly a summary of scalars."""
    try:
        top = _top(event)
        step = top.get(_STEP, slice(0, 0))
        tags, numbers = [], []
        for key, span in fields(event, top[_SUMMARY]):
            if key != _VALUE:
                return None
            value = _unique(event, span, {_TAG, _SIMPLE_VALUE, _TENSOR, _METADATA})
            (holder,) = value.keys() - {_TAG, _METADATA}
            tags.append(value[_TAG])
            numbers.append(_number(event, value[holder]) if holder == _TENSOR else value[holder])
        if not tags or step.stop - step.start > _MOST_STEP_BYTES:
            return None
        return _Layout(top[_WALL_TIME], step, tags, numbers)
    except (LookupError, ValueError):
        return None


def _top(event: View) -> dict[int, slice]:
    return _unique(event, slice(0, len(event)), {_WALL_TIME, _STEP, _SUMMARY})


def _number(event: bytes, tensor: slice) -> slice:
    found = _unique(event, tensor, {_DTYPE, _SHAPE, _CONTENT, _FLOATS, _DOUBLES})
    (holder,) = found.keys() - {_DTYPE, _SHAPE}
    span = found[holder]
    if span.stop - span.start != _NUMBER_BYTES[event[found[_DTYPE]], holder]:
        raise ValueError("not one number")
    return span


def _unique(event: View, message: slice, known: set[int]) -> dict[int, slice]:
    listed = list(fields(event, message))
    found = dict(listed)
    if len(found) < len(listed) or not found.keys() <= known:
        raise ValueError("a repeated or unexpected field")
    return found


def fields(event: View, message: slice) -> Iterator[tuple[int, slice]]:
    """Yield the key of each field, and where its value lies. Raises `LookupError`, `ValueError`."""
    at = message.start
    while at < message.stop:
        key, start = _varint(event, at)
        if key & 7 == 0:
            at = _varint(event, start)[1]
        elif key & 7 == 2:
            size, start = _varint(event, start)
            at = start + size
        else:
            at = start + {1: 8, 5: 4}[key & 7]
        if at > message.stop:
            raise ValueError("a field overruns its message")
        yield key, slice(start, at)


def _varint(event: View, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (event[at + place] & 0x7F) << 7 * place
        if event[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("an endless number")
