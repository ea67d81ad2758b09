"""One process's part of an attempt: the items that the caller adds, and their entries."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox import batches, reports
from tensorloft._transport.outbox.causes import present_cause
from tensorloft._transport.outbox.entries import Entry
from tensorloft._transport.outbox.failures import Failures
from tensorloft._transport.outbox.points import Stream
from tensorloft._transport.outbox.records import Recorder
from tensorloft._transport.outbox.reports import LastReport, Report
from tensorloft._transport.outbox.saves import SaveEntry
from tensorloft._transport.recording.taps import Tap
from tensorloft._transport.spool.journal import Journal
from tensorloft.proto.v1 import runs_pb2 as pb

_RECENT_LOGS: Final = 16
_RECENT_SAVES: Final = 4


@dataclass(frozen=True)
class Patience:
    """How long to wait for a server that is unreachable."""

    wait_s: float
    checkpoint_wait_s: float
    """The wait that applies when giving up could lose a checkpoint."""


@dataclass(frozen=True)
class Ending:
    """The last item of an inbox."""

    state: pb.AttemptState.ValueType
    time: float
    cause: pb.Cause | None = None


class Writer:
    """Takes items from the caller's threads, and turns them into entries for the dispatcher.

    Callers append to `inbox` without a lock, so a signal handler may interrupt them anywhere. An
    item is a declaration, points of one of `batches.KINDS`, a `SaveEntry` or an `Ending`. The
    dispatcher calls `take_entries`, and is the only thread that sets `is_complete` and the
    attributes after it.
    """

    def __init__(
        self, connection: Connection, journal: Journal, patience: Patience, tap: Tap | None = None
    ) -> None:
        self.journal = journal
        self.destination = journal.description.destination
        self.connection = connection
        self.patience = patience
        self.inbox: deque[Any] = deque()
        self.is_open = not journal.is_taken_over
        """False once the caller must open a new writer: after `end`, or in a forked child."""
        self.is_ending = journal.is_taken_over
        self.failed_at: float | None = None
        self.is_complete = False
        """Whether all the writer's entries have been added to its queue."""
        self.closed_at: float | None = None
        """Entries that the server refuses after this time are left in the spool for another
        process.
        """
        self.declaration: Report | None = None
        """The entry of its newest declaration."""
        self.recorder = Recorder(journal, connection, tap)
        self.begin_streams()
        self._reported_at = time.monotonic()
        self._last_save_ns = 0
        self._recent_logs: deque[batches.Scalars] = deque(maxlen=_RECENT_LOGS)
        self._to_score: deque[SaveEntry] = deque(maxlen=_RECENT_SAVES)
        if journal.description.attempt and self.is_open:
            self.declare(journal.description.attempt)

    def declare(self, attempt: pb.ReportAttemptRequest) -> None:
        """Replace the attempt's declaration. Later entries wait until the server has it."""
        self.inbox.append(attempt)

    def end(self, failed: bool, error: str = "") -> None:
        if failed and not self.failed_at:  # It may be ending already, and have been interrupted.
            self.failed_at = time.monotonic()
        if not self.is_ending:
            self.is_open, self.is_ending = False, True
            self.recorder.stop_listening()
            state = pb.ATTEMPT_STATE_FAILED if failed else pb.ATTEMPT_STATE_FINISHED
            ended_at, cause = time.time(), None
            try:
                cause = present_cause(error) if failed else None
            finally:  # A second signal may come while the traceback's sources are read.
                self.inbox.append(Ending(state, ended_at, cause))

    def begin_streams(self) -> None:
        self.streams = [Stream(kind, self.journal, self.connection) for kind in batches.KINDS]
        self.recorder.begin_streams()

    def take_entries(self, failures: Failures, *, is_reporting: bool) -> list[Entry]:
        """Empty the inbox into the journal. Unless `is_reporting`, add a heartbeat that is due."""
        items: dict[type, list[Any]] = defaultdict(list)
        for _ in range(len(self.inbox)):
            item = self.inbox.popleft()
            items[type(item)].append(item)
        description, entries = self.journal.description, list[Entry]()
        owns_attempt = description.attempt and description.owns_attempt
        is_beat_due = time.monotonic() - self._reported_at >= reports.HEARTBEAT_S
        if declarations := items[pb.ReportAttemptRequest]:
            description.attempt = declarations[-1]
            for stream in self.streams:
                stream.seal()
        if declarations or (owns_attempt and is_beat_due and not (is_reporting or self.is_ending)):
            entries.append(report := Report(self.journal, self.connection))
            self.declaration = report if declarations else self.declaration
            self._reported_at = time.monotonic()
        for stream in self.streams:
            if points := [item for kind in stream.kind.types for item in items[kind]]:
                entries += stream.write(points, failures)
        self._take_saves(items[SaveEntry], items[tuple])
        entries += items[SaveEntry]
        entries += self.recorder.take_entries(is_last=bool(items[Ending]))
        for ending in items[Ending]:
            entries += self.complete(ending)
        if description.attempt or self.journal.path:
            with suppress(OSError):  # The first points will report that the spool does not work.
                self.journal.folder()
        return entries

    def complete(self, ending: Ending) -> list[Entry]:
        """Record how the attempt ended, unless that is known, and return the entry that says so."""
        self.is_complete, description = True, self.journal.description
        if not (description.attempt and description.owns_attempt):
            return []
        if description.attempt.state == pb.ATTEMPT_STATE_RUNNING:
            ended = pb.ReportAttemptRequest()  # A copy, since other threads may be reading it.
            ended.CopyFrom(description.attempt)
            ended.state, ended.end_time = ending.state, ending.time
            if ending.cause:
                ended.cause.CopyFrom(ending.cause)
            description.attempt = ended
        return [LastReport(self.journal, self.connection)]

    def sync(self) -> None:
        """Make the points that are pending survive a power cut too."""
        for stream in self.streams:
            stream.segments.sync()
        self.recorder.sync()

    def _take_saves(self, saves: Sequence[SaveEntry], logs: Sequence[batches.Scalars]) -> None:
        """Name new saves, and note the scores that are logged shortly before or after them."""
        for save in self._to_score:
            _look_for_score(save, logs)
        for save in saves:
            self._last_save_ns = max(time.time_ns(), self._last_save_ns + 1)
            save.name = f"{self._last_save_ns:020}"
            if save.header.version.retention.keep_best:
                _look_for_score(save, [*self._recent_logs, *logs])
                self._to_score.append(save)
        self._recent_logs.extend(logs[-_RECENT_LOGS:])


def _look_for_score(save: SaveEntry, logs: Sequence[batches.Scalars]) -> None:
    if not save.is_over:
        new = save.header.version
        if (score := batches.last_value(logs, new.retention.metric.tag, new.step)) is not None:
            save.note_score(score)
