"""Who may call each RPC. A new one needs a row in `CALLS`."""

import grpc
import pytest
import xxhash
from blake3 import blake3
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tensorloft._core.protocol import WORKSPACE_HEADER
from tensorloft.programs import compile_program, encode_program
from tensorloft_server.rpc.listener import all_services
from tests.server.access.team import Needs

NOTHING, LOGIN, VIEWER, EDITOR, ADMIN, SERVER_ADMIN = Needs
REFUSALS = grpc.StatusCode.NOT_FOUND, grpc.StatusCode.PERMISSION_DENIED
STANDARD_SERVICES = {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}
PROVIDER = "tensorboard.data.TensorBoardDataProvider"
NO_SIGN_ON = b"has no single sign-on"  # test_sign_on.py calls these on a server that has it.


def empty(t):
    return {}


def of_board(t):
    return {"tensorboard_id": t.board_id}


def of_ref(t):
    return {"ref": t.ref}


def of_trial(t):
    return {"trial_id": t.trial_id}


def in_trash(t):
    if not t.admin.trash():
        t.admin.delete(t.admin.save(f"{t.name}-deleted", [1]))
    return {}


def log(t):
    points = {"tag": "new", "steps": [1], "values": [1], "wall_times": [1]}
    return {"trial_id": t.trial_id, "writer_id": "w", "sequence": 1, "scalars": [points]}


def upload(t):
    header = {"upload_id": t.upload_id, "digests": blake3(b"x").digest(), "sizes_bytes": [1]}
    return {"header": header, "data": b"x"}


def repair(t):
    piece = {"digests": blake3(b"x").digest(), "sizes_bytes": [1]}
    return {"header": {"workspace_id": t.workspace_id, **piece}, "data": b"x"}


def patch(t):
    header = {**upload(t)["header"], "base_digests": blake3(b"y").digest()}
    return {"header": header, "data": (1).to_bytes(4, "little") + b"x"}


def finish(t):
    piece = {"digests": blake3(b"x").digest(), "checksums": xxhash.xxh3_64_digest(b"x")}
    return {"ticket": t.staged, "sizes_bytes": [1], "receipts": [""], **piece}


def record(t):
    return {**of_trial(t), "attempt_key": t.attempt_key, "output": [{"text": "a line\n"}]}


def embedding(t):
    shape = {"name": "new", "row_count": 1, "column_count": 1}
    return {**of_trial(t), "embedding": shape, "tensor": bytes(4)}


def commit(t):
    header = {"version": {"name": "new"}, "manifest_size_bytes": len(t.manifest)}
    return {
        "header": {"request_id": "r", "upload_id": t.upload_id, **header},
        "manifest": t.manifest,
    }


def program(t):
    inputs = [{"name": "a", "value": {"ref": t.ref}}]
    return {"program": encode_program(compile_program("a", ["a"])), "inputs": inputs}


