"""`trial.log` and its kin."""

import math
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest

import tensorloft
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub
from tests.support import needs
from tests.support.server import wait_for


def values(loft, tag="loss"):
    return loft.scalars("sweep", "a", tag, raw=True).values.tolist()


def test_logged_scalars_come_back_exactly(loft):
    logged = [0.123456789012, -0.0, math.nan, math.inf, -math.inf, 5e-324]
    with loft.trial("sweep", "a") as trial:
        for number, value in enumerate(logged):
            trial.log({"loss": value}, step=2**40 + number, wall_time=10.5 + number)

    series = loft.scalars("sweep", "a", "loss")

    assert series.values.tobytes() == np.array(logged).tobytes()
    assert series.steps.tolist() == [2**40 + number for number in range(6)]
    assert series.wall_times.tolist() == [10.5 + number for number in range(6)]
    assert loft.trial("sweep", "a").id == trial.id == loft.experiment("sweep").trials[0].id


def test_a_masked_value_is_nan_and_not_zero(loft):
    with loft.trial("sweep", "a") as trial:
        for step, value in enumerate([np.ma.masked, np.ma.array([2.0]), np.ma.masked_all(1)]):
            trial.log({"loss": value}, step)
    np.testing.assert_equal(loft.scalars("sweep", "a", "loss").values, [np.nan, 2, np.nan])


@pytest.mark.parametrize("framework", ["numpy", "jax", "torch"])
def test_a_frameworks_scalars_and_steps_are_taken(loft, framework):
    if framework == "numpy":
        given = [np.float32(1.5), np.array(1.5), np.array([[1.5]]), ml_dtypes.bfloat16(1.5)]
        given, step = [*given, Decimal("1.5")], np.int64(3)
    elif framework == "jax":
        jnp = needs.module("jax.numpy")
        given, step = [jnp.array(1.5), jnp.array([1.5], jnp.bfloat16)], jnp.array(3)
    else:
        torch = needs.module("torch")
        given = [torch.tensor(1.5, requires_grad=True) * 1, torch.tensor([1.5]).bfloat16()]
        step = torch.tensor(3)
    with loft.trial("sweep", "a") as trial:
        for value in given:
            trial.log({"loss": value}, step)
    assert values(loft) == [1.5] * len(given)
    assert loft.scalars("sweep", "a", "loss").steps.tolist() == [3]


