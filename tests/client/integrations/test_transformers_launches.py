"""What the Trainer's callback says of each launch: that it starts, resumes or only evaluates."""

import logging
import shutil
import signal

import pytest

import tensorloft
from tests.support import needs

transformers = needs.module("transformers")

import torch  # noqa: E402

from tensorloft.integrations.transformers import TensorloftCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Line(torch.nn.Module):
    """One weight, which climbs from 0 towards 1."""

    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def forward(self, inputs, labels):
        guess = self.slope * inputs
        return {"loss": torch.nn.functional.mse_loss(guess, labels), "logits": guess}


class At(transformers.TrainerCallback):
    """Calls `action` once, in a hook of the given step."""

    def __init__(self, hook, step, action):
        actions = [action]

        def call(args, state, control, **_):
            if state.global_step == step and actions:
                actions.pop()()

        setattr(self, hook, call)


def raising(error):
    def action():
        raise error

    return action


def trainer_of(callback, folder="out", *others, model=None, best_slope=1.0, score=None, **options):
    """Four steps an epoch."""
    options = {
        "max_steps": 8,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
        **options,
    }
    return transformers.Trainer(
        model or Line(),
        transformers.TrainingArguments(folder, **options),
        train_dataset=[{"inputs": 1.0, "labels": 1.0}] * 8,
        eval_dataset=[{"inputs": 1.0, "labels": best_slope}],
        compute_metrics=score,
        callbacks=[*others, callback],
    )


def launch(loft, folder="out", *others, name="a", resume="allow", **options):
    callback = TensorloftCallback("sweep", name, loft=loft, resume=resume)
    trainer = trainer_of(callback, folder, *others, **options)
    trainer.train(resume_from_checkpoint=callback.restore(folder))
    return trainer


def curve(loft, tag, name="a", **options):
    found = loft.scalars("sweep", name, tag, **options)
    return list(zip(found.steps.tolist(), found.values.tolist(), strict=True))


def line_of(loft, name="a"):
    return [each.step for each in loft.get_trial("sweep", name).versions() if not each.abandoned]


def warnings_in(caplog):
    ours = (each for each in caplog.records if each.name == "tensorloft")
    return [each.getMessage() for each in ours if each.levelno >= logging.WARNING]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("steps", [8, 6], ids=["at an epoch's end", "in mid-epoch"])
def test_a_finished_run_that_is_launched_again_stays_as_it_is(loft, caplog, steps):
    def stored():
        trial = loft.get_trial("sweep", "a")
        tags = "train/loss", "eval/loss", "train/train_loss"
        points = [curve(loft, tag, raw=True) for tag in tags]
        return points, trial.versions(), trial.hparams, trial.state

    options = {"max_steps": steps, "eval_on_start": True}
    launch(loft, "first", **options)
    before = stored()

    launch(loft, "second", run_name="another", **options)
    assert warnings_in(caplog) == []
    launch(loft, "third", learning_rate=1e-5, **options)

    assert stored() == before
    [warning] = warnings_in(caplog)
    assert "changes learning_rate from 0.1 to 1e-05. " in warning


def test_a_run_that_goes_on_with_another_rate_keeps_both(loft, caplog):
    launch(loft, "first", max_steps=4)
    launch(loft, "second", learning_rate=0.01)

    trial = loft.get_trial("sweep", "a")
    rates = [(each.resumed_step, each.hparams["learning_rate"]) for each in trial.attempts()]
    assert rates == [(None, 0.1), (4, 0.01)]
    assert (trial.hparams["learning_rate"], trial.hparams["output_dir"]) == (0.01, "first")
    used = [each.hparams.get("learning_rate_in_use") for each in trial.attempts()]
    assert used == [None, 0.1]
    assert curve(loft, "train/learning_rate")[-1][1] > 0.01
    assert "continues at the checkpoint's learning rate, 0.1," in caplog.text


def test_a_run_from_step_0_deletes_nothing_of_an_earlier_one(loft):
    launch(loft, save_total_limit=1)
    callback = TensorloftCallback("sweep", "a", loft=loft)
    trainer_of(callback, "again", max_steps=4, save_total_limit=1).train()

    kept = [(each.step, each.abandoned) for each in callback.trial.versions()]
    assert kept == [(8, True), (4, False)]
    assert len(curve(loft, "train/loss")) == 4


def test_weights_of_no_known_step_are_scored_beside_the_curves(loft):
    model = launch(loft).model
    before = curve(loft, "eval/loss")

    trainer_of(TensorloftCallback("sweep", "a", loft=loft), model=model).evaluate()
    trainer_of(TensorloftCallback("sweep", "b", loft=loft), model=model).evaluate()

    assert curve(loft, "eval/loss") == before
    alone = [(0, before[-1][1])]
    assert curve(loft, "eval_only/eval/loss") == curve(loft, "eval/loss", "b") == alone
    assert loft.get_trial("sweep", "a").state == "finished"
    assert loft.get_trial("sweep", "b").state in ("finished", "unknown")


