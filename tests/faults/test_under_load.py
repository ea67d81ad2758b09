"""Random kills, and a long mixed load, under concurrent saves, logging and collection."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

import tensorloft
from tests.deploy.usage import curve
from tests.support.server import wait_for
from tests.support.trees import MIB, blob_files, noise, same

WRITERS = ("auto", "http", "grpc")
KEPT = 3


def tree_at(writer, step):
    """One tensor is the step's own, one lasts some steps, and one is every writer's."""
    own = WRITERS.index(writer)
    return [noise([own, step, 0], MIB + 4 * own), noise([own, step // 5, 1]), noise([9, step % 7])]


@contextmanager
def running(*works):
    """Call each work again and again on a thread, and yield a check that none has failed."""
    over = threading.Event()

    def repeat(work):
        while not over.is_set():
            work()

    with ThreadPoolExecutor(len(works)) as threads:
        futures = [threads.submit(repeat, work) for work in works]

        def check():
            for future in futures:
                if future.done():
                    future.result()
            return True

        try:
            yield check
        finally:
            over.set()
    check()


class Writer:
    """Notes what was acknowledged, and checks after each step that all of it is there."""

    def __init__(self, server, name):
        self.name = name
        self.loft = server.connect(lane=name, retry_s=120)
        self.trial = self.loft.trial("load", name, patience_s=120)
        self.step = 0

    def __call__(self):
        step = self.step + 1
        self.trial.log({"loss": step}, step=step)
        assert self.trial.save(tree_at(self.name, step), step).number == step
        self.trial.flush()
        self.step = step
        if step > KEPT:
            self.loft.delete(f"{self.trial.tree_name}@{step - KEPT}")
        with suppress(tensorloft.Unavailable):  # A lane that was asked for by name does not wait.
            self.check_versions()

    def check_versions(self):
        versions = self.trial.versions()
        assert [each.step for each in versions] == list(range(1, self.step + 1))[-KEPT:]
        assert all(same(self.loft.load(each), tree_at(self.name, each.step)) for each in versions)

    def finish(self):
        with self.loft:
            self.check_versions()
            logged = self.loft.scalars("load", self.name, "loss", raw=True)
            assert list(logged.values) == list(range(1, self.step + 1))
            self.loft.delete(self.trial.tree_name, all_versions=True)


@pytest.mark.parametrize("kills", [5, pytest.param(200, marks=pytest.mark.soak)])
def test_random_kills_lose_no_acknowledged_write(start_server, kills, record_property):
    server = start_server("--gc-interval-s", 0.05, "--upload-idle-s", 3)
    writers, chance = [Writer(server, name) for name in WRITERS], random.Random(0)
    with running(*writers) as check, server.connect(retry_s=120) as admin:
        for _ in range(kills):
            before = sum(each.step for each in writers)
            wait_for(lambda n=before: check() and sum(each.step for each in writers) > n)
            time.sleep(chance.uniform(0, 0.5))
            server.kill()
            server.start()
            assert admin.fsck(deep=True) == []
    with server.connect() as admin:
        assert admin.fsck(deep=True) == []
        for writer in writers:
            writer.finish()
        wait_for(lambda: admin.gc() and not blob_files(server.data), what="an empty store")
    record_property("acknowledged saves", sum(each.step for each in writers))
    assert "Traceback" not in server.log()


@pytest.mark.soak
def test_ten_minutes_of_mixed_load_leave_memory_threads_and_descriptors_flat(
    start_server, record_property
):
    server = start_server("--gc-interval-s", 2)
    writers, numbers = [Writer(server, name) for name in WRITERS], itertools.count()
    process = psutil.Process(server.process.pid)

    def visit():
        with server.connect() as loft:
            with loft.trial("visit", f"t{next(numbers)}") as trial:
                trial.log({"loss": 1}, step=1)
                version = trial.save({"w": noise(trial.id, MIB)}, step=1)
            board = loft.boards.launch(trial_ids=[trial.id])
            assert curve(server.http, server.token, board) == [1]
            assert loft.compute("t['w'].shape[0]", {"t": version}).value == MIB // 4
            assert len(loft.stats(version)) == len(loft.tensor(version, "w")[:1]) == 1
            assert len(loft.summary("load")) == len(WRITERS)
            loft.boards.kill(board.id)
            loft.delete(version)
            loft.delete_trial("visit", trial.name)

    def gauges():
        """The MB, threads and descriptors of the server, and then of its helpers together."""
        found = np.zeros((2, 3))
        for each in process, *process.children():
            with suppress(psutil.NoSuchProcess):
                own = each.memory_info().rss // 10**6, each.num_threads(), each.num_fds()
                found[int(each is not process)] += own
        return found.ravel()

    samples = []
    with running(*writers, visit) as check:
        while check() and len(samples) < 600:
            time.sleep(1)
            samples.append(gauges())
    minutes = np.median(np.reshape(samples, (10, 60, -1)), axis=1)
    record_property("gauges by minute", minutes.T.tolist())
    record_property("saves, visits", (sum(each.step for each in writers), next(numbers)))
    for writer in writers:
        writer.finish()
    assert (minutes[-1] <= 1.1 * minutes[3]).all(), minutes
    assert "Traceback" not in server.log()
