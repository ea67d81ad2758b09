"""What fails behind the caller is raised once, and costs nothing else."""

from concurrent.futures import wait

import pytest

import tensorloft
from tests.client.outbox.jobs import logged, saved, spooled_saves
from tests.support.trees import noise


def test_refused_hyperparameters_cost_no_other_value(loft):
    trial = loft.trial("sweep", "a")
    trial.log_hparams({"first": "x" * 600_000})
    for step in range(100):
        trial.log({"loss": step}, step)
    trial.log_hparams({"second": "y" * 600_000, "seed": 1})
    with pytest.raises(tensorloft.LimitExceeded, match="gave up on 1 point of trial 'a'"):
        trial.close()
    assert logged(loft, "sweep") == list(range(100))
    assert list(loft.summary("sweep")[0].hparams) == ["first", "seed"]


@pytest.mark.parametrize("call", ["save", "save_async", "flush", "close", "disconnect"])
def test_lost_points_are_raised_once_even_after_a_save_with_retention(server, workspace, call):
    loft = server.connect(workspace=workspace)
    trial = loft.trial("sweep", "a")
    trial.log_hparams({"first": "x" * 600_000})
    trial.log_hparams({"second": "y" * 600_000})
    trial.log({"loss": 1}, 1)
    trial.versions()
    with pytest.raises(tensorloft.LimitExceeded, match="gave up on 1 point"):
        if call.startswith("save"):
            getattr(trial, call)(noise(1), 1, keep_best=1, metric="loss")
        else:
            loft.close() if call == "disconnect" else getattr(trial, call)()
    loft.close()
    with server.connect(workspace=workspace) as loft:
        assert saved(loft, "sweep") == [1] * call.startswith("save")  # The save itself went on.


def test_a_failed_background_save_is_raised_by_the_next_unless_its_future_was_asked(loft):
    gap = tensorloft.Shard(noise(0), start=(0,), shape=(10_000,))
    wait([loft.save_async("t", gap)])
    with pytest.raises(tensorloft.InvalidInput, match="saving 't' in the background failed"):
        loft.save("t", 1)
    assert isinstance(loft.save_async("t", gap).exception(), tensorloft.InvalidInput)
    assert loft.save("t", 2).number == 2


def test_what_an_expired_token_could_not_send_is_kept_for_a_new_one(server, workspace, loft, spool):
    made = loft.access.create_token("a job's")
    with server.connect(workspace=workspace, token=made.secret) as job:
        trial = job.trial("sweep", "a")
        trial.flush()
        loft.access.revoke_token(made.token.id)
        trial.log({"loss": 1}, 1)
        future = trial.save_async(noise(1), 1)
        assert "kept in the spool" in str(future.exception())
        with pytest.raises(tensorloft.Unauthenticated, match="is kept in"):
            trial.close()
    assert len(spooled_saves(spool)) == 1
    assert [each.sent for each in loft.upload()] == [True]
    assert logged(loft, "sweep") == saved(loft, "sweep") == [1]


def test_a_futures_callback_may_use_the_client(loft):
    seen = []
    with loft.trial("sweep", "a") as trial:
        for step in 1, 2, 3:
            future = trial.save_async(noise(step), step)
            future.add_done_callback(lambda done: seen.append(trial.latest().step))
    assert len(seen) == 3 and seen[-1] == 3
