"""With no option set, an outage, a full spool or a missing network costs no checkpoint."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tensorloft
from tensorloft._transport.outbox.saves import SaveEntry
from tests.client.outbox.jobs import away, ends_unsent, hear, job, logged, run, saved
from tests.support.server import wait_for
from tests.support.trees import MIB, noise, same

ENDS = """
    from tensorloft._api import options
    options._FLUSH_WAIT_S, options._CHECKPOINT_WAIT_S = 0.1, {}
    trial = tensorloft.connect().trial(NAME, "a")
    trial.flush(); say("open"); input()
    trial.log({{"loss": 1}}, 1)
    {}
"""


@pytest.fixture
def offline(server, workspace):
    return lambda **options: server.connect(workspace=workspace, offline=True, **options)


def test_a_job_with_a_checkpoint_unsent_waits_longer_and_says_so(own, name):
    with job(own, name, ENDS.format(600, "trial.save_async(1, 1)")) as process:
        hear(process, "open")
        with away(own):
            print(file=process.stdin, flush=True)
            assert any("waiting up to 600 s" in line for line in process.stderr)
        assert process.wait(60) == 0
    with own.connect() as loft:
        assert saved(loft, name) == [1]


@pytest.mark.parametrize(("last_line", "status"), [("trial.save_async(1, 1)", 120), ("", 0)])
def test_only_an_unsent_checkpoint_fails_the_job(own, name, spool, last_line, status):
    with job(own, name, ENDS.format(0.2, last_line)) as process:
        hear(process, "open")
        with away(own):
            warned = process.communicate("\n", 60)[1]
    assert (process.returncode, f"only in the spool {spool}" in warned) == (status, bool(status))


def test_a_launch_in_an_outage_waits_for_the_servers_newer_checkpoint(
    own, name, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("tensorloft._api.options._FLUSH_WAIT_S", 0.1)
    with own.connect(spool=tmp_path / "other node") as loft, loft.trial(name, "a") as trial:
        trial.save(10, 10)
        with own.connect() as here:
            here.trial(name, "a").close()
        with own.connect(offline=True) as here:
            here.trial(name, "a").save(20, 20)
        trial.save(30, 30)
    with ThreadPoolExecutor() as threads, own.connect() as loft:
        with away(own):
            resuming = threads.submit(loft.trial(name, "a").resume)
            wait_for(lambda: resuming.done() or "waiting up to 300 s" in caplog.text)
        assert resuming.result(60) == (30, 30)


@pytest.mark.parametrize("score", ["logged before", "logged after", "given"])
@pytest.mark.parametrize("size", [1.5, 3.5])
def test_a_full_spool_keeps_the_best_checkpoint_over_launches(offline, loft, score, size):
    for losses in {1: 5, 2: 1, 3: 4}, {4: 3, 5: 2, 6: 6}:
        try:
            with offline(spool_size=int(size * MIB)) as node, node.trial("sweep", "a") as trial:
                trial.resume()
                for step, loss in losses.items():
                    rule = {"keep_last": 1, "keep_best": 1, "metric": "loss"}
                    rule["metrics"] = {"loss": loss} if score == "given" else None
                    trial.log({"loss": loss} if score == "logged before" else {"lr": 1}, step)
                    trial.save(noise(step, MIB), step, **rule)
                    trial.log({"loss": loss} if score == "logged after" else {"lr": 1}, step)
        except tensorloft.StorageFull as error:
            assert "dropped for a newer" in str(error)
    loft.upload()
    trial = loft.get_trial("sweep", "a")
    assert (trial.best("loss").step, trial.latest().step) == (2, 6)


@pytest.mark.parametrize("was_offline", [True, False])
def test_an_offline_launch_does_not_start_again_once_its_checkpoints_are_sent(
    offline, loft, was_offline
):
    with offline() as node, (node if was_offline else loft).trial("sweep", "a") as trial:
        trial.save(1, 7)
    loft.upload()
    with offline() as node:
        with pytest.raises(tensorloft.Unavailable, match="at step 7, was sent to the server"):
            node.trial("sweep", "a").resume()
        fresh = node.trial("sweep", "a", resume="new")
        assert (fresh.name, fresh.resume()) == ("a-2", (None, None))


def test_one_script_serves_every_launch_of_a_requeued_offline_job(offline, loft):
    for last in 2, 4:
        with offline() as node, node.trial("sweep", "a") as trial:
            total, done = trial.resume(0)
            for step in range((done or 0) + 1, last + 1):
                trial.log({"loss": 1}, step)
                trial.save(total := total + step, step)
    assert all(each.sent for each in loft.upload())
    assert (logged(loft, "sweep"), loft.load("sweep/a")) == ([1, 2, 3, 4], 10)


def test_a_checkpoint_that_only_the_spool_has_is_read_by_its_step(offline, loft, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "notes").write_text("third")
    with offline() as node, node.trial("sweep", "a") as trial:
        for step in 1, 2:
            trial.save_async({"b": np.ones(1), "w": np.full(2, step)}, step)
        assert node.load("sweep/a@step=2", "w").tolist() == [2, 2]
        trial.push(folder, 3)
    with offline() as node, node.trial("sweep", "a") as trial:
        node.pull("sweep/a@step=1", tmp_path / "first.npz")
        node.pull("sweep/a@step=3", tmp_path / "pulled")
        assert trial.restore(tmp_path / "restored", "sweep/a@step=3") == 3
        with pytest.raises(tensorloft.Unavailable, match="offline"):
            node.load("sweep/b@step=1")
        trial.mark_measuring("sweep/a@step=2")
        trial.mark_resumed("sweep/a@step=2")
        assert trial.resume(version="sweep/a@step=1")[0]["w"].tolist() == [1, 1]
        trial.log({"loss": 1}, 2)
    assert np.load(tmp_path / "first.npz")["w"].tolist() == [1, 1]
    assert {(tmp_path / each / "notes").read_text() for each in ("pulled", "restored")} == {"third"}
    loft.upload()
    assert loft.get_trial("sweep", "a").attempts()[-1].resumed_from == "sweep/a@1"


def test_a_refused_checkpoint_is_read_by_its_step(loft):
    loft.access.set_quota(MIB // 2)
    with loft.trial("sweep", "a") as trial:
        trial.save_async(noise(1, MIB), 1)
        assert same(loft.load("sweep/a@step=1"), noise(1, MIB))
        loft.access.set_quota(None)


@pytest.mark.parametrize("first", ["rank 0", "rank 1"])
@pytest.mark.parametrize("is_refused", [False, True])
def test_ranks_resume_from_one_step_or_get_an_error(
    server, workspace, offline, loft, tmp_path, first, is_refused
):
    with loft.trial("sweep", "a") as trial:
        trial.save(10, 10)
    with offline() as node, node.trial("sweep", "a") as trial:
        trial.mark_resumed(step=10)
        trial.save(noise(20, MIB), 20)
    loft.access.set_quota(MIB // 2 if is_refused else None)
    with server.connect(workspace=workspace, spool=tmp_path / "other node") as other:
        one, two = (loft, other) if first == "rank 0" else (other, loft)
        step = (trial := one.trial("sweep", "a")).resume()[1]
        if (first, is_refused) == ("rank 0", False):
            assert two.trial("sweep", "a").resume()[1] == step == 20
        else:
            with pytest.raises(tensorloft.Conflict, match="only in one machine's spool"):
                two.trial("sweep", "a").resume()
        loft.access.set_quota(None)


@pytest.mark.parametrize("is_offline", [True, False])
def test_trials_that_the_server_names_begin_without_it_and_are_found_again(
    own, name, tmp_path, is_offline
):
    with own.connect() as loft, loft.trial(name, "out") as trial:
        assert trial.resume() == (None, None)

    def launch(value, *where, **options):
        with own.connect(offline=is_offline, retry_s=0.1) as loft:
            trial = loft.trial(name, *where, **options)
            found = trial.resume()[0] if is_offline or not isinstance(value, Path) else None
            trial.save_async(str(value), len(str(value)))
            if not is_offline:
                with ends_unsent():
                    trial.close()
            return trial.name, found

    folders = [tmp_path / "fold-1/run", tmp_path / "fold-2/run"]
    with away(own):
        new, nameless = launch("new", "out", resume="new")[0], launch("nameless")[0]
        assert [launch(each, each)[0] for each in folders] == ["run", "run-2"]
        assert launch("new again", new) == (new, "new")
        assert launch("nameless again", nameless) == (nameless, "nameless")
        assert launch("again", folders[1]) == ("run-2", str(folders[1]))
    with own.connect() as loft:
        with loft.trial(name, nameless) as trial:
            assert trial.resume()[0] == "nameless again"
        assert all(each.sent for each in loft.upload())
        assert (saved(loft, name, "out"), loft.load(f"{name}/out-2")) == ([], "new again")
        assert [loft.trial(name, each).resume()[0] for each in folders] == [
            str(folders[0]),
            "again",
        ]


@pytest.mark.parametrize(
    ("body", "last_line", "status"),
    [
        ("sys.exit('NaN')", "main()", 1),
        ("exit(2)", "main()", 2),
        ("raise SystemExit(3)", "main()", 3),
        ("return 4", "trial = None; sys.exit(keep())", 4),
        ("try: sys.exit(5)\n    finally: trial.close()", "main()", 5),
        ("try: sys.exit(6)\n    except SystemExit as error: assert error.code == 6", "main()", 0),
        ("raise SystemExit(0)", "main()", 0),
    ],
)
def test_the_status_of_an_exit_decides_how_the_attempt_ended(own, name, body, last_line, status):
    function = "keep():\n    global trial" if "keep" in last_line else "main():"
    script = f"""
