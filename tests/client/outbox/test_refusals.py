"""A job loses nothing to a quota, a full disk or the trash, and hears of each at once."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
import pytest

import tensorloft
from tensorloft import QuotaExceeded
from tensorloft._api import syncing
from tensorloft._transport import upload
from tensorloft._transport.outbox import queues, reports
from tensorloft.proto.v1.trees_pb2 import ReportRankRequest
from tests.client.outbox.jobs import logged, run, saved, spooled_saves
from tests.support import events
from tests.support.server import wait_for
from tests.support.trees import MIB, noise, same

TOLD = r"kept in the spool.*has a quota of"


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(queues, "_LONGEST_REST_S", 0.1)


def image(seed):
    return np.random.default_rng(seed).integers(0, 256, (400, 400, 3), np.uint8)


def test_refused_saves_are_told_of_and_then_sent_in_order_unasked(
    loft, spool, caplog, quick_retries
):
    loft.access.set_quota(MIB // 2)
    with loft.trial("sweep", "a") as trial:
        for step in range(4):  # Training goes on: no save raises.
            trial.log({"loss": 1}, step)
            future = trial.save_async(noise(step, MIB), step)
            with pytest.raises(QuotaExceeded, match=f"step {step}.*{TOLD}"):
                future.result()
            with pytest.raises(QuotaExceeded, match=TOLD):
                trial.flush()
        with pytest.raises(QuotaExceeded, match=r"^workspace"):
            trial.save(noise(9, MIB), 9)
        assert (len(spooled_saves(spool)), logged(loft, "sweep")) == (4, [0, 1, 2, 3])
        assert loft.save_async("small", 1).result().number == 1

        loft.access.set_quota(None)
        wait_for(lambda: not spooled_saves(spool))
    versions = loft.versions("sweep/a")
    assert [each.step for each in versions] == [0, 1, 2, 3]
    assert all(same(loft.load(each), noise(each.step, MIB)) for each in versions)
    assert "unreachable, so" not in caplog.text and not list(spool.glob("*.journal"))


@pytest.mark.parametrize("call", ["flush", "close", "save", "save_async"])
def test_once_there_is_room_no_call_raises_the_old_refusal(loft, call):
    loft.access.set_quota(MIB // 2)
    with loft.trial("sweep", "a") as trial:
        wait([trial.save_async(noise(1, MIB), 1)])
        loft.access.set_quota(None)
        result = getattr(trial, call)(*[noise(2), 2] * call.startswith("save"))
        assert call != "save_async" or result.result().number == 2
        assert [each.step for each in loft.versions("sweep/a")] == [1, 2][: 1 + bool(result)]


def test_the_end_of_a_trial_raises_once_and_leaves_all_for_upload(loft, cli):
    loft.access.set_quota(MIB // 2)
    with pytest.raises(QuotaExceeded, match=TOLD), loft.trial("sweep", "a") as trial:
        for step in 1, 2, 3:
            trial.save_async(noise(step, MIB), step)
    assert trial.state == "finished"
    refused = cli("upload", check=False)
    assert (refused.returncode, "has a quota of" in refused.stderr) == (1, True)
    loft.access.set_quota(None)
    cli("upload")
    assert saved(loft, "sweep") == [1, 2, 3]


def test_the_next_launch_goes_on_from_a_refused_checkpoint_and_sends_it_first(loft):
    loft.access.set_quota(MIB // 2)
    with pytest.raises(QuotaExceeded), loft.trial("sweep", "a") as trial:
        trial.save_async(noise(1, MIB), 1)
    with loft.trial("sweep", "a") as trial:
        assert same(trial.resume(), (noise(1, MIB), 1))
        assert isinstance(trial.save_async(noise(2), 2).exception(), QuotaExceeded)
        loft.access.set_quota(None)
    assert [each.step for each in loft.versions("sweep/a")] == [1, 2]


def test_a_save_that_fits_passes_a_refused_one_and_stays_the_latest(server, workspace):
    loft = server.connect(workspace=workspace)
    loft.access.set_quota(MIB // 2)
    with loft.trial("sweep", "a") as trial:
        wait([trial.save_async(noise(1, MIB), 1), loft.save_async("t", noise(1, MIB))])
        trial.save(2, 2)
        loft.save("t", 2)
        loft.access.set_quota(None)
        assert (trial.latest().step, saved(loft, "sweep"), loft.load("t")) == (2, [1, 2], 2)
        with pytest.raises(
            tensorloft.AlreadyExists, match="a later save of the same tree was stored first"
        ):
            loft.close()


@pytest.mark.parametrize(("spool_size", "kept"), [(int(2.5 * MIB), [3, 4]), (1000, [4])])
def test_where_the_spool_is_full_too_the_newest_win(server, workspace, spool_size, kept):
    with server.connect(workspace=workspace, spool_size=spool_size) as loft:
        loft.access.set_quota(MIB // 2)
        trial = loft.trial("sweep", "a")
        for step in range(5):
            wait([trial.save_async(noise(step, MIB), step)])
        loft.access.set_quota(None)
        with pytest.raises(tensorloft.StorageFull, match="TENSORLOFT_SPOOL_SIZE"):
            trial.close()
        assert saved(loft, "sweep") == kept


@pytest.mark.parametrize("sender", ["job", "upload"])
def test_refused_images_hold_up_no_curve_checkpoint_or_heartbeat(loft, monkeypatch, sender):
    monkeypatch.setattr(reports, "HEARTBEAT_S", 0.2)
    loft.access.set_quota(MIB // 4)
    trial = loft.trial("sweep", "a")
    for step in range(3):
        trial.log_image("sample", image(step), step)
        trial.log({"loss": 1}, step)
        with pytest.raises(QuotaExceeded, match=TOLD):
            trial.flush()
        assert logged(loft, "sweep")[-1] == trial.save_async(step, step).result().step == step
    time.sleep(1)  # Longer than the server waits for a heartbeat.
    assert loft.trials("sweep")[0].state == "running"
    trial.log({"loss": 1}, 3)
    if sender == "upload":
        with pytest.raises(QuotaExceeded, match=TOLD):
            trial.close()
        assert (trial.state, logged(loft, "sweep")) == ("finished", [0, 1, 2, 3])
    loft.access.set_quota(None)
    trial.close()
    assert [each.sent for each in loft.upload()] == [True] * (sender == "upload")
    assert [each.step for each in loft.images("sweep", "a", "sample")] == [0, 1, 2]
    assert (trial.state, logged(loft, "sweep")) == ("finished", [0, 1, 2, 3])


def test_a_disk_at_its_reserve_is_told_as_such_and_costs_nothing(start_server, monkeypatch, caplog):
    monkeypatch.setattr(reports, "HEARTBEAT_S", 0.2)
    server = start_server("--reserve-mb", 10**9)
    with server.connect() as loft, loft.trial("sweep", "a") as trial:
        trial.log({"loss": 1}, 1)
        with pytest.raises(tensorloft.StorageFull, match="logging to trial 'a' failed for now"):
            trial.flush()
        trial.log_image("sample", image(1), 1)
        future = trial.save_async(noise(1), 1)
        for call in future.result, trial.flush, lambda: trial.save(noise(2), 2):
            with pytest.raises(tensorloft.StorageFull, match="the server's disk has"):
                call()
        time.sleep(1)
        assert loft.trials("sweep")[0].state == "running" and "unreachable, so" not in caplog.text
        server.arguments = []
        server.restart()
        trial.flush()
        assert logged(loft, "sweep") == saved(loft, "sweep") == [1]
        assert len(loft.images("sweep", "a", "sample")) == 1


def test_a_followed_folder_waits_for_room(loft, tmp_path, monkeypatch):
    monkeypatch.setattr(syncing, "_POLL_FOR_ROOM_S", 0.1)
    png = {"encoded_image_string": b"\x89PNG" + noise(0, MIB).tobytes()}
    events.append(tmp_path / "logs/a", events.summary(1, tag="sample", image=png))
    loft.access.set_quota(MIB // 4)
    with pytest.raises(QuotaExceeded):
        loft.sync(tmp_path / "logs")
    stop, told = threading.Event(), []
    with ThreadPoolExecutor() as threads:
        options = {"follow": True, "stop": stop, "notice": told.append}
        following = threads.submit(loft.sync, tmp_path / "logs", **options)
        try:
            wait_for(lambda: told or following.done())
            loft.access.set_quota(None)
            wait_for(lambda: following.done() or loft.series("logs"))
        finally:
            stop.set()
        following.result()
    assert len(told) == 1 and told[0].startswith("waiting for storage space: workspace")
    assert [each.step for each in loft.images("logs", "a", "sample")] == [1]


@pytest.fixture
def ranks(server, workspace, monkeypatch):
    """Run `work(rank, trial)` on three ranks at once, and return the futures."""
    monkeypatch.setattr(upload, "_RANKS_APART_S", 0.5)
    with ExitStack() as stack:
        lofts = [stack.enter_context(server.connect(workspace=workspace)) for _ in range(3)]
        trials = [loft.trial("sweep", "a") for loft in lofts]
        threads = stack.enter_context(ThreadPoolExecutor(3))
        yield lambda work: wait([threads.submit(work, *each) for each in enumerate(trials)]).done


def save_part(save, rank, step, sizes):
    tree = {f"of {rank}": noise([rank, step], sizes[rank])}
    return save(tree, step, rank=rank, world_size=3, save_id="job", timeout_s=60)


SIZES = {"one is too large": [1024, 2 * MIB, 1024], "each fits alone": [MIB // 2] * 3}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_every_rank_hears_that_one_has_no_room_and_all_may_save_again(loft, ranks, sizes):
    loft.access.set_quota(MIB + MIB // 4)
    refused = ranks(lambda rank, trial: save_part(trial.save, rank, 1, sizes))
    assert [type(each.exception()) for each in refused] == [QuotaExceeded] * 3
    assert all("has a quota of" in str(each.exception()) for each in refused)
    loft.access.set_quota(None)
    again = ranks(lambda rank, trial: save_part(trial.save, rank, 1, sizes))
    assert [each.result().number for each in again] == [1] * 3


@pytest.mark.parametrize(
    ("sizes", "sender"), [(SIZES["one is too large"], "job"), (SIZES["each fits alone"], "upload")]
)
def test_the_background_saves_of_ranks_wait_together_for_room(
    loft, ranks, spool, sizes, sender, quick_retries
):
    loft.access.set_quota(MIB + MIB // 4)

    def work(rank, trial):
        futures = [save_part(trial.save_async, rank, step, sizes) for step in (1, 2)]
        return [type(each.exception()) for each in futures]

    assert [each.result() for each in ranks(work)] == [[QuotaExceeded] * 2] * 3
    if sender == "upload":
        closed = ranks(lambda rank, trial: trial.close())
        assert [type(each.exception()) for each in closed] == [QuotaExceeded] * 3
    loft.access.set_quota(None)
    if sender == "upload":
        assert [each.sent for each in loft.upload()] == [True] * 3
    wait_for(lambda: not spooled_saves(spool))
    assert [each.step for each in loft.versions("sweep/a")] == [1, 2]
    assert same(loft.load("sweep/a"), {f"of {n}": noise([n, 2], sizes[n]) for n in range(3)})


def test_one_upload_sends_all_ranks_though_one_spooled_its_parts_first(
    server, workspace, loft, monkeypatch
):
    monkeypatch.setattr(upload, "_RANKS_APART_S", 0.02)  # Less than a part takes.
    loft.access.set_quota(MIB // 2)
    for rank in range(3):
        with pytest.raises(QuotaExceeded), server.connect(workspace=workspace) as job:
            trial = job.trial("sweep", "a")
            for step in 1, 2, 3:
                save_part(trial.save_async, rank, step, [MIB] * 3)
    loft.access.set_quota(None)
    assert [each.problem for each in loft.upload()] == [""] * 3
    assert [each.step for each in loft.versions("sweep/a")] == [1, 2, 3]


@pytest.mark.parametrize("refused", ["checkpoint", "image"])
def test_every_rank_of_the_next_launch_resumes_while_one_holds_what_is_refused(
    server, workspace, loft, refused
):
    loft.access.set_quota(MIB // 4)
    with pytest.raises(QuotaExceeded), loft.trial("sweep", "a") as trial:
        trial.save_async(noise(1, MIB) if refused == "checkpoint" else 1, 1)
        if refused == "image":
            trial.log_image("sample", image(1), 1)
    with (
        ThreadPoolExecutor() as threads,
        server.connect(workspace=workspace) as other,
        loft.trial("sweep", "a") as first,
    ):
        try:
            second = threads.submit(other.trial("sweep", "a").resume)
            assert first.resume()[1] == second.result(60)[1] == 1
        finally:
            loft.access.set_quota(None)


def test_a_rank_may_report_only_a_lack_of_room(loft):
    save = {"version": {"name": "t"}, "rank": {"save_id": "job", "count": 2}}
    with pytest.raises(tensorloft.InvalidInput, match="pass QUOTA_EXCEEDED or STORAGE_FULL"):
        loft._session.trees.ReportRank(ReportRankRequest(**save, reason="NOT_FOUND"))
    loft._session.trees.ReportRank(ReportRankRequest(**save, reason="STORAGE_FULL", message="a\0b"))
    with pytest.raises(tensorloft.StorageFull, match=r"rank 0 has not .*: ab$"):
        loft.save("t", 1, rank=1, world_size=2, save_id="job", timeout_s=60)


def test_a_deleted_trial_gets_all_back_with_its_restoring(loft, spool):
    trial = loft.trial("sweep", "a")
    for step in 1, 2:  # The job itself sends the first, and `upload` the second.
        trial.flush()
        loft.delete_trial("sweep", "a")
        trial.log({"loss": 1}, step)
        with pytest.raises(tensorloft.NotFound, match=r"kept in the spool.*trash"):
            trial.flush()
        assert isinstance(trial.save_async(noise(step), step).exception(), tensorloft.NotFound)
        if step == 2:
            with pytest.raises(tensorloft.NotFound):
                trial.close()
            assert "trash" in loft.upload()[0].problem
        loft.undelete("sweep/a")
    assert [each.sent for each in loft.upload()] == [True]
    assert logged(loft, "sweep") == saved(loft, "sweep") == [1, 2]
    assert trial.state == "finished"


def test_what_was_kept_for_a_trial_that_stays_deleted_can_be_forced_into_a_new_one(loft):
    trial = loft.trial("sweep", "a")
    trial.log({"loss": 1}, 1)
    trial.save(1, 1)
    loft.delete_experiment("sweep")
    trial.log({"loss": 1}, 2)
    with pytest.raises(tensorloft.NotFound):
        trial.save_async(noise(2), 2).result()
    with pytest.raises(tensorloft.NotFound):
        trial.close()
    assert "--force" in loft.upload()[0].problem
    assert [each.sent for each in loft.upload(force=True)] == [True]
    assert logged(loft, "sweep")[-1:] == saved(loft, "sweep") == [2]
    assert same(loft.load("sweep/a"), noise(2))


def test_what_was_kept_follows_its_workspace_through_a_rename(server, loft, workspace):
    trial = loft.trial("sweep", "a")
    trial.save(1, 1)
    loft.access.set_quota(1)
    trial.save_async(noise(2), 2)
    with pytest.raises(tensorloft.QuotaExceeded):
        trial.close()
    loft.access.set_quota(None)
    loft.access.rename_workspace(f"{workspace}-renamed")
    loft.access.add_workspace(workspace)
    with server.connect(workspace=workspace) as namesake:
        assert [each.sent for each in namesake.upload()] == [True]
        assert (namesake.trees(), saved(loft, "sweep")) == ([], [1, 2])


def test_a_deleted_trial_with_nothing_to_keep_ends_quietly(loft, spool):
    with loft.trial("sweep", "a") as trial:
        trial.save(1, 1)
        loft.delete_trial("sweep", "a")
    assert not list(spool.glob("*.journal"))


LOSING = """
    import atexit
    from multiprocessing import Process
    def main():
        global trial
        trial = tensorloft.connect().trial(NAME, "a")
        trial.save_async({}, 1)
