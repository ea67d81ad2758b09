"""Either side may stop at any moment, and no point is lost or stored twice."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import tensorloft
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub
from tensorloft_server.runs.event_files.files import _PART_BYTES
from tests.support.events import append, opening, scalar
from tests.support.server import COMMAND, ServerProcess, wait_for


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("restarted") / "data") as server:
        yield server


@contextmanager
def killed(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


def ramp(steps):
    return b"".join(scalar(step, step) for step in steps)


def stored(loft, experiment, trial="."):
    try:
        return loft.scalars(experiment, trial, "loss", raw=True).steps.tolist()
    except (tensorloft.NotFound, tensorloft.Unavailable):
        return []


def test_logging_rides_out_a_restart_without_waiting_for_it(own, caplog):
    with own.connect(retry_s=0) as loft:
        with loft.trial("outage", "a", patience_s=120) as trial:
            trial.log({"loss": 0}, 0)
            trial.flush()
            with killed(own):
                for step in range(1, 1000):
                    trial.log({"loss": step}, step)
                wait_for(lambda: "until it is back" in caplog.text)
                trial.log({"loss": 0}, 0)  # From the same writer, so it hides nothing.

        assert stored(loft, "outage", "a") == [*range(1000), 0]
        assert len(loft.scalars("outage", "a", "loss")) == 1000
        assert "gave up" not in caplog.text


def test_following_outlives_restarts_of_either_side(own, tmp_path):
    logs, said = tmp_path / "followed", tmp_path / "said"

    @contextmanager
    def following():
        command = [*COMMAND, "sync", logs, "--follow", "--address", own.address]
        with said.open("ab") as output:
            process = subprocess.Popen([*command, "--token", own.token], stderr=output)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    with own.connect() as loft:
        append(logs, opening() + ramp(range(10)) + ramp([10])[:20])
        with following():
            wait_for(lambda: stored(loft, "followed") == list(range(10)))
            with killed(own):
                append(logs, ramp([10])[20:] + ramp(range(11, 20)))
                append(logs / "new", ramp([7]))
                wait_for(lambda: "waiting for the server" in said.read_text())
            wait_for(lambda: stored(loft, "followed", "new") == [7])
        append(logs, ramp(range(20, 30)))
        said.unlink()
        with following() as process:
            wait_for(lambda: "Following" in said.read_text())
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0

        assert stored(loft, "followed") == list(range(30))


def test_following_in_a_thread_restores_a_deleted_trial_that_grows(loft, tmp_path):
    stop = threading.Event()
    append(tmp_path, ramp([0]))
    with ThreadPoolExecutor() as threads:
        following = threads.submit(loft.sync, tmp_path, "logs", follow=True, stop=stop)
        try:
            wait_for(lambda: stored(loft, "logs"))
            loft.delete_experiment("logs")
            append(tmp_path, ramp([1]))
            wait_for(lambda: stored(loft, "logs") == [0, 1])
        finally:
            stop.set()
    assert following.result().id == loft.experiment("logs").id


@pytest.fixture(scope="module")
def long_file():
    """More than the server takes in one transaction."""
    return opening() + b"".join(
        scalar(step, 0, "loss") + scalar(step, 0, "p" * 400) for step in range(30_000)
    )


def test_senders_that_race_store_each_point_once(loft, tmp_path, long_file):
    append(tmp_path, long_file)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: loft.sync(tmp_path, "logs"), range(4)))
    assert stored(loft, "logs") == list(range(30_000))


def test_a_kill_in_mid_file_keeps_what_was_committed_and_the_rest_follows(own, tmp_path, long_file):
    path, release = append(tmp_path, long_file), threading.Event()
    with own.connect() as loft, ThreadPoolExecutor() as threads:
        first = pb.AppendEventsRequest(trial_id=loft.trial("cut", ".").id, name=path.name)

        def requests():
            yield first
            yield pb.AppendEventsRequest(data=long_file[: _PART_BYTES + (1 << 20)])
            release.wait(120)

        sending = threads.submit(
            loft._session.connection.stub(RunServiceStub).AppendEvents, requests()
        )
        committed = wait_for(lambda: stored(loft, "cut"))
        with killed(own):
            release.set()
            assert isinstance(sending.exception(), tensorloft.Unavailable)

        assert wait_for(lambda: stored(loft, "cut")) == committed
        assert len(committed) < 30_000
        loft.sync(tmp_path, "cut")
        assert stored(loft, "cut") == list(range(30_000))


def test_a_stock_stub_may_repeat_bytes_but_not_leave_a_gap(loft):
    stub, data = loft._session.connection.stub(RunServiceStub), ramp(range(1, 11))
    file = {"trial_id": loft.trial("logs", ".").id, "name": "events"}

    def send(start, stop):
        request = pb.AppendEventsRequest(**file, offset=start, data=data[start:stop])
        return stub.AppendEvents([request]).file.stored_bytes

    size = len(data) // 10
    assert [send(0, 3 * size + 5), send(0, size), send(7, 5 * size)] == [
        3 * size,
        3 * size,
        5 * size,
    ]
    with pytest.raises(tensorloft.Conflict, match="send it from there"):
        send(6 * size, None)
    assert stored(loft, "logs") == [1, 2, 3, 4, 5]
