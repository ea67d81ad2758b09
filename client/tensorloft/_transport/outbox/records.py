"""The entries that carry an attempt's output and system metrics.

This data only describes a run, so it never fails the run. Records that the server refuses are
dropped with a warning.
"""

import logging
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from tensorloft._core.errors import NotFound, TensorloftError, Unavailable
from tensorloft._core.kept_output import HEAD_BYTES, TAIL_BYTES
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox.batches import grouped
from tensorloft._transport.outbox.entries import CALL_TIMEOUT_S, Entry
from tensorloft._transport.outbox.reports import REPORTS
from tensorloft._transport.recording import sampler
from tensorloft._transport.recording.taps import Tap
from tensorloft._transport.recording.transcript import Transcript
from tensorloft._transport.spool.journal import Journal
from tensorloft._transport.spool.points import Segments, decode_records, encode_record
from tensorloft.proto.v1.records_pb2 import AppendRecordRequest
from tensorloft.proto.v1.records_pb2_grpc import RecordServiceStub

log = logging.getLogger("tensorloft")

_OUTPUT: Final = "output"
_SYSTEM: Final = "system"


class Records(Entry):
    """Byte ranges of segment files, followed by the records that the spool could not hold.

    The entry grows until it is first tried.
    """

    is_incidental = True

    def __init__(self, stream: "RecordStream") -> None:
        super().__init__(stream.journal, stream.connection)
        self.stream = stream
        self.stretches: dict[Path, tuple[int, int]] = {}
        self.in_memory: deque[bytes] = deque()
        self.bytes_in_memory = 0

    @property
    def line(self) -> Hashable:
        return self.journal, self.stream.name

    @property
    def waits_for(self) -> Sequence[Hashable]:
        return self.line, (self.journal, REPORTS)

    def send(self) -> None:
        attempt, stub = self.journal.description.attempt, self.connection.stub(RecordServiceStub)
        assert attempt
        for group in grouped(self._batches()):
            request = AppendRecordRequest(
                trial_id=self.destination.trial_id, attempt_key=attempt.attempt_key
            )
            for batch in group:
                request.MergeFrom(batch)
            try:
                stub.AppendRecord(request, timeout=CALL_TIMEOUT_S)
            except TensorloftError as error:
                if isinstance(error, Unavailable) or self.connection.is_closed:
                    raise
                if not (self.stream.has_warned or isinstance(error, NotFound)):
                    self.stream.has_warned = True
                    label = self.destination.label
                    log.warning("some output or system metrics of %s are lost: %s", label, error)

    def _batches(self) -> Iterator[AppendRecordRequest]:
        for path, (start, end) in list(self.stretches.items()):
            with suppress(FileNotFoundError), path.open("rb") as file:  # The middle may be gone.
                file.seek(start)
                yield from filter(None, decode_records(file.read(end - start), AppendRecordRequest))
        yield from filter(None, decode_records(b"".join(self.in_memory), AppendRecordRequest))


class RecordStream:
    """One journal's output, or its system metrics. The server ignores repeated records."""

    def __init__(self, name: str, journal: Journal, connection: Connection) -> None:
        self.name = name
        self.journal = journal
        self.connection = connection
        self.has_warned = False
        self.segments = Segments(journal, name, obeys_limit=True)
        self._offsets: dict[Path, tuple[int, int]] = {}
        """Where in the output the lines of each segment start and end."""
        self._unsent: deque[Records] = deque()

    def leftovers(self) -> list[Records]:
        entry = Records(self)
        entry.stretches = {path: (0, path.stat().st_size) for path in self.segments.paths}
        return [entry] if entry.stretches else []

    def write(self, batch: AppendRecordRequest, start: int = 0, end: int = 0) -> list[Records]:
        """Spool a batch with the output from `start` to `end`, and return an entry if it is new."""
        while self._unsent and self._unsent[0].is_over:
            self._unsent.popleft()
        is_new = not self._unsent or self._unsent[-1].tried_at
        if is_new:
            self._unsent.append(Records(self))
        entry, record = self._unsent[-1], encode_record(batch)
        if entry.in_memory or not self._spool(entry, record, start, end):
            entry.in_memory.append(record)
            entry.bytes_in_memory += len(record)
            while entry.bytes_in_memory > 2 * TAIL_BYTES and len(entry.in_memory) > 2:
                entry.bytes_in_memory -= len(entry.in_memory[1])
                del entry.in_memory[1]
        self._discard_needless(end)
        return [entry] if is_new else []

    def _spool(self, entry: Records, record: bytes, start: int, end: int) -> bool:
        try:
            path, at = self.segments.append(record)
        except OSError:
            return False
        entry.stretches[path] = entry.stretches.get(path, (at,))[0], at + len(record)
        self._offsets[path] = self._offsets.get(path, (start,))[0], end
        return True

    def _discard_needless(self, output_end: int) -> None:
        """Remove the segments that are sent, or that hold only output the server would drop."""
        for path in self.segments.paths[:-1]:
            start, end = self._offsets.get(path, (0, 0))
            is_middle = start == end or (start >= HEAD_BYTES and end <= output_end - TAIL_BYTES)
            is_sent = all(path not in each.stretches for each in self._unsent)
            if is_sent or (is_middle and self.name == _OUTPUT):
                self.segments.discard(path)
                self._offsets.pop(path, None)
                self._unsent[-1].stretches.pop(path, None)


class Recorder:
    """Turns a writer's output and the machine's samples into entries, on the dispatcher."""

    def __init__(self, journal: Journal, connection: Connection, tap: Tap | None) -> None:
        """Without a tap it records nothing, and only sends what the journal has."""
        self._journal = journal
        self._connection = connection
        self._tap = tap
        self._transcript = tap and Transcript(tap)
        self._sampled_at = time.time()
        self._is_sampling = False
        if tap:
            tap.begin_reading()

    def begin_streams(self) -> None:
        self._output = RecordStream(_OUTPUT, self._journal, self._connection)
        self._system = RecordStream(_SYSTEM, self._journal, self._connection)

    def leftovers(self) -> list[Records]:
        return self._output.leftovers() + self._system.leftovers()

    def stop_listening(self) -> None:
        """Take nothing that is printed from now on. Any thread may call this."""
        if self._tap:
            self._tap.close()

    def take_entries(self, *, is_last: bool) -> list[Records]:
        if not (transcript := self._transcript):
            return []
        entries, start = [], transcript.end
        if parts := transcript.take(is_last=is_last):
            entries += self._output.write(AppendRecordRequest(output=parts), start, transcript.end)
        if (sample := sampler.shared.latest) and sample.wall_time > self._sampled_at:
            self._sampled_at = sample.wall_time
            entries += self._system.write(AppendRecordRequest(samples=[sample]))
        if is_last:
            self.close()
        elif not self._is_sampling:
            self._is_sampling = True
            sampler.shared.add_reader(self)
        return entries

    def close(self) -> None:
        self.stop_listening()
        self._transcript = None
        if self._is_sampling:
            sampler.shared.remove_reader(self)

    def sync(self) -> None:
        self._output.segments.sync()
