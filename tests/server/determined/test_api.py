import hashlib
import json
import re

import grpc
import pytest
from google.protobuf.struct_pb2 import Struct

from tensorloft.proto.determined.api.v1 import api_pb2 as pb
from tensorloft.proto.determined.api.v1.api_pb2_grpc import DeterminedStub
from tensorloft.proto.determined.task.v1 import task_pb2
from tensorloft_server.boards.determined.config import decode_config
from tensorloft_server.web.gateway import json_messages
from tests.support.people import Visitor, new_person

NO_BOARD = "00000000-0000-4000-8000-000000000000"


@pytest.fixture
def api(server, ada):
    """Call a JSON route as `det` does: a POST has no Content-Type."""
    visitor = Visitor(server, ada.token)

    def call(path, body=None, status=200):
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        reply = visitor.send("GET" if body is None else "POST", f"/api/v1/{path}", data)
        assert reply.status == status, reply.text
        if "/logs" in path and status == 200:
            return [json.loads(line)["result"] for line in reply.text.splitlines()]
        return reply.json()

    return call


def launch(api, **body):
    return api("tensorboards", {"files": [], "trialIds": None, "workspaceId": None, **body})


@pytest.mark.parametrize("header", ["x-user-token", "grpcgateway-authorization"])
def test_a_stock_grpc_stub_logs_in_launches_reads_and_kills(server, sweep, ada, header):
    with grpc.insecure_channel(server.address) as channel:
        stub = DeterminedStub(channel)
        assert stub.GetMaster(pb.GetMasterRequest()).version == "0.38.1"
        token = stub.Login(pb.LoginRequest(username=ada.name, password=ada.password)).token
        signed = {"metadata": [(header, f"Bearer {token}")]}
        assert stub.CurrentUser(pb.CurrentUserRequest(), **signed).user.username == ada.name
        request = pb.LaunchTensorboardRequest(experiment_ids=[sweep.id])
        board = stub.LaunchTensorboard(request, **signed).tensorboard
        lines = stub.TaskLogs(pb.TaskLogsRequest(task_id=board.id, follow=True), **signed)
        assert "launched" in next(lines).log
        stub.KillTensorboard(pb.KillTensorboardRequest(tensorboard_id=board.id), **signed)
        assert "killed" in list(lines)[-1].log
        task = stub.GetTask(pb.GetTaskRequest(task_id=board.id), **signed).task
    [allocation] = task.allocations
    assert task.HasField("end_time")
    assert (allocation.state, allocation.is_ready) == (task_pb2.STATE_TERMINATED, False)
    assert allocation.allocation_id == f"{board.id}.1"


def test_the_hashed_password_that_det_sends_logs_in(server, loft, ada):
    hashed = hashlib.sha512(f"GubPEmmotfiK9TMD6Zdw{ada.password}".encode()).hexdigest()
    assert (hashed[:16], hashed[-8:]) == ("5b12c17d4c02a39f", "c3e79d76")

    def login(**fields):
        body = json.dumps({"username": ada.name, "password": hashed, **fields})
        return Visitor(server).send("POST", "/api/v1/auth/login", body)

    token = login(isHashed=True).json()["token"]
    assert Visitor(server).get("/api/v1/me", {"Cookie": f"auth={token}"}).status == 200
    refused = login(isHashed=False)
    expected = {"code": 16, "reason": "Unauthenticated", "error": "invalid credentials"}
    assert (refused.status, refused.json()) == (401, {"error": expected})
    loft.access.update_user(ada.name, active=False)
    assert login(isHashed=True).json()["error"]["error"] == "user is not active"


def test_naming_a_trial_narrows_its_experiment(api, sweep):
    chosen = sweep.trials[1].id
    board = launch(api, experimentIds=[sweep.id], trialIds=[chosen])["tensorboard"]
    assert (board["experimentIds"], board["trialIds"], board["exitStatus"]) == ([], [chosen], "")


def test_filters_take_the_place_of_experiment_ids(api, loft, workspace, sweep):
    for name in "other", "Sweep 2":
        loft.trial(name, "a").flush()
    [found] = api(f"workspaces?nameCaseSensitive={workspace}")["workspaces"]
    assert found["numExperiments"] == 3
    filters = {"name": "SWEEP", "excludedExperimentIds": [sweep.id]}
    made = launch(api, experimentIds=[sweep.id], filters=filters, workspaceId=found["id"])
    assert made["tensorboard"]["experimentIds"] == [loft.experiment("Sweep 2").id]


def test_a_listing_filters_sorts_and_pages_by_offset(api, server, loft, sweep, ada):
    for name in "bca":
        launch(api, experimentIds=[sweep.id], config={"description": name})
    workspace_id = loft.boards.launch([sweep.id], description="d", wait=False).workspace_id

    def listed(query):
        page = api(f"tensorboards?workspaceId={workspace_id}&{query}")
        names = "".join(each["description"] for each in page["tensorboards"])
        return names, *map(page["pagination"].get, ("startIndex", "endIndex", "total"))

    assert listed("sortBy=SORT_BY_START_TIME") == ("bcad", 0, 4, 4)
    by_name = "sortBy=SORT_BY_DESCRIPTION"
    assert listed(f"{by_name}&orderBy=ORDER_BY_DESC&offset=1&limit=2") == ("cb", 1, 3, 4)
    assert listed(f"{by_name}&offset=-1&limit=5") == ("d", 3, 4, 4)
    assert listed("offset=4") == ("", 4, 4, 4)
    assert listed(f"{by_name}&users={ada.name.upper()}") == ("abc", 0, 3, 3)
    assert listed(f"{by_name}&users={ada.name}&userIds=1")[0] == "abcd"
    assert listed("sort_by=SORT_BY_WORKSPACE_ID") == listed("")


