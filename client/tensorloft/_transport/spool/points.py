"""A journal's points: batches, appended as records to numbered segment files.

A record is a length, an XXH3 checksum and a request. A segment is deleted once the server has
stored all of it.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final, TypeVar

from google.protobuf.message import Message
from xxhash import xxh3_64_intdigest

from tensorloft._core.limits import MIB
from tensorloft._transport.spool.journal import Journal

M = TypeVar("M", bound=Message)

_HEADER: Final = struct.Struct("<IQ")
SEGMENT_BYTES: Final = MIB


def encode_record(request: Message) -> bytes:
    data = request.SerializeToString()
    return _HEADER.pack(len(data), xxh3_64_intdigest(data)) + data


def decode_records(data: bytes, kind: type[M]) -> Iterator[M | None]:
    """Yield each record, or None for a damaged one. A truncated last record is skipped."""
    at = 0
    while at + _HEADER.size <= len(data):
        length, checksum = _HEADER.unpack_from(data, at)
        body = data[at + _HEADER.size : (at := at + _HEADER.size + length)]
        if len(body) == length:
            yield kind.FromString(body) if xxh3_64_intdigest(body) == checksum else None


class Segments:
    """The files of one kind of points in a journal."""

    def __init__(self, journal: Journal, name: str, obeys_limit: bool) -> None:
        self.paths = sorted(journal.path.glob(f"{name}-*")) if journal.path else []
        self._journal = journal
        self._name = name
        self._obeys_limit = obeys_limit
        self._count = len(self.paths)
        self._last_bytes = SEGMENT_BYTES
        self._unsynced: set[Path] = set()

    def append(self, record: bytes) -> tuple[Path, int]:
        """Return the file and the offset at which the record was written, or raise `OSError`."""
        if self._last_bytes >= SEGMENT_BYTES:
            self._begin_file(len(record))
        path, offset = self.paths[-1], self._last_bytes
        self._last_bytes = SEGMENT_BYTES  # Nothing may follow a record that is half written.
        with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(record)
        self._last_bytes = offset + len(record)
        self._unsynced.add(path)
        return path, offset

    def discard_before(self, path: Path) -> None:
        while self.paths[0] != path:
            self.discard(self.paths[0])

    def discard(self, path: Path) -> None:
        self.paths.remove(path)
        self._unsynced.discard(path)
        with suppress(OSError):
            path.unlink()

    def sync(self) -> None:
        """Make what has been appended survive a power cut too."""
        while self._unsynced:
            with suppress(OSError), self._unsynced.pop().open("rb+") as file:
                os.fsync(file.fileno())

    def _begin_file(self, size_bytes: int) -> None:
        folder, spool = self._journal.folder(), self._journal.spool
        # While the server keeps up, a journal stays at a segment or two and the sum is not needed.
        if len(self.paths) > 1 and (
            spool.bytes_on_disk() < size_bytes
            or (self._obeys_limit and spool.bytes_under_limit() < size_bytes)
        ):
            raise OSError("it is full")
        self._count += 1
        self.paths.append(folder / f"{self._name}-{self._count:09}")
        self._last_bytes = 0
