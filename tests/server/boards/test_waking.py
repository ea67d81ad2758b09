"""Boards that ended from idleness, and boards whose experiments are gone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorloft.proto.v1 import access_pb2
from tests.server.boards.visits import (
    QUEUED,
    RUNNING,
    TERMINATED,
    log_experiment,
    request,
    visit,
    wait_for_state,
)

IDLE_S = 1


def asleep(loft, experiment, **options):
    board = loft.boards.launch([experiment.id], idle_timeout_s=IDLE_S, **options)
    url = loft.boards.share(board.id).url
    return wait_for_state(loft, board, TERMINATED), url


@pytest.mark.parametrize("pool", ["shared", "process"])
def test_many_visitors_of_a_link_wake_its_board_once(loft, experiment, pool):
    board, url = asleep(loft, experiment, pool=pool)
    changes = loft.boards.watch()

    with ThreadPoolExecutor(6) as visitors:
        replies = list(visitors.map(request, [f"{url}data/runs"] * 6))

    assert [reply.json() for reply in replies] == [["a", "b"]] * 6
    assert [each.id for each in loft.boards.list()] == [board.id]
    woken = next(changes)
    assert (woken.id, woken.state, woken.exit_status) == (board.id, QUEUED, "")
    assert sum("woken by share link" in line.text for line in loft.boards.logs(board.id)) == 1
    assert wait_for_state(loft, board, TERMINATED).exit_status == board.exit_status


def test_a_colleague_wakes_a_board_but_only_while_its_owner_could_launch_it(
    server, loft, experiment, member, access, workspace
):
    owner, other = member("editor"), member("viewer")
    board, url = asleep(owner.loft, experiment)

    def give(role):
        access.SetMember(
            access_pb2.SetMemberRequest(workspace=workspace, username=owner.name, role=role)
        )

    give("ROLE_VIEWER")
    assert "may no longer launch" in request(url).text
    assert loft.boards.get(board.id).state == TERMINATED
    give("ROLE_EDITOR")
    assert visit(server, board, token=other.token).status == 200


def test_a_revoked_link_wakes_nothing_and_a_kill_is_for_good(server, loft, experiment):
    board, url = asleep(loft, experiment)
    revoked = loft.boards.share(board.id)
    loft.boards.unshare(board.id, revoked.id)

    assert request(revoked.url).status == 401
    board = loft.boards.kill(board.id)
    assert "killed by admin" in visit(server, board).text

    assert (request(url).status, visit(server, board).status) == (410, 410)
    assert loft.boards.get(board.id) == board


def test_a_board_says_what_is_gone_and_a_new_one_drops_nothing_else(server, loft, experiment):
    emptied, deleted = log_experiment(loft, "emptied", ["x"]), log_experiment(loft, "deleted")
    board = loft.boards.launch([experiment.id, emptied.id, deleted.id])
    doomed = loft.boards.launch([deleted.id])
    loft.delete_trial("emptied", "x")
    loft.delete_experiment("deleted")

    assert "1 of its" in visit(server, board, "data/environment").json()["data_location"]
    assert "has been deleted" in visit(server, doomed).text
    loft.boards.kill(board.id)
    reply = request(f"{server.http}/boards/{board.id}/relaunch", server.token, body=b"")

    again = loft.boards.list()[-1]
    assert reply.headers["Location"] == again.service_address
    assert (again.state, again.experiment_ids) == (RUNNING, [experiment.id, emptied.id])


def test_waking_respects_the_quota_and_two_replicas_wake_a_board_once(start_server, tmp_path):
    store = "--database", f"sqlite:///{tmp_path}/catalog.sqlite", "--blobs", tmp_path / "blobs"
    one, other = (start_server(*store, "--shared-boards-per-user", 1) for _ in range(2))
    with one.connect() as loft:
        experiment = log_experiment(loft)
        board, url = asleep(loft, experiment)
        blocker = loft.boards.launch([experiment.id])

        assert "at the limit of 1 live" in request(url).text
        assert request(f"{url}data/runs").status == 429
        loft.boards.kill(blocker.id)
        urls = [f"{url}data/runs".replace(one.http, each.http) for each in (one, other) * 2]
        with ThreadPoolExecutor(4) as visitors:
            assert [each.json() for each in visitors.map(request, urls)] == [["a", "b"]] * 4

        said = [line.text.split()[0] for line in loft.boards.logs(board.id)]
        assert said.count("woken") in (said.count("idle:"), said.count("idle:") - 1)
