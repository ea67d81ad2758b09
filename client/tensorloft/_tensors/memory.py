"""Flat byte buffers, aligned so that every framework can adopt them without a copy."""

from typing import Any, Final, TypeAlias

import numpy as np
import numpy.typing as npt

Bytes: TypeAlias = npt.NDArray[np.uint8]
"""One-dimensional and contiguous."""

ALIGNMENT: Final = 64


def aligned(size_bytes: int) -> int:
    """Round up to a multiple of `ALIGNMENT`."""
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT


def aligned_empty(size_bytes: int) -> Bytes:
    spare = np.empty(size_bytes + ALIGNMENT, np.uint8)
    start = -spare.__array_interface__["data"][0] % ALIGNMENT
    return spare[start : start + size_bytes]


def aligned_copy(array: npt.NDArray[Any]) -> Bytes:
    """Return the bytes of an array of any layout, in C order."""
    data = aligned_empty(array.nbytes)
    np.copyto(np.ndarray(array.shape, array.dtype, data), array)
    return data
