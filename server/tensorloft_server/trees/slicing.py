"""Reading a selection from a tensor's pieces, in C order and in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np
import numpy.typing as npt

from tensorloft._core.limits import MIB
from tensorloft._values.blocks import View
from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft._values.manifests.sources import Box

Selection: TypeAlias = tuple[range, ...]
"""The positions to take along each axis of a grid, rising."""

_WINDOW_BYTES: Final = 4 * MIB


@dataclass(frozen=True)
class StoredPiece:
    """One box of a tensor, and how to read its bytes."""

    box: Box
    block_bytes: int
    read: Callable[[int, int], Iterator[bytes]]
    """Yields whole blocks, from the one that begins at an offset as far as a second offset."""


def selection_of(box: Box) -> Selection:
    return tuple(range(at, at + extent) for at, extent in zip(*box, strict=True))


def cut(
    pieces: Sequence[StoredPiece],
    cell_bytes: int,
    selection: Selection,
    slab_bytes: int = MESSAGE_BYTES,
) -> Iterator[View]:
    """Yield the selected cells' bytes, reading no block that holds none of them."""
    if not all(selection):
        return
    if len(pieces) == 1:
        start, strides = _layout(pieces[0].box, cell_bytes, selection)
        shape = [len(axis) for axis in selection]
        size_bytes = math.prod(shape) * cell_bytes
        if _span_bytes(shape, strides, cell_bytes) == size_bytes:
            yield from run(pieces[0].read, pieces[0].block_bytes, start, start + size_bytes)
            return
    lows = np.array([piece.box.start for piece in pieces])
    highs = lows + np.array([piece.box.shape for piece in pieces])
    window = _Window()
    for slab in slabs(selection, cell_bytes, slab_bytes):
        out = np.empty([len(axis) for axis in slab], f"V{cell_bytes}")
        near = (highs > [axis[0] for axis in slab]) & (lows <= [axis[-1] for axis in slab])
        for number in np.flatnonzero(near.all(axis=1)).tolist():
            piece = pieces[number]
            places = tuple(map(_places_within, slab, *piece.box))
            part = tuple(axis[place] for axis, place in zip(slab, places, strict=True))
            if all(part):
                _gather(out[places], piece, *_layout(piece.box, cell_bytes, part), window)
        yield out.reshape(-1).view(np.uint8).data


def run(
    read: Callable[[int, int], Iterator[bytes]], block_bytes: int, start: int, end: int
) -> Iterator[View]:
    """Yield a piece's bytes between two offsets, given what reads its whole blocks."""
    at = start - start % block_bytes
    for chunk in read(at, end):
        yield memoryview(chunk)[max(start - at, 0) : end - at]
        at += len(chunk)


def slabs(selection: Selection, cell_bytes: int, slab_bytes: int) -> Iterator[Selection]:
    """Split a selection into parts of at most `slab_bytes`, which follow each other in C order."""
    first, *inner = selection
    row_bytes = math.prod(map(len, inner)) * cell_bytes
    rows = max(1, slab_bytes // row_bytes)
    for at in range(0, len(first), rows):
        if row_bytes <= slab_bytes:
            yield first[at : at + rows], *inner
        else:
            for rest in slabs(tuple(inner), cell_bytes, slab_bytes):
                yield first[at : at + 1], *rest


def _places_within(axis: range, start: int, extent: int) -> slice:
    """Return which of the axis's positions lie in `range(start, start + extent)`."""
    first, end = (max(0, -((axis.start - edge) // axis.step)) for edge in (start, start + extent))
    return slice(first, end)


def _layout(box: Box, cell_bytes: int, selection: Selection) -> tuple[int, list[int]]:
    """Return where a selection begins among a piece's bytes, and its strides there."""
    start, strides, stride = 0, [], cell_bytes
    for axis, at, extent in reversed(list(zip(selection, *box, strict=True))):
        start += (axis.start - at) * stride
        strides.append(stride * axis.step if len(axis) > 1 else 0)
        stride *= extent
    return start, strides[::-1]


def _span_bytes(shape: Sequence[int], strides: Sequence[int], cell_bytes: int) -> int:
    return sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + cell_bytes


class _Window:
    """The blocks that were read last, which the next cells often share."""

    def __init__(self) -> None:
        self._piece: StoredPiece | None = None
        self._start = 0
        self._data = b""

    def read(self, piece: StoredPiece, start: int, end: int) -> memoryview:
        if not (
            piece is self._piece and self._start <= start < end <= self._start + len(self._data)
        ):
            self._piece, self._start = piece, start - start % piece.block_bytes
            self._data = b"".join(piece.read(self._start, end))
        return memoryview(self._data)[start - self._start : end - self._start]


def _gather(
    out: npt.NDArray[Any], piece: StoredPiece, start: int, strides: list[int], window: _Window
) -> None:
    def has_idle_block(axis: int) -> bool:
        inner_bytes = _span_bytes(out.shape[axis + 1 :], strides[axis + 1 :], out.itemsize)
        return out.shape[axis] > 1 and strides[axis] - inner_bytes >= piece.block_bytes

    span_bytes = _span_bytes(out.shape, strides, out.itemsize)
    is_sparse = any(map(has_idle_block, range(out.ndim)))
    if span_bytes <= _WINDOW_BYTES and not is_sparse:
        data = window.read(piece, start, start + span_bytes)
        out[...] = np.ndarray(out.shape, out.dtype, data, strides=strides)
        return
    rows = 1 if is_sparse or len(out) == 1 else _WINDOW_BYTES // strides[0]
    for at in range(0, len(out), max(rows, 1)):
        if rows > 1:
            _gather(out[at : at + rows], piece, start + at * strides[0], strides, window)
        else:
            _gather(out[at, ...], piece, start + at * strides[0], strides[1:], window)