# Service: method: (the least that it needs, a request that works on the things of the team `t`).
CALLS = {
    "tensorloft.v1.AccessService": {
        "GetServerVersion": (NOTHING, empty),
        "Login": (NOTHING, lambda t: {"username": t.editor_name}),
        "BeginSignOn": (NOTHING, empty),
        "PollSignOn": (NOTHING, empty),
        "LinkUser": (SERVER_ADMIN, lambda t: {"username": t.editor_name, "subject": "s"}),
        "Logout": (LOGIN, empty),
        "GetCurrentUser": (LOGIN, empty),
        "CreateLoginLink": (LOGIN, empty),
        "CreateUser": (SERVER_ADMIN, lambda t: {"name": t.name}),
        "ListUsers": (SERVER_ADMIN, empty),
        "UpdateUser": (SERVER_ADMIN, lambda t: {"username": t.editor_name, "active": False}),
        "SetPassword": (
            SERVER_ADMIN,
            lambda t: {"username": t.editor_name, "password": "brand new"},
        ),
        "CreateToken": (SERVER_ADMIN, lambda t: {"username": t.editor_name}),
        "ListTokens": (SERVER_ADMIN, lambda t: {"everyone": True}),
        "RevokeToken": (EDITOR, lambda t: {"token_id": t.token_id}),
        "CreateWorkspace": (SERVER_ADMIN, lambda t: {"name": f"{t.name}-2"}),
        "ListWorkspaces": (LOGIN, empty),
        "RenameWorkspace": (ADMIN, lambda t: {"workspace": t.name, "name": f"{t.name}-2"}),
        "SetWorkspaceQuota": (SERVER_ADMIN, lambda t: {"workspace": t.name, "quota_bytes": 1}),
        "ListAuditEntries": (ADMIN, lambda t: {"workspace": t.name}),
        "SetMember": (ADMIN, lambda t: {"workspace": t.name, "username": "admin", "role": 1}),
        "RemoveMember": (ADMIN, lambda t: {"workspace": t.name, "username": t.editor_name}),
        "ListMembers": (VIEWER, lambda t: {"workspace": t.name}),
    },
    "tensorloft.v1.RunService": {
        "OpenExperiment": (EDITOR, lambda t: {"name": "new"}),
        "OpenTrial": (EDITOR, lambda t: {"experiment": "new", "name": "new"}),
        "GetTrial": (VIEWER, of_trial),
        "ReportAttempt": (EDITOR, lambda t: {**of_trial(t), "attempt_key": "k", "state": 1}),
        "ListAttempts": (VIEWER, of_trial),
        "ReadMedia": (
            VIEWER,
            lambda t: {"experiment": t.name, "trial": t.name, "tag": t.name, "plugin": "text"},
        ),
        "GetExperiment": (VIEWER, lambda t: {"name": t.name}),
        "ListExperiments": (VIEWER, empty),
        "ListTrials": (VIEWER, empty),
        "RenameExperiment": (EDITOR, lambda t: {"experiment_id": t.experiment_id, "name": "new"}),
        "RenameTrial": (EDITOR, lambda t: {"trial_id": t.trial_id, "name": "new"}),
        "DeleteExperiment": (EDITOR, lambda t: {"experiment_id": t.experiment_id}),
        "AnnotateTrial": (EDITOR, lambda t: {**of_trial(t), "annotation": {"note": "new"}}),
        "DeleteTrial": (EDITOR, of_trial),
        "Log": (EDITOR, log),
        "ListEventFiles": (VIEWER, lambda t: {"experiment_id": t.experiment_id}),
        "AppendEvents": (EDITOR, lambda t: {"trial_id": t.trial_id, "name": "f", "data": b"x"}),
        "ListSeries": (VIEWER, lambda t: {"experiment": t.name}),
        "ReadScalars": (VIEWER, lambda t: {"experiment": t.name, "trial": t.name, "tag": t.name}),
        "SummarizeTrials": (VIEWER, lambda t: {"experiment": t.name}),
    },
    "tensorloft.v1.TreeService": {
        "ListTrees": (VIEWER, empty),
        "ListVersions": (VIEWER, of_trial),
        "GetVersion": (VIEWER, of_ref),
        "GetBestVersion": (VIEWER, lambda t: {**of_trial(t), "metric": {"tag": t.name}}),
        "GetLatestVersion": (VIEWER, of_trial),
        "ScoreVersion": (EDITOR, lambda t: {"ref": t.ref, "scores": {"test": 1}}),
        "SetAlias": (EDITOR, lambda t: {"ref": t.ref, "alias": t.name}),
        "DeleteAlias": (EDITOR, lambda t: {"ref": f"{t.tree}@{t.name}"}),
        "ListAliasChanges": (VIEWER, lambda t: {"ref": t.tree}),
        "GetTreeDef": (VIEWER, of_ref),
        "GetTensorTable": (VIEWER, of_ref),
        "ReadTensor": (VIEWER, lambda t: {"ref": t.ref, "path": [{"name": t.name}]}),
        "SaveTensor": (
            EDITOR,
            lambda t: {"version": {"name": "new", **of_trial(t)}, "dtype": "uint8", "data": b"x"},
        ),
        "PlanSave": (EDITOR, lambda t: {"upload_id": t.upload_id}),
        "UploadPieces": (EDITOR, upload),
        "CommitSave": (EDITOR, commit),
        "AwaitRanks": (
            EDITOR,
            lambda t: {
                "upload_id": t.upload_id,
                "version": {"name": "new"},
                "rank": {"save_id": "s", "count": 2},
            },
        ),
        "ReportRank": (
            EDITOR,
            lambda t: {
                "version": {"name": "new", **of_trial(t)},
                "rank": {"save_id": "refused", "count": 2},
                "reason": "STORAGE_FULL",
            },
        ),
        "AbortSave": (EDITOR, lambda t: {"upload_id": t.upload_id}),
        "PlanLoad": (VIEWER, of_ref),
        "ReadBlob": (VIEWER, lambda t: {"ticket": t.blob.ticket, "size_bytes": 4096}),
        "DeleteVersions": (EDITOR, of_ref),
        "PruneVersions": (EDITOR, lambda t: {"name": t.tree, "keep_last": 1, **of_trial(t)}),
    },
    "tensorloft.v1.UploadService": {
        "GetWriteLanes": (EDITOR, empty),
        "BeginBlob": (EDITOR, lambda t: t.new_blob()),
        "WatchRanks": (EDITOR, lambda t: {"upload_id": t.upload_id}),
        "SignPart": (EDITOR, lambda t: {"ticket": t.staged, "md5": bytes(16)}),
        "FinishBlob": (EDITOR, finish),
        "UploadPatches": (EDITOR, patch),
    },
    "tensorloft.v1.WatchService": {
        "WatchVersions": (VIEWER, lambda t: {"ref": t.tree}),
        "ReadPatches": (VIEWER, of_ref),
    },
    "tensorloft.v1.RecordService": {
        "AppendRecord": (EDITOR, record),
        "ReadOutput": (VIEWER, of_trial),
        "ReadSystemMetrics": (VIEWER, of_trial),
    },
    "tensorloft.v1.EmbeddingService": {
        "ListEmbeddings": (VIEWER, of_trial),
        "PutEmbedding": (EDITOR, embedding),
    },
    "tensorloft.v1.ProgramService": {
        "GetStats": (VIEWER, of_ref),
        "Diff": (VIEWER, lambda t: {"ref_a": t.ref, "ref_b": t.tree}),
        "ListFindings": (VIEWER, of_trial),
        "GetFirstDifference": (VIEWER, lambda t: {"name_a": t.tree, "name_b": t.tree}),
        "GetLastFinite": (VIEWER, of_trial),
        "GetFirstNonfinite": (VIEWER, of_trial),
        "RunProgram": (VIEWER, program),
    },
    "tensorloft.v1.AdminService": {
        "GetUsage": (VIEWER, empty),
        "GetUsageBreakdown": (VIEWER, lambda t: {"by": "tree"}),
        "CompactHistory": (EDITOR, empty),
        "CollectGarbage": (SERVER_ADMIN, empty),
        "CheckStore": (SERVER_ADMIN, empty),
        "ListDamagedPieces": (SERVER_ADMIN, empty),
        "RepairPieces": (SERVER_ADMIN, repair),
        "Backup": (SERVER_ADMIN, empty),
    },
    "tensorloft.v1.TrashService": {
        "ListTrash": (VIEWER, in_trash),
        "Undelete": (EDITOR, lambda t: {**in_trash(t), "target": f"{t.name}-deleted"}),
    },
    "tensorloft.v1.WebhookService": {
        "CreateWebhook": (SERVER_ADMIN, lambda t: {"url": t.webhook_url}),
        "ListWebhooks": (SERVER_ADMIN, empty),
        "TestWebhook": (SERVER_ADMIN, lambda t: {"webhook_id": t.webhook_id}),
        "DeleteWebhook": (SERVER_ADMIN, lambda t: {"webhook_id": t.webhook_id}),
    },
    "tensorloft.v1.TensorboardService": {
        "LaunchTensorboard": (EDITOR, lambda t: {"experiment_ids": [t.experiment_id]}),
        "GetTensorboard": (VIEWER, of_board),
        "ListTensorboards": (LOGIN, lambda t: {"all_workspaces": True, "id_prefix": t.board_id}),
        "KillTensorboard": (EDITOR, of_board),
        "SetTensorboardPriority": (EDITOR, lambda t: {**of_board(t), "priority": 1}),
        "WatchTensorboards": (VIEWER, of_board),
        "ReadTensorboardLogs": (VIEWER, of_board),
        "CreateTensorboardLink": (VIEWER, of_board),
        "CreateShareLink": (EDITOR, of_board),
        "ListShareLinks": (EDITOR, of_board),
        "RevokeShareLink": (EDITOR, lambda t: {**of_board(t), "share_link_id": t.share.id}),
    },
    "determined.api.v1.Determined": {
        "GetTensorboards": (LOGIN, empty),
        "GetTensorboard": (VIEWER, of_board),
        "LaunchTensorboard": (EDITOR, lambda t: {"trial_ids": [t.trial_id]}),
        "KillTensorboard": (EDITOR, of_board),
        "SetTensorboardPriority": (EDITOR, lambda t: {**of_board(t), "priority": 1}),
        "Login": (NOTHING, lambda t: {"username": t.editor_name}),
        "Logout": (LOGIN, empty),
        "CurrentUser": (LOGIN, empty),
        "GetMe": (LOGIN, empty),
        "GetMaster": (NOTHING, empty),
        "GetTask": (VIEWER, lambda t: {"task_id": t.board_id}),
        "TaskLogs": (VIEWER, lambda t: {"task_id": t.board_id}),
        "GetWorkspaces": (LOGIN, empty),
        "GetWorkspace": (VIEWER, lambda t: {"id": t.workspace_id}),
    },
}
ROWS = [f"{service}.{method}" for service, methods in CALLS.items() for method in methods]


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


