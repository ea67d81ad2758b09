import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

from tensorloft import Batch, CorruptData, NotFound, PermissionDenied, ProgramError, programs
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft.proto.v1.programs_pb2_grpc import ProgramServiceStub
from tests.server.programs.oracle import define
from tests.support.people import new_person
from tests.support.server import wait_for

MIB = 1 << 20


def forever():
    while True:
        pass


def sandboxes(server):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "programs.machine" in str(child.cmdline()):
                found.append(child)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def spinning(server, function=forever, new_cpu_s=0.8):
    """Start an endless run with a stock stub. Yield its call and its process, once that is busy, or
    if it is a new one, has spent `new_cpu_s`."""
    request = pb.RunProgramRequest(
        program=programs.encode_program(programs.compile_program(function))
    )
    busy_s = {each: each.cpu_times().user + 0.3 for each in sandboxes(server)}
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [("authorization", f"Bearer {server.token}")]
        call = ProgramServiceStub(channel).RunProgram(request, metadata=metadata)
        [process] = wait_for(
            lambda: [p for p in sandboxes(server) if p.cpu_times().user > busy_s.get(p, new_cpu_s)]
        )
        try:
            yield call, process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def test_an_endless_loop_or_one_endless_op_ends_at_the_time_limit(start_server):
    server = start_server("--program-timeout-s", 1)
    with server.connect() as loft:
        for endless in forever, "9 ** 9 ** 9":
            with pytest.raises(ProgramError, match="time limit of 1 s"):
                loft.compute(endless, {})
        assert loft.compute("1 + 1", {}).value == 2


@pytest.mark.parametrize("moment", ["starting", "running"])
def test_the_sandbox_of_a_killed_server_ends_well_before_its_time_is_up(start_server, moment):
    server = start_server("--program-timeout-s", 1000)
    if moment == "running":
        with server.connect() as loft:
            loft.compute("1", {})
    with spinning(server, "9 ** 9 ** 9", new_cpu_s=0) as (_, process):
        server.kill()
        wait_for(lambda: has_ended(process), 30, "the sandbox to end")


@pytest.mark.parametrize(
    "greedy",
    [
        "np.ones(10**12)",
        "np.ones(100 << 17)",
        "[0] * 10**9",
        "[np.ones(9999) for _ in range(9999)]",
    ],
)
def test_a_huge_allocation_ends_that_run_alone(small_loft, greedy):
    with pytest.raises(ProgramError, match="limit of 96 MiB"):
        small_loft.compute(greedy, {})
    assert small_loft.compute("np.ones(80 << 17).sum()", {}).value == 80 << 17


def recursing(n):
    return 0 if n == 0 else 1 + recursing(n - 1)


def test_recursion_goes_a_thousand_deep_and_no_further(loft):
    assert loft.compute(recursing, {"n": 1000}).value == 1000
    with pytest.raises(ProgramError, match="nested more than 1,000 deep"):
        loft.compute(recursing, {"n": -1})


def test_a_cancelled_call_ends_its_own_process_while_others_go_on(small_server, small_loft):
    with spinning(small_server) as (call, process):
        assert small_loft.compute("6 * 7", {}).value == 42
        assert not has_ended(process)
        call.cancel()
        wait_for(lambda: has_ended(process), 30, "the sandbox to end")
    assert small_loft.compute("6 * 7", {}).value == 42


def test_a_sandbox_that_is_killed_fails_only_its_call(small_server, small_loft):
    with spinning(small_server) as (call, process):
        process.kill()
        with pytest.raises(grpc.RpcError, match="ended abruptly"):
            next(call)
    assert small_loft.compute("6 * 7", {}).value == 42


def test_a_sandbox_holds_no_credentials_and_no_way_to_the_store(small_server, small_loft):
    small_loft.compute("1", {})
    process = sandboxes(small_server)[0]
    seen = json.dumps([process.environ(), process.cmdline()])
    assert not any(secret in seen for secret in ("hush", small_server.token, "TENSORLOFT_"))
    assert [each.path for each in process.open_files()] in ([], [str(small_server.log_path)])
    assert process.net_connections("inet") == []


