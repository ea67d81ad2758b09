"""Bulk bytes in and out of protobuf messages without protobuf's copies.

Every message that carries bulk bytes has them in field 1. A message with only that field is a tag,
a length and the bytes, so the wire stays ordinary protobuf.
"""

from collections.abc import Iterable, Iterator
from typing import Final

import numpy as np

from tensorloft._core.limits import MIB
from tensorloft._values.blocks import View

MESSAGE_BYTES: Final = MIB

# glibc hands a freed block back to the system, to be faulted in again for the next message, unless
# it has seen a larger one freed. See M_MMAP_THRESHOLD in mallopt(3).
np.empty(8 * MESSAGE_BYTES, np.uint8)


def field_prefix(size_bytes: int, field_number: int = 1) -> bytes:
    """Return the tag and the length that precede the bytes of a field numbered below 16."""
    prefix = bytearray([field_number << 3 | 2])
    while size_bytes >= 0x80:
        prefix.append(size_bytes & 0x7F | 0x80)
        size_bytes >>= 7
    prefix.append(size_bytes)
    return bytes(prefix)


def framed(chunks: Iterable[View]) -> Iterator[bytes]:
    """Yield serialised messages that have the bytes in field 1, `MESSAGE_BYTES` to each."""
    parts: list[View] = []
    room = MESSAGE_BYTES
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest) >= room:
            yield b"".join([field_prefix(MESSAGE_BYTES), *parts, rest[:room]])
            parts, rest, room = [], rest[room:], MESSAGE_BYTES
        if rest:
            parts.append(rest)
            room -= len(rest)
    if parts:
        yield b"".join([field_prefix(MESSAGE_BYTES - room), *parts])


def unframed(message: bytes) -> memoryview | None:
    """Return a view of field 1, or None if the message has anything else and must be parsed."""
    for prefix_bytes in range(2, min(len(message), 7)):
        if message.startswith(field_prefix(len(message) - prefix_bytes)):
            return memoryview(message)[prefix_bytes:]
    return None


def copy_bytes(into: memoryview, data: View) -> None:
    """Copy through NumPy, which lets other threads run while fresh pages are faulted in."""
    np.frombuffer(into, np.uint8)[:] = np.frombuffer(data, np.uint8)
