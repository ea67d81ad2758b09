"""What holds for another tracker's run: it is refused, or each of its parts is sent once."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorloft import InvalidInput
from tensorloft._api.trackers.copying import Copy
from tensorloft._api.trackers.tracked_runs import Remarks, TrackedRun
from tensorloft.proto.v1 import runs_pb2 as pb


class _Recorder:
    """Stands for the server, and keeps only a writer's place and a count."""

    def __init__(self) -> None:
        self.last = pb.LogResponse()
        self.point_count = 0

    def stub(self, kind: object) -> "_Recorder":
        return self

    def AppendRecord(self, request: object) -> None:
        pass

    def OpenTrial(self, request: pb.OpenTrialRequest) -> pb.OpenTrialResponse:
        return pb.OpenTrialResponse()

    def ReportAttempt(self, request: pb.ReportAttemptRequest) -> None:
        pass

    def Log(self, request: pb.LogRequest) -> pb.LogResponse:
        if request.sequence > self.last.sequence:
            self.last = pb.LogResponse(sequence=request.sequence, cursor=request.cursor)
            self.point_count += len(request.media) + sum(len(e.steps) for e in request.scalars)
        return self.last


def check_run(open_run: Callable[[Remarks], TrackedRun]) -> None:
    server: Any = _Recorder()
    counts = set()
    with suppress(InvalidInput, OSError):
        for _ in range(2):
            copy = Copy(server, open_run(remarks := Remarks(lambda text: None)), remarks)
            copy.run.read_facts()
            copy.open_trial("experiment")
            copy.send(lambda: False)
            counts.add(server.point_count)
    assert len(counts) <= 1