def {function}
    trial = tensorloft.connect().trial(NAME, "a")
    trial.log({{"loss": 1}}, 1)
    {body}
{last_line}
"""
    run(own, name, script, status)
    with own.connect() as loft:
        assert loft.get_trial(name, "a").state == ("failed" if status else "finished")


@pytest.mark.parametrize("in_trial", [True, False])
@pytest.mark.parametrize("read", ["load", "version", "versions", "tensor", "stats"])
def test_a_read_by_name_sees_this_clients_background_save(own, name, monkeypatch, in_trial, read):
    send, tree = SaveEntry.send, f"{name}/a"
    monkeypatch.setattr(SaveEntry, "send", lambda save: time.sleep(0.1) or send(save))
    with own.connect() as loft:
        save = loft.trial(name, "a").save_async if in_trial else partial(loft.save_async, tree)
        future = save(np.ones(4), step=1)
        getattr(loft, read)(tree)
        assert future.done()


def test_a_trials_blocking_save_outlasts_a_restart_of_the_server(own, name):
    with own.connect() as loft, loft.trial(name, "a") as trial, ThreadPoolExecutor(1) as threads:
        trial.flush()
        with away(own):
            saving = threads.submit(trial.save, np.ones(4), 1)
            with pytest.raises(tensorloft.Unavailable):  # An ordinary call has given up by then.
                loft.trees()
        assert saving.result().step == 1
