"""A pack as the parts in which a lane writes it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Final

from tensorloft._core.limits import KIB, MIB
from tensorloft._transport.digests import Piece
from tensorloft._values.blocks import View, block_bytes_for, blocks_match
from tensorloft._values.chunks import other_digest
from tensorloft._values.tensors.memory import ALIGNMENT, aligned

_LEAST_PART_BYTES: Final = 8 * MIB
_MOST_PARTS: Final = 10_000
_BUFFER_BYTES: Final = 128 * KIB

_Span = tuple[Piece, int, memoryview]
"""Whole blocks of a piece, after their offset in it."""


@dataclass(frozen=True)
class Part:
    """A range of a pack, whose bytes can be read again and again."""

    number: int
    offset: int
    size_bytes: int
    spans: Callable[[], Iterable[_Span]]

    def chunks(self, *, checked: bool = False) -> Iterator[View]:
        """Yield the bytes, with small pieces joined.

        With `checked`, each is compared with its checksums once the caller has used it, and
        `InvalidInput` says that it has changed since it was hashed.
        """
        buffer, done = bytearray(), 0
        for piece, start, span in self.spans():
            if not start and (padding := -done % ALIGNMENT):
                buffer += bytes(padding)
                done += padding
            if len(buffer) + len(span) > _BUFFER_BYTES and buffer:
                yield bytes(buffer)
                buffer.clear()
            if len(span) > _BUFFER_BYTES:
                yield span
            else:
                buffer += span
            done += len(span)
            block_bytes = block_bytes_for(piece.size_bytes)
            if checked and not blocks_match(span, block_bytes, piece.checksums, start):
                raise other_digest(piece.digest)
        if buffer:
            yield bytes(buffer)


class Layout:
    """Pieces one after another in a blob. One that `is_large` is alone, and is cut into parts."""

    def __init__(self, pieces: Sequence[Piece], *, is_large: bool) -> None:
        self.pieces = pieces
        self.size_bytes = sum(aligned(each.size_bytes) for each in pieces[:-1])
        self.size_bytes += pieces[-1].size_bytes
        self.part_bytes = _LEAST_PART_BYTES if is_large else self.size_bytes
        while self.part_bytes * _MOST_PARTS < self.size_bytes:
            self.part_bytes *= 2
        self.part_count = -(-self.size_bytes // self.part_bytes)

    def parts(self) -> Iterator[Part]:
        """Yield the parts in order. Each of several holds its bytes, if those are not views."""
        if self.part_count == 1:
            yield Part(0, 0, self.size_bytes, self._spans)
            return
        spans, count = self._spans(), self.part_bytes // _step_bytes(self.pieces[0])
        for number, offset in enumerate(range(0, self.size_bytes, self.part_bytes)):
            size_bytes = min(self.part_bytes, self.size_bytes - offset)
            yield Part(number, offset, size_bytes, partial(iter, list(islice(spans, count))))

    def _spans(self) -> Iterator[_Span]:
        for piece in self.pieces:
            for start, span in piece.spans(_step_bytes(piece)):
                yield piece, start, span


def _step_bytes(piece: Piece) -> int:
    return max(block_bytes_for(piece.size_bytes), MIB)
