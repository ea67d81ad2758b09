"""Each limit of the design, at it and just past it, on a server whose memory is capped.

What is past a limit is sent by a client that checks nothing, so that the server has to. The cap on
time is each test's timeout. A program's time and memory are tried in `programs/test_guards.py`.
"""

import json
import struct
import sys

import numpy as np
import psutil
import pytest

import tensorloft
from benchmarks.harness import peak_mb
from tensorloft import programs
from tensorloft._core import limits as limits
from tensorloft.proto.v1 import trees_pb2 as pb
from tests.support import events, needs
from tests.support.server import ServerProcess
from tests.support.trees import same

pytestmark = pytest.mark.timeout(120)
GIB = 1 << 30


@pytest.fixture
def server(tmp_path_factory, record_property):
    if not psutil.LINUX:
        needs.missing("memory is capped through Linux's prlimit")
    with ServerProcess(tmp_path_factory.mktemp("capped") / "data") as capped:
        psutil.Process(capped.process.pid).rlimit(psutil.RLIMIT_DATA, (2 * GIB, 2 * GIB))
        yield capped
        record_property("server MB", peak_mb(capped.process.pid))
    assert "Traceback" not in capped.log(), capped.log()


def nested(depth):
    tree = 1
    for _ in range(depth):
        tree = [tree]
    return tree


def log(loft, tag):
    with loft.trial("sweep", "a") as trial:
        trial.log({tag: 1}, step=0)
    return [each.tag for each in loft.series("sweep")] == [tag]


def round_trip(loft, tree, name="t"):
    return same(loft.load(loft.save(name, tree)), tree)


def run_ops(loft, count):
    ops = [programs.PrimOp(["a"], ["a"], "neg") for _ in range(count - 1)]
    graph = programs.ControlFlowGraph([programs.Block(ops, programs.halt_op())])
    return abs(loft.compute(programs.Function(graph, ["a"], ["a"]), {"a": 1}).value) == 1


TRIES = {
    "depth": (limits.TREE_DEPTH, lambda loft, n: round_trip(loft, nested(n))),
    "rank": (limits.TENSOR_RANK, lambda loft, n: round_trip(loft, np.zeros([1] * n))),
    "name": (limits.NAME_BYTES, lambda loft, n: round_trip(loft, 1, "n" * n)),
    "key": (limits.KEY_BYTES, lambda loft, n: round_trip(loft, {"k" * n: 1})),
    "tag": (limits.KEY_BYTES, lambda loft, n: log(loft, "t" * n)),
    "ops": (limits.PROGRAM_OPS, run_ops),
    "nodes": (limits.TREE_NODES, lambda loft, n: round_trip(loft, [None] * (n - 1))),
}


@pytest.mark.parametrize("what", TRIES)
def test_the_limit_itself_works_and_one_more_is_refused_on_both_sides(loft, what, monkeypatch):
    limit, attempt = TRIES[what]
    assert attempt(loft, limit.maximum)
    with pytest.raises(tensorloft.InvalidInput, match=limit.what):
        attempt(loft, limit.maximum + 1)
    monkeypatch.setattr(limits.Limit, "check", lambda *_: None)
    with pytest.raises(tensorloft.TensorloftError, match=limit.what):
        attempt(loft, limit.maximum + 1)


@pytest.mark.soak
@pytest.mark.timeout(300)
def test_a_million_tensors(loft):
    tree = list(np.arange(limits.TREE_NODES.maximum - 1).reshape(-1, 1))
    assert round_trip(loft, tree)


