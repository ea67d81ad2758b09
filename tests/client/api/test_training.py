import subprocess
import sys

import numpy as np
import pytest

import tensorloft
from tests.support.trees import MIB, noise, same


def test_an_async_save_stores_the_values_at_the_call_and_saves_keep_their_order(loft):
    state = {"w": noise(0, 4 * MIB), "history": []}
    futures = []
    for step in range(5):
        state["w"][:] = step
        state["history"].append(step)
        futures.append(loft.save_async("t", state, step=step))
    state["w"][:] = -1
    assert loft.save("t", state).number == 6
    for step, future in enumerate(futures):
        assert future.result().number == step + 1
        saved = loft.load(future.result())
        assert (saved["w"] == step).all() and saved["history"] == list(range(step + 1))


def test_an_async_save_refuses_at_the_call_what_it_can_and_reports_the_rest(server, caplog):
    loft = server.connect(token="wrong")
    with pytest.raises(tensorloft.InvalidInput, match="at w"):
        loft.save_async("t", {"w": object()})
    assert isinstance(loft.save_async("t", 1).exception(), tensorloft.Unauthenticated)
    with pytest.raises(tensorloft.Unauthenticated, match="kept in the spool"):
        loft.close()
    assert "saving 't' in the background failed" in caplog.text


def test_a_program_that_just_ends_finishes_its_saves(server, workspace, loft):
    program = (
        "import sys, numpy, tensorloft; loft = tensorloft.connect(*sys.argv[1:])\n"
        "for n in 1, 2: loft.save_async('t', [numpy.full(3_000_000, n + k / 8) for k in range(3)])"
    )
    arguments = server.address, server.token, workspace
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, timeout=120)
    assert loft.load("t@2")[2][-1] == 2.25


def test_a_trial_resumes_from_its_newest_version(loft):
    fresh = {"w": np.zeros(1024, np.float32)}
    with loft.trial("sweep", "lr@3") as trial:
        assert trial.resume(fresh) == (fresh, None)
        for step in 10, 20:
            version = trial.save({"w": noise(step)}, step=step)
    assert (version.ref, version.step, version.trial_id) == ("sweep/lr%403@2", 20, trial.id)
    with loft.trial("sweep", "lr@3") as trial:
        assert same(trial.resume(fresh), ({"w": noise(20)}, 20))


def test_best_passes_over_nan_and_steps_without_the_metric(loft):
    with loft.trial("sweep", "a") as trial:
        with pytest.raises(tensorloft.NotFound):
            trial.best("loss")
        for step, loss in enumerate([3.0, np.nan, 1.0, None, 2.0]):
            trial.log({"other": 0} if loss is None else {"loss": loss}, step=step)
            trial.save(step, step=step)
        trial.log({"loss": 0.0}, step=9)  # No version has this step.
        assert (trial.best("loss").step, trial.best("loss", mode="max").step) == (2, 0)
        with pytest.raises(tensorloft.InvalidInput, match='"min" or "max"'):
            trial.best("loss", mode="lowest")


@pytest.mark.parametrize("how", ["save", "save_async"])
def test_retention_keeps_the_last_and_the_best(loft, how):
    with loft.trial("sweep", "a") as trial:
        for step, loss in enumerate([5, 1, 4, 2, 6, 7, 8]):
            trial.log({"loss": loss}, step=step)
            getattr(trial, how)(noise(step), step, keep_last=2, keep_best=2, metric="loss")
        assert [version.step for version in trial.versions()] == [1, 3, 5, 6]


def test_nothing_is_pruned_after_a_failed_save_or_for_a_misspelt_metric(loft, caplog):
    with loft.trial("sweep", "a") as trial:
        for step in 1, 2:
            trial.log({"loss": step}, step=step)
            trial.save(noise(step), step)
        with pytest.raises(tensorloft.InvalidInput):
            trial.save(object(), 3, keep_last=1)
        trial.save(noise(3), 3, keep_last=1, keep_best=1, metric="los")
        assert [version.step for version in trial.versions()] == [1, 2, 3]
    assert "no older version was deleted" in caplog.text
    assert loft.prune("sweep/a", keep_last=1) == 2


def test_checkpoints_outlive_their_trial(loft):
    with loft.trial("sweep", "a") as trial:
        trial.save(noise(0), step=1)
    loft.delete_experiment("sweep")
    assert loft.version("sweep/a").trial_id is None
    assert same(loft.load("sweep/a"), noise(0))


def test_an_outline_has_the_plain_values_and_describes_the_tensors(loft):
    halves = [tensorloft.Shard(np.full(2, n, np.int8), start=(2 * n,), shape=(4,)) for n in (0, 1)]
    loft.save("t", {"w": tensorloft.Shards(halves), "lr": 0.1, "opt": [np.float32(1)]})
    assert loft.load("t", "w").tolist() == [0, 0, 1, 1]
    assert loft.outline("t") == {
        "w": tensorloft.TensorInfo("int8", (4,), from_torch=False, is_scalar=False),
        "lr": 0.1,
        "opt": [tensorloft.TensorInfo("float32", (), from_torch=False, is_scalar=True)],
    }
