"""PyTorch's archives, which hold each storage as it is, so that a tensor can share its bytes."""

import io
import struct
import zipfile
from collections.abc import Iterator
from typing import Any, Final

_NAME_LENGTHS: Final = struct.Struct("<26xHH")


def stored_members(stream: Any) -> Iterator[tuple[str, int, int]]:
    """Yield the name, offset and size of each member that has bytes and is not compressed."""
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED and member.file_size:
                stream.seek(member.header_offset)
                lengths = _NAME_LENGTHS.unpack(stream.read(_NAME_LENGTHS.size))
                yield member.filename, stream.tell() + sum(lengths), member.file_size


class Window(io.RawIOBase):
    """A part of an open file, as a file of its own."""

    def __init__(self, stream: Any, offset: int, size_bytes: int) -> None:
        self._stream = stream
        self._offset = offset
        self._size_bytes = size_bytes
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size_bytes)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._offset + self._position)
        left = max(0, self._size_bytes - self._position)
        count: int = self._stream.readinto(memoryview(buffer)[:left])
        self._position += count
        return count
