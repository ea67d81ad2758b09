"""A folder of checkpoints becomes a trial."""

import json

import pytest

from tensorloft import AlreadyExists, InvalidInput
from tests.client.formats.files import assert_same, contents, floats, write_folder
from tests.support import needs


def write_checkpoint(run, step, seed=0):
    history = [{"step": n, "loss": 1 / n, "note": "text"} for n in range(1, step + 1)]
    history += [{"step": n, "eval_loss": abs(n - 10)} for n in range(5, step + 1, 5)]
    files = {
        "model.safetensors": {"w": floats(4, seed=step + seed)},
        "trainer_state.json": json.dumps({"log_history": history}).encode(),
    }
    return write_folder(run / f"checkpoint-{step}", files)


def test_each_checkpoint_is_at_its_step_with_the_curves_however_often_it_is_run(
    loft, cli, tmp_path
):
    run = tmp_path / "lr-0.1"
    write_checkpoint(run, 5)
    best = write_checkpoint(run, 10)
    write_folder(run, {"checkpoint-15/model.safetensors": b"cut short", "runs/log": b""})

    assert "Skipped checkpoint-15/" in cli("import", run, "sweep").stderr
    assert cli("import", run, "sweep").stdout == "Nothing is new.\n"
    write_checkpoint(run, 15)
    write_checkpoint(run, 2)
    said = []
    added = loft.import_run(run, "sweep", "lr-0.1", notice=said.append)

    trial = loft.get_trial("sweep", "lr-0.1")
    assert [each.step for each in added] == [15]
    assert said == ["skipped checkpoint-2/: the trial has gone on to step 10"]
    assert [each.step for each in trial.versions() if not each.abandoned] == [5, 10, 15]
    assert list(loft.scalars("sweep", "lr-0.1", "train/loss", raw=True).steps) == [*range(1, 16)]
    assert trial.state == "finished"
    loft.pull(trial.best("eval/loss"), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(best)


def test_another_run_is_not_mixed_in(loft, tmp_path):
    write_checkpoint(tmp_path / "a", 5)
    write_checkpoint(tmp_path / "b", 5, seed=1)
    write_checkpoint(tmp_path / "b", 10, seed=1)
    loft.import_run(tmp_path / "a", "sweep", "a")
    with pytest.raises(AlreadyExists, match="another run"):
        loft.import_run(tmp_path / "b", "sweep", "a")
    trial = loft.get_trial("sweep", "a")
    assert (trial.latest().step, trial.state) == (5, "finished")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"model/w": b""}, "no subfolder named after a step"),
        ({"5/w": b"", "checkpoint-05/w": b""}, "both of step 5"),
        ({"5/trainer_state.json": b'{"log_history": [1]}'}, "not a list of objects"),
    ],
    ids=["no steps", "one step twice", "bad history"],
)
def test_a_bad_folder_makes_no_trial(loft, tmp_path, files, cause):
    with pytest.raises(InvalidInput, match=cause):
        loft.import_run(write_folder(tmp_path / "run", files), "sweep", "a")
    assert loft.experiments() == []


def test_an_orbax_managers_steps_load_as_trees_and_come_back_whole(loft, tmp_path):
    orbax = needs.module("orbax.checkpoint")
    with orbax.CheckpointManager(tmp_path / "run") as manager:
        for step in 2, 10:
            manager.save(step, args=orbax.args.StandardSave({"w": floats(4, seed=step)}))

    versions = loft.import_run(tmp_path / "run", "sweep", "a")

    assert [each.step for each in versions] == [2, 10]
    assert_same(loft.load(versions[0]), {"w": floats(4, seed=2)})
    loft.pull(versions[1], tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "run" / "10")
