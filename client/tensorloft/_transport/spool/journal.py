"""One writer's folder in the spool.

It holds `journal.json`, a lock that the writer's process keeps, segments of points, and a file
for each save. Once the lock is free, any process may take the journal over and send it.
"""

import json
import os
import secrets
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Final, Self

from google.protobuf import json_format

from tensorloft._core.errors import CorruptData, InvalidInput
from tensorloft._core.files import sync_folder, write_private
from tensorloft._core.locks import FileLock
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import JOURNAL_SUFFIX, Spool
from tensorloft.proto.v1.runs_pb2 import ReportAttemptRequest

_FORMAT: Final = 2
_DESCRIPTION: Final = "journal.json"
_LOCK: Final = "lock"
_TAKEN_OVER: Final = "taken-over"
_MALFORMED: Final = InvalidInput, ValueError, TypeError, KeyError, RecursionError, json_format.Error


@dataclass
class Description:
    """What a journal says of itself."""

    destination: Destination
    attempt: ReportAttemptRequest | None = None
    owns_attempt: bool = True
    """False for a worker that writes under its parent's attempt."""

    def to_json(self) -> str:
        return json.dumps(
            {
                "format": _FORMAT,
                "destination": asdict(self.destination),
                "attempt": self.attempt and json_format.MessageToDict(self.attempt),
                "owns_attempt": self.owns_attempt,
            }
        )

    @classmethod
    def read(cls, journal: Path) -> Self:
        """Raises `FileNotFoundError` if the journal has been sent and removed."""
        try:
            fields = json.loads((journal / _DESCRIPTION).read_bytes())
            if fields["format"] > _FORMAT:
                raise CorruptData(f"{journal} is from a later release of Tensorloft; upgrade")
            attempt = None
            if fields["attempt"] is not None:
                attempt = json_format.ParseDict(fields["attempt"], ReportAttemptRequest())
            destination = Destination(**fields["destination"])
            destination.check()
            return cls(destination, attempt, fields["owns_attempt"])
        except _MALFORMED as error:
            raise CorruptData(f"{journal / _DESCRIPTION} is damaged ({error!r})") from None


class Journal:
    """The folder is made when it is first needed. Methods that write raise `OSError`."""

    def __init__(self, spool: Spool, description: Description) -> None:
        self.spool = spool
        self.description = description
        self.path: Path | None = None
        self._lock: FileLock | None = None
        self._written = ""
        self._writing = threading.RLock()

    @classmethod
    def take_over(cls, spool: Spool, path: Path) -> Self | None:
        """Return a journal whose process has ended, or None if it is in use or gone."""
        try:
            if not (lock := FileLock.take(path / _LOCK)):
                return None
        except FileNotFoundError:
            return None
        try:
            journal = cls(spool, Description.read(path))
            (path / _TAKEN_OVER).touch(0o600)
            for unfinished in path.glob("*.part"):
                unfinished.unlink()
        except BaseException as error:
            lock.release()
            if isinstance(error, FileNotFoundError):
                return None
            raise
        journal.path, journal._lock = path, lock
        return journal

    @staticmethod
    def is_being_sent(path: Path) -> bool:
        """Say whether a process other than its writer is sending the journal now."""
        try:
            if not (path / _TAKEN_OVER).exists():
                return False
            if lock := FileLock.take(path / _LOCK):
                lock.release()
            return lock is None
        except OSError:
            return False

    def show_sending(self, is_sending: bool) -> None:
        """Tell other processes whether a journal that was taken over is worth waiting for."""
        with self._writing, suppress(OSError):
            if self.path and (marker := self.path / _TAKEN_OVER).exists() != is_sending:
                marker.touch(0o600) if is_sending else marker.unlink()

    def folder(self) -> Path:
        """Return the folder, with its description up to date."""
        with self._writing:
            text = self.description.to_json()
            if self.path is None:
                self.path = self._create(text)
            elif text != self._written:
                write_private(self.path / _DESCRIPTION, text, durable=True)
            self._written = text
            return self.path

    def release(self) -> None:
        """Leave the folder for another process."""
        with self._writing:
            if self._lock and self.path:
                self.show_sending(False)
                self._lock.release()

    def remove(self) -> None:
        with self._writing:
            if self.path:
                with suppress(OSError):  # Under another name, nobody takes it over half removed.
                    self.path = self.path.rename(self.path.with_suffix(".sent"))
                self.release()
                shutil.rmtree(self.path, ignore_errors=True)
                self.path = None

    def _create(self, text: str) -> Path:
        to = self.description.destination
        name = f"{time.time_ns():020}-{to.name_key}-t{to.trial_id}-{secrets.token_hex(4)}"
        scratch = self.spool.path / f"{name}.new"
        self.spool.create()
        scratch.mkdir(mode=0o700)
        try:
            self._lock = FileLock.take(scratch / _LOCK)
            write_private(scratch / _DESCRIPTION, text, durable=True)
            if os.name == "nt" and self._lock:  # It renames no folder that has an open file.
                self._lock.release()
            path = scratch.rename(scratch.with_suffix(JOURNAL_SUFFIX))
            if os.name == "nt":
                self._lock = FileLock.take(path / _LOCK)
        except OSError:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        sync_folder(self.spool.path)
        return path


def journals_of(spool: Spool, trial: Destination) -> list[Path]:
    """Return the journals of a trial, whichever process has them."""
    found = []
    for path in spool.journal_paths(trial):
        with suppress(OSError, CorruptData):
            if Description.read(path).destination.is_same_trial(trial):
                found.append(path)
    return found
