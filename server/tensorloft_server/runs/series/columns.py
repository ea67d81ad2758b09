"""Points as columns, and the bytes that a chunk of them is stored as."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

# The point count and the widths of a step and of a value. Wall times, steps and values follow.
_HEADER: Final = struct.Struct("<IBBxx")
_FIRST_TRIED: Final = 16


@dataclass(frozen=True)
class Columns:
    """Points, as arrays of equal length."""

    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, steps: ArrayLike, wall_times: ArrayLike, values: ArrayLike) -> Self:
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN.
            return cls(
                np.asarray(steps, np.int64),
                np.asarray(wall_times, np.float64),
                np.asarray(values, np.float64),
            )

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: slice | NDArray[Any]) -> "Columns":
        return Columns(self.steps[index], self.wall_times[index], self.values[index])


def joined(parts: Sequence[Columns]) -> Columns:
    if len(parts) <= 1:
        return parts[0] if parts else Columns.of([], [], [])
    return Columns(
        np.concatenate([part.steps for part in parts]),
        np.concatenate([part.wall_times for part in parts]),
        np.concatenate([part.values for part in parts]),
    )


def pack(points: Columns) -> bytes:
    """Return the stored form. Steps and values take four bytes each where that loses no bit."""
    with np.errstate(all="ignore"):
        steps = narrowed(points.steps.astype("<i8", copy=False), "<i4")
        values = narrowed(points.values.astype("<f8", copy=False), "<f4")
    header = _HEADER.pack(len(points), steps.itemsize, values.itemsize)
    wall_times = points.wall_times.astype("<f8", copy=False)
    return b"".join([header, wall_times.tobytes(), steps.tobytes(), values.tobytes()])


def unpack(data: bytes) -> Columns:
    count, step_bytes, value_bytes = _HEADER.unpack_from(data)
    steps_at = _HEADER.size + 8 * count
    return Columns.of(
        np.frombuffer(data, f"<i{step_bytes}", count, steps_at),
        np.frombuffer(data, "<f8", count, _HEADER.size),
        np.frombuffer(data, f"<f{value_bytes}", count, steps_at + step_bytes * count),
    )


def checksum(data: bytes) -> int:
    """Return XXH3-64, moved into the range of a signed column."""
    return xxhash.xxh3_64_intdigest(data) - 2**63


def narrowed(wide: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Return the numbers in a smaller type if that loses no bit."""
    for some in wide[:_FIRST_TRIED], wide:
        narrow = some.astype(dtype)
        if narrow.astype(wide.dtype).tobytes() != some.tobytes():
            return wide
    return narrow
