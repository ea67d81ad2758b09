"""What a launch declares, and what follows for curves, checkpoints, hyperparameters and state."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorloft
from tests.support import events


def curve(loft, tag="loss", trial="a", **options):
    found = loft.scalars("sweep", trial, tag, **options)
    return dict(zip(found.steps.tolist(), found.values.tolist(), strict=True))


def train(trial, steps, value=1.0, **rule):
    for step in steps:
        trial.log({"loss": value}, step)
        trial.save(step, step, **rule)


def steps(trial, abandoned=None):
    return [each.step for each in trial.versions() if abandoned in (None, each.abandoned)]


@pytest.mark.parametrize("declares", [False, True])
def test_a_second_run_under_one_name_deletes_nothing_of_the_first(loft, caplog, declares):
    with loft.trial("sweep", "a") as trial:
        train(trial, [2000, 3000])
    with loft.trial("sweep", "a") as trial:
        if declares:
            trial.mark_started()
        train(trial, [10, 20, 30], keep_last=2)
    assert (steps(trial), trial.latest().step, loft.trash()) == ([2000, 3000, 20, 30], 30, [])
    assert caplog.text.count("retention leaves sweep/a@1 (step 2000), sweep/a@2") == 1


def test_a_launch_that_was_taken_over_is_told_and_costs_the_newer_one_nothing(loft, caplog):
    with loft.trial("sweep", "a") as old, loft.trial("sweep", "a") as new:
        train(old, [10])
        new.resume()
        train(new, [1000], 2.0)
        train(old, [20, 30], keep_last=1)
        assert (steps(new, abandoned=False), steps(new, abandoned=True)) == ([10, 1000], [30])
        assert (new.latest().step, curve(loft)) == (1000, {10: 1, 1000: 2})
    assert caplog.text.count("has taken over trial 'a'") == 1
    with loft.trial("sweep", "a") as trial:
        trial.resume(version=trial.latest())
        train(trial, [1010], keep_last=1)
    assert (steps(trial), loft.trash()) == ([30, 1010], [])


def test_resuming_again_on_an_open_trial_is_a_new_launch(loft):
    with loft.trial("sweep", "a") as trial:
        assert trial.resume() == (None, None)
        train(trial, [10])
        trial.log({"loss": 1.0}, 15)
        assert trial.resume() == (10, 10)
        assert curve(loft) == {10: 1.0, 15: 1.0}
        train(trial, [11], 2.0)
    assert curve(loft) == {10: 1.0, 11: 2.0}
    assert [each.resumed_step for each in trial.attempts()] == [None, 10]


def test_what_a_rollback_abandons_goes_to_the_trash_once(loft):
    with loft.trial("sweep", "a") as trial:
        train(trial, [10, 20, 30])
        trial.resume(version="sweep/a@step=10")
        train(trial, [15], keep_last=1)
        assert sorted(each.name for each in loft.trash()) == ["sweep/a@2", "sweep/a@3"]
        loft.undelete("sweep/a@3")
        train(trial, [16], keep_last=1)
    assert steps(trial) == [30, 16]


def test_hyperparameters_belong_to_the_launch_that_trained_with_them(loft, caplog):
    def launch(lr, until):
        with loft.trial("sweep", "a") as trial:
            trial.log_hparams({"lr": lr})
            trial.log({"parameters": 7}, 0)
            trial.flush()
            train(trial, range((trial.resume()[1] or 0) + 1, until + 1))
        return trial

    assert launch(0.1, 2).hparams == {"lr": 0.1}
    assert launch(1e-5, 2).hparams == loft.trials("sweep")[0].hparams == {"lr": 0.1}
    assert "changes lr from 0.1 to 1e-05" in caplog.text
    trial = launch(1e-5, 4)
    assert trial.hparams == loft.trials("sweep", where="lr < 0.01")[0].hparams == {"lr": 1e-5}
    assert [(e.kind, e.resumed_step, e.hparams["lr"]) for e in trial.attempts()[::2]] == [
        ("starts", None, 0.1),
        ("continues", 2, 1e-5),
    ]
    assert (list(curve(loft)), curve(loft, "parameters")) == ([1, 2, 3, 4], {0: 7})


def test_saving_a_checkpoint_again_pushes_out_no_other_and_loses_no_score(loft):
    with loft.trial("sweep", "a") as trial:
        train(trial, [10, 20], 2.0, keep_last=2)
        train(trial, [30], keep_last=2)
        trial.save(30, 30, keep_last=2)
    for _ in range(3):
        with loft.trial("sweep", "a") as trial:
            trial.save(*trial.resume(), keep_last=2)
    assert (steps(trial, abandoned=False), trial.best("loss").step) == ([20, 30], 30)
    with loft.trial("sweep", "a") as trial:
        trial.resume()
        train(trial, [40, 50], keep_last=2)
    assert steps(trial) == [40, 50]


@pytest.mark.parametrize("goes_on_by", ["log", "save"])
def test_saving_a_checkpoint_again_changes_no_hyperparameter(loft, caplog, goes_on_by):
    def rates():
        return trial.hparams["lr"], loft.trials("sweep", order_by="lr")[0].hparams["lr"]

    with loft.trial("sweep", "a", hparams={"lr": 0.1}) as trial:
        train(trial, [10])
    with loft.trial("sweep", "a", hparams={"lr": 0.2}) as trial:
        trial.save(*trial.resume())
    assert (rates(), trial.attempts()[-1].hparams) == ((0.1, 0.1), {"lr": 0.2})
    with loft.trial("sweep", "a", hparams={"lr": 0.3}) as trial:
        trial.save(*trial.resume())
        assert rates() == (0.1, 0.1)
        getattr(trial, goes_on_by)({"loss": 1.0}, 11)
        assert rates() == (0.3, 0.3)
    assert "changes lr from 0.1 to 0.3" in caplog.text


@pytest.mark.parametrize("declares", [False, True])
def test_a_run_that_starts_anew_has_nothing_of_the_earlier_one(loft, declares):
    with loft.trial("sweep", "a") as trial:
        trial.log_hparams({"lr": 0.1, "momentum": 0.9})
        trial.log({"loss": 1}, 1)
        train(trial, [2, 3])
    with loft.trial("sweep", "a") as trial:
        if declares:
            trial.mark_started()
        trial.log_hparams({"lr": 0.2})
        trial.log({"loss": 5}, 1)
    assert (trial.hparams, curve(loft), steps(trial, abandoned=False)) == ({"lr": 0.2}, {1: 5}, [])
    assert (trial.latest() is None) == declares  # A guess never costs the checkpoint to resume.
    assert trial.attempts()[0].hparams == {"lr": 0.1, "momentum": 0.9}
    with loft.trial("sweep", "a") as trial:
        trial.resume(version="sweep/a@2")
        trial.log({"loss": 1}, 4)
    assert (trial.hparams["momentum"], curve(loft)) == (0.9, dict.fromkeys([1, 2, 3, 4], 1))


def test_what_a_driver_noted_outlasts_its_workers_restarts(loft):
    with loft.trial("sweep", "a") as trial:
        trial.log_hparams({"seed": 3})
        trial.log_text("why", "a baseline", 0)
    for value in 1, 2:
        with loft.trial("sweep", "a") as trial:
            trial.resume()
            trial.log({"loss": value}, value)
    assert (trial.hparams, curve(loft)) == ({"seed": 3}, {2: 2})
    assert len(loft.texts("sweep", "a", "why")) == 1


@pytest.mark.parametrize(
    ("tag", "best"),
    [
        *((tag, 1) for tag in ("acc_loss", "wer", "fid_score", "top1Err")),
        *((tag, 2) for tag in ("val/acc", "mAP", "pass@1", "terrain_reward", "gloss_accuracy")),
    ],
)
def test_the_name_says_which_way_is_better_and_the_first_of_equals_wins(loft, tag, best):
    with loft.trial("sweep", "a") as trial:
        for step, score in enumerate([0.1, 0.9, 0.9, 0.1, 0.5], 1):
            trial.save(step, step, metrics={tag: score}, keep_best=1, metric=tag)
    assert (trial.best(tag).step, steps(trial)) == (best, [best, 5])


@pytest.mark.parametrize("tag", ["elo", "losses/accuracy"])
def test_a_name_that_gives_no_direction_keeps_the_least_and_says_so(loft, caplog, tag):
    with loft.trial("sweep", "a") as trial:
        for step, score in enumerate([0.5, 0.1, 0.9, 0.4, 0.6], 1):
            trial.save(step, step, metrics={tag: score}, keep_best=1, metric=tag)
    assert (steps(trial), trial.best(tag, "max").step) == ([2, 5], 5)
    assert caplog.text.count("keep_best keeps the lowest") == 1
    assert "returns the checkpoint with the lowest" not in caplog.text
    assert trial.best(tag).step == 2
    assert "returns the checkpoint with the lowest" in caplog.text


@pytest.mark.parametrize("tag", ["elo", "loss"])
def test_best_ranks_in_the_direction_that_retention_was_given(loft, caplog, tag):
    with loft.trial("sweep", "a") as trial:
        for step, score in enumerate([0.1, 0.9, 0.5], 1):
            trial.save(step, step, metrics={tag: score}, keep_best=1, metric=tag, mode="max")
    assert (steps(trial), trial.best(tag).step, trial.best(tag, "min").step) == ([2, 3], 2, 3)
    assert "does not say" not in caplog.text


def test_scoring_and_annotating_change_no_state_and_no_point(loft):
    with pytest.raises(ZeroDivisionError), loft.trial("sweep", "a") as trial:
        trial.log_hparams({"batch": 8})
        train(trial, [10, 20])
        raise ZeroDivisionError
    for value in 0.3, 0.31:
        assert loft.score("sweep/a@step=10", {"mmlu": value, "loss": 9}).metrics["mmlu"] == value
    for step in 20, 25:
        with loft.trial("sweep", "a") as evaluator:
            evaluator.log({f"f1-{step}": 0.5}, step)
    with loft.trial("sweep", "a") as evaluator:
        evaluator.mark_measuring("sweep/a@2")
        evaluator.log_hparams({"batch": 64})
        evaluator.log({"loss": 7, "bleu": 30}, 20)
        assert trial.state == "failed"
    assert (trial.state, trial.hparams) == ("failed", {"batch": 8})
    assert (curve(loft), curve(loft, "mmlu")) == ({10: 1, 20: 1}, {10: 0.31})
    assert loft.version("sweep/a@2").metrics == {"f1-20": 0.5, "loss": 1, "bleu": 30}
    assert (trial.best("mmlu").step, trial.best("bleu").step) == (10, 20)
    assert loft.score(loft.save("plain", 1), {"size": 2}).metrics == {"size": 2}
    with pytest.raises(tensorloft.InvalidInput, match="at least one score"):
        loft.score("plain", {})


def test_a_restart_whose_first_point_is_at_a_checkpoints_step_scores_nothing(loft):
    with loft.trial("sweep", "a") as trial:
        train(trial, [10])
    with loft.trial("sweep", "a") as trial:
        trial.log({"val": 0.1}, 10)
        assert trial.latest().metrics == {"val": 0.1}
        trial.log({"loss": 1}, 15)
    assert loft.version("sweep/a@1").metrics == {}


def test_each_series_is_cut_where_the_checkpoint_was_saved(loft):
    with loft.trial("sweep", "a") as trial:
        for step in range(1, 41):
            trial.log({"tokens": 1}, 3 * step)
            if step % 10 == 0:
                trial.log({"epoch": 1}, step // 10)
                trial.save(step, step)
            trial.log({"loss": 1}, step)
            trial.log({"late": 1}, step - 1)
    for name in "b", "a":
        with loft.trial("sweep", name) as trial:
            trial.resume(version="sweep/a@step=20")
            trial.log({"other": 1}, 21)
        last = {tag: max(curve(loft, tag, name)) for tag in ("tokens", "epoch", "loss", "late")}
        assert last == {"tokens": 60, "epoch": 2, "loss": 20, "late": 20}


def test_a_checkpoint_that_was_pushed_afterwards_cuts_at_its_step(loft, tmp_path):
    events.append(tmp_path / "a", events.curve((step, 1) for step in range(30)))
    loft.sync(tmp_path, "sweep")
    loft.save("sweep/a", 1, step=10)
    with loft.trial("sweep", "a") as trial:
        trial.resume()
        trial.log({"other": 1}, 11)
        trial.save(1, 12, keep_last=1)
    assert (max(curve(loft)), steps(trial)) == (10, [12])


def test_a_launch_may_go_on_from_a_step_that_only_its_own_disk_has(loft):
    with loft.trial("sweep", "a") as trial:
        for step in range(1, 9):
            trial.log({"loss": 1, "val": 1}, step)
    with loft.trial("sweep", "a") as trial:
        trial.mark_resumed(step=4)
        trial.log({"loss": 2}, 5)
    assert (curve(loft)[5], max(curve(loft)), max(curve(loft, "val"))) == (2, 5, 4)


def test_a_measuring_launchs_checkpoint_is_beside_the_line(loft):
    with loft.trial("sweep", "a") as trial:
        train(trial, [30, 40])
    with loft.trial("sweep", "a") as trial:
        trial.mark_measuring()
        trial.save(0, 10, keep_last=1)
    assert (steps(trial, abandoned=False), trial.latest().step) == ([30, 40, 10], 40)


def test_a_name_that_nobody_chose_joins_no_other_run(loft, tmp_path, capsys, caplog):
    unnamed = [loft.trial("sweep") for _ in range(2)]
    assert unnamed[0].name != unnamed[1].name
    assert [loft.trial("sweep", "a", resume="new").name for _ in range(3)] == ["a", "a-2", "a-3"]
    folders = [tmp_path / fold / "out" for fold in "0101"]
    assert [loft.trial("sweep", each).name for each in folders] == ["out", "out-2"] * 2
    assert "another run already has that name" in caplog.text
    assert loft.trial("sweep", tmp_path / "a").name == "a-4"
    assert capsys.readouterr().err.count(f" is at {unnamed[0].url}\n") == 1

    for project in "pqp":
        events.append(tmp_path / project / "logs", events.curve([(1, 1)]))
    names = [loft.sync(tmp_path / project / "logs").name for project in "pqpq"]
    assert names == ["logs", "logs-2"] * 2


def test_a_job_that_is_restarted_after_a_rename_is_told(loft, caplog):
    with loft.trial("sweep", "a") as trial:
        trial.save(1, 1)
    loft.rename_trial("sweep", "a", "b")
    loft.trial("sweep", "a").close()
    loft.rename_experiment("sweep", "old")
    loft.trial("sweep", "b").close()
    assert "renamed to sweep/b" in caplog.text
    assert "renamed to old/b" in caplog.text


def test_a_step_names_the_checkpoint_on_the_line(loft):
    with loft.trial("sweep", "a") as trial:
        for value, step in enumerate([10, 20, 30]):
            trial.save(value, step)
        trial.resume(version="sweep/a@step=10")
        trial.save("again", 20)
    assert loft.load("sweep/a@step=20") == loft.load(" sweep/a @ step = 20") == "again"
    with pytest.raises(tensorloft.NotFound, match=r"abandoned.*sweep/a@3"):
        loft.load("sweep/a@step=30")
    with pytest.raises(tensorloft.NotFound, match="nearest steps are 10, 20"):
        loft.load("sweep/a@step=15")
    with pytest.raises(tensorloft.InvalidInput, match="NAME@step=N"):
        loft.load("sweep/a@step=ten")
    assert loft.alias("sweep/a@step=10", "good").number == 1
    assert loft.delete("sweep/a@step=20") == loft.undelete("sweep/a@step=20") == 1


def test_ranks_that_went_on_from_different_steps_cannot_save_together(loft):
    with loft.trial("sweep", "a") as trial:
        train(trial, [10, 20])
    ranks = [loft.trial("sweep", "a") for _ in range(2)]
    for number, each in enumerate(ranks, 1):
        each.resume(version=f"sweep/a@{number}")
    options = {"world_size": 2, "save_id": "job", "timeout_s": 30}
    with ThreadPoolExecutor(2) as threads:
        saves = [threads.submit(e.save, 1, 30, rank=n, **options) for n, e in enumerate(ranks)]
    assert all("different steps, [10, 20]" in str(e.exception()) for e in saves)


def test_several_images_and_texts_at_one_step_are_all_kept(loft):
    for launch in range(2):
        with loft.trial("sweep", "a") as trial:
            for number in range(3):
                trial.log_text("samples", f"{launch}.{number}", 5)
                trial.log_image("samples", np.zeros((1, number + 1)), 5)
    assert [each.text for each in loft.texts("sweep", "a", "samples")] == ["1.0", "1.1", "1.2"]
    assert [each.width for each in loft.images("sweep", "a", "samples")] == [1, 2, 3]


def test_a_misspelt_option_is_refused(loft):
    with pytest.raises(TypeError, match="keep_lsat"):
        loft.trial("sweep", "a").save(1, 1, keep_lsat=2)
