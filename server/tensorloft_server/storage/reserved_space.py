"""Disk space that is held back, since deleting from SQLite has to write before it frees."""

import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Final

from tensorloft._core.limits import MIB

_HELD_BYTES: Final = 16 * MIB


class ReservedSpace:
    """Holds disk space in a file with no name, which is also free when the server next starts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def adjust(self) -> None:
        """Give the space up if the disk is nearly full, or take it if there is plenty."""
        with self._lock, suppress(OSError):
            free_bytes = shutil.disk_usage(self._folder).free
            if free_bytes < _HELD_BYTES:
                self.release()
            elif free_bytes > 3 * _HELD_BYTES and not self._file and hasattr(os, "posix_fallocate"):
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                os.posix_fallocate(self._file.fileno(), 0, _HELD_BYTES)

    def release(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
