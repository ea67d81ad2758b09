"""The records of a `.wandb` file, which has LevelDB's log framing after a header of its own."""

import struct
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, Final

from tensorloft._core.errors import InvalidInput

HEADER: Final = b":W&B\xe1\xbe\x00"
BLOCK_BYTES: Final = 32_768
FRAGMENT: Final = struct.Struct("<IHB")
"""A checksum of the type and the data, the data's length, and the type."""
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4


def read_records(
    file: BinaryIO, start: int, stop: int, damaged: Callable[[int], object]
) -> Iterator[tuple[int, bytes]]:
    """Yield each whole record between two offsets, with the offset at which it ends.

    Args:
        start: 0, or the end of a record.
        damaged: Called with the offset of bytes that are passed over. Those after the last whole
            record are not reported, since the rest of them may not have been written yet.

    Raises:
        InvalidInput: The file is of another kind, or of a newer version.
    """
    file.seek(0)
    if not HEADER.startswith(header := file.read(len(HEADER))):
        raise InvalidInput(f"it is not a W&B log of version 0: it begins with {header!r}")
    parts: list[bytes] = []
    used, is_damaged = max(start, len(HEADER)), False
    for end, kind, data in _fragments(file, used, stop):
        if kind in (WHOLE, FIRST):
            is_damaged |= bool(parts)
            parts = [data]
        elif kind in (MIDDLE, LAST) and parts:
            parts.append(data)
        else:
            parts, is_damaged = [], True
        if parts and kind in (WHOLE, LAST):
            if is_damaged:
                damaged(used)
            yield end, b"".join(parts)
            parts, used, is_damaged = [], end, False


def _fragments(file: BinaryIO, start: int, stop: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield each fragment's end, type and data. One that fails its checksum has the type 0."""
    while start < stop:
        file.seek(start)
        size_bytes = min(BLOCK_BYTES - start % BLOCK_BYTES, stop - start)
        block, at = file.read(size_bytes), 0
        while at + FRAGMENT.size <= len(block):
            checksum, length, kind = FRAGMENT.unpack_from(block, at)
            checked = block[at + FRAGMENT.size - 1 : (at := at + FRAGMENT.size + length)]
            is_sound = at <= len(block) and zlib.crc32(checked) == checksum
            yield start + at, kind if is_sound else 0, checked[1:]
        start += size_bytes
