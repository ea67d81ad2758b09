"""Locks on files, which end with the process that holds them."""

import os
import sys
from pathlib import Path
from typing import Final, Self

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_held: Final[set["FileLock"]] = set()


class FileLock:
    """An exclusive lock. A forked child does not keep it alive."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        _held.add(self)

    @classmethod
    def take(cls, path: Path) -> Self | None:
        """Return the lock, or None at once if someone else has it."""
        lock = cls(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            if sys.platform == "win32":
                msvcrt.locking(lock._descriptor, msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(lock._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            lock.release()
            if isinstance(error, BlockingIOError | PermissionError):
                return None
            raise
        return lock

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._descriptor)


def _release_in_child() -> None:
    for lock in list(_held):
        lock.release()  # Closing a copy of the descriptor leaves the parent's lock as it is.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
