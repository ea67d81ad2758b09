"""Random kills, and a long mixed load, under every kind of work at once."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import psutil
import pytest

from tensorloft._transport.lanes.choice import LANES
from tests.deploy.usage import curve
from tests.faults.load import Collector, Compactor, Logger, Patcher, Saver
from tests.faults.sweeping import leaves_no_garbage
from tests.support.server import wait_for
from tests.support.trees import MIB, blob_files, noise

KINDS = {
    *(f"saving by {lane}" for lane in LANES),
    *("saving a delta", "logging", "compacting", "collecting"),
    *("deleting a version", "deleting a trial"),
}
EFFECTS = {
    *("deltas sent as patches", "pieces compacted"),
    *("entries emptied from the trash", "blobs removed"),
}


@pytest.fixture
def server(start_server):
    """Its tracebacks are shown even where a caller has failed first."""
    yield (own := start_server("--upload-idle-s", 3))
    _, mark, rest = own.log().partition("Traceback")
    assert not mark, rest[:6000]


@contextmanager
def running(*works, over=None):
    """Call each work again and again on a thread, and yield a check that none has failed.

    None is called again once the block has ended, or `over` is set.
    """
    over = over or threading.Event()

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


@pytest.mark.parametrize(
    "kills", [5, *(pytest.param(each, marks=pytest.mark.soak) for each in (40, 1000))]
)
def test_random_kills_lose_no_acknowledged_write(server, kills, record_property):
    chance = random.Random(0)
    callers = [Saver(server, lane) for lane in LANES]
    callers += [kind(server) for kind in (Patcher, Logger, Compactor, Collector)]
    cut_short = Counter()

    def answer_count():
        return sum(each.acknowledged[kind] for each in callers for kind in KINDS)

    for _ in range(kills):
        # Paced by the answers, so that kills fall late in an operation on a slow machine too.
        due = answer_count() + int(chance.expovariate(1 / 3))
        with running(*callers, over=(over := threading.Event())) as check:
            wait_for(lambda due=due: check() and answer_count() >= due, what="answers")
            time.sleep(chance.uniform(0, 0.1))
            over.set()
            before = [each.under_way for each in callers]
            server.kill()
            unanswered = zip(before, (each.under_way for each in callers), strict=True)
            cut_short.update(then[0] for then, now in unanswered if then and then == now)
            server.start()
        for each in callers:
            each.check()
        assert callers[-1].loft.fsck(deep=True, trash=True) == []
    for each in callers:
        each.close()
    acknowledged = sum((each.acknowledged for each in callers), Counter())
    record_property("acknowledged", dict(sorted(acknowledged.items())))
    record_property("cut short", dict(sorted(cut_short.items())))
    if kills >= 40:
        assert set(acknowledged) == KINDS | EFFECTS
    if kills >= 1000:
        assert set(cut_short) == KINDS
    assert leaves_no_garbage(server, lambda: blob_files(server.data))


@pytest.mark.soak
def test_ten_minutes_of_mixed_load_leave_memory_threads_and_descriptors_flat(
    start_server, record_property
):
    server = start_server("--gc-interval-s", 2, "--trash-days", 0)
    writers, numbers = [Saver(server, lane) for lane in LANES], itertools.count()
    process = psutil.Process(server.process.pid)

    def write_and_read(writer):
        writer()
        writer.check()

    def visit():
        with server.connect() as loft:
            with loft.trial("visit", f"t{next(numbers)}") as trial:
                trial.log({"loss": 1}, step=1)
                version = trial.save({"w": noise(trial.id, MIB)}, step=1)
            board = loft.boards.launch(trial_ids=[trial.id])
            assert curve(server.http, server.token, board) == [1]
            assert loft.compute("t['w'].shape[0]", {"t": version}).value == MIB // 4
            assert len(loft.stats(version)) == len(loft.tensor(version, "w")[:1]) == 1
            assert len(loft.summary("visit")) == 1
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
    with running(*(partial(write_and_read, each) for each in writers), visit) as check:
        while check() and len(samples) < 600:
            time.sleep(1)
            samples.append(gauges())
    minutes = np.median(np.reshape(samples, (10, 60, -1)), axis=1)
    record_property("gauges by minute", minutes.T.tolist())
    record_property("saves, visits", (sum(each.step for each in writers), next(numbers)))
    for writer in writers:
        writer.close()
    assert (minutes[-1] <= 1.1 * minutes[3]).all(), minutes
    assert "Traceback" not in server.log()