def test_nested_dicts_are_joined_with_slashes(loft):
    with loft.trial("sweep", "a") as trial:
        trial.log({"loss": 1}, 0)
        trial.log({"loss": {"train": True, "by": {0: 3}}}, 0)
    assert [values(loft, tag) for tag in ("loss", "loss/train", "loss/by/0")] == [[1], [1], [3]]


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda t: t.log({"ok": 1, "loss": b"0.5"}, 0), "'loss' must be one real number"),
        (lambda t: t.log({"loss": np.complex64(1j)}, 0), "one real number"),
        (lambda t: t.log({"loss": np.zeros(3)}, 0), r"shape \(3,\)"),
        (lambda t: t.log({"loss": 10**400}, 0), "one real number"),
        (lambda t: t.log({"loss": 1}, 0.5), "step must be a whole number"),
        (lambda t: t.log({"loss": np.full((8, 9), 2.5)}, 0), r"shape \(8, 9\); reduce it"),
        (lambda t: t.log({"loss": np.ones((8, 1))}, 0), r"shape \(8, 1\); reduce it"),
        (lambda t: t.log({"ok": 1, "t": "x" * (13 << 20)}), "limit on bytes of one logged"),
        (lambda t: t.log_image("i", np.zeros((2, 5, 5, 3)), caption=["a"]), "1 captions for 2"),
        (lambda t: t.log_table("t", [[1, 2]]), "pass `columns=`"),
        (lambda t: t.log_table("t", {"a": [1], "b": []}), "make them equal"),
        (lambda t: t.log_table("t", {"a": "text"}), "the column 'a' must be a list"),
        (lambda t: t.log_table("t", [[1, 2]], columns=["a", "a"]), "same name"),
        (lambda t: t.log_table("t", [{"a": tensorloft.Image(0)}]), "cannot hold an image"),
        (lambda t: t.log({"loss": 1}, 2**63), "64 bits"),
        (lambda t: t.log(0.5, 0), "pass a dict"),
        (lambda t: t.log({1: 1}, 0), "must be a string"),
        (lambda t: t.log({"": 1}, 0), "empty"),
        (lambda t: t.log({"\ud800": 1}, 0), "not valid Unicode"),
        (lambda t: t.log({"x" * 4097: 1}, 0), "limit on bytes of a key or tag"),
        (lambda t: t.log_text("t", b"bytes", 0), "must be a string"),
        (lambda t: t.log_text("t", "x" * (13 << 20), 0), "limit on bytes of one logged"),
        (lambda t: t.log_image("i", np.zeros((5, 5, 5)), 0), r"shape \(5, 5, 5\)"),
        (lambda t: t.log_image("i", b"<svg/>", 0), "not a PNG"),
        (lambda t: t.log_histogram("h", ["a"], 0), "real numbers"),
        (lambda t: t.log_histogram("h", [1], 0, bins=0), "bins is 0"),
        (lambda t: t.log_hparams({"notes": "x" * (2 << 20)}), "limit on bytes of a trial's hyper"),
    ],
)
def test_bad_input_is_refused_at_the_call_and_logs_nothing(loft, call, complaint):
    with loft.trial("sweep", "a") as trial, pytest.raises(tensorloft.InvalidInput, match=complaint):
        call(trial)
    assert loft.series("sweep") == []


def test_points_arrive_without_a_flush(loft):
    loft.trial("sweep", "a").log({"loss": 1}, 0)
    wait_for(lambda: loft.series("sweep"))


def test_closing_the_connection_flushes_and_ends_logging(server, workspace, loft):
    with server.connect(workspace=workspace) as other:
        trial = other.trial("sweep", "a")
        trial.log({"loss": 1}, 0)
    assert values(loft) == [1]
    with pytest.raises(tensorloft.InvalidInput, match="closed"):
        trial.log({"loss": 2}, 1)


def test_a_backlog_larger_than_a_request_arrives_in_order(loft):
    with loft.trial("sweep", "a") as trial:
        for step in range(150_000):
            trial.log({"loss": float(step)}, step)
        for step in range(3):
            trial.log_text("notes", "x" * (7 << 20), step)
    assert values(loft) == list(range(150_000))
    assert [each.point_count for each in loft.series("sweep")] == [150_000, 3]


def test_threads_may_share_a_trial(loft):
    def log(number):
        for step in range(number, 4000, 8):
            trial.log({"loss": step}, step)
            if step % 500 < 8:
                trial.flush()

    with loft.trial("sweep", "a") as trial, ThreadPoolExecutor(8) as threads:
        list(threads.map(log, range(8)))
    assert sorted(values(loft)) == list(range(4000))