def test_runs_past_the_bound_wait_their_turn(small_server, small_loft):
    with ThreadPoolExecutor(8) as pool:
        runs = [
            pool.submit(small_loft.compute, "sum(range(n))", {"n": 10**5 + n}) for n in range(8)
        ]
        most = 0
        while not all(run.done() for run in runs):
            most = max(most, len(sandboxes(small_server)))
    assert [run.result().value for run in runs] == [sum(range(10**5 + n)) for n in range(8)]
    assert most == 2


@pytest.fixture(scope="module")
def large(small_server):
    """Three checkpoints, each of 16 tensors of 8 MiB: more than a program's memory."""
    with small_server.connect() as loft:
        return [
            loft.save("large", [np.broadcast_to(float(n + k % 2), MIB) for k in range(16)]).ref
            for n in range(3)
        ]


def test_checkpoints_larger_than_the_memory_are_averaged_leaf_by_leaf(small_loft, large):
    result = small_loft.compute("sum(m) / 3", {"m": large}, save_as="mean", map_leaves=True)
    assert (result.tensors_read, result.bytes_read) == (48, 48 * 8 * MIB)
    assert [each.mean for each in small_loft.stats("mean").values()] == [1, 2] * 8


def test_a_tensor_is_freed_after_its_last_use_and_kept_until_then(small_loft, large):
    source = "def f(t):\n    total = 0\n"
    for k in range(16):
        source += f"    for _ in range(2):\n        total += t[{k}].max()\n"
    result = small_loft.compute(define(f"{source}    return total")["f"], {"t": large[0]})
    assert (result.value, result.bytes_read) == (16, 16 * 8 * MIB)
    assert small_loft.compute("sum(x.max() for x in t)", {"t": large[0]}).value == 8


def test_a_batch_runs_in_groups_that_fit_the_memory(small_loft, large):
    def f(t, k):
        w = t[k]
        return (w * w).max() + w.min()

    members = [(ref, k) for ref in large for k in range(7)]
    refs, ks = zip(*members, strict=True)
    result = small_loft.compute(f, {"t": Batch(refs), "k": Batch(ks)})
    assert result.value == [(n + k % 2) * (n + k % 2 + 1) for n in range(3) for k in range(7)]
    assert (result.tensors_read, result.bytes_read) == (21, 21 * 8 * MIB)
    made = small_loft.compute("np.full(2 << 20, n).sum()", {"n": Batch(range(12))})
    assert made.value == [n << 21 for n in range(12)]


def test_damage_fails_the_run_as_damage(small_loft, without_blobs):
    small_loft.save("damaged", {"w": np.arange(5.5)})
    with without_blobs(), pytest.raises(CorruptData, match="tensor w of damaged@1"):
        small_loft.compute("m['w'].sum()", {"m": "damaged"})


def test_every_ref_and_every_save_is_checked_against_the_callers_role(server, workspace, loft):
    with loft.trial("sweep", "a") as trial:
        ref = trial.save(np.ones(2), step=0).ref
    viewer, stranger = new_person(server, roles={workspace: "viewer"}), new_person(server)

    with server.connect(token=viewer.token, workspace=workspace) as client:
        assert client.compute("x.sum()", {"x": ref}).value == 2
        with pytest.raises(PermissionDenied):
            client.compute("x", {"x": ref}, save_as="copy")
        with pytest.raises(NotFound):
            client.compute("1", {"unused": Batch([[ref], [ref, "absent"]])})
    for where in workspace, None:
        with server.connect(token=stranger.token, workspace=where) as client:
            stub = client._session.connection.stub(ProgramServiceStub)
            for ask, arguments in [
                (client.stats, [ref]),
                (client.diff, [ref, ref]),
                (client.compute, ["x", {"x": ref}]),
                (stub.GetLastFinite, [pb.GetLastFiniteRequest(trial_id=trial.id)]),
                (stub.GetFirstNonfinite, [pb.GetFirstNonfiniteRequest(trial_id=trial.id)]),
            ]:
                with pytest.raises((PermissionDenied, NotFound), match=r"role|no "):
                    ask(*arguments)
