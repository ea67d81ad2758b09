"""Deciding which process holds a journal, even on disks where file locks are unreliable.

A process takes a journal by creating its next lock file, which only one process can do on any disk.
The file names the process, which touches it every few seconds. The lease has ended if the process
has released it, if the process ran on this machine and is gone, or if it has been silent for
`LEASE_S`. Where `flock` works, a lock on the file also keeps the lease of a process that is only
suspended.
"""

import functools
import logging
import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Final, NamedTuple, Self

from tensorloft._core.locks import FileLock

log = logging.getLogger("tensorloft")

LEASE_S = 60.0
_RENEWALS_PER_LEASE: Final = 20
_LOCK_OF_FORMAT_2: Final = "lock"
"""The lock file of journal format 2. It is empty, and only its `flock` counts."""


class Role(StrEnum):
    """What a journal's process is doing. The values have equal length, to overwrite in place."""

    HOLDING = "holding"
    SENDING = "sending"
    """The process has taken the journal over and is making progress, so it is worth waiting for."""
    NOBODY = "nobody "


class Holder(NamedTuple):
    role: Role
    is_certain: bool = True
    """False if the process may have died, which only waiting for the lease can show."""
    renewed_at: float = 0.0


class Lease:
    """This process's hold on a journal."""

    def __init__(self, folder: Path, number: int) -> None:
        self.folder = folder
        self._number = number
        self._path().touch(0o600, exist_ok=False)
        self._lock = FileLock.take(self._path())
        self._role: Role | None = None
        self._renewed_at = time.time()

    @classmethod
    def take(cls, folder: Path, role: Role) -> Self | None:
        """Return the lease, or None if another process has it."""
        last = _last_lock(folder)
        if _holder(last).role is not Role.NOBODY:
            return None
        try:
            lease = cls(folder, int(last.name.partition("-")[2] or 0) + 1 if last else 1)
        except FileExistsError:
            return None
        lease.show(role)
        return lease

    def show(self, role: Role) -> None:
        if role is not self._role:
            with suppress(OSError), self._path().open("rb+") as file:
                file.write(f"{role}\n{os.getpid()}\n{_machine()}".encode())
            self._role = role

    def renew(self) -> bool:
        """Keep the lease. Return False if another process has taken or removed the journal."""
        if abs(time.time() - self._renewed_at) < LEASE_S / _RENEWALS_PER_LEASE:
            return True
        self._renewed_at = time.time()
        try:
            os.utime(self._path())
            return not self._path(later=1).exists()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    def release(self) -> None:
        self.show(Role.NOBODY)
        if self._lock:
            self._lock.release()

    def _path(self, later: int = 0) -> Path:
        return self.folder / f"lock-{self._number + later:06}"


def holder_of(folder: Path) -> Holder:
    try:
        return _holder(_last_lock(folder))
    except OSError:  # It has been sent and removed.
        return Holder(Role.NOBODY)


def wait_until_certain(folders: Iterable[Path]) -> None:
    """Wait until each journal's process has renewed its lease, or the lease has ended."""
    doubts = {each: holder for each in folders if not (holder := holder_of(each)).is_certain}
    if doubts:
        log.warning("waiting up to %g s to see whether jobs still use the spool", LEASE_S)
    while doubts := {each: first for each, first in doubts.items() if holder_of(each) == first}:
        time.sleep(0.2)


def _last_lock(folder: Path) -> Path | None:
    locks = [*folder.glob(_LOCK_OF_FORMAT_2), *folder.glob("lock-" + 6 * "[0-9]")]
    return max(locks, default=None)


def _holder(path: Path | None) -> Holder:
    if path is None:
        return Holder(Role.NOBODY)
    with path.open("rb") as file:  # Opening it makes NFS fetch its time anew.
        text, renewed_at = file.read(1024), os.fstat(file.fileno()).st_mtime
    if probe := FileLock.take(path, shared=True):
        probe.release()
    if path.name == _LOCK_OF_FORMAT_2:
        return Holder(Role.NOBODY if probe else Role.HOLDING)
    try:
        word, number, machine = text.decode().split("\n")
        role, is_gone = Role(word), machine == _machine() and _has_ended(int(number))
    except (ValueError, OverflowError):  # Its process has only just created it.
        role, is_gone = Role.SENDING, False
    if role is Role.NOBODY or (probe and is_gone):
        return Holder(Role.NOBODY)
    clock = path.with_name("clock")
    clock.touch(0o600)  # The disk's own time, in case the machines' clocks differ.
    if clock.stat().st_mtime - renewed_at > LEASE_S:
        return Holder(Role.NOBODY if probe else Role.HOLDING)
    return Holder(role, is_certain=not probe, renewed_at=renewed_at)


def _machine() -> str:
    """Return a name for this host and PID namespace, in which a process id is unique."""
    return f"{socket.gethostname()} {_process_table()}"


@functools.cache
def _process_table() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="utf-8").strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _has_ended(pid: int) -> bool:
    if os.name != "posix":
        return False
    try:
        os.kill(pid, 0)
    except OSError:  # If another user has the id, it has been given out again.
        return True
    return False
