"""While the server is away, training goes on and nothing is lost."""

import json
import random
import shutil
import signal
import stat
import time

import numpy as np
import pytest

import tensorloft
from tensorloft._transport.outbox import points
from tensorloft._transport.spool import saves
from tests.client.outbox.jobs import away, ends_unsent, hear, job, logged, run, saved, spooled_saves
from tests.support.server import wait_for
from tests.support.trees import MIB, noise, same


def test_training_goes_on_through_an_outage_with_one_message_each_way(own, name, spool, caplog):
    with own.connect() as loft, loft.trial(name, "a") as trial:
        with away(own):
            futures = []
            for step in range(32):
                trial.log({"loss": step}, step)
                futures.append(trial.save_async(noise(step), step))
            wait_for(lambda: len(spooled_saves(spool)) == 32)
            assert not any(future.done() for future in futures)
        assert [future.result().step for future in futures] == list(range(32))
        assert saved(loft, name) == logged(loft, name) == list(range(32))
        assert same(loft.load(futures[7].result()), noise(7))
    assert ["unreachable, so" in each for each in caplog.messages] == [True, False]
    assert "is back" in caplog.messages[1]
    assert not list(spool.glob("*.journal"))


def test_while_the_server_is_well_no_checkpoint_is_written_twice(loft, monkeypatch):
    reserved = []
    monkeypatch.setattr(saves, "reserve_file", lambda *arguments: reserved.append(arguments))
    with loft.trial("sweep", "a") as trial:
        for step in range(8):
            trial.save_async(noise(step, 4 * MIB), step)
    assert (saved(loft, "sweep"), reserved) == (list(range(8)), [])


def test_a_job_that_ends_in_an_outage_is_uploaded_once(own, name, spool):
    script = """
        try:
            with tensorloft.connect(retry_s=0.2) as loft, loft.trial(NAME, "a") as trial:
                trial.log_hparams({"lr": 0.1})
                say("open"); input()
                for step in range(377):
                    trial.log({"loss": step}, step)
                trial.log_text("notes", "done", 376)
                future = trial.save_async(np.arange(9), 376)
        finally:
            say(type(future.exception()).__name__)
    """
    with job(own, name, script) as process:
        hear(process, "open")
        with away(own):
            said, warned = process.communicate("\n", 60)
    assert (process.returncode, said) == (1, "Unavailable\n")
    assert f"only in the spool {spool}" in warned and "tensorloft upload" in warned

    files = [each for each in spool.rglob("*") if each.is_file()]
    assert {stat.S_IMODE(each.stat().st_mode) for each in files} == {0o600}
    assert {stat.S_IMODE(each.stat().st_mode) for each in (spool, *spool.glob("*.journal"))} == {
        0o700
    }
    assert not any(own.token.encode() in each.read_bytes() for each in files)

    copy = spool.with_name("copy")
    shutil.copytree(spool, copy)
    assert "sent" in own.cli("upload").stdout
    assert "Nothing is waiting" in own.cli("upload").stderr
    own.cli("upload", copy)  # As if the first had been killed before it tidied up.
    with own.connect() as loft:
        assert (logged(loft, name), saved(loft, name)) == (list(range(377)), [376])
        assert [each.text for each in loft.texts(name, "a", "notes")] == ["done"]
        assert [(each.state, each.hparams) for each in loft.trials(name)] == [
            ("finished", {"lr": 0.1})
        ]


def test_retry_s_alone_makes_the_end_of_a_job_wait(own, name):
    script = """
        from tensorloft._api import options
        options._FLUSH_WAIT_S = 0.1
        trial = tensorloft.connect(retry_s=600).trial(NAME, "a")
        say("open"); input()
        for step in range(377):
            trial.log({"loss": step}, step)
    """
    with job(own, name, script) as process:
        hear(process, "open")
        with away(own):
            print(file=process.stdin, flush=True)
            assert any("unreachable, so" in line for line in process.stderr)
        assert process.wait(60) == 0
    with own.connect() as loft:
        assert logged(loft, name) == list(range(377))


def test_flush_says_that_the_server_is_away_and_keeps_the_points(own, name):
    with own.connect(retry_s=60) as loft, loft.trial(name, "a", patience_s=0.2) as trial:
        with away(own):
            trial.log({"loss": 1}, 0)
            with pytest.raises(tensorloft.Unavailable, match="kept to be sent later"):
                trial.flush()
            with pytest.raises(tensorloft.Unavailable):
                trial.save(noise(0), 0)
        wait_for(lambda: loft.series(name))
        assert logged(loft, name) == [0]


