"""Many callers, and callers that stand still."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorloft
from tensorloft.proto.v1 import tensorboards_pb2, tensorboards_pb2_grpc, trees_pb2, trees_pb2_grpc
from tensorloft_server.rpc.admission import SLOTS
from tests.deploy.usage import log_losses
from tests.support.server import ServerProcess, wait_for
from tests.support.services import fetch

# More than the windows and buffers between server and client can hold.
TENSOR = np.arange(8 << 20, dtype=np.int32)
READ = trees_pb2.ReadTensorRequest(ref="big")


@pytest.fixture(scope="module")
def server(tmp_path_factory, private_home):
    with ServerProcess(tmp_path_factory.mktemp("overload") / "data") as own:
        with own.connect() as loft:
            loft.save("big", TENSOR)
        yield own
    assert "Traceback" not in own.log()


@contextmanager
def stock_channel(server):
    """Yield a channel with a connection and a fixed window of its own, and metadata for it."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.address, options) as channel:
        yield channel, {"metadata": [("authorization", f"Bearer {server.token}")]}


@contextmanager
def silence():
    """Yield a maker of request streams that send nothing more until the block ends."""
    over = threading.Event()

    def requests(*first):
        yield from first
        over.wait()

    try:
        yield requests
    finally:
        over.set()


def open_calls(server, kind):
    text = fetch(f"{server.http}/metrics", server.token)[1].decode()
    return float(text.partition(f'tensorloft_open_calls{{kind="{kind}"}}')[2].split()[0])


def assert_healthy(server):
    with stock_channel(server) as (channel, _):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    assert reply.status == reply.SERVING
    assert fetch(f"{server.http}/readyz")[0] == 200


def test_health_and_listings_answer_while_sixteen_clients_stream(server):
    over, begun = threading.Event(), threading.Barrier(17)

    def stream(_):
        with server.connect(lane="grpc") as loft:
            begun.wait()
            while not over.is_set():
                assert np.array_equal(loft.load("big"), TENSOR)

    with ThreadPoolExecutor(16) as threads, server.connect(retry_s=0) as loft:
        streams = threads.map(stream, range(16))
        try:
            begun.wait()
            wait_for(lambda: open_calls(server, "stream") > 1)
            for _ in range(5):
                assert_healthy(server)
                assert list(loft.boards.list()) == []
        finally:
            over.set()
        list(streams)


def test_a_stream_too_many_is_refused_while_other_calls_go_on(server):
    with (
        stock_channel(server) as (channel, as_admin),
        server.connect(retry_s=0) as loft,
        silence() as requests,
    ):
        trees = trees_pb2_grpc.TreeServiceStub(channel)
        wait_for(lambda: open_calls(server, "stream") == 0)
        held = [trees.UploadPieces.future(requests(), **as_admin) for _ in range(SLOTS["stream"])]
        wait_for(lambda: open_calls(server, "stream") == len(held))
        with pytest.raises(grpc.RpcError) as caught:
            next(trees.ReadTensor(READ, **as_admin))
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert_healthy(server)
        assert list(loft.boards.list()) == []
    wait_for(lambda: open_calls(server, "stream") == 0, what="vanished callers to be let go")


def test_a_call_too_many_is_refused_while_health_answers(server):
    with stock_channel(server) as (channel, as_admin), silence() as requests:
        unfinished = channel.stream_unary("/tensorloft.v1.TreeService/ListTrees")
        calls = [unfinished.future(requests(), **as_admin) for _ in range(SLOTS["call"])]
        wait_for(lambda: open_calls(server, "call") == len(calls))
        with server.connect(retry_s=0) as loft, pytest.raises(tensorloft.Unavailable, match="busy"):
            loft.trees()
        assert_healthy(server)
    wait_for(lambda: open_calls(server, "call") == 0)


def test_callers_that_stand_still_are_cut_off_while_a_quiet_watch_lives(start_server):
    server = start_server("--stall-timeout-s", 2)
    with stock_channel(server) as (channel, as_admin), silence() as requests:
        trees = trees_pb2_grpc.TreeServiceStub(channel)
        watch = tensorboards_pb2_grpc.TensorboardServiceStub(channel).WatchTensorboards(
            tensorboards_pb2.WatchTensorboardsRequest(), **as_admin
        )
        next(watch)
        with server.connect() as loft:
            loft.save("big", TENSOR)
        plan = trees.PlanSave(trees_pb2.PlanSaveRequest(digests=bytes(32)), **as_admin)
        header = {"upload_id": plan.upload_id, "digests": bytes(32), "sizes_bytes": [100]}
        half = (
            trees_pb2.UploadPiecesRequest(header=header),
            trees_pb2.UploadPiecesRequest(data=b"1"),
        )
        stalled = [
            trees.UploadPieces.future(requests(*half), **as_admin),
            trees.ReadTensor(READ, **as_admin),
            channel.stream_unary("/tensorloft.v1.TreeService/ListTrees").future(
                requests(), **as_admin
            ),
        ]
        wait_for(lambda: server.log().count("STALLED") == len(stalled))
        assert [open_calls(server, kind) for kind in ("watch", "stream", "call")] == [1, 0, 0]
        assert stalled[0].code() == grpc.StatusCode.CANCELLED
        assert not list(server.data.rglob("*.part"))

        with server.connect() as loft:
            board = loft.boards.launch(trial_ids=[log_losses(loft).id])
        assert next(watch).tensorboards[0].id == board.id
    assert "Traceback" not in server.log()
