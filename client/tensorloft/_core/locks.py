"""Locks on files, which end with the process that holds them."""

import os
import sys
from pathlib import Path
from typing import Final, Self

if sys.platform != "win32":
    import fcntl

_held: Final[set["FileLock"]] = set()


class FileLock:
    """An `flock`, where the disk has those. A forked child does not keep it alive.

    Being refused one proves that another process has it. Being given one proves nothing, since some
    cluster disks lock on one node only, and some have no locks.
    """

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        _held.add(self)

    @classmethod
    def take(cls, path: Path, *, shared: bool = False) -> Self | None:
        """Return the lock, or None at once if someone else has it."""
        if sys.platform == "win32":
            return cls(None)
        lock = cls(descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            lock.release()
            return None
        except OSError:
            lock.release()  # The disk has no locks.
        return lock

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            if self._descriptor is not None:
                os.close(self._descriptor)


def _release_in_child() -> None:
    for lock in list(_held):
        lock.release()  # Closing a copy of the descriptor leaves the parent's lock as it is.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
