"""A journal's points: batches, appended to numbered segments and read back in that order.

A record is a length, an XXH3 checksum and a `LogRequest`. A segment goes once all of it is stored.
"""

import logging
import os
import struct
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

from xxhash import xxh3_64_intdigest

from tensorloft._core.errors import CorruptData, StorageFull
from tensorloft._core.limits import MIB
from tensorloft._transport.spool.journal import Journal
from tensorloft.proto.v1.runs_pb2 import LogRequest

log = logging.getLogger("tensorloft")

_HEADER: Final = struct.Struct("<IQ")
_SEGMENT_BYTES: Final = MIB
MOST_BYTES_IN_MEMORY = 256 * MIB
"""Of a writer's scalars, and of its media, that the spool has no room for."""


@dataclass
class _Segment:
    """Records in a file, or in memory where there is no `path`."""

    path: Path | None
    size_bytes: int = 0
    data: bytearray = field(default_factory=bytearray)

    def read(self, offset: int) -> bytes:
        end = self.size_bytes
        if self.path is None:
            return bytes(self.data[offset:end])
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(end - offset)


class Record(NamedTuple):
    """A batch, and where in its segment it ends."""

    request: LogRequest
    end: int


class PointLog:
    """One thread appends, and one other reads and acknowledges."""

    def __init__(self, journal: Journal, name: str = "points") -> None:
        self._journal = journal
        self._name = name
        paths = sorted(journal.path.glob(f"{name}-*")) if journal.path else []
        self._segments = deque(_Segment(path, path.stat().st_size) for path in paths)
        self._segment_count = len(paths)
        self._offset = 0
        """How much of the first segment is acknowledged."""
        self._has_warned = False

    @property
    def pending_bytes(self) -> int:
        return sum(each.size_bytes for each in list(self._segments)) - self._offset

    @property
    def is_on_disk(self) -> bool:
        return all(each.path for each in list(self._segments))

    def append(self, request: LogRequest) -> None:
        """Raises `StorageFull` if there is room neither in the spool nor in memory."""
        data = request.SerializeToString()
        record = _HEADER.pack(len(data), xxh3_64_intdigest(data)) + data
        last = self._segments[-1] if self._segments else None
        if last and not last.path and last.size_bytes < _SEGMENT_BYTES and self.pending_bytes:
            return self._append_in_memory(record, last, "it is full")
        try:
            if not (last and last.path and last.size_bytes < _SEGMENT_BYTES):
                last = self._new_file(len(record))
            assert last.path
            with open(last.path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(record)
        except OSError as error:
            return self._append_in_memory(record, None, error.strerror or str(error))
        last.size_bytes += len(record)
        if not self._segments or self._segments[-1] is not last:
            self._segments.append(last)
        return None

    def sync(self) -> None:
        """Make what is pending survive a power cut too."""
        for segment in list(self._segments)[-2:]:
            if segment.path:
                with suppress(OSError), segment.path.open("rb+") as file:
                    os.fsync(file.fileno())

    def read(self) -> list[Record]:
        """Return the next records that are not acknowledged, or none.

        Raises:
            CorruptData: The rest of a segment cannot be read. It is skipped.
        """
        while len(self._segments) > 1 and self._offset == self._segments[0].size_bytes:
            self._offset = 0
            if path := self._segments.popleft().path:
                with suppress(OSError):
                    path.unlink()
        if not self.pending_bytes:
            return []
        segment, records, at = self._segments[0], [], 0
        size_bytes = segment.size_bytes
        try:
            data = segment.read(self._offset)
        except OSError as error:
            self._offset = size_bytes
            raise CorruptData(f"cannot read {segment.path}: {error.strerror}") from None
        while at + _HEADER.size <= len(data):
            length, checksum = _HEADER.unpack_from(data, at)
            body = data[at + _HEADER.size : at + _HEADER.size + length]
            if len(body) < length:
                break
            at += _HEADER.size + length
            if xxh3_64_intdigest(body) == checksum:
                records.append(Record(LogRequest.FromString(body), self._offset + at))
            elif records:
                break
            else:
                self._offset += at
                raise CorruptData(f"a batch in {segment.path} fails its checksum")
        if not records:  # Its writer was killed in the middle of a record.
            self._offset = size_bytes
        return records

    def acknowledge(self, record: Record) -> None:
        self._offset = record.end

    def _new_file(self, size_bytes: int) -> _Segment:
        folder = self._journal.folder()
        # While the server keeps up, a journal stays at a segment or two and the sum is not needed.
        if self.pending_bytes >= _SEGMENT_BYTES and self._journal.spool.free_bytes() < size_bytes:
            raise OSError("it is full")
        self._segment_count += 1
        return _Segment(folder / f"{self._name}-{self._segment_count:09}")

    def _append_in_memory(self, record: bytes, last: _Segment | None, cause: str) -> None:
        spool = self._journal.spool.path
        if (
            sum(len(each.data) for each in list(self._segments)) + len(record)
            > MOST_BYTES_IN_MEMORY
        ):
            raise StorageFull(
                f"the spool {spool} takes no more ({cause}), and {MOST_BYTES_IN_MEMORY // MIB} MiB "
                "are already waiting for the server in memory"
            )
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "points wait in memory, where a crash would lose them, as the spool %s cannot be "
                "written (%s); free some space, or name another folder in TENSORLOFT_SPOOL",
                spool,
                cause,
            )
        segment = last or _Segment(None)
        segment.data += record
        segment.size_bytes += len(record)
        if last is None:
            self._segments.append(segment)