def test_a_tensor_of_a_tebibyte_is_answered_before_it_is_sent(loft):
    most = limits.TENSOR_BYTES.maximum
    with pytest.raises(tensorloft.LimitExceeded, match="bytes of a tensor"):
        loft.save("t", np.broadcast_to(np.uint8(0), most + 1))
    upload_id = loft._session.trees.PlanSave(pb.PlanSaveRequest()).upload_id
    for size_bytes, refusal in (most + 1, "bytes of a tensor"), (most, "not enough|cut short"):
        header = {"upload_id": upload_id, "digests": bytes(32), "sizes_bytes": [size_bytes]}
        with pytest.raises(tensorloft.TensorloftError, match=refusal):
            loft._session.trees.UploadPieces([pb.UploadPiecesRequest(header=header)])


def test_a_header_of_100_mb(loft, tmp_path):
    def pushed(size_bytes):
        header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}})
        path = tmp_path / "large.safetensors"
        path.write_bytes(struct.pack("<Q", size_bytes) + header.encode().ljust(size_bytes) + b"\7")
        return loft.load(loft.push(path, "t"))["w"][0]

    assert pushed(limits.HEADER_BYTES.maximum) == 7
    with pytest.raises(tensorloft.LimitExceeded, match="header"):
        pushed(limits.HEADER_BYTES.maximum + 1)


@pytest.mark.parametrize("excess", [pytest.param(0, marks=pytest.mark.soak), 1])
def test_an_event_record_of_256_mib(loft, tmp_path, excess):
    wanted = limits.EVENT_RECORD_BYTES.maximum + excess
    overhead = len(events.record(graph_def=bytes(1 << 22))) - 16 - (1 << 22)
    record = events.record(graph_def=bytes(wanted - overhead))
    assert len(record) == wanted + 16
    events.append(tmp_path, events.opening() + record + events.scalar(1, 0.5))
    notices = []
    loft.sync(tmp_path, "large", notice=notices.append)
    assert list(loft.scalars("large", ".", "loss").values) == [0.5]
    assert len(loft.series("large")) == 2 - excess
    assert ["past the limit" in text for text in notices[:1]] == [True] * excess


def test_a_server_that_runs_out_of_memory_says_so_and_goes_on(server, loft, tmp_path):
    events.append(tmp_path, events.record(graph_def=bytes(100 << 20)))
    loft.sync(events.append(tmp_path / "warm", events.scalar(0, 1)).parent)  # Starts the threads.
    process = psutil.Process(server.process.pid)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (90 << 20), 2 * GIB))
    with pytest.raises(tensorloft.Unavailable, match="ran out of memory"):
        loft.sync(tmp_path)
    assert round_trip(loft, np.ones(3))


NO_ROOM_FOR_A_LEASES_THREAD = """
import runpy, threading
start = threading.Thread.start
def with_a_vast_stack(thread):
    usual = threading.stack_size(1 << 60 if "lease" in thread.name else 0)
    try:
        start(thread)
    finally:
        threading.stack_size(usual)
threading.Thread.start = with_a_vast_stack
runpy.run_module("tensorloft", run_name="__main__")
"""


def test_a_server_that_cannot_start_a_thread_says_so_and_goes_on(start_server, tmp_path):
    server = start_server(command=(sys.executable, "-c", NO_ROOM_FOR_A_LEASES_THREAD))
    logs = events.append(tmp_path / "logs", events.record(graph_def=bytes(1 << 20))).parent
    with server.connect(retry_s=0) as loft:
        with pytest.raises(tensorloft.Unavailable, match="ran out of memory or threads"):
            loft.sync(logs)
        assert round_trip(loft, np.ones(3))
    assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("pool", "most"), [("shared", 1000), pytest.param("process", 16, marks=pytest.mark.soak)]
)
def test_a_users_live_boards(loft, pool, most):
    chosen = {"trial_ids": [loft.trial("sweep", "a").id], "pool": pool, "wait": False}
    first, *_ = [loft.boards.launch(**chosen) for _ in range(most)]
    with pytest.raises(tensorloft.QuotaExceeded, match=f"{most:,}"):
        loft.boards.launch(**chosen)
    loft.boards.kill(first.id)
    loft.boards.launch(**chosen)
