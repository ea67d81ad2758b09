"""One process's share of an attempt: its points from the caller to the journal, and on."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from tensorloft._core.errors import (
    CorruptData,
    InvalidInput,
    NotFound,
    StorageFull,
    TensorloftError,
)
from tensorloft._transport.connection import Connection, new_request_id
from tensorloft._transport.outbox import batches
from tensorloft._transport.outbox.status import Failure, Refusal, Status, explained
from tensorloft._transport.spool.journal import Journal
from tensorloft._transport.spool.points import PointLog, Record
from tensorloft._transport.spool.saves import save_files
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

log = logging.getLogger("tensorloft")

HEARTBEAT_S = 15.0
_MISSED_HEARTBEATS: Final = 4
_CALL_TIMEOUT_S: Final = 30.0


class Mark:
    """A place among a writer's points. Its sequence is known once they are in the journal."""

    sequence: int | None = None


class Writer:
    """The caller only appends to `inbox`. One thread calls `pack`, and another `send`."""

    def __init__(
        self, connection: Connection, status: Status, journal: Journal, wait_s: float
    ) -> None:
        self.journal = journal
        self.destination = journal.description.destination
        self.connection = connection
        self.wait_s = wait_s
        self.inbox: deque[batches.Entry | Mark] = deque()
        self.points = PointLog(journal)
        self.is_open = True
        """False once the caller should begin another: after its end, or in a forked child."""
        self.is_taken_over = journal.path is not None
        self.is_ending = self.is_taken_over
        """Nothing more will be added."""
        self.refusal: Refusal | None = None
        """Why the server takes no more of its points, or not even its reports."""
        self.closed_at: float | None = None
        """What the server refuses after this is left in the spool for another process."""
        self.saves: set[object] = set()
        """Those of its saves that are pending."""
        self._status = status
        self._stub = connection.stub(RunServiceStub)
        self._begin_time = time.time()
        self._id = f"{time.time_ns():020}-{new_request_id()}"  # An attempt's writers sort by it.
        self._packed_sequence = self._stored_sequence = 0
        self._in_flight: list[Record] = []
        self._is_trial_checked = not self.is_taken_over
        self._reported: pb.ReportAttemptRequest | None = None
        self._reported_at = 0.0

    @property
    def attempt(self) -> pb.ReportAttemptRequest | None:
        return self.journal.description.attempt

    def gives_up(self, refusal: Refusal | None) -> bool:
        """Say whether what the refusal holds up has had its last try."""
        return bool(refusal and self.closed_at is not None and refusal.confirm(self.closed_at))

    def end(self, failed: bool) -> None:
        if self.is_ending:
            return
        if self.attempt and self.journal.description.owns_attempt:
            ended = pb.ReportAttemptRequest()  # A copy, since other threads may be reading it.
            ended.CopyFrom(self.attempt)
            ended.state = pb.ATTEMPT_STATE_FAILED if failed else pb.ATTEMPT_STATE_FINISHED
            ended.end_time = time.time()
            self.journal.description.attempt = ended
        self.is_open, self.is_ending = False, True

    def mark(self) -> Mark:
        self.inbox.append(mark := Mark())
        return mark

    def has_stored(self, mark: Mark) -> bool:
        """Say whether the server has the attempt as it began, and every point before the mark."""
        if mark.sequence is None:
            return False
        is_behind = self.is_taken_over or self._stored_sequence < mark.sequence
        if is_behind and self.points.pending_bytes:
            return False
        return self.is_reported

    @property
    def is_reported(self) -> bool:
        return self.attempt is None or self._reported is not None

    @property
    def is_finished(self) -> bool:
        """Everything is stored, the attempt's end too."""
        return self._is_drained and self._due_report() is None

    @property
    def has_work(self) -> bool:
        if self.refusal and self.refusal.is_resting:  # Each try is a heartbeat too.
            return time.monotonic() - self.refusal.tried_at >= HEARTBEAT_S
        return bool(self.refusal or self.points.pending_bytes) or self._due_report() is not None

    def pack(self) -> None:
        """Move what has been logged to the journal."""
        if self.attempt or self.journal.path:
            with suppress(OSError):  # The first points then say that the spool does not work.
                self.journal.folder()
        entries = list(self.inbox.copy())
        for batch in batches.pack(each for each in entries if not isinstance(each, Mark)):
            batch.writer_id, batch.begin_time = self._id, self._begin_time
            batch.attempt_key = self.attempt.attempt_key if self.attempt else ""
            batch.sequence = self._packed_sequence + batches.part_count(batch)
            try:
                self.points.append(batch)
                self._packed_sequence = batch.sequence
            except StorageFull as error:
                self._lose(batches.point_count(batch), error)
        for entry in entries:  # Only now, so that they are never in neither place.
            if isinstance(entry, Mark):
                entry.sequence = self._packed_sequence
            self.inbox.popleft()

    def send(self) -> None:
        """Make the next calls that are due. Raises what keeps the server from taking any."""
        if (report := self._due_report(at_once=bool(self.refusal))) is not None:
            self._find_trial()
            self._report(report)
        try:
            # After a failure the very same batch is repeated, since it may have been stored.
            self._in_flight = self._in_flight or self._next_records()
        except CorruptData as error:
            self._status.fail(Failure(self.destination, explained("points were lost", error)))
        if self._in_flight:
            self._send_batches([record.request for record in self._in_flight])
            self.points.acknowledge(self._in_flight[-1])
            self._in_flight = []

    def report_end(self) -> None:
        """Tell how the attempt ended though its points are refused, or it would seem to crash."""
        if self.attempt and self._reported and self.journal.description.owns_attempt:
            with suppress(TensorloftError):  # The journal has it too.
                self._report(self.attempt)

    def leave(self) -> None:
        """Remove the journal if the server has all of it, and else leave it to another process."""
        journal = self.journal
        if self.refusal:
            self.refusal.is_final = True
        if self.points.pending_bytes and not self.points.is_on_disk:
            cause = StorageFull(
                f"the server has not taken them, and the spool {journal.spool.path} is full"
            )
            what = f"gave up on points of {self.destination.label}"
            self._status.fail(Failure(self.destination, explained(what, cause)))
        if self.is_finished and not (journal.path and save_files(journal.path)):
            journal.remove()
        else:
            self.points.sync()
            journal.release()

    @property
    def _is_drained(self) -> bool:
        pending = self.inbox or self.points.pending_bytes or self.saves
        return self.is_ending and not pending

    def _due_report(self, *, at_once: bool = False) -> pb.ReportAttemptRequest | None:
        if self.attempt is None:
            return None
        report = pb.ReportAttemptRequest()
        report.CopyFrom(self.attempt)
        report.timeout_s = _MISSED_HEARTBEATS * HEARTBEAT_S
        owns = self.journal.description.owns_attempt
        if self._reported is None or not self._is_drained:  # Its end comes after all its data.
            report.ClearField("end_time")
            report.state = pb.ATTEMPT_STATE_RUNNING
            if self.is_taken_over and owns:
                report.state, report.end_time = pb.ATTEMPT_STATE_CRASHED, self.attempt.end_time
        if self._reported is not None and not owns:
            return None
        is_beat_due = at_once or time.monotonic() - self._reported_at >= HEARTBEAT_S
        is_running = report.state == pb.ATTEMPT_STATE_RUNNING
        return report if report != self._reported or (is_running and is_beat_due) else None

    def _find_trial(self) -> None:
        to = self.destination
        if not to.trial_id:
            to.bind(self._stub.OpenTrial(to.open_request()).trial)
            with suppress(OSError):
                self.journal.folder()
        elif not self._is_trial_checked:
            found = self._stub.GetTrial(pb.GetTrialRequest(trial_id=to.trial_id)).trial
            if found.create_time.ToMicroseconds() != to.trial_created_us:
                raise NotFound(f"{to.label} is no longer in the store")
        self._is_trial_checked = True

    def _report(self, report: pb.ReportAttemptRequest) -> None:
        request = pb.ReportAttemptRequest(trial_id=self.destination.trial_id)
        request.MergeFrom(report)
        request.send_time = 0 if self.is_taken_over else time.time()
        try:
            self._stub.ReportAttempt(request, timeout=_CALL_TIMEOUT_S)
        except NotFound:  # The trial was deleted. That is news only if there is something to keep.
            if self.points.pending_bytes or (self.journal.path and save_files(self.journal.path)):
                raise
        self._reported, self._reported_at = report, time.monotonic()

    def _next_records(self) -> list[Record]:
        records = self.points.read()
        if self.is_taken_over and not self._stored_sequence:
            return records[:1]  # The answer says how many more are stored already.
        chosen: list[Record] = []
        size_bytes = 0
        for record in records:
            size_bytes += record.request.ByteSize()
            if chosen and size_bytes > batches.BATCH_BYTES:
                break
            chosen.append(record)
        return chosen

    def _send_batches(self, group: Sequence[pb.LogRequest]) -> None:
        """Send them as one or, if that is refused, in halves, down to the part that is at fault."""
        parts = []
        for batch in group:
            is_begun = batch.sequence - batches.part_count(batch) < self._stored_sequence
            parts += batches.split(batch) if is_begun else [batch]
        if not (parts := [each for each in parts if each.sequence > self._stored_sequence]):
            return
        request = batches.merge(parts)
        request.trial_id = self.destination.trial_id
        try:
            response = self._stub.Log(request, timeout=_CALL_TIMEOUT_S)
        except InvalidInput as error:
            if len(parts := parts if len(parts) > 1 else batches.split(request)) > 1:
                self._send_batches(parts[: len(parts) // 2])
                self._send_batches(parts[len(parts) // 2 :])
            else:
                self._lose(batches.point_count(request), error)
        else:
            self._stored_sequence = max(self._stored_sequence, response.sequence)
            for warning in response.warnings:
                log.warning("%s", warning)
        self._stored_sequence = max(self._stored_sequence, request.sequence)

    def _lose(self, count: int, error: TensorloftError) -> None:
        what = f"gave up on {count:,} point{'s' * (count != 1)} of {self.destination.label}"
        self._status.fail(Failure(self.destination, explained(what, error)))
