"""One process's share of an attempt: its points from the caller to the journal, and on."""

import time
from collections import deque
from contextlib import suppress
from typing import Final

from tensorloft._core.errors import Conflict, NotFound, StorageFull, TensorloftError, Unavailable
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox import batches
from tensorloft._transport.outbox.point_queue import CALL_TIMEOUT_S, PointQueue
from tensorloft._transport.outbox.status import Failure, Refusal, Status, explained
from tensorloft._transport.spool.journal import Journal
from tensorloft._transport.spool.saves import save_files
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

HEARTBEAT_S = 15.0
_MISSED_HEARTBEATS: Final = 4


class Mark:
    """A place among a writer's points. Its sequences are known once they are in the journal."""

    sequence: int | None = None
    media_sequence = 0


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
        # A quota refuses only media, which must then hold up neither curves nor checkpoints.
        self._scalars = PointQueue(connection, status, journal, "points")
        self._media = PointQueue(connection, status, journal, "media")
        self._takes_scalars = True
        self._is_trial_checked = not self.is_taken_over
        self._reported: pb.ReportAttemptRequest | None = None
        self._reported_at = 0.0

    @property
    def attempt(self) -> pb.ReportAttemptRequest | None:
        return self.journal.description.attempt

    @property
    def has_points(self) -> bool:
        """The journal has some that the server lacks."""
        return bool(self._scalars.points.pending_bytes or self._media.points.pending_bytes)

    @property
    def scalars_refusal(self) -> Refusal | None:
        """The refusal, unless it is of media alone."""
        return None if self._takes_scalars else self.refusal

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

    def declare(self, attempt: pb.ReportAttemptRequest) -> None:
        """Replace what the attempt says of itself. Later saves wait until the server knows."""
        self.journal.description.attempt = attempt

    def mark(self) -> Mark:
        self.inbox.append(mark := Mark())
        return mark

    def has_stored(self, mark: Mark) -> bool:
        """Say whether the server has the attempt as it began, and each scalar before the mark."""
        is_stored = mark.sequence is not None and self._scalars.has_stored(mark.sequence)
        return is_stored and self.is_reported

    def is_settled(self, mark: Mark, since: float) -> bool:
        """Say whether each point before the mark is stored, or has been refused since then."""
        refusal = self.refusal
        is_refused = bool(refusal and refusal.confirm(since))
        if not self.has_stored(mark):
            return is_refused and not self._takes_scalars
        return is_refused or (not refusal and self._media.has_stored(mark.media_sequence))

    @property
    def is_reported(self) -> bool:
        attempt, reported = self.attempt, self._reported
        return attempt is None or bool(reported and reported.begin_time == attempt.begin_time)

    @property
    def is_finished(self) -> bool:
        """Everything is stored, the attempt's end too."""
        return self._is_drained and self._due_report() is None

    @property
    def is_done(self) -> bool:
        """It is finished, or the server has refused all the rest at the last try."""
        if not self.gives_up(self.refusal):
            return self.is_finished
        has_scalars = self._takes_scalars and self._scalars.points.pending_bytes
        return not (self.inbox or self.saves or has_scalars)

    @property
    def has_work(self) -> bool:
        if self._is_resting:
            return self._takes_scalars and bool(self._scalars.points.pending_bytes)
        return bool(self.refusal) or self.has_points or self._due_report() is not None

    def pack(self) -> None:
        """Move what has been logged to the journal."""
        if self.attempt or self.journal.path:
            with suppress(OSError):  # The first points then say that the spool does not work.
                self.journal.folder()
        entries = list(self.inbox.copy())
        self._scalars.pack(e for e in entries if not isinstance(e, (Mark, pb.MediaPoint)))
        self._media.pack(each for each in entries if isinstance(each, pb.MediaPoint))
        for entry in entries:  # Only now, so that they are never in neither place.
            if isinstance(entry, Mark):
                entry.media_sequence = self._media.packed_sequence
                entry.sequence = self._scalars.packed_sequence
            self.inbox.popleft()

    def send(self, store_id: str, address: str) -> bool:
        """Make the next calls that are due. False if refused media were left to rest."""
        is_resting = self._is_resting
        try:
            if not self.destination.is_for_store(store_id, address):
                raise Conflict(f"the server at {address} now has another store")
            if report := self._due_report(at_once=bool(self.refusal) and not is_resting):
                self._find_trial()
                self._report(report)
            self._scalars.send()
        except TensorloftError as error:
            self._takes_scalars &= isinstance(error, Unavailable)
            raise
        self._takes_scalars = True
        if not is_resting:
            self._media.send()
        return not is_resting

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
        if any(each.points.pending_bytes and not each.points.is_on_disk for each in self._queues):
            cause = StorageFull(
                f"the server has not taken them, and the spool {journal.spool.path} is full"
            )
            what = f"gave up on points of {self.destination.label}"
            self._status.fail(Failure(self.destination, explained(what, cause)))
        if self.is_finished and not (journal.path and save_files(journal.path)):
            journal.remove()
        else:
            self.sync()
            journal.release()

    def sync(self) -> None:
        """Make the points that are pending survive a power cut too."""
        for queue in self._queues:
            queue.points.sync()

    @property
    def _queues(self) -> tuple[PointQueue, PointQueue]:
        return self._scalars, self._media

    @property
    def _is_resting(self) -> bool:
        """A try also makes a heartbeat, so it rests no longer than from one to the next."""
        refusal = self.refusal
        return bool(
            refusal and refusal.is_resting and time.monotonic() - refusal.tried_at < HEARTBEAT_S
        )

    @property
    def _is_drained(self) -> bool:
        pending = self.inbox or self.has_points or self.saves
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
            self._stub.ReportAttempt(request, timeout=CALL_TIMEOUT_S)
        except NotFound:  # The trial was deleted. That is news only if there is something to keep.
            if self.has_points or (self.journal.path and save_files(self.journal.path)):
                raise
        self._reported, self._reported_at = report, time.monotonic()
