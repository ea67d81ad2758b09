import gc
import itertools
import math
import multiprocessing
import socket
import sys
import threading
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import psutil
import pytest

import tensorloft
from tensorloft._transport.lanes import local
from tensorloft._transport.lanes.base import StalePlan
from tensorloft._transport.lanes.grpc import GrpcLane
from tensorloft._transport.plans import fetch_plan
from tensorloft._values.framing import framed
from tests.support.relay import Relay
from tests.support.server import wait_for
from tests.support.services import fetch, free_port
from tests.support.trees import MIB, noise, same


def mixed_tree():
    """Pieces that are packed, mapped, larger than a span, equal and empty."""
    return {
        "large": noise(0, 17 * MIB + 4),
        "layers": [{"w": noise(n, 2 * MIB), "b": noise(n, 12)} for n in (1, 2)],
        "half": noise(3).view(ml_dtypes.bfloat16).reshape(8, -1),
        "again": noise(1, 2 * MIB),
        "counters": (np.array(0), np.array(0)),
        "empty": np.empty((0, 3)),
        "nothing": None,
    }


def arrays_of(tree):
    layers = [array for layer in tree["layers"] for array in layer.values()]
    return [tree["large"], tree["half"], tree["again"], *tree["counters"], *layers]


def test_arrays_are_exact_aligned_writable_and_their_own(loft):
    loft.save("t", mixed_tree())
    first, second = loft.load("t"), loft.load("t")
    assert same(first, mixed_tree())
    for one, other in itertools.combinations(arrays_of(first), 2):
        assert not np.shares_memory(one, other)
    for array in arrays_of(first):
        assert array.ctypes.data % 64 == 0
        array[...] = 1
    assert same(second, mixed_tree())
    assert same(loft.load("t"), mixed_tree())


def test_a_path_gives_a_subtree_or_a_leaf(loft):
    tree = mixed_tree()
    loft.save("t", tree)
    assert same(loft.load("t", ("layers",)), tree["layers"])
    assert same(loft.load("t", ("layers", 1, "b")), tree["layers"][1]["b"])
    assert same(loft.load("t", "large"), tree["large"])
    assert loft.load("t", ("nothing",)) is None


def test_ten_thousand_leaves_cost_a_few_calls(loft, server):
    def requests():
        lines = fetch(f"{server.http}/metrics", server.token)[1].decode().splitlines()
        ours = [line for line in lines if line.startswith("tensorloft_requests_total")]
        return sum(float(x.split()[-1]) for x in ours if "TreeService" in x or "/blobs" in x)

    tree = {f"leaf{n}": np.full(4, n) for n in range(10_000)}
    before = requests()
    loft.save("t", tree)
    assert same(loft.load("t"), tree)
    assert 3 <= requests() - before <= 8


def test_loaded_arrays_hold_no_descriptors_and_outlive_their_version(loft):
    tree = [noise(n, 2 * MIB) for n in range(4)]
    loft.save("t", tree)
    loft.load("t")
    before = psutil.Process().num_fds()
    loaded = [loft.load("t") for _ in range(10)]
    gc.collect()
    assert psutil.Process().num_fds() <= before + 1
    loft.delete("t@1")
    assert loft.gc(empty_trash=True).freed_bytes >= 8 * MIB
    assert all(same(each, tree) for each in loaded)


def test_a_stream_gives_every_tensor_in_read_order(loft):
    names = ["lm_head.weight", "model.layers.10.mlp.up_proj.weight", "model.embed_tokens.weight"]
    names += [f"model.layers.{n}.mlp.up_proj.weight" for n in range(10)]
    tree = {name: noise(n, MIB).reshape(512, -1) for n, name in enumerate(names)}
    loft.save("t", tree)
    in_order = [*names[2:], names[1], names[0]]
    assert same(list(loft.stream("t")), [(name, tree[name]) for name in in_order])


def test_a_stream_hands_over_its_first_tensor_before_the_rest_has_moved(server, workspace):
    with Relay(server) as relay, relay.connect(workspace=workspace) as loft:
        loft.save("t", [noise(n, 4 * MIB) for n in range(16)])
        relay.moved_bytes = 0
        next(loft.stream("t"))
        assert 4 * MIB < relay.moved_bytes < 16 * MIB


def test_a_transfer_that_is_cut_off_is_taken_up_again(server, workspace):
    tree = [noise(n, 6 * MIB) for n in range(4)]
    with Relay(server) as relay, relay.connect(workspace=workspace, retry_s=30) as loft:

        def with_a_cut(call):
            relay.cut_at_bytes = relay.moved_bytes + 2 * MIB
            result = call()
            assert relay.cut_at_bytes == math.inf
            return result

        assert with_a_cut(lambda: loft.save("t", tree)).number == 1
        assert same(with_a_cut(lambda: loft.load("t")), tree)
        assert same(with_a_cut(lambda: loft.tensor("t", 0)[::2]), tree[0][::2])