@pytest.mark.parametrize(
    "ending",
    [
        "log()",
        "log(); raise SystemExit(3)",
        "import atexit; atexit.register(log)",
        "import multiprocessing as m; p = m.get_context('fork').Process(target=log); p.start()",
    ],
    ids=["plain", "exit", "atexit", "fork"],
)
def test_a_program_that_just_ends_loses_nothing(server, workspace, loft, ending):
    script = f"""
        import sys, tensorloft
        trial = tensorloft.connect(*sys.argv[1:]).trial("sweep", "a")
        trial.log({{"loss": 1}}, 0)
        def log(): trial.log({{"loss": 2}}, 1)
        trial.log_image("i", [[0.5]], 0)
        assert not {{"tensorboard", "torch", "jax", "PIL"}} & sys.modules.keys()
        {ending}
    """
    command = [sys.executable, "-c", textwrap.dedent(script), server.address, server.token]
    done = subprocess.run([*command, workspace], capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stderr
    assert values(loft) == [1, 2]


def test_a_loss_does_not_hide_why_training_stopped(loft, caplog):
    with pytest.raises(ZeroDivisionError), loft.trial("sweep", "a") as trial:
        loft.delete_trial("sweep", "a")
        trial.log({"loss": 1}, 0)
        raise ZeroDivisionError
    assert "kept in the spool" in caplog.text


def test_hparams_keep_their_kinds_and_add_up(loft):
    with loft.trial("sweep", "a") as trial:
        trial.log_hparams({"lr": 0.1, "layers": np.int32(4), "opt": {"name": "adam"}})
        trial.flush()
        trial.log_hparams({"lr": 0.2, "amp": True, "betas": (0.9, 1), "seed": 2**60 + 1, "x": None})

    (summary,) = loft.summary("sweep")

    assert repr(summary.hparams) == repr(
        {
            "amp": True,
            "betas": [0.9, 1],
            "layers": 4,
            "lr": 0.2,
            "opt/name": "adam",
            "seed": 2**60 + 1,
            "x": None,
        }
    )


def test_a_batch_sent_twice_is_stored_once(loft):
    stub, trial = loft._session.connection.stub(RunServiceStub), loft.trial("sweep", "a")
    for sequence in 1, 1, 2, 1, 2:
        points = pb.ScalarPoints(tag="loss", steps=[sequence], values=[sequence])
        stub.Log(
            pb.LogRequest(trial_id=trial.id, writer_id="w", sequence=sequence, scalars=[points])
        )
    assert values(loft) == [1, 2]


@pytest.mark.parametrize(
    "fields",
    [
        {"writer_id": ""},
        {"sequence": 0},
        {"begin_time": math.nan},
        {"scalars": [{"tag": "a", "steps": [1], "values": [1]}, {"tag": "b", "steps": [1]}]},
        {"scalars": [{"steps": [1], "values": [1]}]},
        {"media": [{"tag": "nothing"}]},
        {"media": [{"tag": "h", "histogram": {"edges": [2, 1], "counts": [1]}}]},
        {"media": [{"tag": "h", "histogram": {"edges": [1], "counts": [1]}}]},
        {"hparams": {"lr": {}}},
    ],
)
def test_the_server_refuses_a_malformed_batch_whole(loft, fields):
    sound = {"trial_id": loft.trial("sweep", "a").id, "writer_id": "w", "sequence": 1}
    with pytest.raises(tensorloft.InvalidInput):
        loft._session.connection.stub(RunServiceStub).Log(pb.LogRequest(**sound | fields))
    assert loft.series("sweep") == []


def test_fifty_writers_beside_a_dashboard_lose_no_point(server, workspace, loft, caplog):
    from tests.support.events import launch_board

    loft.trial("sweep", "w0")
    board = launch_board(server, loft, loft.experiment("sweep"))
    together, done = threading.Barrier(50), threading.Event()

    def write(number):
        with server.connect(workspace=workspace, retry_s=0) as own:
            together.wait()
            with own.trial("sweep", f"w{number}") as trial:
                for step in range(200):
                    trial.log({"loss": number + step, "lr": 1}, step)
                    if step % 25 == 0:
                        trial.flush()

    def watch():
        curves = 0
        while not done.is_set():
            for run in list(board.json("plugin/scalars/tags"))[-3:]:
                points = board.json("plugin/scalars/scalars", run=run, tag="loss")
                assert [step for _, step, _ in points] == list(range(len(points)))
                curves += 1
        return curves

    with ThreadPoolExecutor(51) as threads:
        watching = threads.submit(watch)
        try:
            list(threads.map(write, range(50)))
        finally:
            done.set()
        assert watching.result() > 0

    assert caplog.text == ""
    for number in range(50):
        stored = loft.scalars("sweep", f"w{number}", "loss", raw=True).values.tolist()
        assert stored == [number + step for step in range(200)]
