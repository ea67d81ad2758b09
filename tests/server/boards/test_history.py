"""Logs, and the stream of changes."""

import itertools

import pytest

import tensorloft
from tensorloft.proto.v1 import access_pb2
from tensorloft.proto.v1 import tensorboards_pb2 as pb
from tensorloft.proto.v1.tensorboards_pb2_grpc import TensorboardServiceStub
from tests.server.boards.visits import QUEUED, RUNNING, STARTING, TERMINATED, log_experiment


def test_a_followed_log_has_every_line_once_and_ends_with_its_board(loft, board):
    followed = loft.boards.logs(board.id, follow=True)
    lines = [next(followed)]

    loft.boards.set_priority(board.id, 7)
    loft.boards.kill(board.id)

    lines += followed
    assert [line.text for line in lines] == [
        "launched by admin in the shared pool",
        "joining the shared worker",
        "ready",
        "admin set the priority to 7",
        "killed by admin",
    ]
    assert list(loft.boards.logs(board.id)) == lines
    assert list(loft.boards.logs(board.id, tail=2)) == lines[-2:]
    assert list(loft.boards.logs(board.id, tail=99, follow=True)) == lines
    with pytest.raises(tensorloft.InvalidInput, match="tail"):
        list(loft.boards.logs(board.id, tail=-1))


def test_a_watch_gives_the_live_boards_and_then_each_change_in_its_workspace(
    server, loft, experiment, board
):
    loft.boards.kill(loft.boards.launch([experiment.id]).id)
    changes = loft.boards.watch()
    with server.connect() as elsewhere:
        other = log_experiment(elsewhere, f"elsewhere-{board.id}", ["a"])
        elsewhere.boards.kill(elsewhere.boards.launch([other.id]).id)

    new = loft.boards.kill(loft.boards.launch([experiment.id]).id)

    assert [(each.id, each.state, each.exit_status) for each in itertools.islice(changes, 5)] == [
        (board.id, RUNNING, ""),
        (new.id, QUEUED, ""),
        (new.id, STARTING, ""),
        (new.id, RUNNING, ""),
        (new.id, TERMINATED, "killed by admin"),
    ]


def test_a_watch_resumes_from_its_cursor(loft, board):
    watch = loft._session.connection.stub(TensorboardServiceStub).WatchTensorboards
    cursor = next(watch(pb.WatchTensorboardsRequest())).cursor
    killed = loft.boards.kill(board.id)

    opening, missed = itertools.islice(watch(pb.WatchTensorboardsRequest(cursor=cursor)), 2)

    assert (opening.tensorboards, missed.tensorboards) == ([], [killed])
    with pytest.raises(tensorloft.InvalidInput):
        next(watch(pb.WatchTensorboardsRequest(cursor="nonsense")))


def test_streams_end_with_their_callers_access(loft, member, access, workspace, board):
    removed, revoked = member("viewer"), member("viewer")
    changes, lines = removed.loft.boards.watch(), revoked.loft.boards.logs(board.id, follow=True)
    next(lines)

    access.RemoveMember(access_pb2.RemoveMemberRequest(workspace=workspace, username=removed.name))
    access.RevokeToken(access_pb2.RevokeTokenRequest(token_id=revoked.token_id))
    loft.boards.kill(board.id)

    with pytest.raises(tensorloft.PermissionDenied):
        assert all(each.state == RUNNING for each in changes)
    with pytest.raises(tensorloft.Unauthenticated):
        assert all("killed" not in line.text for line in lines)
