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
    assert cli("import", run, "sweep").stdout == "There are no new checkpoints to import.\n"
    write_checkpoint(run, 15)
    write_checkpoint(run, 2)
    said = []
    added = loft.import_run(run, "sweep", "lr-0.1", notice=said.append)

    trial = loft.get_trial("sweep", "lr-0.1")
    assert [each.step for each in added] == [15]
    assert said == ["skipped checkpoint-2/: the trial is already at step 10"]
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
        ({"5/w": b"", "checkpoint-05/w": b""}, "both have step 5"),
        ({"5/trainer_state.json": b'{"log_history": [1]}'}, "not a list of objects"),
        ({"0/meta.yaml": b"", "481516234200000001/meta.yaml": b""}, "an MLflow experiment"),
        ({f"1/{'c0ffee42' * 4}/artifacts/model.pkl": b""}, "an MLflow experiment"),
        ({"0/.hydra/config.yaml": b"", "0/train.log": b""}, "Hydra sweep"),
        ({"20270101/checkpoint-5/w": b""}, "its own checkpoints"),
        ({"42/trainer_state.json": b'{"global_step": 900}'}, "a run of 900 steps"),
    ],
    ids=[
        "no steps",
        "one step twice",
        "bad history",
        "mlruns",
        "artifacts",
        "hydra",
        "date",
        "seed",
    ],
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


def write_state(folder, step, losses):
    history = [{"step": at, "eval_loss": loss} for at, loss in losses.items()]
    state = json.dumps({"global_step": step, "log_history": history})
    return write_folder(folder, {"trainer_state.json": state.encode()})


def test_a_checkpoint_that_another_run_left_in_the_folder_gets_none_of_this_runs_scores(
    loft, tmp_path
):
    nan = float("nan")
    write_state(tmp_path / "checkpoint-2", 2, {2: nan})
    write_state(tmp_path / "checkpoint-4", 4, {2: 8.0, 4: 7.0})
    write_state(tmp_path / "checkpoint-6", 6, {2: nan, 4: 0.25, 6: 0.5})
    said = []

    added = loft.import_run(tmp_path, "sweep", "a", notice=said.append)

    assert [each.step for each in added] == [2, 6]
    assert ["checkpoint-4/" in each and "another run" in each for each in said] == [True]
    assert loft.get_trial("sweep", "a").best("eval/loss").step == 6


def test_another_run_is_not_added_even_if_it_shares_no_step_with_the_trial(loft, tmp_path):
    write_state(tmp_path / "first/checkpoint-2", 2, {2: 1.0})
    write_state(tmp_path / "other/checkpoint-4", 4, {2: 3.0, 4: 2.0})
    write_state(tmp_path / "resumed/checkpoint-4", 4, {2: 1.0, 4: 0.5})
    loft.import_run(tmp_path / "first", "sweep", "a")
    with pytest.raises(AlreadyExists, match="another run"):
        loft.import_run(tmp_path / "other", "sweep", "a")
    assert [each.step for each in loft.import_run(tmp_path / "resumed", "sweep", "a")] == [4]


def test_a_step_that_is_guessed_and_a_checkpoint_without_one_are_named(loft, tmp_path):
    write_state(tmp_path / "3", 3, {})
    write_folder(tmp_path, {"1/state.msgpack": b"x", "final/model.safetensors": {"w": floats(2)}})
    said = []
    added = loft.import_run(tmp_path, "sweep", "a", notice=said.append)
    assert [each.step for each in added] == [1, 3]
    assert said[0].startswith("the names of 1/ are treated as steps")
    assert said[1].startswith("skipped final/")