KILLED = """
    trial = tensorloft.connect(retry_s=0.2).trial(NAME, "a")
    trial.save(np.zeros(3), 10)
    say("open"); input()
    trial.log({"loss": 1}, 20)
    trial.save_async(np.ones(3), 20)
    time.sleep(1)
    say("a second later"); input()
"""


def kill_in_an_outage(own, name, spool):
    with job(own, name, KILLED) as process:
        hear(process, "open")
        own.kill()
        print(file=process.stdin, flush=True)
        hear(process, "a second later")
        wait_for(lambda: spooled_saves(spool))


def test_the_next_launch_sends_what_a_killed_one_left_and_resumes_from_it(own, name, spool):
    kill_in_an_outage(own, name, spool)
    with own.start().connect() as loft:
        loft.rename_trial(name, "a", "b")
        with loft.trial(name, "b") as trial:
            assert same(trial.resume(), (np.ones(3), 20))
        assert [each.state for each in trial.attempts()] == ["crashed", "finished"]
        assert (logged(loft, name, "b"), saved(loft, name, "b")) == ([20], [10, 20])
    assert not list(spool.glob("*.journal"))


def test_a_launch_in_the_outage_resumes_from_the_spool_and_never_from_nothing(own, name, spool):
    kill_in_an_outage(own, name, spool)
    with own.connect(retry_s=0.2) as loft:
        with pytest.raises(tensorloft.Unavailable, match="cannot tell whether"):
            loft.trial(name, "other").resume()
        with pytest.raises(tensorloft.Unavailable):
            loft.trial(name, "a", resume="must")
        with ends_unsent(), loft.trial(name, "a") as trial:
            assert same(trial.resume(), (np.ones(3), 20))
            trial.log({"loss": 1}, 30)
            trial.save_async(np.full(3, 2), 30)
    with own.start().connect() as loft:
        assert all(each.sent for each in loft.upload())
        assert (logged(loft, name), saved(loft, name)) == ([20, 30], [10, 20, 30])
        trial = loft.get_trial(name, "a")
        assert (trial.latest().step, trial.attempts()[-1].resumed_step) == (30, 20)
        assert trial.attempts()[-1].resumed_from == f"{name}/a@2"


def test_a_trial_that_is_to_be_new_begins_in_an_outage_and_takes_no_name_from_another(own, name):
    with own.connect() as loft, loft.trial(name, "taken") as trial:
        trial.save(1, 1)
    with away(own), own.connect(retry_s=0.1) as loft:
        for each in "a", "taken":
            with ends_unsent(), loft.trial(name, each, resume="never") as trial:
                assert trial.resume() == (None, None)
                trial.save_async(2, 2)
        with pytest.raises(tensorloft.AlreadyExists, match="has data in the spool"):
            loft.trial(name, "a", resume="never")
    with own.connect() as loft:
        assert [each.sent for each in loft.upload()] == [True, False]
        assert (saved(loft, name), saved(loft, name, "taken")) == ([2], [1])


def test_a_server_that_was_never_reached_is_an_error_at_once(own, name):
    generator = random.getstate()
    with away(own), own.connect(retry_s=0.1) as loft, pytest.raises(tensorloft.Unavailable):
        loft.trial(name, "a")
    assert random.getstate() == generator, "a retry must not change what the job draws"


def test_leftovers_go_only_to_the_store_and_the_trial_that_they_were_meant_for(
    own, name, spool, loft, cli
):
    kill_in_an_outage(own, name, spool)
    with loft.trial(name, "a") as trial:
        assert trial.resume() == (None, None)
    refused = cli("upload", check=False)
    assert (refused.returncode, "another store" in refused.stderr) == (1, True)

    with own.start().connect() as other:
        other.delete_trial(name, "a")
        with other.trial(name, "a") as trial:
            assert trial.resume() == (None, None)
        [leftover] = other.upload()
        assert not leftover.sent and "no trial" in leftover.problem
    assert len(spooled_saves(spool)) == 1


def test_a_frozen_server_is_noticed_and_points_still_reach_the_spool(own, name, spool):
    with own.connect(retry_s=2) as loft, loft.trial(name, "a") as trial:
        loft.save(name, noise(0))
        trial.flush()
        own.process.send_signal(signal.SIGSTOP)
        try:
            trial.log({"first": 1}, 0)
            time.sleep(0.5)  # The sender is now stuck in a call.
            trial.log({"second": 1}, 0)
            wait_for(lambda: any(b"second" in f.read_bytes() for f in spool.glob("*/points-*")), 3)
            with pytest.raises(tensorloft.Unavailable, match="does not answer"):
                loft.save(name, noise(1))
        finally:
            own.process.send_signal(signal.SIGCONT)
        wait_for(lambda: len(loft.series(name)) == 2)


