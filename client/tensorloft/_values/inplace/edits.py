"""A patch that has been decoded and checked against what it changes, but not yet applied."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

import numpy as np
from xxhash import xxh3_64_digest

from tensorloft._core.errors import CorruptData
from tensorloft._values.codecs import changes_of_blocks, decode_block
from tensorloft._values.tensors.memory import Bytes

_SPARSE_BYTES: Final = 16
"""With changes closer than this, a copy of the new blocks is smaller and sooner written."""

Write = Callable[[], None]
"""Sets values to what they must be, so it may be repeated."""


class Edit:
    """The writes that turn `base` into another piece. Nothing is written until they are called."""

    def __init__(self, base: Bytes) -> None:
        self.block_bytes = 0
        self.checksums = b""
        """Of the new piece's blocks."""
        self.writes: list[Write] = []
        self._base = base
        self._checked_bytes = 0

    @property
    def is_complete(self) -> bool:
        return self._checked_bytes == self._base.size

    def add(self, offset: int, block_bytes: int, blocks: Sequence[bytes], checksums: bytes) -> None:
        """Take the next blocks. If they do not give their checksums, the edit stays incomplete.

        That is also how a base is found out that something else has changed.
        """
        if offset != self._checked_bytes or self.block_bytes not in (0, block_bytes):
            return
        self.block_bytes = block_bytes
        old = self._base[offset : offset + len(blocks) * block_bytes]
        try:
            new, writes = _decoded(old, block_bytes, blocks)
        except CorruptData:
            return
        if checksums_of(new, block_bytes) == checksums:
            self._checked_bytes += old.size
            self.checksums += checksums
            self.writes += writes


def _decoded(old: Bytes, block_bytes: int, blocks: Sequence[bytes]) -> tuple[Bytes, list[Write]]:
    """Return what the blocks make of `old`, and the writes that would make `old` the same."""
    starts = range(0, old.size, block_bytes)
    if len(starts) != len(blocks):
        raise CorruptData("a patch is longer than its piece")
    new = old.copy()
    views = [new[at : at + block_bytes] for at in starts]
    found = changes_of_blocks(zip(blocks, map(len, views), strict=True))
    sparse = []
    for at, view, encoded, changes in zip(starts, views, blocks, found, strict=True):
        if changes is None:
            decode_block(encoded, view, view)
        elif len(changes.positions):
            sparse.append((at, view, changes))
    words = {changes.differences.dtype for _, _, changes in sparse}
    count = sum(len(changes.positions) for _, _, changes in sparse)
    is_sparse = all(each is not None for each in found) and count * _SPARSE_BYTES <= old.size
    if is_sparse and not count:
        return new, []
    if not is_sparse or len(words) > 1 or old.size % (word := words.pop()).itemsize:
        for _, view, changes in sparse:
            changes.apply(view)
        return new, [partial(np.copyto, old, new)]
    positions = np.concatenate([each.positions + at // word.itemsize for at, _, each in sparse])
    values = new.view(word).take(positions)
    values += np.concatenate([each.differences for _, _, each in sparse])
    new.view(word)[positions] = values
    return new, [partial(old.view(word).__setitem__, positions, values)]


def checksums_of(data: Bytes, block_bytes: int) -> bytes:
    """Return the checksum of each block, back to back."""
    view = data.data
    starts = range(0, data.size, block_bytes)
    return b"".join(xxh3_64_digest(view[at : at + block_bytes]) for at in starts)
