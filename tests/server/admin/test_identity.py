"""What a client holds never comes to mean something else, after a rename or a restore."""

import pickle

import numpy as np
import pytest

import tensorloft
from tests.support import events
from tests.support.server import SERVER_FORKS


def restore(server, backup, data):
    """Put an earlier state of the store behind the same address."""
    server.stop()
    assert not SERVER_FORKS.run("-m", "tensorloft", "restore", backup, "--data", data).returncode
    server.data = data
    server.start()


def test_after_a_restore_a_job_and_a_version_reach_nothing_of_others(start_server, tmp_path):
    server, spool = start_server(), tmp_path / "spool"
    with server.connect(spool=spool, retry_s=30) as loft:
        early = loft.trial("sweep", "early")
        early.save("first", 1)
        loft.backup(tmp_path / "backup")
        job = loft.trial("sweep", "job")
        job.save("lost", 1)
        held = loft.save("model", np.ones(2))
        tensor = loft.tensor(held)
        restore(server, tmp_path / "backup", tmp_path / "restored")

        with server.connect() as other, other.trial("sweep", "other") as victim:
            assert victim.id == job.id
            victim.save("theirs", 1)
            assert other.save("model", np.zeros(2)).ref == held.ref
            for use in loft.load, loft.delete, lambda _: tensor[:], lambda _: job.latest():
                with pytest.raises(tensorloft.NotFound, match="restored from an earlier backup"):
                    use(held)
            job.log({"loss": 1}, 2)
            job.save_async("kept", 2, keep_last=1)
            with pytest.raises(tensorloft.NotFound):
                job.close()
            assert [other.load(each) for each in victim.versions()] == ["theirs"]
            assert (other.series("sweep", "other"), len(victim.attempts())) == ([], 1)

            early.save("second", 2)  # Its trial is in the backup, so it carries on.
            early.close()
            assert [each.sent for each in other.upload(spool, force=True)] == [True]
            assert other.load("sweep/job") == "kept"
            assert other.load("sweep/early") == "second"


def test_a_launch_that_began_after_the_backup_carries_on_in_its_trial(start_server, tmp_path):
    server = start_server()
    with server.connect(retry_s=30) as loft:
        with loft.trial("sweep", "a") as trial:
            trial.save("first", 1)
        loft.backup(tmp_path / "backup")
        with loft.trial("sweep", "a") as trial:
            trial.resume()
            trial.save("lost", 2)
            restore(server, tmp_path / "backup", tmp_path / "restored")
            trial.log({"loss": 1}, 3)
            trial.save_async("kept", 3).result()
        assert [loft.load(each) for each in trial.versions()] == ["first", "kept"]
        assert loft.scalars("sweep", "a", "loss").steps.tolist() == [3]


def test_a_job_carries_on_when_its_workspace_is_renamed(server, workspace, tmp_path):
    with server.connect(workspace=workspace, pickle_token=True) as loft, server.connect() as admin:
        trial = loft.trial("sweep", "a")
        trial.save(1, 1)
        admin.access.rename_workspace(f"{workspace}-new", workspace=workspace)
        admin.access.add_workspace(workspace)
        trial.log({"loss": 1}, 2)
        trial.save_async(2, 2)
        trial.close()
        loft.save("model", 3)
        with pickle.loads(pickle.dumps(loft)) as worker:
            worker.save("model", 4)
        events.append(tmp_path, events.curve([(1, 1)]))
        loft.sync(tmp_path, "logs")
    with server.connect(workspace=workspace) as namesake:
        assert (namesake.trees(), namesake.experiments()) == ([], [])
    with server.connect(workspace=f"{workspace}-new") as renamed:
        assert [each.ref for each in renamed.trees()] == ["model@2", "sweep/a@2"]
        assert [each.name for each in renamed.experiments()] == ["sweep", "logs"]


def test_a_workspaces_id_is_not_taken_for_the_workspace_after_a_restore(start_server, tmp_path):
    server = start_server()
    with server.connect(retry_s=30) as admin:
        admin.backup(tmp_path / "backup")
        admin.access.add_workspace("ours")
        with server.connect(workspace="ours", retry_s=30) as loft:
            loft.save("model", 1)
            restore(server, tmp_path / "backup", tmp_path / "restored")
            admin.access.add_workspace("ours")
            with pytest.raises(tensorloft.NotFound, match="connect again"):
                loft.save("model", 2)
