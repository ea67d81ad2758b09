"""Reading any range of a file that is laid out over a version's tensors, verified."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby, islice
from typing import Final, NamedTuple

from tensorloft._core.batches import size_batches
from tensorloft._core.errors import CorruptData, NotFound
from tensorloft._core.limits import KIB, MIB
from tensorloft._values.blocks import View
from tensorloft._values.manifests.pieces import box_of
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.weights.layouts import FileLayout, round_up
from tensorloft.proto.v1.manifest_pb2 import Piece, Tensor
from tensorloft_server.contents.pieces import Content, Unreadable
from tensorloft_server.contents.spans import FileSpan, sound_span
from tensorloft_server.contents.values import Values
from tensorloft_server.trees import slicing
from tensorloft_server.trees.outlines import REPAIR
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import StoredVersion

_STEP_BYTES: Final = 8 * MIB
_SMALL_BYTES: Final = MIB
"""Neighbours that are smaller than this are read with one request."""
_SHARE_BYTES: Final = 512 * KIB
"""Of each piece in a step of a tensor that is cut by columns. Less would read blocks in vain."""
_LARGEST_SLAB_BYTES: Final = 32 * MIB
_STEPS_AHEAD: Final = 4
_MOST_READING_AHEAD: Final = 8

Chunk = View | FileSpan
_Read = Callable[[], Iterable[Chunk]]


class _Step(NamedTuple):
    """A part of a file that can be read by itself."""

    start: int
    end: int
    read: Callable[[int, int], Iterable[Chunk]]
    """Given two offsets in the step, returns the bytes between them."""
    small: Content | None = None


class Ranges:
    """Reads files in steps. From a bucket, where each step waits, several are read at once."""

    def __init__(self, trees: Trees, values: Values) -> None:
        self._trees = trees
        self._values = values
        self._reading_ahead = threading.Semaphore(_MOST_READING_AHEAD)

    def read(self, version: StoredVersion, file: FileLayout, wanted: range) -> Iterator[Chunk]:
        """Yield the bytes at `wanted`. Raises `CorruptData` in place of a block that is damaged."""
        reads = self._reads(self._steps(version, file, wanted), wanted)
        is_remote = self._trees.loads.blob_folder is None and len(wanted) > _STEP_BYTES
        try:
            if is_remote and self._reading_ahead.acquire(blocking=False):
                try:
                    yield from _ahead(reads)
                finally:
                    self._reading_ahead.release()
            else:
                for read in reads:
                    yield from read()
        except NotFound:
            raise NotFound(f"{version.ref} has been deleted") from None
        except Unreadable as error:
            raise CorruptData(f"a file of {version.ref} is damaged: {error}. {REPAIR}") from None

    def _reads(self, steps: Iterable[_Step], wanted: range) -> Iterator[_Read]:
        def is_whole_and_small(step: _Step) -> bool:
            return bool(step.small) and wanted.start <= step.start and step.end <= wanted.stop

        needed = (
            each for each in steps if max(each.start, wanted.start) < min(each.end, wanted.stop)
        )
        for are_small, group in groupby(needed, is_whole_and_small):
            if are_small:
                small = [step.small for step in group if step.small]
                for batch in size_batches(small, [each.size_bytes for each in small], _STEP_BYTES):
                    yield partial(self._values.read, [each.id for each in batch])
                continue
            for start, end, read, _ in group:
                yield partial(read, max(wanted.start - start, 0), min(wanted.stop, end) - start)

    def _steps(self, version: StoredVersion, file: FileLayout, wanted: range) -> Iterator[_Step]:
        outline, near = self._trees.outline(version), []
        at = round_up(len(file.head), file.alignment)
        yield _Step(0, len(file.head), lambda start, end: [memoryview(file.head)[start:end]])
        yield from _zeros(len(file.head), at)
        for number, row in file.tensors:
            start, end = at, at + row.size_bytes
            at = round_up(end, file.alignment)
            if start < wanted.stop and at > wanted.start:
                near.append((outline.leaf(number).tensor, start, end))
        placed = [_placed(tensor, start, wanted) for tensor, start, _ in near]
        digests = [piece.digest for pieces in placed for piece, _ in pieces]
        found = iter(self._trees.loads.locate(version, digests))
        for (tensor, start, end), pieces in zip(near, placed, strict=True):
            contents = list(islice(found, len(pieces)))
            if any(offset is None for _, offset in pieces):
                yield from self._slabs(tensor, start, contents)
            else:
                for (_, offset), content in zip(pieces, contents, strict=True):
                    yield from self._runs(content, offset or 0)
            yield from _zeros(end, round_up(end, file.alignment))

    def _runs(self, content: Content, offset: int) -> Iterator[_Step]:
        """Yield the steps of a piece whose bytes lie together in the file, from `offset` on."""

        def read(skipped: int, start: int, end: int) -> Iterator[Chunk]:
            start, end = skipped + start, skipped + end
            if (folder := self._trees.loads.blob_folder) and not content.encoding:
                for span in sound_span(folder / content.blob_key, content, start, end):
                    yield span
                    start += len(span)
            if start < end:
                stream = partial(self._values.stream, content)
                yield from slicing.run(stream, content.block_bytes, start, end)

        small = content if content.size_bytes < _SMALL_BYTES else None
        step_bytes = max(_STEP_BYTES, content.block_bytes)
        for at in range(0, content.size_bytes, step_bytes):
            end = min(at + step_bytes, content.size_bytes)
            yield _Step(offset + at, offset + end, partial(read, at), small)

    def _slabs(self, tensor: Tensor, at: int, contents: Sequence[Content]) -> Iterator[_Step]:
        """Yield the steps of a tensor whose rows are each spread over several pieces."""
        dtype = dtype_named(tensor.dtype)
        grid, cell_bytes = dtype.grid(tensor.shape), dtype.cell_bytes
        pieces = [
            slicing.StoredPiece(box_of(piece, grid), c.block_bytes, partial(self._values.stream, c))
            for piece, c in zip(tensor.pieces, contents, strict=True)
        ]
        slab_bytes = min(max(len(pieces) * _SHARE_BYTES, _STEP_BYTES), _LARGEST_SLAB_BYTES)

        def read(slab: slicing.Selection, start: int, end: int) -> list[Chunk]:
            [data] = slicing.cut(pieces, cell_bytes, slab, slab_bytes)
            return [data[start:end]]

        for slab in slicing.slabs(tuple(map(range, grid)), cell_bytes, slab_bytes):
            start, at = at, at + math.prod(map(len, slab)) * cell_bytes
            yield _Step(start, at, partial(read, slab))


def _placed(tensor: Tensor, start: int, wanted: range) -> Sequence[tuple[Piece, int | None]]:
    """Return the pieces that are needed, in order, each with its offset in the file.

    If the tensor is not cut by rows alone, that is every piece, with no offset.
    """
    dtype = dtype_named(tensor.dtype)
    grid = dtype.grid(tensor.shape)
    boxes = [(piece, box_of(piece, grid)) for piece in tensor.pieces]
    if len(boxes) == 1:
        return [(tensor.pieces[0], start)]
    if any(box.shape[1:] != grid[1:] for _, box in boxes):
        return [(piece, None) for piece, _ in boxes]
    row_bytes = math.prod(grid[1:]) * dtype.cell_bytes
    return [
        (piece, offset)
        for piece, box in sorted(boxes, key=lambda each: each[1].start)
        if (offset := start + box.start[0] * row_bytes) < wanted.stop
        and offset + box.shape[0] * row_bytes > wanted.start
    ]


def _zeros(start: int, end: int) -> Iterator[_Step]:
    for at in range(start, end, _STEP_BYTES):
        yield _Step(at, min(at + _STEP_BYTES, end), lambda first, last: [bytes(last - first)])


def _ahead(reads: Iterable[_Read]) -> Iterator[Chunk]:
    pending: deque[Future[list[Chunk]]] = deque()
    with ThreadPoolExecutor(_STEPS_AHEAD, "reading ahead") as threads:
        for read in reads:
            pending.append(threads.submit(lambda each: list(each()), read))
            if len(pending) == _STEPS_AHEAD:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
