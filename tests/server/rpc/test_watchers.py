"""Watchers hold no thread and no slot that other calls need."""

import grpc
import numpy as np
import pytest

import tensorloft
from tensorloft.proto.v1 import tensorboards_pb2, tensorboards_pb2_grpc, watch_pb2, watch_pb2_grpc
from tensorloft_server.rpc import watchers
from tensorloft_server.rpc.admission import WATCHES_PER_USER
from tests.server.rpc.test_overload import open_calls, silence, stock_channel
from tests.support.people import new_person
from tests.support.server import wait_for

REQUEST = watch_pb2.WatchVersionsRequest(ref="policy")


@pytest.mark.parametrize("count", [600, pytest.param(WATCHES_PER_USER, marks=pytest.mark.soak)])
def test_one_users_many_watches_let_others_save_watch_and_stop_the_server(start_server, count):
    server = start_server()
    viewer = new_person(server)
    as_viewer = {"metadata": [("authorization", f"Bearer {viewer.token}")]}
    with stock_channel(server) as (channel, _), server.connect(retry_s=0, lane="grpc") as loft:
        boards = tensorboards_pb2_grpc.TensorboardServiceStub(channel).WatchTensorboards
        versions = watch_pb2_grpc.WatchServiceStub(channel).WatchVersions
        held = [versions(REQUEST, **as_viewer) for _ in range(300)]
        request = tensorboards_pb2.WatchTensorboardsRequest()
        held += [boards(request, **as_viewer) for _ in range(count - len(held))]
        for each in held:
            next(each)
        if count == WATCHES_PER_USER:
            with pytest.raises(grpc.RpcError, match="close some"):
                next(versions(REQUEST, **as_viewer))
        assert open_calls(server, "stream") == 0

        own = loft.watch("policy")
        assert loft.save("policy", np.ones(3)) == next(own)
        assert loft.load("policy").all()
        assert {next(each).versions[0].number for each in held[:300]} == {1}

        held.pop().cancel()
        wait_for(lambda: open_calls(server, "watch") == count)
        assert next(versions(REQUEST, **as_viewer)).current.number == 1
        assert server.stop() == 0
        assert {each.details() for each in held} == {"the server is stopping; try again"}
    assert "Traceback" not in server.log()


def test_callers_that_stand_still_do_not_keep_news_from_other_watchers(server, loft):
    watch = loft.watch("policy")
    with stock_channel(server) as (channel, as_admin), silence() as requests:
        unfinished = channel.stream_stream("/tensorloft.v1.WatchService/WatchVersions")
        stalled = [unfinished(requests(), **as_admin) for _ in range(watchers.THREADS)]
        wait_for(lambda: open_calls(server, "watch") > len(stalled) or stalled[0].done())
        assert loft.save("policy", np.ones(3)) == next(watch)


def test_a_quiet_watch_ends_with_its_callers_role_or_token(server, workspace, loft):
    removed, revoked = (new_person(server, roles={workspace: "viewer"}) for _ in range(2))
    with (
        server.connect(token=removed.token, workspace=workspace) as one,
        server.connect(token=revoked.token, workspace=workspace) as other,
    ):
        watches = one.watch("policy"), other.watch("policy")
        loft.access.remove_member(removed.name, workspace=workspace)
        [token] = loft.access.tokens(username=revoked.name)
        loft.access.revoke_token(token.id)
        with pytest.raises(tensorloft.PermissionDenied):
            next(watches[0])
        with pytest.raises(tensorloft.Unauthenticated):
            next(watches[1])


def test_patches_are_only_for_pieces_of_the_version(loft):
    loft.save("policy", np.ones(3))
    stub = loft._session.connection.stub(watch_pb2_grpc.WatchServiceStub)
    request = watch_pb2.ReadPatchesRequest(ref="policy", digests=bytes(32), base_digests=bytes(32))
    with pytest.raises(tensorloft.InvalidInput, match="a piece of policy@1"):
        list(stub.ReadPatches(request))


def test_a_follower_on_one_replica_takes_patches_of_what_is_saved_on_another(
    start_server, postgres_url, tmp_path
):
    shared = "--database", postgres_url, "--blobs", tmp_path / "blobs"
    first, second = start_server(*shared), start_server(*shared)
    weights, model = np.arange(100_000.0), np.zeros(100_000)
    with first.connect() as trainer, second.connect() as reader:
        watch, follower = reader.watch("policy"), reader.follow("policy", model)
        for position in range(2):
            weights[position] = -1
            assert trainer.save("policy", weights, delta=True) == next(watch) == follower.update(0)
            assert np.array_equal(model, weights)
        assert follower.received_bytes < 1000
