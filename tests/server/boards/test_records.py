"""Launching and killing, and what the record says."""

import time
import uuid

import pytest

import tensorloft
from tensorloft.proto.determined.container.v1 import container_pb2
from tensorloft.proto.determined.task.v1 import task_pb2
from tensorloft.proto.determined.tensorboard.v1.tensorboard_pb2 import Tensorboard
from tensorloft.proto.v1 import tensorboards_pb2 as pb
from tensorloft.proto.v1.tensorboards_pb2_grpc import TensorboardServiceStub
from tensorloft_server.boards.records import NEXT_STATES, State
from tests.server.boards.visits import LOSS, RUNNING, TERMINATED, curve, log_experiment, visit


def test_the_record_has_determineds_names_and_numbers():
    assert Tensorboard.DESCRIPTOR.full_name == "determined.tensorboard.v1.Tensorboard"
    assert {field.number: field.name for field in Tensorboard.DESCRIPTOR.fields} == {
        1: "id",
        2: "description",
        3: "state",
        4: "start_time",
        6: "container",
        7: "experiment_ids",
        8: "trial_ids",
        10: "username",
        11: "service_address",
        12: "resource_pool",
        13: "exit_status",
        14: "job_id",
        15: "display_name",
        16: "user_id",
        17: "workspace_id",
    }
    assert all(task_pb2.State.Value(f"STATE_{state.name}") == state for state in State)


def test_every_state_has_a_way_to_the_end_and_only_waking_leads_out_of_it():
    assert all(State.TERMINATED in NEXT_STATES[state] for state in set(State) - {State.TERMINATED})
    assert NEXT_STATES[State.TERMINATED] == {State.QUEUED}


def test_a_launched_board_answers_and_every_field_of_its_record_is_true(server, member, experiment):
    owner = member("editor")
    before_ns = time.time_ns()

    board = owner.loft.boards.launch([experiment.id], [experiment.trials[0].id])

    assert curve(server, board) == LOSS
    assert owner.loft.boards.get(board.id) == board
    assert uuid.UUID(board.id) != uuid.UUID(board.job_id)
    assert (board.state, board.container.state) == (RUNNING, container_pb2.STATE_RUNNING)
    assert before_ns <= board.start_time.ToNanoseconds() <= time.time_ns()
    assert (board.experiment_ids, board.trial_ids) == ([experiment.id], [experiment.trials[0].id])
    assert (board.username, board.display_name) == (owner.name, f"Dr {owner.name}")
    assert (board.resource_pool, board.container.id) == ("shared", "shared")
    assert board.service_address == f"/proxy/{board.id}/"
    assert (board.description, board.exit_status) == ("sweep, sweep/a", "")
    assert board.user_id > 1 and board.workspace_id > 1


def test_a_killed_board_stops_answering_and_its_record_says_who_killed_it(server, loft, board):
    killed = loft.boards.kill(board.id)

    assert (killed.state, killed.exit_status) == (TERMINATED, "killed by admin")
    assert killed.container.state == container_pb2.STATE_TERMINATED
    assert visit(server, board, "data/runs").status == 404
    assert loft.boards.kill(board.id) == killed == loft.boards.get(board.id)
    with pytest.raises(tensorloft.Conflict, match="killed by admin"):
        loft.boards.set_priority(board.id, 1)
    with pytest.raises(tensorloft.Conflict, match="killed by admin"):
        loft.boards.wait(board.id)


def test_only_the_owner_or_an_admin_manages_a_board(member, experiment):
    owner, editor, admin, outsider = map(member, ("editor", "editor", "admin", None))
    board, other = (owner.loft.boards.launch([experiment.id]) for _ in range(2))
    link = owner.loft.boards.share(board.id)

    for user, error in (editor, tensorloft.PermissionDenied), (outsider, tensorloft.NotFound):
        boards = user.loft.boards
        for act, *arguments in (
            (boards.kill,),
            (boards.set_priority, 1),
            (boards.share,),
            (boards.shares,),
            (boards.unshare, link.id),
        ):
            with pytest.raises(error):
                act(board.id, *arguments)

    assert editor.loft.boards.get(board.id).state == RUNNING
    assert owner.loft.boards.kill(board.id).exit_status == f"killed by {owner.name}"
    assert admin.loft.boards.kill(other.id).exit_status == f"killed by {admin.name}"