"""
GAP = "tensorloft.Shard(np.ones(1), start=(0,), shape=(2,))"


@pytest.mark.parametrize(
    ("tree", "ending", "exit_status"),
    [
        (GAP, "main()", 120),
        (GAP, "main(); del trial; time.sleep(1)", 120),
        (GAP, "atexit.register(main)", 120),
        (GAP, "main(); raise KeyError", 1),
        (
            GAP,
            "p = Process(target=main); p.start(); p.join(); exit(p.exitcode)",
            120,
        ),
        ("np.ones(1 << 20)", "main()", 120),
        ("1", "main()", 0),
    ],
    ids=["lost", "dropped", "in a handler", "failing", "in a worker", "refused", "stored"],
)
def test_a_script_that_closes_nothing_tells_of_a_failed_save_by_its_status(
    server, workspace, loft, tmp_path, tree, ending, exit_status
):
    loft.access.set_quota(MIB)
    notes = f"notes = open({str(tmp_path / 'notes')!r}, 'w'); notes.write('unflushed')"
    script = f"{LOSING.format(tree)}    tensorloft.connect; {notes}; {ending}"
    _, warned = run(server, "sweep", script, exit_status, TENSORLOFT_WORKSPACE=workspace)
    assert ("ends with status 120" in warned) == (exit_status == 120)
    assert "Exception ignored" not in warned
    assert (tmp_path / "notes").read_text() == "unflushed"
