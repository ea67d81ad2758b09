"""The entries that report on an attempt: its start, its heartbeats, and how it ended."""

import time
from collections.abc import Hashable, Sequence
from typing import Final

from tensorloft._transport.outbox.entries import CALL_TIMEOUT_S, Entry
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

HEARTBEAT_S = 15.0
REPORTS: Final = "reports"
_MISSED_HEARTBEATS: Final = 4


class Report(Entry):
    """Sends the attempt's newest declaration. Every later entry of its journal waits for it."""

    is_incidental = True

    @property
    def line(self) -> Hashable:
        return self.journal, REPORTS

    @property
    def waits_for(self) -> Sequence[Hashable]:
        return [self.line]

    def send(self) -> None:
        description, stub = self.journal.description, self.connection.stub(RunServiceStub)
        assert description.attempt
        to = self.destination
        if not to.trial_id:
            opened = stub.OpenTrial(to.open_request()).trial
            to.workspace_identity = self.connection.identity
            to.bind(opened)
        else:  # Points and saves name their attempt, so only a report could reach another trial.
            asked = pb.GetTrialRequest(trial_id=to.trial_id)
            to.check_bound(stub.GetTrial(asked, timeout=CALL_TIMEOUT_S).trial)
        request = pb.ReportAttemptRequest()
        request.CopyFrom(description.attempt)
        request.trial_id = self.destination.trial_id
        request.timeout_s = _MISSED_HEARTBEATS * HEARTBEAT_S
        request.send_time = 0 if self.journal.is_taken_over else time.time()
        if not self.comes_last:  # The final state is reported only after all the attempt's data.
            is_dead = self.journal.is_taken_over and description.owns_attempt
            request.state = pb.ATTEMPT_STATE_CRASHED if is_dead else pb.ATTEMPT_STATE_RUNNING
            request.end_time = request.end_time if is_dead else 0
            request.ClearField("cause")
        stub.ReportAttempt(request, timeout=CALL_TIMEOUT_S)


class LastReport(Report):
    """Reports how the attempt ended.

    It overtakes blocked entries, because otherwise the attempt would appear to have crashed.
    """

    comes_last = asks_for_retry = True
