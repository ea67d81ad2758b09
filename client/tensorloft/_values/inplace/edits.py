"""A patch that has been decoded and checked against what it changes, but not yet applied."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Final

import numpy as np
from xxhash import xxh3_64_digest

from tensorloft._core.errors import CorruptData
from tensorloft._values.blocks import CHECKSUM_BYTES
from tensorloft._values.codecs import changes_of, decode_block
from tensorloft._values.tensors.memory import Bytes

_BYTES_PER_SPARSE_CHANGE: Final = 16
"""With changes closer than this, a copy of the new block is smaller and sooner written."""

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
        end = min(offset + len(blocks) * block_bytes, self._base.size)
        try:
            self.writes += self._decoded(self._base[offset:end], blocks, checksums)
        except CorruptData:
            self.writes = []
            return
        self._checked_bytes = end
        self.checksums += checksums

    def _decoded(self, base: Bytes, blocks: Sequence[bytes], checksums: bytes) -> Iterator[Write]:
        scratch = np.empty(min(self.block_bytes, base.size), np.uint8)
        sparse = defaultdict(list)
        for number, encoded in enumerate(blocks):
            at = number * self.block_bytes
            old = base[at : at + self.block_bytes]
            changes = changes_of(encoded, old.size)
            if changes is None or len(changes.positions) * _BYTES_PER_SPARSE_CHANGE > old.size:
                new = np.empty_like(old)
                decode_block(encoded, new, old)
                yield partial(np.copyto, old, new)
            elif len(changes.positions):
                new = scratch[: old.size]
                new[:] = old
                words = new.view(changes.differences.dtype)
                values = words.take(changes.positions) + changes.differences
                words[changes.positions] = values
                sparse[words.dtype].append((changes.positions + at // words.itemsize, values))
            else:
                new = old
            if not checksums.startswith(xxh3_64_digest(new.data), number * CHECKSUM_BYTES):
                raise CorruptData("a patched block fails its checksum")
        for word, found in sparse.items():
            words = base[: base.size - base.size % word.itemsize].view(word)
            yield partial(words.__setitem__, *map(np.concatenate, zip(*found, strict=True)))


def checksums_of(data: Bytes, block_bytes: int) -> bytes:
    """Return the checksum of each block, back to back."""
    view = data.data
    starts = range(0, data.size, block_bytes)
    return b"".join(xxh3_64_digest(view[at : at + block_bytes]) for at in starts)
