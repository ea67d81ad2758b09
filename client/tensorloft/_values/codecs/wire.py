"""The stored format of an encoded block. A method's number and meaning never change.

A block is a method byte, a body, and a checksum: the last four bytes of the big-endian XXH3-64 of
all before it, seeded with the size of the plain block. That size is not stored; the reader knows
it. The plain block is read as words: little-endian unsigned integers of 1, 2, 4 or 8 bytes.

    0 RAW        The plain bytes.
    1 PLANES     The word's width (1 byte), and a frame of the words' planes.
    2 FLOATS     The same for words of 2 or 4 bytes, whose top 16 bits are first reordered from
                 (sign, 8 of exponent, 7 of mantissa) to (exponent, sign, mantissa).
    3 UNCHANGED  Nothing. The block equals its base.
    4 SPARSE     The word's width, the number of steps (4 bytes, little-endian; at most half of the
                 words), and a frame of the steps, the nibbles and the large differences' planes.
    5 DENSE      The word's width, and a frame of the planes of every word's difference.

Plane N of some integers is byte N of each, and the lowest plane comes first. A frame is one
Zstandard frame that states its content's size. A difference is the word minus the base's word,
wrapping around. In planes it is zigzagged: 0, -1, 1, -2 are stored as 0, 1, 2, 3.

A step is a byte that skips so many words and, if it is below 127, then changes one. Each changed
word has a nibble, the low one of a byte first: its difference, from -8 to 7 in two's complement,
or 0 for the next of the large differences.
"""

from enum import IntEnum
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from tensorloft._core.errors import CorruptData

Buffer: TypeAlias = bytes | bytearray | memoryview | NDArray[np.uint8]
Words: TypeAlias = NDArray[Any]

WORDS: Final = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}
_CHECKSUM_BYTES: Final = 4
MAX_OVERHEAD_BYTES: Final = 1 + _CHECKSUM_BYTES
"""No encoded block is longer than its plain bytes by more than this."""


class Method(IntEnum):
    """An encoded block's first byte."""

    RAW = 0
    PLANES = 1
    FLOATS = 2
    UNCHANGED = 3
    SPARSE = 4
    DENSE = 5


_METHODS: Final = tuple(Method)


def bytes_of(buffer: Buffer) -> memoryview:
    view = memoryview(buffer)  # type: ignore[arg-type,unused-ignore]
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def damaged(reason: str) -> CorruptData:
    return CorruptData(f"an encoded block is damaged: {reason}")


def word_count(width: int, size_bytes: int) -> int:
    if width not in WORDS or size_bytes % width:
        raise damaged(f"{size_bytes} bytes are not words of {width}")
    return size_bytes // width


def method_of(encoded: Buffer) -> Method:
    if len(encoded) < MAX_OVERHEAD_BYTES:
        raise damaged("it is cut short")
    if encoded[0] >= len(_METHODS):
        raise damaged(f"its method, {encoded[0]}, is unknown to this version of Tensorloft")
    return _METHODS[encoded[0]]


def seal(method: int, body: bytes | memoryview, size_bytes: int) -> bytes:
    """Return the encoded block that holds `body` and stands for `size_bytes` plain bytes."""
    block = bytes([method]) + body
    return block + xxh3_64_digest(block, size_bytes)[-_CHECKSUM_BYTES:]


def unseal(encoded: Buffer, size_bytes: int) -> tuple[Method, memoryview]:
    """Return a block's method and body, or raise `CorruptData`."""
    view = bytes_of(encoded)
    method = method_of(view)
    block = view[:-_CHECKSUM_BYTES]
    if xxh3_64_digest(block, size_bytes)[-_CHECKSUM_BYTES:] != view[-_CHECKSUM_BYTES:]:
        raise damaged(f"its checksum is not that of a block of {size_bytes} bytes")
    return method, block[1:]
