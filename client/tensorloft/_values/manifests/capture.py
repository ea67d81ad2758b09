"""The parts of a tree's tensors as byte sources: views of them, or one copy in one buffer."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np
import numpy.typing as npt

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._values.manifests.sources import ByteSource, MemorySource
from tensorloft._values.tensors.buffers import Buffer, BufferPool
from tensorloft._values.tensors.devices import HostCopy, JaxCells, TorchCells, copy_from_torch
from tensorloft._values.tensors.host import Cells
from tensorloft._values.tensors.memory import Bytes, aligned

_SLAB_BYTES: Final = 4 * MIB
_THREADED_BYTES: Final = MIB  # Threads that copy less would mostly wait for each other.
_JOB_BYTES: Final = 16 * MIB
_MAX_THREADS: Final = 8

_Copy: TypeAlias = tuple[npt.NDArray[Any], npt.NDArray[Any]]
"""A target and what it is filled from."""


def make_sources(
    parts: Sequence[Cells], capture: bool, pool: BufferPool | None
) -> tuple[list[ByteSource], Callable[[], None] | None]:
    """Return a source for each part and, if they use a buffer, the function that releases it.

    Parts on an accelerator are always copied. With `capture`, so are those that their owner could
    still change.
    """
    copied = (np.ndarray, TorchCells) if capture else TorchCells
    size_bytes = sum([aligned(part.nbytes) for part in parts if isinstance(part, copied)])
    if not size_bytes:
        return [_view(part) for part in parts], None
    buffer = pool.take(size_bytes) if pool else Buffer(size_bytes)
    lease = _Lease(buffer, pool)
    sources: list[ByteSource] = []
    from_torch: list[tuple[TorchCells, Bytes]] = []
    large: list[_Copy] = []
    memory, start = buffer.data, 0
    for part in parts:
        if not isinstance(part, copied):
            sources.append(_view(part))
            continue
        size_bytes = part.nbytes
        if isinstance(part, TorchCells):
            from_torch.append((part, memory[start : start + size_bytes]))
        else:
            target = np.ndarray(part.shape, _native(part), memory, start)
            if size_bytes < _THREADED_BYTES:
                target[...] = part
            else:
                large += _jobs(target, part)
        sources.append(_BufferSource(lease, start, size_bytes))
        start += aligned(size_bytes)
    if from_torch:  # Pinning pays only for memory that is used again.
        copy_from_torch(from_torch, buffer if pool else None)
    _copy_in_threads(large)
    return sources, lease.release


def _jobs(target: npt.NDArray[Any], cells: npt.NDArray[Any]) -> list[_Copy]:
    rows = max(1, _JOB_BYTES * len(cells) // cells.nbytes)
    return [(target[at : at + rows], cells[at : at + rows]) for at in range(0, len(cells), rows)]


def _copy_in_threads(copies: list[_Copy]) -> None:
    """One core cannot fill the memory's bandwidth, and the caller's are idle meanwhile."""
    if not copies:
        return
    remaining = deque(copies)

    def work() -> None:
        with suppress(IndexError):
            while True:
                np.copyto(*remaining.popleft())

    size_bytes = sum(target.nbytes for target, _ in copies)
    helpers = min(_MAX_THREADS, os.cpu_count() or 1, size_bytes // _JOB_BYTES) - 1
    with ThreadPoolExecutor(_MAX_THREADS, "tensorloft-copy") as executor:
        futures = []
        with suppress(RuntimeError):  # No thread starts while Python exits.
            for _ in range(helpers):
                futures.append(executor.submit(work))
        work()
    for future in futures:
        future.result()


class _Lease:
    """One tree's use of a buffer, after which its sources refuse to be read."""

    def __init__(self, buffer: Buffer, pool: BufferPool | None) -> None:
        self._held = [buffer]  # Popping is atomic, so two releases give it back once.
        self._pool = pool

    def view(self, start: int, size_bytes: int) -> memoryview:
        for buffer in self._held:
            if buffer.pid == os.getpid():
                return buffer.data[start : start + size_bytes].data
        raise InvalidInput(
            "the copy of this tree was released, or belongs to the process that this one was "
            "forked from; save the tree again"
        )

    def release(self) -> None:
        with suppress(IndexError):
            buffer = self._held.pop()
            if self._pool:
                self._pool.give_back(buffer)


@dataclass(slots=True)
class _BufferSource:
    """A `ByteSource` that was copied into a buffer."""

    lease: _Lease
    start: int
    size_bytes: int

    def chunks(self) -> Iterator[memoryview]:
        yield self.lease.view(self.start, self.size_bytes)


def _view(part: Any) -> ByteSource:
    if isinstance(part, JaxCells):
        part = part.on_host()
    elif isinstance(part, HostCopy):
        part = part.array
    if part.flags.c_contiguous and part.dtype.isnative:
        return MemorySource(part.ravel().view(np.uint8))
    return _StridedSource(np.atleast_1d(part))


def _native(cells: npt.NDArray[Any]) -> np.dtype[Any]:
    return cells.dtype if cells.dtype.isnative else cells.dtype.newbyteorder()


@dataclass(frozen=True, slots=True)
class _StridedSource:
    """An array in another layout, put in order a slab at a time so that memory does not double."""

    cells: npt.NDArray[Any]

    @property
    def size_bytes(self) -> int:
        return self.cells.nbytes

    def chunks(self) -> Iterator[memoryview]:
        rows = _SLAB_BYTES // self.cells[0].nbytes
        if rows:
            for start in range(0, len(self.cells), rows):
                slab = self.cells[start : start + rows].astype(_native(self.cells), order="C")
                yield slab.ravel().view(np.uint8).data
        else:
            for row in self.cells:
                yield from _StridedSource(row).chunks()
