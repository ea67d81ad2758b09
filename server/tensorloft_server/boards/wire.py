"""Records as messages."""

from collections.abc import Mapping
from typing import Final

from tensorloft.proto.determined.container.v1 import container_pb2
from tensorloft.proto.determined.task.v1 import task_pb2
from tensorloft.proto.determined.tensorboard.v1.tensorboard_pb2 import Tensorboard
from tensorloft_server.access.handlers import timestamp
from tensorloft_server.boards.records import Board, State

_CONTAINER_STATES: Final[Mapping[State, container_pb2.State.ValueType]] = {
    State.PULLING: container_pb2.STATE_PULLING,
    State.STARTING: container_pb2.STATE_STARTING,
    State.RUNNING: container_pb2.STATE_RUNNING,
    State.TERMINATING: container_pb2.STATE_RUNNING,
    State.TERMINATED: container_pb2.STATE_TERMINATED,
}


def encode_board(board: Board) -> Tensorboard:
    container = None
    if board.worker_id and board.state in _CONTAINER_STATES:
        state = _CONTAINER_STATES[board.state]
        container = container_pb2.Container(
            parent=board.worker_place, id=board.worker_id, state=state
        )
    return Tensorboard(
        id=board.id,
        description=board.description,
        state=task_pb2.State.ValueType(board.state),
        start_time=timestamp(board.started_us),
        container=container,
        experiment_ids=board.experiment_ids,
        trial_ids=board.trial_ids,
        username=board.username,
        service_address=board.service_address,
        resource_pool=board.pool,
        exit_status=board.exit_status if board.state is State.TERMINATED else "",
        job_id=board.job_id,
        display_name=board.display_name,
        user_id=board.user_id,
        workspace_id=board.workspace_id,
    )