def test_auto_passes_over_the_lanes_that_do_not_work_and_a_chosen_one_says_why(start_server):
    server = start_server("--public-url", f"http://127.0.0.1:{free_port()}")
    (server.data / "blobs/store.json").write_text('{"id": "another", "format_version": 1}')
    with server.connect() as loft:
        loft.save("t", noise(0))
        assert same(loft.load("t"), noise(0))
    for lane, cause in ("local", "another machine"), ("http", "does not answer"):
        with server.connect(lane=lane) as loft, pytest.raises(tensorloft.Unavailable, match=cause):
            loft.load("t")


def test_auto_moves_no_bytes_through_grpc_when_it_need_not(server, workspace):
    with Relay(server) as relay, relay.connect(workspace=workspace, lane=" Auto ") as loft:
        loft.save("t", noise(0, 4 * MIB))
        relay.moved_bytes = 0
        assert same(loft.load("t"), noise(0, 4 * MIB))
        assert relay.moved_bytes < 10_000


def test_an_unknown_lane_is_refused(server):
    with pytest.raises(tensorloft.InvalidInput, match="auto, local, http, grpc"):
        server.connect(lane="rdma")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_use_its_parents_client(loft):
    loft.save("t", noise(0))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: loft.save("t", [loft.load("t")])
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert same(loft.load("t"), [noise(0)])


def test_a_small_array_does_not_keep_its_large_neighbours(loft):
    loft.save("t", [noise(0, 8 * MIB), noise(1)])
    owner = loft.load("t")[1]
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    assert owner.nbytes < 2 * 4096


def test_a_blobs_url_answers_any_range_and_outlives_callers_who_hang_up(start_server):
    server, data = start_server(), noise(0, 48 * MIB).tobytes()
    with server.connect() as loft:
        loft.save("t", np.frombuffer(data, np.uint8))
        [blob] = fetch_plan(loft._session.connection, "t", ()).blobs
    assert fetch(blob.url) == (200, data)
    for wanted, part in ("5-9", data[5:10]), ("-3", data[-3:]), (f"{len(data) - 1}-", data[-1:]):
        assert fetch(blob.url, Range=f"bytes={wanted}") == (206, part)
    for wrong in f"bytes={len(data)}-", "bytes=9-5", "lines=1-2":
        assert fetch(blob.url, Range=wrong)[0] == 416

    process = psutil.Process(server.process.pid)
    before = process.num_fds()
    request = f"GET /blobs/{blob.ticket} HTTP/1.1\r\nHost: x\r\nRange: bytes=0-\r\n\r\n".encode()
    with ExitStack() as stalled:
        for _ in range(20):
            link = stalled.enter_context(socket.create_connection(("127.0.0.1", server.http_port)))
            link.sendall(request)
            assert link.recv(12) == b"HTTP/1.1 206"
        assert fetch(blob.url, Range="bytes=0-") == (206, data)
    wait_for(lambda: process.num_fds() <= before + 1, 20, "descriptors to be closed")
    assert server.stop() == 0
    assert "Traceback" not in server.log()


def test_a_tensor_that_outlasts_many_plans_is_fetched_once(server, workspace, monkeypatch):
    read, used, lock = GrpcLane.read, set(), threading.Lock()

    def read_once_a_plan(lane, blob, offset, into):
        with lock:
            if lane in used:
                raise StalePlan  # As when its ticket has expired.
            used.add(lane)
        read(lane, blob, offset, into)

    monkeypatch.setattr(GrpcLane, "read", read_once_a_plan)
    monkeypatch.setattr("tensorloft._transport.transfer._LARGEST_SPAN_BYTES", MIB)
    with server.connect(workspace=workspace, lane="grpc") as loft:
        assert same(loft.load(loft.save("t", noise(0, 6 * MIB))), noise(0, 6 * MIB))
    assert len(used) == 6


@pytest.mark.parametrize(
    "garble", [lambda m: m[:-9], lambda m: next(framed([m]))], ids=["short", "long"]
)
def test_a_garbled_message_is_reported(server, workspace, monkeypatch, garble):
    damages, init = [garble], GrpcLane.__init__

    def with_damage(lane, connection):
        init(lane, connection)
        call = lane._call
        lane._call = lambda request: (damages.pop()(m) if damages else m for m in call(request))

    monkeypatch.setattr(GrpcLane, "__init__", with_damage)
    with server.connect(workspace=workspace, lane="grpc") as loft:
        with pytest.raises(tensorloft.CorruptData, match="damaged on its way"):
            loft.load(loft.save("t", noise(0)))
        damages.append(lambda m: m[:-1] + b"x")  # The checksums find this one, as on every lane.
        assert same(loft.load("t"), noise(0)) and not damages


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's file systems")
def test_files_on_a_network_disk_are_read_and_not_mapped(start_server, monkeypatch):
    def mapped_blobs():
        return [each for each in psutil.Process().memory_maps() if str(server.data) in each.path]

    server, tree = start_server(), [noise(0, 2 * MIB), noise(1, 17 * MIB)]
    with server.connect(lane="local") as loft:
        loaded = loft.load(loft.save("t", tree))
        assert mapped_blobs()
        monkeypatch.setattr(local, "_OWN_FILE_SYSTEMS", {})
        loaded = loft.load("t")
    gc.collect()
    assert not mapped_blobs()
    assert same(loaded, tree)
