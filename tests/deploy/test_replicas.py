"""Servers that share nothing but PostgreSQL and a bucket, while one of the three fails."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorloft
from tests.deploy.usage import LOSSES, curve, log_losses
from tests.support.server import wait_for
from tests.support.services import S3, Postgres, fetch


def weights(writer, step):
    return np.random.default_rng([writer, step]).random(20_000)


def test_nothing_acknowledged_is_lost_or_doubled_when_a_replica_is_killed(
    start_server, postgres_url, s3_arguments
):
    arguments = "--database", postgres_url, *s3_arguments, "--board-lease-s", 2
    doomed, survivor = start_server(*arguments), start_server(*arguments)
    with doomed.connect() as loft:
        trial_ids = [log_losses(loft).id]
        boards = [
            loft.boards.launch(trial_ids=trial_ids, pool=pool, idle_timeout_s=0)
            for pool in ("shared", "process")
        ]
    for board in boards:
        assert curve(survivor.http, doomed.token, board) == LOSSES

    steps, over = [0, 0, 0], threading.Event()

    def train(writer):
        addresses = [doomed.address, survivor.address]
        with (
            tensorloft.connect(addresses, doomed.token) as loft,
            loft.trial("sweep", f"w{writer}") as trial,
        ):
            while not over.is_set():
                step = steps[writer]
                trial.log({"loss": step}, step=step)
                version = trial.save(weights(writer, step), step=step)
                trial.flush()
                assert np.array_equal(loft.load(version.ref), weights(writer, step))
                steps[writer] += 1

    with ThreadPoolExecutor(len(steps)) as threads:
        writers = [threads.submit(train, writer) for writer in range(len(steps))]

        def let_each_take(more_steps):
            goal = max(steps) + more_steps
            wait_for(lambda: min(steps) >= goal or any(each.done() for each in writers))

        try:
            let_each_take(5)
            doomed.kill()
            let_each_take(5)
        finally:
            over.set()
        for each in writers:
            each.result()

    with survivor.connect() as loft:
        for writer, count in enumerate(steps):
            versions = loft.versions(f"sweep/w{writer}")
            assert [each.step for each in versions] == list(range(count))
            for each in versions:
                assert np.array_equal(loft.load(each.ref), weights(writer, each.step))
            logged = loft.scalars("sweep", f"w{writer}", "loss", raw=True)
            assert list(logged.values) == list(range(count))
    for board in boards:
        assert wait_for(lambda b=board: curve(survivor.http, doomed.token, b)) == LOSSES
    survivor.cli("fsck", "--deep")
    assert "Traceback" not in survivor.log()


def test_outages_are_unavailable_and_service_returns_without_a_restart(start_server, monkeypatch):
    def problems():
        return json.loads(fetch(f"{server.http}/readyz")[1])["problems"]

    with Postgres() as database, S3() as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        server = start_server("--database", database.new_database(), "--blobs", bucket.new_prefix())
        with server.connect(retry_s=0) as loft:
            board = loft.boards.launch(trial_ids=[log_losses(loft).id])
            loft.save("t", weights(0, 0))
        for step, (service, part) in enumerate([(database, "database"), (bucket, "blobs")], 1):
            service.stop()
            wait_for(lambda part=part: problems() == [part])
            assert fetch(f"{server.http}/healthz")[0] == 200
            assert fetch(f"{server.http}/readyz")[0] == {"database": 503, "blobs": 200}[part]
            for lane in "grpc", "http", "auto":
                with (
                    server.connect(lane=lane, retry_s=0) as loft,
                    pytest.raises(tensorloft.Unavailable),
                ):
                    loft.load("t")
            with server.connect(retry_s=0) as loft:
                with pytest.raises(tensorloft.Unavailable, match=r"database|bucket"):
                    loft.save("t", weights(0, step))
                service.start()
                wait_for(lambda: not problems())
                assert np.array_equal(loft.load("t"), weights(0, step - 1))
                assert loft.save("t", weights(0, step)).number == step + 1
            assert wait_for(lambda: curve(server.http, server.token, board)) == LOSSES
        server.cli("fsck", "--deep")
        assert server.stop() == 0
    assert "Traceback" not in server.log()