def test_an_evaluation_before_training_is_the_curves_first_point(loft):
    for _ in range(2):
        trainer = trainer_of(TensorloftCallback("sweep", "a", loft=loft), max_steps=2)
        trainer.evaluate()
        trainer.train()
        assert [step for step, _ in curve(loft, "eval/loss")] == [0, 2]


def test_the_best_models_score_is_not_the_last_checkpoints(loft):
    trainer = launch(loft, best_slope=0.2, load_best_model_at_end=True)
    trainer.evaluate()

    trial = loft.get_trial("sweep", "a")
    assert curve(loft, "best/eval/loss") == [(8, trial.best("eval/loss").metrics["eval/loss"])]
    assert "best/eval/loss" not in trial.latest().metrics


def test_the_first_of_equal_scores_is_kept_and_restored(loft):
    options = {"load_best_model_at_end": True, "metric_for_best_model": "flat"}
    options |= {"save_total_limit": 1, "score": lambda _: {"flat": 1.0}}
    first = launch(loft, "first", max_steps=4, **options)
    second = launch(loft, "second", **options)

    assert line_of(loft) == [2, 8]
    assert second.model.slope.item() == first.model.slope.item()


def test_each_output_folder_has_a_trial_of_its_own(loft):
    for folder in "one/out", "two/out", "one/out":
        callback = TensorloftCallback("sweep", loft=loft)
        trainer_of(callback, folder, max_steps=2).train()
    assert {each.name: len(loft.versions(f"sweep/{each.name}")) for each in loft.trials()} == {
        "out": 2,
        "out-2": 1,
    }


def test_a_new_trial_takes_the_next_name(loft):
    for _ in range(2):
        launch(loft, resume="new", max_steps=2)
    assert line_of(loft) == line_of(loft, "a-2") == [2]


def test_a_search_for_the_batch_size_starts_a_run_each_time(loft):
    callback = TensorloftCallback("sweep", "a", loft=loft)
    full = At("on_step_begin", 5, raising(RuntimeError("CUDA out of memory.")))
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
    trainer_of(callback, "out", full, max_steps=6, **options).train()

    assert [each.state for each in callback.trial.attempts()] == ["failed", "finished"]
    assert line_of(loft) == [2, 4, 6]
    assert callback.trial.hparams["per_device_train_batch_size"] < 4


@pytest.mark.parametrize("step", [1, 3], ids=["before a checkpoint", "after one"])
def test_a_cell_that_is_run_again_ends_the_interrupted_launch(loft, server, workspace, step):
    with server.connect(workspace=workspace) as earlier:
        with pytest.raises(KeyboardInterrupt):
            launch(earlier, "out", At("on_step_begin", step, raising(KeyboardInterrupt())))
        launch(loft)

        trial = loft.get_trial("sweep", "a")
        assert [each.state for each in trial.attempts()] == ["failed", "finished"]
        assert (trial.state, len(curve(loft, "train/loss"))) == ("finished", 8)


@pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"),
    reason="this transformers writes no checkpoint on SIGTERM",
)
@pytest.mark.parametrize(
    ("hook", "step", "stored"),
    [("on_optimizer_step", 2, 3), ("on_step_begin", 1, 1), ("on_log", 3, 3), ("on_save", 5, 5)],
)
def test_the_checkpoint_of_a_preemption_is_stored_and_resumed_from(loft, hook, step, stored):
    def preempt():  # As the handler of SIGTERM does, three seconds after the signal.
        signal.getsignal(signal.SIGTERM).__self__.is_checkpoint_requested = True

    handler = signal.getsignal(signal.SIGTERM)
    options = {"enable_jit_checkpoint": True, "save_steps": 5}
    try:
        launch(loft, "first", At(hook, step, preempt), **options)
        trial = loft.get_trial("sweep", "a")
        assert (trial.latest().step, trial.state) == (stored, "failed")
        launch(loft, "second", **options)
    finally:
        signal.signal(signal.SIGTERM, handler)

    assert (trial.attempts()[-1].resumed_step, trial.state) == (stored, "finished")
    assert [step for step, _ in curve(loft, "train/loss")] == [*range(1, 9)]


def test_one_offline_script_serves_every_launch_and_finds_its_best_model(loft, workspace):
    options = {"best_slope": 0.2, "load_best_model_at_end": True}
    whole = launch(loft, "whole", name="whole", **options)
    for steps in 4, 8:
        with tensorloft.connect(workspace=workspace, offline=True, spool="spool") as offline:
            last = launch(offline, max_steps=steps, **options)
        shutil.rmtree("out")
    loft.upload("spool")

    assert curve(loft, "train/loss") == curve(loft, "train/loss", "whole")
    assert last.model.slope.item() == whole.model.slope.item()