@pytest.fixture(scope="module")
def methods(domains):
    declared = (each for service in all_services(domains) for each in service.descriptor.methods)
    return {each.full_name: each for each in declared if not each.GetOptions().deprecated}


@pytest.fixture
def team(request, name):
    only_reads = name.rpartition(".")[2].startswith(("Get", "List", "Read"))
    return request.getfixturevalue("shared_team" if only_reads else "own_team")


def call(channel, method, fields, token, workspace):
    """Return the status, and the bytes of the reply or of a stream's first message."""
    request = GetMessageClass(method.input_type)(**fields).SerializeToString()
    metadata = [
        (WORKSPACE_HEADER, workspace),
        *([("authorization", f"Bearer {token}")] if token else []),
    ]
    invoke = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    replies = invoke(iter([request]), metadata=metadata, timeout=60)
    try:
        return grpc.StatusCode.OK, next(replies, b"")
    except grpc.RpcError as error:
        return error.code(), error.details().encode()
    finally:
        replies.cancel()


def test_every_rpc_has_a_row(channel, domains, methods):
    assert {name for name in methods if not name.startswith(PROVIDER)} == set(ROWS)
    asked = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
    [reply] = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(asked)
    served = {each.name for each in reply.list_services_response.service}
    assert served == {*CALLS, PROVIDER, *STANDARD_SERVICES}

    public = {f"{s.descriptor.full_name}.{m}" for s in all_services(domains) for m in s.public}
    assert public == {f"{s}.{m}" for s in CALLS for m, row in CALLS[s].items() if row[0] is NOTHING}


