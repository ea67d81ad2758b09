"""A board as one of Determined's tasks, and its log as that task's."""

import itertools
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

from tensorloft._core.errors import InvalidInput
from tensorloft.proto.determined.api.v1 import api_pb2 as pb
from tensorloft.proto.determined.log.v1.log_pb2 import LogLevel
from tensorloft.proto.determined.task.v1 import task_pb2
from tensorloft_server.access.handlers import timestamp
from tensorloft_server.boards.records import Board, LogLine, State
from tensorloft_server.runtime.feeds import Wait


def encode_task(board: Board) -> task_pb2.Task:
    ended_us = board.ended_us if board.state is State.TERMINATED else None
    allocation = task_pb2.Allocation(
        task_id=board.id,
        state=task_pb2.State.ValueType(board.state),
        is_ready=board.state is State.RUNNING,
        start_time=_rfc3339(board.started_us),
        end_time=_rfc3339(ended_us) if ended_us else None,
        allocation_id=_allocation_id(board),
        exit_reason=board.exit_status if ended_us else None,
    )
    return task_pb2.Task(
        task_id=board.id,
        task_type=task_pb2.TASK_TYPE_TENSORBOARD,
        allocations=[allocation],
        start_time=timestamp(board.started_us),
        end_time=timestamp(ended_us),
    )


def check_log_request(request: pb.TaskLogsRequest) -> None:
    if request.limit < 0:
        raise InvalidInput(f"limit is {request.limit}; pass a positive number, or 0 for every line")
    if request.follow and (request.limit or request.order_by == pb.ORDER_BY_DESC):
        raise InvalidInput(
            "a followed log cannot be limited or reversed; turn off `follow`, or remove the limit "
            "and the descending order"
        )
    if request.enable_regex and request.search_text:
        raise InvalidInput("logs cannot be searched by regular expression; search for plain text")


def selected_lines(
    board: Board, batches: Iterable[list[LogLine] | Wait], request: pb.TaskLogsRequest
) -> Iterator[pb.TaskLogsResponse | Wait]:
    def matching() -> Iterator[pb.TaskLogsResponse | Wait]:
        for batch in batches:
            if isinstance(batch, Wait):
                yield batch
            else:
                encoded = (_encode_line(board, line) for line in batch)
                yield from (each for each in encoded if _matches_filters(each, request))

    chosen = matching()
    if request.order_by == pb.ORDER_BY_DESC:
        chosen = reversed(list(chosen))
    return itertools.islice(chosen, request.limit or None)


def _encode_line(board: Board, line: LogLine) -> pb.TaskLogsResponse:
    from_worker = line.source == "worker"
    container = board.worker_id if from_worker else ""
    return pb.TaskLogsResponse(
        id=str(line.id),
        timestamp=timestamp(line.time_us),
        message=f"[{_rfc3339(line.time_us)}] {container[:8]:8} || {line.level}: {line.text}\n",
        level=LogLevel.Value(f"LOG_LEVEL_{line.level}"),
        task_id=board.id,
        allocation_id=_allocation_id(board),
        agent_id=board.worker_place if from_worker else None,
        container_id=container or None,
        log=f"{line.text}\n",
        source="task" if from_worker else "master",
        stdtype="stdout",
    )


def _matches_filters(line: pb.TaskLogsResponse, request: pb.TaskLogsRequest) -> bool:
    for field in (
        "allocation_id",
        "agent_id",
        "container_id",
        "rank_id",
        "level",
        "stdtype",
        "source",
    ):
        allowed = getattr(request, f"{field}s")
        if allowed and getattr(line, field) not in allowed:
            return False
    time_ns = line.timestamp.ToNanoseconds()
    before, after = request.timestamp_before, request.timestamp_after
    return (
        (
            not request.HasField("timestamp_before")
            or time_ns <= before.seconds * 10**9 + before.nanos
        )
        and time_ns > after.seconds * 10**9 + after.nanos
        and request.search_text.casefold() in line.log.casefold()
    )


def _allocation_id(board: Board) -> str:
    return f"{board.id}.1"


def _rfc3339(time_us: int) -> str:
    time = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=time_us)
    return time.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
