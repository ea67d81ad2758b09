"""A node with no network logs and saves, and is uploaded later."""

import numpy as np
import pytest

import tensorloft
from tests.client.outbox.jobs import logged, run, saved

TRAIN = """
    with tensorloft.connect() as loft, loft.trial(NAME, "a", resume=os.environ["RESUME"]) as trial:
        state, done = trial.resume({"w": np.zeros(2)})
        for step in range((done or 0) + 1, (done or 0) + 16):
            state["w"] += 1
            trial.log({"loss": 1 / step}, step)
            if step % 10 == 0:
                trial.save_async(state, step, keep_last=1, keep_best=1, metric="loss", mode="max")
        version = loft.save("plain", state, step=step)
        say(version.number, version.step, version.size_bytes)
"""


def test_offline_launches_resume_from_each_other_and_upload_as_one_run(own):
    for resume, said in ("never", "0 15 16\n"), ("allow", "0 25 16\n"), ("allow", "0 35 16\n"):
        assert run(None, "sweep", TRAIN, TENSORLOFT_OFFLINE="1", RESUME=resume)[0] == said
    assert (
        "AlreadyExists" in run(None, "sweep", TRAIN, 1, TENSORLOFT_OFFLINE="1", RESUME="never")[1]
    )

    own.cli("upload", env={"TENSORLOFT_OFFLINE": "1"})
    with own.connect() as default:
        assert default.scalars("sweep", "a", "loss").steps.tolist() == list(range(1, 36))
        assert len(logged(default, "sweep")) == 45
        assert saved(default, "sweep") == [10, 30]
        assert default.load("sweep/a")["w"].tolist() == [30, 30]
        assert [each.step for each in default.versions("plain")] == [15, 25, 35]
        attempts = default.get_trial("sweep", "a").attempts()
        assert [(each.state, each.resumed_step) for each in attempts] == [
            ("finished", step) for step in (None, 10, 20)
        ]


@pytest.mark.parametrize("checkpoint_comes", ["first", "last"])
def test_a_resume_from_the_spool_names_the_version_once_both_are_sent(
    server, workspace, loft, spool, tmp_path, checkpoint_comes
):
    with server.connect(workspace=workspace, offline=True) as job, job.trial("sweep", "a") as trial:
        trial.save(1, 1)
        trial.save(2, 2)
    [saving] = spool.glob("*.journal")
    with server.connect(workspace=workspace, offline=True) as job, job.trial("sweep", "a") as trial:
        assert trial.resume() == (2, 2)
    (apart := tmp_path / "apart").mkdir()
    saving.rename(apart / saving.name)
    for folder in (apart, spool) if checkpoint_comes == "first" else (spool, apart):
        assert all(each.sent for each in loft.upload(folder))
    attempts = loft.get_trial("sweep", "a").attempts()
    assert [each.resumed_from for each in attempts] == [None, "sweep/a@2"]


def test_reads_say_why_they_cannot_work_offline():
    with tensorloft.connect(offline=True) as loft, loft.trial("sweep", "a") as trial:
        assert trial.resume() == (None, None)
        version = trial.save(np.ones(2), 1)
        trial.flush()
        for read in trial.latest, trial.versions, loft.experiments, lambda: loft.load(version):
            with pytest.raises(tensorloft.Unavailable, match=r"offline.*`tensorloft upload`"):
                read()


def test_a_save_that_the_spool_cannot_take_is_an_error():
    with (
        tensorloft.connect(offline=True, spool_size=100) as loft,
        pytest.raises(tensorloft.StorageFull, match="TENSORLOFT_SPOOL_SIZE"),
    ):
        loft.save("model", np.ones(1000))


@pytest.mark.parametrize(("text", "is_offline"), [('"TRUE"\r', True), (" 0", False), ("", False)])
def test_the_variable_is_read_as_people_set_it(server, monkeypatch, text, is_offline):
    monkeypatch.setenv("TENSORLOFT_OFFLINE", text)
    with server.connect() as loft:
        assert (loft.save("variable", 1).number == 0) == is_offline
    monkeypatch.setenv("TENSORLOFT_OFFLINE", "perhaps")
    with pytest.raises(tensorloft.InvalidInput, match="TENSORLOFT_OFFLINE is 'perhaps'"):
        server.connect()


def test_what_a_running_job_holds_is_left_to_it(server, workspace, loft):
    with server.connect(workspace=workspace, offline=True) as job, job.trial("sweep", "a") as trial:
        trial.save(np.ones(2), 1)
        assert [(each.sent, each.problem) for each in loft.upload()] == [(False, "")]
    assert [(each.sent, each.save_count) for each in loft.upload()] == [(True, 1)]
    assert saved(loft, "sweep") == [1]


def test_a_trial_begun_offline_starts_again_and_goes_on_online(server, workspace, loft):
    with server.connect(workspace=workspace, offline=True) as job:
        first = job.trial("sweep", "a", resume="never")
        with job.trial("sweep", "a") as other_rank:
            assert other_rank.resume() == first.resume() == (None, None)
        first.save(7, 1)
    with loft.trial("sweep", "a") as trial:
        assert trial.resume() == (7, 1)
    assert (saved(loft, "sweep"), loft.upload()) == ([1], [])


def test_a_name_that_was_taken_meanwhile_is_protected_unless_forced(server, workspace, loft):
    loft.trial("sweep", "a").close()
    with server.connect(workspace=workspace, offline=True) as job:
        job.trial("sweep", "a", resume="never").save(7, 1)
    assert [each.sent for each in loft.upload() + loft.upload(force=True)] == [False, True]
