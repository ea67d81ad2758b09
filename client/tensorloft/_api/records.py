"""Reading what an attempt printed, and its system metrics."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from tensorloft._api.launch import Launch
from tensorloft._api.logged_values import as_step
from tensorloft._api.run_records import Attempt, decode_attempt
from tensorloft._core.errors import InvalidInput
from tensorloft._transport.paging import items
from tensorloft.proto.v1 import records_pb2 as pb
from tensorloft.proto.v1.records_pb2_grpc import RecordServiceStub
from tensorloft.proto.v1.runs_pb2 import ListAttemptsRequest

_POLL_S: Final = 0.5


@dataclass(frozen=True, eq=False)
class SystemCurve:
    """One system metric over time, as arrays of equal length."""

    wall_times: NDArray[np.float64]
    """Seconds since the epoch."""
    values: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.values)


def find_attempt(launch: Launch, attempt_id: int | None) -> Attempt | None:
    request = _output_request(launch, attempt_id, 1)
    shown_id = _stub(launch).ReadOutput(request).attempt_id
    listing = ListAttemptsRequest(trial_id=request.trial_id)
    every = items(launch.session.runs.ListAttempts, listing, "attempts")
    return next((decode_attempt(each) for each in every if each.id == shown_id), None)


def output(launch: Launch, attempt: Attempt | int | None, tail: int | None) -> str:
    request = _output_request(launch, attempt, tail)
    found: pb.ReadOutputResponse = _stub(launch).ReadOutput(request)
    return _last_lines(found.text + found.unfinished, tail)


def follow_output(launch: Launch, attempt: Attempt | int | None, tail: int | None) -> Iterator[str]:
    request = _output_request(launch, attempt, tail)
    while True:
        found = _stub(launch).ReadOutput(request)
        text = found.text if found.running else found.text + found.unfinished
        if text := _last_lines(text, tail):
            yield text
        if found.attempt_id and not found.running:
            return
        request.attempt_id, request.offset = found.attempt_id, found.next_offset
        request.last_lines, tail = 0, None
        time.sleep(_POLL_S)


def system_metrics(launch: Launch, attempt: Attempt | int | None) -> dict[str, SystemCurve]:
    launch.settle()
    request = pb.ReadSystemMetricsRequest(trial_id=launch.trial_id(), attempt_id=_id_of(attempt))
    curves = _stub(launch).ReadSystemMetrics(request).curves
    return {
        name: SystemCurve(np.array(curves[name].wall_times), np.array(curves[name].values))
        for name in sorted(curves)
    }


def _output_request(
    launch: Launch, attempt: Attempt | int | None, tail: int | None
) -> pb.ReadOutputRequest:
    if tail is not None and as_step(tail, "tail") < 0:
        raise InvalidInput(f"tail is {tail}; pass a number of lines, or None for all")
    launch.settle()
    return pb.ReadOutputRequest(
        trial_id=launch.trial_id(),
        attempt_id=_id_of(attempt),
        last_lines=min(int(tail or 0), 2**31 - 1),
    )


def _last_lines(text: str, count: int | None) -> str:
    if not count:
        return text if count is None else ""
    return "\n".join(text.split("\n")[-int(count) - text.endswith("\n") :])


def _id_of(attempt: Attempt | int | None) -> int:
    return attempt.id if isinstance(attempt, Attempt) else as_step(attempt or 0, "attempt")


def _stub(launch: Launch) -> RecordServiceStub:
    return launch.session.connection.stub(RecordServiceStub)