def test_logs_are_filtered_limited_and_reversed(api, sweep):
    board_id = launch(api, experimentIds=[sweep.id])["tensorboard"]["id"]
    api(f"tensorboards/{board_id}/kill", b"")
    every = api(f"tasks/{board_id}/logs?follow=false")
    assert len(every) > 1
    for query, expected in {
        "limit=1": every[:1],
        "limit=1&orderBy=ORDER_BY_DESC": every[-1:],
        "searchText=LAUNCHED&sources=master": every[:1],
        f"timestampAfter={every[-1]['timestamp']}": [],
        f"timestampBefore={every[-1]['timestamp']}": every,
        "levels=LOG_LEVEL_ERROR&levels=LOG_LEVEL_CRITICAL": [],
        "follow=True": every,
    }.items():
        assert api(f"tasks/{board_id}/logs?{query}") == expected, query


def test_only_its_owner_or_an_admin_kills_a_board(api, server, loft, workspace, sweep):
    theirs = loft.boards.launch([sweep.id], wait=False)
    assert api(f"tensorboards/{theirs.id}/kill", b"", 403)["error"]["reason"] == "PermissionDenied"
    admin = Visitor(server, new_person(server, roles={workspace: "admin"}).token)
    assert admin.send("POST", f"/api/v1/tensorboards/{theirs.id}/kill").status == 200


def test_bad_requests_get_errors_in_the_shape_that_det_reads(api, sweep):
    chosen = {"experimentIds": [sweep.id]}
    for path, body, status, text in [
        (f"tensorboards/{NO_BOARD}", None, 404, f"^tensorboard '{NO_BOARD}' not found$"),
        ("tensorboards/%00/kill", b"", 404, "not found"),
        (f"tasks/{NO_BOARD}/logs", None, 404, "^task '"),
        (f"tasks/{NO_BOARD}/logs?limit=1&follow=true", None, 400, "followed"),
        (f"tasks/{NO_BOARD}/logs?follow=perhaps", None, 400, "follow"),
        ("workspaces/99999", None, 404, "^workspace '99999' not found$"),
        ("workspaces/first", None, 400, "first"),
        ("tensorboards?offset=99999", None, 400, "^offset out of bounds$"),
        ("tensorboards?limit=-1", None, 400, "limit"),
        ("tensorboards?sortBy=COLOUR", None, 400, "COLOUR"),
        ("tensorboards", {}, 400, "^must set experiment, trial ids, or filters$"),
        ("tensorboards", b"{", 400, "not a valid LaunchTensorboardRequest"),
        ("tensorboards", b"\xff", 400, "not a valid LaunchTensorboardRequest"),
        ("tensorboards", b"[" * 100_000, 400, "not a valid LaunchTensorboardRequest"),
        ("tensorboards", [1], 400, "JSON object"),
        ("tensorboards", {"experimentIds": [2**31]}, 400, "range"),
        ("tensorboards", {"experimentIds": [99999]}, 404, "^experiment '99999' not found$"),
        ("tensorboards", {"trialIds": [-1]}, 404, "^trial '-1' not found$"),
        ("tensorboards", {"filters": {"name": "no such"}}, 400, "^no experiments found$"),
        ("tensorboards", {"filters": {"labels": ["x"]}}, 400, "by labels"),
        ("tensorboards", {**chosen, "config": {"idle_timeout": "soon"}}, 400, "^failed to prep"),
        ("tensorboards", {**chosen, "config": {"resources": 3}}, 400, "^failed to prepare"),
        ("tensorboards", {**chosen, "config": {"description": "\ud800"}}, 400, ""),
        ("tensorboards", {**chosen, "config": {"resources": {"priority": 100}}}, 400, "1 .* 99"),
        ("tensorboards", {**chosen, "config": {"tensorboard_args": ["--logdir=/"]}}, 400, "logdir"),
        ("experiments", None, 404, "det tensorboard"),
    ]:
        error = api(path, body, status)["error"]
        assert error["code"] == {400: 3, 404: 5}[status]
        assert re.search(text, error["error"]), error


@pytest.mark.parametrize(
    "arguments",
    [
        ["--samples_per_plugin=images=5,audio=0"],
        ["--samples_per_plugin=images=5", "audio=0"],  # As `det --config` cuts it.
        "--samples_per_plugin=images=5,audio=0",
    ],
)
def test_an_old_config_gives_a_board_of_its_own_with_its_arguments(arguments):
    config = Struct()
    config.update(
        {
            "environment": {"image": "determinedai/environments"},
            "idle_timeout": "1h30m",
            "resources": {"slots": 0, "resource_pool": "default", "priority": 3},
            "tensorboard_args": arguments,
        }
    )
    wanted = decode_config(config, [1], [])
    assert (wanted.pool, wanted.idle_timeout_s, wanted.priority) == ("process", 5400, 3)
    assert wanted.arguments == ["--samples_per_plugin=images=5,audio=0"]


def test_times_sort_as_text():
    listing = pb.GetTensorboardsResponse(
        tensorboards=[{"start_time": {"nanos": nanos}} for nanos in (0, 1000, 10**6, 10**6 + 1000)]
    )
    times = [each["startTime"] for each in json_messages.encode(listing)["tensorboards"]]
    assert times == sorted(times)
    assert times[0] == "1970-01-01T00:00:00.000000Z"
