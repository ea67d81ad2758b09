"""Reading an array that lies in Fortran order as if it lay in C order, in bounded memory."""

import mmap
from collections.abc import Callable, Iterator
from typing import IO, Any, Final

import numpy as np
import numpy.typing as npt

from tensorloft._core.limits import MIB

WINDOW_BYTES: Final = 16 * MIB


def file_to_c_order(
    file: IO[bytes], offset: int, item_bytes: int, shape: tuple[int, ...]
) -> Iterator[memoryview]:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def release() -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)

    return to_c_order(mapping, offset, item_bytes, shape, release)


def to_c_order(
    buffer: bytes | mmap.mmap,
    offset: int,
    item_bytes: int,
    shape: tuple[int, ...],
    release: Callable[[], None] = lambda: None,
) -> Iterator[memoryview]:
    """Yield the array's bytes, calling `release` after each window of `buffer` that is read."""
    array = np.ndarray(shape, f"V{item_bytes}", buffer, offset, order="F")
    for slab in _slabs(array):
        copy = np.empty(slab.shape, slab.dtype)
        _gather(copy, slab, release)
        yield copy.reshape(-1).view(np.uint8).data


def _slabs(array: npt.NDArray[Any]) -> Iterator[npt.NDArray[Any]]:
    """Cut an array into consecutive runs of its C order, each within a window."""
    if array.nbytes <= WINDOW_BYTES:
        yield array
    elif len(array) == 1:
        yield from _slabs(array[0])
    else:
        for half in np.array_split(array, 2):
            yield from _slabs(half)


def _gather(copy: npt.NDArray[Any], slab: npt.NDArray[Any], release: Callable[[], None]) -> None:
    # A slab's values are spread over the whole file, and each page touched would stay resident.
    reaches = [(n - 1) * stride for n, stride in zip(slab.shape, slab.strides, strict=True)]
    if sum(reaches) <= WINDOW_BYTES:
        copy[...] = slab
        release()
        return
    axis = reaches.index(max(reaches))
    for halves in zip(np.array_split(copy, 2, axis), np.array_split(slab, 2, axis), strict=True):
        _gather(*halves, release)