@pytest.mark.parametrize("name", ROWS)
def test_an_rpc_serves_those_who_may_call_it_and_nobody_else(
    channel, methods, team, outsider, name
):
    service, _, method = name.rpartition(".")
    needs, request = CALLS[service][method]
    before = team.state()

    def attempt(token, workspace=team.name):
        return call(channel, methods[name], request(team), token, workspace)

    if needs is NOTHING:
        status, reply = attempt(None)
        assert not team.shows_in(reply)
        assert (
            status is grpc.StatusCode.OK or b"invalid credentials" in reply or NO_SIGN_ON in reply
        )
        return
    for token in None, "tl_wrong", team.blob.ticket, team.share.url.split("/")[-2]:
        assert attempt(token)[0] is grpc.StatusCode.UNAUTHENTICATED

    # From the team's workspace and from their own, where a name means something else.
    for workspace in team.name, outsider.name:
        status, reply = attempt(outsider.token, workspace)
        assert status is not grpc.StatusCode.INTERNAL
        assert status is not grpc.StatusCode.OK or not team.shows_in(reply)
        assert status in REFUSALS or needs is LOGIN or workspace == outsider.name, reply
    if needs > VIEWER:
        assert attempt(team.tokens[needs - 1])[0] in REFUSALS
    assert team.state() == before

    # The same request works for the right caller, so the refusals were about who asked.
    status, reply = attempt(team.tokens[needs])
    if method == "AwaitRanks":  # It got as far as finding that this rank has saved nothing.
        assert b"the part of rank 0" in reply
    elif method == "SignPart":
        assert b"not a bucket" in reply
    elif method == "LinkUser":
        assert NO_SIGN_ON in reply
    else:
        assert status is grpc.StatusCode.OK, reply


def test_the_data_provider_takes_no_users_token(channel, methods, shared_team, outsider):
    """Only a board's worker calls it, with a credential for that one board."""
    team = shared_team
    provided = [method for name, method in methods.items() if name.startswith(PROVIDER)]
    assert provided
    for method in provided:
        for token in None, outsider.token, team.tokens[SERVER_ADMIN], team.board_id:
            status, _ = call(channel, method, {}, token, team.name)
            assert status is grpc.StatusCode.UNAUTHENTICATED, method.name
