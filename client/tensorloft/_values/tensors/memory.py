"""Flat byte buffers, aligned so that every framework can adopt them without a copy."""

import mmap
import sys
from contextlib import suppress
from typing import Any, Final, TypeAlias

import numpy as np
import numpy.typing as npt

Bytes: TypeAlias = npt.NDArray[np.uint8]
"""One-dimensional and contiguous."""

ALIGNMENT: Final = 64
_HUGE_PAGE_BYTES: Final = 2 << 20


def aligned(size_bytes: int) -> int:
    """Round up to a multiple of `ALIGNMENT`."""
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT


def aligned_empty(size_bytes: int) -> Bytes:
    if size_bytes >= 2 * _HUGE_PAGE_BYTES and sys.platform == "linux":
        with suppress(OSError):
            return _in_huge_pages(size_bytes)
    spare = np.empty(size_bytes + ALIGNMENT, np.uint8)
    start = -spare.__array_interface__["data"][0] % ALIGNMENT
    return spare[start : start + size_bytes]


def _in_huge_pages(size_bytes: int) -> Bytes:
    """NumPy's arrays begin anywhere, so both their ends are faulted in by small pages."""
    mapping = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    spare = np.frombuffer(mapping, np.uint8)
    start = -spare.__array_interface__["data"][0] % _HUGE_PAGE_BYTES
    mapping.madvise(mmap.MADV_HUGEPAGE, start, size_bytes - size_bytes % _HUGE_PAGE_BYTES)
    return spare[start : start + size_bytes]


def aligned_copy(array: npt.NDArray[Any]) -> Bytes:
    """Return the bytes of an array of any layout, in C order."""
    data = aligned_empty(array.nbytes)
    np.copyto(np.ndarray(array.shape, array.dtype, data), array)
    return data
