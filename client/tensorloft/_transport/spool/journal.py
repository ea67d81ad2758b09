"""One writer's folder in the spool.

It holds `journal.json`, the lock files of its lease, segments of points, and a file for each save.
Once the lease has ended, any process may take the journal over and send it.
"""

import json
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Final, Self

from google.protobuf import json_format

from tensorloft._core.errors import CorruptData, InvalidInput
from tensorloft._core.files import sync_folder, write_private
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import JOURNAL_SUFFIX, Spool
from tensorloft._transport.spool.lease import Lease, Role
from tensorloft.proto.v1.runs_pb2 import ReportAttemptRequest

_FORMAT: Final = 3
_DESCRIPTION: Final = "journal.json"
MALFORMED: Final = InvalidInput, ValueError, TypeError, KeyError, RecursionError, json_format.Error


@dataclass
class Description:
    """The contents of `journal.json`: the journal's destination and attempt."""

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
                raise CorruptData(
                    f"{journal} is from a later release of Tensorloft; upgrade Tensorloft"
                )
            attempt = None
            if fields["attempt"] is not None:
                attempt = json_format.ParseDict(fields["attempt"], ReportAttemptRequest())
            destination = Destination(**fields["destination"])
            destination.check()
            return cls(destination, attempt, fields["owns_attempt"])
        except MALFORMED as error:
            raise CorruptData(f"{journal / _DESCRIPTION} is damaged ({error!r})") from None


class Journal:
    """One writer's folder, created on first use. Methods that write raise `OSError`."""

    def __init__(self, spool: Spool, description: Description) -> None:
        self.spool = spool
        self.description = description
        self.path: Path | None = None
        self.lease: Lease | None = None
        self.is_taken_over = False
        self._written = ""

    @classmethod
    def take_over(cls, spool: Spool, path: Path) -> Self | None:
        """Return a journal whose process has ended, or None if it is in use or gone."""
        lease = None
        try:
            if not (lease := Lease.take(path, Role.SENDING)):
                return None
            journal = cls(spool, Description.read(path))
            for unfinished in path.glob("*.part"):
                unfinished.unlink()
        except BaseException as error:
            if lease:
                lease.release()
            if isinstance(error, FileNotFoundError):
                return None
            raise
        journal.path, journal.lease, journal.is_taken_over = path, lease, True
        return journal

    def folder(self) -> Path:
        """Return the folder, with its description up to date."""
        text = self.description.to_json()
        if self.path is None:
            self.path = self._create(text)
        elif text != self._written:
            write_private(self.path / _DESCRIPTION, text, durable=True)
        self._written = text
        return self.path

    def last_write_time(self) -> float:
        assert self.path
        written = (self.path.glob(each) for each in (_DESCRIPTION, "*-?????????", "*.save"))
        return max(path.stat().st_mtime for paths in written for path in paths)

    def release(self) -> None:
        """Leave the folder for another process."""
        if self.lease:
            self.lease.release()
        self.path = self.lease = None

    def remove(self) -> None:
        if path := self.path:
            # Rename first, so that no process takes over a half-removed journal.
            with suppress(OSError):
                path = path.rename(path.with_suffix(".sent"))
            self.release()
            shutil.rmtree(path, ignore_errors=True)

    def _create(self, text: str) -> Path:
        to = self.description.destination
        keys = "-".join(dict.fromkeys(to.file_keys))
        name = f"{time.time_ns():020}-{keys}-t{to.trial_id}-{secrets.token_hex(4)}"
        scratch, lease = self.spool.path / f"{name}.new", None
        self.spool.create()
        scratch.mkdir(mode=0o700)
        try:
            lease = Lease.take(scratch, Role.HOLDING)
            assert lease
            write_private(scratch / _DESCRIPTION, text, durable=True)
            lease.folder = scratch.rename(scratch.with_suffix(JOURNAL_SUFFIX))
        except OSError:
            if lease:
                lease.release()
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        self.lease = lease
        with suppress(OSError):  # Some network disks cannot sync a folder.
            sync_folder(self.spool.path)
        return lease.folder


def destinations(spool: Spool, like: Destination | None) -> dict[Path, Destination]:
    """Return each journal's destination, oldest first. `like` filters by trial name or id."""
    found = {}
    for path in spool.journal_paths(like):
        with suppress(OSError, CorruptData):  # `tensorloft upload` reports those.
            found[path] = Description.read(path).destination
    return found


def journals_of(spool: Spool, trial: Destination) -> list[Path]:
    """Return the journals of a trial, whichever process has them."""
    return [path for path, to in destinations(spool, trial).items() if to.is_same_trial(trial)]
