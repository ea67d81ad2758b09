"""The entries that carry points: numbered batches, into a journal and from there to the server."""

import logging
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorloft._core.errors import CorruptData, InvalidInput, StorageFull, TensorloftError
from tensorloft._core.limits import MIB
from tensorloft._transport.connection import Connection, new_request_id
from tensorloft._transport.outbox import batches
from tensorloft._transport.outbox.entries import CALL_TIMEOUT_S, Entry
from tensorloft._transport.outbox.failures import Failure, Failures, explained
from tensorloft._transport.outbox.reports import REPORTS
from tensorloft._transport.spool.journal import Journal
from tensorloft._transport.spool.points import (
    SEGMENT_BYTES,
    Segments,
    decode_records,
    encode_record,
)
from tensorloft.proto.v1.runs_pb2 import LogRequest
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

log = logging.getLogger("tensorloft")

MOST_BYTES_IN_MEMORY = 256 * MIB
"""The memory limit for each kind of a writer's points that the spool has no space for."""


class Points(Entry):
    """A run of consecutive batches of points, in one segment file or in memory.

    The entry grows until it is first tried. From then on every try sends the same batches, because
    an earlier try may have been stored.
    """

    def __init__(self, stream: "Stream", path: Path | None, start: int = 0, end: int = 0) -> None:
        super().__init__(stream.journal, stream.connection, path)
        self.stream = stream
        self.start, self.end = start, end
        self.data = bytearray()

    @property
    def line(self) -> Hashable:
        return self.journal, self.stream.kind

    @property
    def waits_for(self) -> Sequence[Hashable]:
        return self.line, (self.journal, REPORTS)

    def send(self) -> list[TensorloftError]:
        """Send the batches, and return an error for each loss of points."""
        try:
            records = list(decode_records(self._read(), LogRequest))
        except FileNotFoundError:
            return [CorruptData(f"points were lost: {self.path} has been removed")]
        requests = [each for each in records if each is not None]
        damage = CorruptData(f"points were lost: a batch in {self.path} fails its checksum")
        losses: list[TensorloftError] = [damage] * (len(requests) < len(records))
        # The answer to a dead process's first batch says how many more are stored already.
        first = requests[:1] if self.journal.is_taken_over else []
        for group in first, *batches.grouped(requests[len(first) :]):
            self._send_group(group, losses)
        return losses

    def _read(self) -> bytes:
        if not self.path:
            return bytes(self.data)
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.end - self.start)

    def _send_group(self, group: Sequence[LogRequest], losses: list[TensorloftError]) -> None:
        """Send batches in one request. If it is rejected, bisect to find the part at fault."""
        stream, parts = self.stream, []
        for batch in group:
            is_begun = batch.sequence - batches.part_count(batch) < stream.stored_sequence
            parts += batches.split(batch) if is_begun else [batch]
        if not (parts := [each for each in parts if each.sequence > stream.stored_sequence]):
            return
        request = batches.merge(parts)
        request.trial_id = self.destination.trial_id
        try:
            response = self.connection.stub(RunServiceStub).Log(request, timeout=CALL_TIMEOUT_S)
        except InvalidInput as error:
            if self.connection.is_closed:
                raise
            if len(parts := parts if len(parts) > 1 else batches.split(request)) > 1:
                self._send_group(parts[: len(parts) // 2], losses)
                self._send_group(parts[len(parts) // 2 :], losses)
            else:
                losses.append(stream.loss(request, error))
        else:
            stream.stored_sequence = max(stream.stored_sequence, response.sequence)
            for warning in response.warnings:
                log.warning("%s", warning)
        stream.stored_sequence = max(stream.stored_sequence, request.sequence)


class Stream:
    """One kind of points in one journal. The server stores them in order, exactly once."""

    def __init__(self, kind: batches.Kind, journal: Journal, connection: Connection) -> None:
        self.kind = kind
        self.journal = journal
        self.connection = connection
        self.segments = Segments(journal, kind.name, obeys_limit=kind is not batches.SCALARS)
        self.stored_sequence = 0
        """Only the worker that sends the entries uses this."""
        self._sequence = 0
        self._begin_time = time.time()
        self._id = f"{time.time_ns():020}-{new_request_id()}"  # An attempt's writers sort by it.
        self._growing: Points | None = None
        self._in_memory: deque[Points] = deque()
        self._has_warned = False

    def leftovers(self) -> list[Points]:
        return [Points(self, path, end=path.stat().st_size) for path in self.segments.paths]

    def seal(self) -> None:
        """Put later points in a new entry."""
        self._growing = None

    def write(self, items: list[Any], failures: Failures) -> Iterator[Points]:
        """Pack items into the journal, and yield each new entry that this creates."""
        attempt = self.journal.description.attempt
        for batch in self.kind.pack(items):
            batch.writer_id, batch.begin_time = self._id, self._begin_time
            batch.attempt_key = attempt.attempt_key if attempt else ""
            batch.sequence = self._sequence + batches.part_count(batch)
            earlier = self._growing
            try:
                self._growing = self._append(encode_record(batch))
            except StorageFull as error:
                failures.add(Failure(self.journal.description.destination, self.loss(batch, error)))
                continue
            self._sequence = batch.sequence
            if self._growing is not earlier:
                yield self._growing

    def loss(self, batch: LogRequest, cause: TensorloftError) -> TensorloftError:
        count, label = batches.point_count(batch), self.journal.description.destination.label
        return explained(f"gave up on {count:,} point{'s' * (count != 1)} of {label}", cause)

    def _append(self, record: bytes) -> Points:
        last = self._growing if self._growing and not self._growing.tried_at else None
        if last and not last.path and len(last.data) < SEGMENT_BYTES:
            return self._hold(record, last, "it is full")
        try:
            path, offset = self.segments.append(record)
        except OSError as error:
            return self._hold(record, Points(self, None), error.strerror or str(error))
        entry = last if last and last.path == path else Points(self, path, offset)
        entry.end = offset + len(record)
        return entry

    def _hold(self, record: bytes, entry: Points, cause: str) -> Points:
        """Keep a record in memory because the spool cannot hold it, or raise `StorageFull`."""
        spool, held = self.journal.spool.path, self._in_memory
        while held and held[0].is_over:
            held.popleft()
        if sum(len(each.data) for each in held) + len(record) > MOST_BYTES_IN_MEMORY:
            raise StorageFull(
                f"the spool {spool} cannot hold more points ({cause}), and "
                f"{MOST_BYTES_IN_MEMORY // MIB} MiB are already waiting for the server in memory"
            )
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "points are held in memory, where a crash would lose them, because the spool %s "
                "cannot be written (%s); free some disk space, or set TENSORLOFT_SPOOL to another "
                "folder",
                spool,
                cause,
            )
        if not entry.data:
            held.append(entry)
        entry.data += record
        return entry