def test_in_a_full_spool_the_newest_checkpoints_win_and_the_loss_is_reported(own, name, spool):
    with own.connect(spool_size=int(2.5 * MIB)) as loft:
        trial = loft.trial(name, "a")
        with away(own):
            futures = [trial.save_async(noise(step, MIB), step) for step in range(6)]
            wait_for(futures[3].done)
            wait_for(lambda: len(spooled_saves(spool)) == 2)  # The last is written after that.
        with pytest.raises(tensorloft.StorageFull, match=r"step 0 .* dropped for a newer.*1 more"):
            trial.close()
        assert saved(loft, name) == [4, 5]


def test_a_checkpoint_too_large_for_the_spool_waits_in_memory(own, name):
    with own.connect(spool_size="1kB") as loft:
        trial = loft.trial(name, "a")
        with away(own):
            futures = [trial.save_async(noise(step), step) for step in range(5)]
            wait_for(futures[3].done)
        assert futures[4].result().step == 4
        with pytest.raises(tensorloft.StorageFull, match="no space for"):
            trial.close()


def test_a_spool_that_cannot_be_written_harms_no_job(own, name, spool, caplog, monkeypatch):
    spool.write_text("in the way")
    with own.connect() as loft, loft.trial(name, "a") as trial:
        trial.log({"loss": 1}, 0)
        trial.save_async(noise(0), 0).result()
        assert "points are held in memory" in caplog.text
        monkeypatch.setattr(points, "MOST_BYTES_IN_MEMORY", 1000)
        trial.log_text("notes", "x" * 2000, 0)
        with pytest.raises(tensorloft.StorageFull, match="gave up on 1 point of trial 'a'"):
            trial.flush()
        assert logged(loft, name) == [0]


def test_ranks_that_share_a_spool_resume_together_from_their_spooled_parts(own, name, spool):
    def part(rank, value=0.0):
        return {"w": tensorloft.Shard(np.full(2, value), start=(2 * rank,), shape=(4,))}

    lofts = [own.connect(retry_s=0.1) for _ in range(2)]
    trials = [loft.trial(name, "a") for loft in lofts]
    with away(own):
        for rank, trial in enumerate(trials):
            for step in range(rank, 3):  # The second rank lacks the first step.
                ranks = {"rank": rank, "world_size": 2, "save_id": "launch"}
                trial.save_async(part(rank, step + rank / 2), step, **ranks)
        for loft in lofts:
            with ends_unsent():
                loft.close()
        with own.connect(retry_s=0.1) as loft:
            tree, step = loft.trial(name, "a").resume(part(1))
            assert (tree["w"].array.tolist(), step) == ([2.5, 2.5], 2)
    run(
        own,
        name,
        "from tensorloft._transport.outbox import outbox as o; o._LEFTOVER_RANKS_S = 1\n"
        "say([each.sent for each in tensorloft.connect().upload()])",
    )
    with own.connect() as loft:
        assert saved(loft, name) == [1, 2]
        assert loft.load(f"{name}/a")["w"].tolist() == [2, 2, 2.5, 2.5]


def test_damage_in_the_spool_is_reported_and_costs_nothing_else(own, name, spool):
    with own.connect(offline=True) as loft, loft.trial(name, "a") as trial:
        for step in range(3):
            trial.log({f"tag{step}": 1, "loss": 1}, step)
            trial.save(noise(1000 + step), step)
    [segment] = spool.glob("*/points-*")
    segment.write_bytes(segment.read_bytes().replace(b"tag1", b"tag!") + b"\x40\0\0")
    second = spooled_saves(spool)[1]
    second.write_bytes(second.read_bytes()[:-1] + b"!")
    with own.connect() as loft:
        [leftover] = loft.upload()
        assert "fails its checksum" in leftover.problem and "step 1" in leftover.problem
        assert logged(loft, name) == saved(loft, name) == [0, 2]


@pytest.mark.parametrize(
    "damage", [{"address": "127.0.0@.1:1", "store_id": ""}, {"trial_id": 1.5}, {"trial_id": 2**40}]
)
def test_a_damaged_description_is_named_by_upload_and_stops_no_launch(own, name, spool, damage):
    with own.connect(offline=True) as loft:
        loft.trial(name, "a").save(1, 1)
    [path] = spool.glob("*/journal.json")
    fields = json.loads(path.read_text())
    path.write_text(json.dumps({**fields, "destination": fields["destination"] | damage}))
    with own.connect() as loft, loft.trial(name, "a") as trial:
        assert trial.resume() == (None, None)
        assert "journal.json is damaged" in loft.upload()[0].problem
