"""Writing a file so that the disk works meanwhile, and the fsync at its end is short."""

import ctypes
import os
import sys
from functools import cache
from typing import Final

_WRITEBACK_BYTES: Final = 4 << 20
_WHOLE: Final = ctypes.c_int64(0)
_SYNC_FILE_RANGE_WRITE: Final = 2
_FALLOC_FL_KEEP_SIZE: Final = 1


class FileWriter:
    """Writes at a descriptor's position, and keeps the disk busy."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unsent_bytes = 0

    def reserve(self, offset: int, size_bytes: int) -> None:
        """Allocate a range in one step, if the file system can. The file's size stays as it is."""
        if sys.platform == "linux" and size_bytes >= _WRITEBACK_BYTES:
            span = ctypes.c_int64(offset), ctypes.c_int64(size_bytes)
            _libc().fallocate(self._descriptor, _FALLOC_FL_KEEP_SIZE, *span)

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        self._unsent_bytes += len(data)
        if self._unsent_bytes >= _WRITEBACK_BYTES and sys.platform == "linux":
            # The disk starts now and not at the fsync, which still reports any failure.
            _libc().sync_file_range(self._descriptor, _WHOLE, _WHOLE, _SYNC_FILE_RANGE_WRITE)
            self._unsent_bytes = 0


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
