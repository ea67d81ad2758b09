"""Jobs of several ranks when one of them, or the server, goes missing."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorloft
from tensorloft._transport import upload
from tensorloft._transport.outbox import outbox
from tests.client.outbox.jobs import away, hear, job, spooled_saves
from tests.support.server import wait_for


def part(rank, save_id, **options):
    tree = {"w": tensorloft.Shard(np.full(2, rank), start=(2 * rank,), shape=(4,))}
    return {"tree": tree, "rank": rank, "world_size": 2, "save_id": save_id, **options}


def test_the_parts_that_a_dead_launch_left_do_not_fail_the_next(
    own, name, spool, monkeypatch, caplog
):
    monkeypatch.setattr(outbox, "_LEFTOVER_RANKS_S", 0.1)
    with own.connect() as loft:
        trial = loft.trial(name, "a")
        trial.save(np.ones(4), 1)
        trial.save_async(step=2, **part(0, "first", timeout_s=0.1))
        with pytest.raises(tensorloft.DeadlineExceeded, match=r"ranks \[1\] have not saved"):
            trial.close()
        [left] = loft.upload()
        assert not left.sent and f"you can remove {left.path}" in left.problem

    caplog.clear()
    with own.connect() as loft, loft.trial(name, "a") as trial:
        assert trial.resume()[1] == 1
        trial.flush()
        trial.save(np.zeros(4), 2)
    assert "an earlier launch left one rank's part of the checkpoint at step 2" in caplog.text
    assert not spooled_saves(spool)


@pytest.mark.parametrize("when", ["training", "closing"])
def test_sigterm_ends_a_rank_that_waits_for_another_and_its_part_still_counts(own, name, when):
    script = f"""
        from tensorloft._transport import upload
        from tensorloft._transport.outbox import saves
        saves.FAILED_JOB_WAIT_S, upload._QUIET_WAIT_S = 0.1, 0
        with tensorloft.connect() as loft, loft.trial(NAME, "a") as trial:
            shard = tensorloft.Shard(np.zeros(2, int), start=(0,), shape=(4,))
            trial.save_async({{"w": shard}}, 1, rank=0, world_size=2, save_id="job")
            say("saved")
            time.sleep({100 * (when == "training")})
    """
    with job(own, name, script) as process:
        hear(process, "saved")
        wait_for(lambda: "rank 0 is still waiting for ranks [1]" in process.stderr.readline())
        process.terminate()
        assert "the job is ending" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM
    with own.connect(spool=f"{own.data}-other") as loft, loft.trial(name, "a") as trial:
        version = trial.save(step=1, **part(1, "job", timeout_s=30))
        assert loft.load(version)["w"].tolist() == [0, 0, 1, 1]


def test_a_rank_waits_for_the_others_through_a_restart_of_the_server(own, name, monkeypatch):
    is_waiting, has_failed = threading.Event(), threading.Event()
    advance = upload.Upload.advance

    def watched(self):
        try:
            return advance(self) or is_waiting.set()
        except tensorloft.Unavailable:
            has_failed.set()
            raise

    monkeypatch.setattr(upload.Upload, "advance", watched)
    with own.connect(retry_s=0) as loft, ThreadPoolExecutor(1) as threads:
        first = threads.submit(loft.save, name, **part(0, "job", timeout_s=120))
        wait_for(is_waiting.is_set)
        with away(own):
            wait_for(has_failed.is_set)
        with own.connect() as other:
            assert other.save(name, **part(1, "job", timeout_s=30)) == first.result()
