"""The tracker for Accelerate, with a real `Accelerator`."""

import pytest

from tests.support import needs

accelerate = needs.module("accelerate")

from tensorloft.integrations.accelerate import TensorloftTracker  # noqa: E402


@pytest.fixture
def launch(loft, tmp_path):
    def launch(losses, *, load=False, save_at=None, name="a", config=None, has_steps=True):
        tracker = TensorloftTracker("sweep", name, loft=loft)
        accelerator = accelerate.Accelerator(cpu=True, log_with=tracker)
        accelerator.register_for_checkpointing(tracker)
        accelerator.init_trackers("sweep", config)
        if load:
            accelerator.load_state(tmp_path / "state")
        for step, loss in losses.items():
            accelerator.log({"loss": loss}, step if has_steps else None)
            if step == save_at:
                accelerator.save_state(tmp_path / "state")
        accelerator.end_training()
        return tracker.trial

    return launch


def curve(loft):
    found = loft.scalars("sweep", "a", "loss")
    return dict(zip(found.steps.tolist(), found.values.tolist(), strict=True))


@pytest.mark.parametrize("has_steps", [True, False])
def test_a_launch_that_loads_a_state_continues_from_its_step(loft, launch, has_steps):
    launch(dict.fromkeys(range(5), 1), save_at=1, has_steps=has_steps)
    trial = launch({2: 2}, load=True, has_steps=has_steps)
    assert curve(loft) == {0: 1, 1: 1, 2: 2}
    declared = [(each.kind, each.resumed_step) for each in trial.attempts()]
    assert (declared, trial.state) == ([("starts", None), ("continues", 1)], "finished")


def test_a_launch_from_the_first_step_is_a_run_of_its_own(loft, launch):
    launch({0: 1, 5: 1}, config={"momentum": 0.9})
    trial = launch({1: 2}, config={"lr": 0.1})
    assert (curve(loft), trial.hparams) == ({1: 2}, {"lr": 0.1})


def test_a_launch_that_begins_later_without_a_state_declares_nothing(loft, launch):
    launch({0: 1, 100: 1})
    assert launch({200: 2}).attempts()[-1].kind is None
    assert curve(loft) == {0: 1, 100: 1, 200: 2}


def test_what_the_script_declares_comes_first(loft, launch):
    launch({0: 1}).save({"w": 1}, 0)
    tracker = TensorloftTracker("sweep", "a", loft=loft)
    tracker.trial.resume()
    tracker.log({"loss": 2}, 1)
    tracker.finish()
    assert curve(loft) == {0: 1, 1: 2}


def test_it_can_be_named_in_log_with(loft):
    for _ in range(2):
        accelerator = accelerate.Accelerator(cpu=True, log_with="tensorloft")
        options = {"tensorloft": {"loft": loft, "labels": ["x"]}}
        accelerator.init_trackers("project", {"lr": 0.1}, options)
        accelerator.log({"loss": 1, "reply": "text"}, 100)
        tracker = accelerator.get_tracker("tensorloft")
        tracker.log_table("samples", columns=["a"], data=[[1]])
        tracker.log_images({"pictures": [b"GIF89a", b"GIF89a"]})
        accelerator.end_training()
    first, second = loft.trials("project")
    assert (first.labels, first.hparams, first.state) == (["x"], {"lr": 0.1}, "finished")
    [table] = loft.tables("project", second.name, "samples")
    assert (table.step, table.rows) == (100, [{"a": 1}])
    assert len(loft.images("project", second.name, "pictures")) == 2