def test_a_viewer_sees_boards_and_launches_none(server, member, experiment, board):
    viewer = member("viewer")

    assert visit(server, board, "data/runs", token=viewer.token).json() == ["a", "b"]
    with pytest.raises(tensorloft.PermissionDenied, match="editor"):
        viewer.loft.boards.launch([experiment.id])


def test_another_workspaces_runs_cannot_be_put_on_a_board(server, member, experiment):
    with server.connect() as admin_of_both:
        for client in admin_of_both, member(None).loft:
            with pytest.raises(tensorloft.NotFound):
                client.boards.launch([experiment.id])
            with pytest.raises(tensorloft.NotFound):
                client.boards.launch(trial_ids=[experiment.trials[0].id])


def test_a_retried_launch_makes_one_board(loft, experiment):
    stub = loft._session.connection.stub(TensorboardServiceStub)
    request = pb.LaunchTensorboardRequest(
        experiment_ids=[experiment.id], request_id=uuid.uuid4().hex, wait=True
    )

    first, again = stub.LaunchTensorboard(request), stub.LaunchTensorboard(request)

    assert loft.boards.list() == [first.tensorboard] == [again.tensorboard]
    request.description = "another"
    with pytest.raises(tensorloft.InvalidInput, match="a different board"):
        stub.LaunchTensorboard(request)


def test_a_bad_launch_names_its_cause_and_leaves_no_record(loft, experiment):
    invalid, process = tensorloft.InvalidInput, {"pool": "process"}
    for options, error, words in (
        ({"experiment_ids": []}, invalid, "something to show"),
        ({"experiment_ids": ["sweep"]}, invalid, "integers"),
        ({"experiment_ids": [2**40]}, invalid, "size"),
        ({"experiment_ids": [2**31 - 1]}, tensorloft.NotFound, "2147483647"),
        ({"trial_ids": [-1]}, tensorloft.NotFound, "-1"),
        ({"trial_ids": range(1, 1001)}, tensorloft.LimitExceeded, "1,000"),
        ({"pool": "gpu"}, invalid, "shared or process"),
        ({"pool": "kubernetes"}, invalid, "shared or process"),
        ({"idle_timeout_s": -1}, invalid, "idle timeout"),
        ({"idle_timeout_s": float("nan")}, invalid, "idle timeout"),
        ({"idle_timeout_s": "5m"}, invalid, "type"),
        ({"priority": 0}, invalid, "priority"),
        ({"description": "a\0b"}, invalid, "control character"),
        ({"description": "x" * 513}, tensorloft.LimitExceeded, "512"),
        ({"tensorboard_args": ["--window_title=x"]}, invalid, "process pool"),
        ({**process, "tensorboard_args": ["--logdir", "logs"]}, invalid, "not allowed"),
        ({**process, "tensorboard_args": ["--window_title"]}, invalid, "needs a value"),
        ({**process, "tensorboard_args": "--samples_per_plugin=9"}, invalid, "scalars=5000"),
    ):
        with pytest.raises(error, match=words):
            loft.boards.launch(**{"experiment_ids": [experiment.id], **options})

    assert loft.boards.list() == []


def test_an_id_is_found_however_it_was_pasted_and_a_wrong_one_is_not(loft, board):
    assert loft.boards.get(f" {board.id.upper()}\r\n") == board
    for wrong in "", "nonsense", "\0", "\ud800", str(uuid.uuid4()):
        with pytest.raises(tensorloft.NotFound, match="not found"):
            loft.boards.get(wrong)


def test_long_names_give_a_description_that_fits(loft):
    experiment = log_experiment(loft, "\N{GRINNING FACE}" * 128, trials=["a"])

    assert loft.boards.launch([experiment.id]).description.endswith("\N{GRINNING FACE}...")


def test_a_shared_board_ends_for_idleness_only_when_asked_to(server, loft, experiment, board):
    brief = loft.boards.launch([experiment.id], idle_timeout_s=0.05, wait=False)

    *_, ended = loft.boards.watch(brief.id)

    assert ended.exit_status == "idle: no request for 0.05 s"
    assert loft.boards._details(board.id).config.idle_timeout_s == 0
    assert curve(server, board) == LOSS


def test_requests_keep_a_board_from_idling(server, loft, experiment):
    board = loft.boards.launch([experiment.id], idle_timeout_s=2)
    clock = loft.boards.launch([experiment.id], idle_timeout_s=3)

    while loft.boards.get(clock.id).state == RUNNING:
        assert curve(server, board) == LOSS
