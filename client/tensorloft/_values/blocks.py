"""How a piece's bytes are named and checked."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Final, TypeAlias

from blake3 import blake3
from xxhash import xxh3_64, xxh3_64_digest

from tensorloft._core.limits import KIB, MIB

View: TypeAlias = bytes | memoryview

DIGEST_BYTES: Final = 32
CHECKSUM_BYTES: Final = 8
DIGESTS_PER_CALL: Final = 30_000
PACK_BYTES: Final = 64 * MIB
"""Pieces are packed together up to this. A larger one has a blob to itself."""
_MIN_BLOCK_BYTES: Final = 256 * KIB
_MAX_BLOCKS: Final = 1 << 16


def block_bytes_for(size_bytes: int) -> int:
    """Return the block size of a new piece. It doubles so that the checksums stay small."""
    block_bytes = _MIN_BLOCK_BYTES
    while block_bytes * _MAX_BLOCKS < size_bytes:
        block_bytes *= 2
    return block_bytes


def pack_block_sizes(sizes: Sequence[int]) -> bytes:
    """Return the sizes of a piece's encoded blocks as they are stored and sent."""
    return struct.pack(f"<{len(sizes)}I", *sizes)


def block_offsets(block_sizes: bytes) -> list[int]:
    """Return where each encoded block begins, and then where the last ends."""
    return [0, *accumulate(struct.unpack(f"<{len(block_sizes) // 4}I", block_sizes))]


def blocks_match(data: memoryview, block_bytes: int, checksums: bytes, offset: int = 0) -> bool:
    """Check `data`, which is whole blocks of a piece from `offset` on, or runs to its end."""
    if len(data) <= block_bytes:
        found = xxh3_64_digest(data)
    else:
        starts = range(0, len(data), block_bytes)
        found = b"".join([xxh3_64_digest(data[at : at + block_bytes]) for at in starts])
    return checksums.startswith(found, offset // block_bytes * CHECKSUM_BYTES)


class PieceHasher:
    """Computes a piece's digest and its blocks' checksums from chunks of any size."""

    def __init__(self, block_bytes: int) -> None:
        self.size_bytes = 0
        self._block_bytes = block_bytes
        self._whole = blake3()
        self._block = xxh3_64()
        self._finished_blocks: list[bytes] = []

    def update(self, data: View) -> None:
        self._whole.update(data)
        rest = memoryview(data)
        while rest:
            room = self._block_bytes - self.size_bytes % self._block_bytes
            part, rest = rest[:room], rest[room:]
            self._block.update(part)
            self.size_bytes += len(part)
            if len(part) == room:
                self._finished_blocks.append(self._block.digest())
                self._block.reset()

    def digest(self) -> bytes:
        return self._whole.digest()

    def checksums(self) -> bytes:
        last = self._block.digest() if self.size_bytes % self._block_bytes else b""
        return b"".join(self._finished_blocks) + last
