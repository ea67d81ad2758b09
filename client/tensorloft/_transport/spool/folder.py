"""The spool as a whole: where it is, how large it may grow, and which journals it has."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from blake3 import blake3

from tensorloft._core.files import write_private
from tensorloft._core.limits import MIB
from tensorloft._core.locks import FileLock
from tensorloft._transport.spool.destination import Destination

JOURNAL_SUFFIX: Final = ".journal"
_DISK_RESERVE_BYTES: Final = 256 * MIB


@dataclass(frozen=True)
class Spool:
    """A spool folder and its size limit.

    Many processes, on many machines, may share a spool. Each writes only its own journals.
    """

    path: Path
    most_bytes: int

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def journal_paths(self, of: Destination | None = None) -> list[Path]:
        """Return this user's journals, oldest first; with `of`, those that may be that trial's."""
        return _own_files(self.path, JOURNAL_SUFFIX, of)

    @property
    def receipts(self) -> Path:
        return self.path / f"sent-{_user_id()}"

    def receipt_paths(self, of: Destination) -> list[Path]:
        return _own_files(self.receipts, ".json", of)

    def bytes_under_limit(self) -> int:
        """Return how many more bytes the size limit allows. The result may be negative."""
        return self.most_bytes - sum(map(size_of_journal, self.journal_paths()))

    def bytes_on_disk(self) -> int:
        """Return how many more bytes the disk can spare. The result may be negative."""
        return shutil.disk_usage(self.path).free - _DISK_RESERVE_BYTES

    @contextmanager
    def reserving(self) -> Iterator[None]:
        """Stop this user's other processes from claiming the same space, where file locks work."""
        self.create()
        while not (lock := FileLock.take(self.path / f"reserve-{_user_id()}.lock")):
            time.sleep(0.01)
        try:
            yield
        finally:
            lock.release()

    def known_store(self, address: str) -> str:
        """Return the id of the store that last answered at the address, or ""."""
        try:
            return self._store_file(address).read_text(encoding="utf-8")
        except (OSError, ValueError):
            return ""

    def remember_store(self, address: str, store_id: str) -> None:
        if self.known_store(address) != store_id:
            with suppress(OSError):
                write_private(self._store_file(address), store_id)

    def _store_file(self, address: str) -> Path:
        return self.path / f"server-{_user_id()}-{blake3(address.encode()).hexdigest(8)}"


def size_of_journal(path: Path) -> int:
    size_bytes = 0
    with suppress(OSError):  # Its owner may be removing it.
        for entry in list(os.scandir(path)):
            with suppress(OSError):
                size_bytes += entry.stat().st_size
    return size_bytes


def _own_files(folder: Path, suffix: str, of: Destination | None) -> list[Path]:
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(suffix))
    except OSError:
        return []
    if of:
        marks = {*of.file_keys, f"t{of.trial_id or None}"}
        names = [name for name in names if not marks.isdisjoint(name.split("-"))]
    return [folder / name for name in names if _is_ours(folder / name)]


def _user_id() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


def _is_ours(path: Path) -> bool:
    """Say whether this user owns `path`, so that no user's data is sent with another's token."""
    try:
        return path.lstat().st_uid == _user_id()
    except OSError:
        return False
