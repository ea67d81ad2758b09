"""Lightning's Trainer on a real server. As a script, this file is the job that some tests kill."""

import dataclasses
import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorloft
from tests.support import needs
from tests.support.forks import ForkServer

lightning = needs.module("lightning.pytorch")

import torch  # noqa: E402

from tensorloft.integrations.lightning import (  # noqa: E402
    TensorloftCheckpoint,
    TensorloftLogger,
    open_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore")
SCORES = [0.5, 0.25, 0.75, 0.375, 0.875, 0.625]
JOBS = ForkServer("pytest", "tensorloft._api.loft", "tensorloft.integrations.lightning")


class Model(lightning.LightningModule):
    """Four batches an epoch, which draw on every generator. `val` is set by the epoch."""

    def __init__(self, width=4, scores=SCORES, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(3, width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 1)
        )

    def train_dataloader(self):
        rows = torch.linspace(-1, 1, 24 * self.trainer.world_size).reshape(-1, 3)
        return torch.utils.data.DataLoader(rows, batch_size=2, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(2, 3))

    test_dataloader = val_dataloader

    def training_step(self, batch):
        loss = (self.net(batch) - random.random() - np.random.rand()).square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val", self.hparams.scores[self.current_epoch])

    def test_step(self, batch):
        self.log("test", self.net(batch).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters(), 0.01) for index in (0, 2)]


class Stop(lightning.Callback):
    """Ends the run in its third epoch, by an exception or a signal."""

    def __init__(self, how="raise"):
        self.how = how

    def on_train_batch_start(self, trainer, model, batch, index):
        if (trainer.current_epoch, index) == (2, 3) and trainer.is_global_zero:
            if self.how == "raise":
                raise ZeroDivisionError
            trainer.logger.experiment.flush()
            os.kill(os.getpid(), getattr(signal, self.how))


def make_trainer(logger, *callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    options = {"max_epochs": 4, "log_every_n_steps": 1, **quiet, **options}
    return lightning.Trainer(logger=logger, callbacks=list(callbacks), **options)


def fit(loft, name="a", *callbacks, model=Model, keep=None, resume="allow", start=None, **options):
    lightning.seed_everything(0, verbose=False)
    logger = TensorloftLogger("sweep", name, loft, resume=resume)
    checkpoint = TensorloftCheckpoint(**({"monitor": "val"} if keep is None else keep))
    trainer = make_trainer(logger, checkpoint, *callbacks, **options)
    trainer.fit(model(), ckpt_path=start or logger.last_checkpoint())
    return trainer


def steps(loft, name="a"):
    return [each.step for each in loft.get_trial("sweep", name).versions()]


def curves(loft, name):
    tags = "loss_step", "loss_epoch", "val", "epoch"
    found = {tag: loft.scalars("sweep", name, tag) for tag in tags}
    return {tag: (list(each.steps), list(each.values)) for tag, each in found.items()}


def assert_same_run(loft, name, other, updates=16):
    assert curves(loft, name) == curves(loft, other)
    assert curves(loft, name)["loss_step"][0] == list(range(1, updates + 1))
    assert steps(loft, name) == steps(loft, other) == [updates // 2, updates]
    changed = loft.diff(f"sweep/{name}", f"sweep/{other}")
    assert not [path for path in changed if path[0] in ("state_dict", "optimizer_states")]


def same_weights(model, loft, ref):
    stored = loft.load(ref, ("state_dict",), framework="torch")
    return all(torch.equal(value, stored[key]) for key, value in model.state_dict().items())


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that what `seed_everything` sets is undone.
    monkeypatch.setenv("PL_SEED_WORKERS", "0")


@pytest.fixture
def job(server, workspace, tmp_path_factory):
    """Run `fit` in a process of its own, on an empty disk."""

    def run(name, stop=None, **options):
        disk = tmp_path_factory.mktemp("disk")
        env = {
            **os.environ,
            "PYTHONPATH": needs.ROOT,
            "OMP_NUM_THREADS": "1",
            "TENSORLOFT_ADDRESS": server.address,
            "TENSORLOFT_TOKEN": server.token,
            "TENSORLOFT_WORKSPACE": workspace,
            "TENSORLOFT_SPOOL": disk / "spool",
        }
        return JOBS.run(__file__, json.dumps([name, stop, options]), env=env, cwd=disk, timeout=200)

    return run


@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM"])
def test_a_killed_run_resumes_on_an_empty_disk_bit_for_bit(loft, job, how):
    fit(loft, "whole")

    killed = job("a", how)
    if how == "SIGKILL":
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    else:
        assert loft.get_trial("sweep", "a").state == "failed", killed.stderr
    assert curves(loft, "a")["loss_step"][0][-1] > steps(loft)[-1]
    resumed = job("a")

    assert resumed.returncode == 0, resumed.stderr
    assert_same_run(loft, "a", "whole")
    trial = loft.get_trial("sweep", "a")
    assert [bool(each.resumed_from) for each in trial.attempts()] == [False, True]
    assert trial.attempts()[-1].state == "finished"


@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({"accumulate_grad_batches": 2}, 8),
        ({"model": TwoOptimizers}, 16),
        ({"max_steps": 16, "max_epochs": -1}, 16),
        ({"keep": {"monitor": "val", "save_on_train_epoch_end": False}}, 16),
    ],
    ids=["accumulation", "two optimizers", "max_steps", "saved after validation"],
)
def test_a_failed_run_shows_as_failed_and_resumes_to_one_clean_curve(loft, options, updates):
    fit(loft, "whole", **options)
    with pytest.raises(ZeroDivisionError):
        fit(loft, "a", Stop(), **options)
    assert loft.get_trial("sweep", "a").state == "failed"

    fit(loft, "a", **options)

    assert_same_run(loft, "a", "whole", updates)
    assert curves(loft, "a")["val"][0][1] == loft.get_trial("sweep", "a").best("val").step


@pytest.mark.parametrize(
    "strategy",
    [
        "ddp_fork",
        pytest.param("ddp_spawn", marks=pytest.mark.soak),
        pytest.param("ddp", marks=pytest.mark.soak),
    ],
)
def test_two_ranks_resume_bit_for_bit(loft, job, strategy):
    options = {"strategy": strategy, "devices": 2}
    whole = job("whole", **options)
    assert whole.returncode == 0, whole.stderr
    assert job("a", "raise", **options).returncode
    assert loft.get_trial("sweep", "a").state == "failed"

    resumed = job("a", **options)

    assert resumed.returncode == 0, resumed.stderr
    assert_same_run(loft, "a", "whole")
    assert list(loft.scalars("sweep", "a", "test").steps) == [8]
    assert loft.get_trial("sweep", "a").state == "finished"


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ({"monitor": "val", "save_top_k": 2}, [4, 8, 16, 20]),
        ({"monitor": "val", "mode": "max"}, [4, 20]),
        ({"monitor": "val", "save_top_k": -1}, [4, 8, 12, 16, 20]),
        ({"monitor": "val", "save_top_k": 0}, [4, 20]),
        ({}, [4, 20]),
    ],
)
def test_retention_spans_launches_and_spares_aliases(loft, keep, kept):
    fit(loft, keep=keep, max_epochs=1)
    loft.alias("sweep/a@1", "first")
    fit(loft, keep=keep, max_epochs=5, start="last")
    assert steps(loft) == kept


@pytest.mark.parametrize(("mode", "best_step"), [(None, 12), ("min", 8)])
def test_without_a_mode_the_monitors_name_decides_which_is_best(loft, mode, best_step):
    class Classifier(Model):
        def validation_step(self, batch):
            self.log("val_acc", SCORES[self.current_epoch])

    trainer = fit(loft, model=Classifier, keep={"monitor": "val_acc", "mode": mode})

    best = loft.get_trial("sweep", "a").best("val_acc")
    assert steps(loft) == [best_step, 16] == [best.step, 16]
    assert trainer.checkpoint_callback.best_model_path == f"tensorloft://{best}"


@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 2}])
def test_the_best_is_lightnings_own_even_with_ties_and_other_loggers(loft, tmp_path, options):
    ours = TensorloftCheckpoint(monitor="val", **options)
    stock = lightning.callbacks.ModelCheckpoint(tmp_path, monitor="val")
    loggers = [lightning.loggers.CSVLogger(tmp_path), TensorloftLogger("sweep", "a", loft)]
    make_trainer(loggers, ours, stock).fit(Model(scores=[0.5, 0.25, 0.25, 0.75]))

    best = loft.get_trial("sweep", "a").best("val")
    assert ours.best_model_path == f"tensorloft://{best}"
    assert best.metrics["val"] == ours.best_model_score == stock.best_model_score
    assert same_weights(Model.load_from_checkpoint(stock.best_model_path), loft, best)
    assert len(loft.scalars("sweep", "a", "loss_step", raw=True)) == 16
    assert Path(loggers[0].log_dir, "metrics.csv").exists()


def test_a_checkpoint_is_tensors_and_loads_by_path_alias_and_version(loft):
    path = fit(loft).checkpoint_callback.best_model_path
    best = loft.alias(loft.get_trial("sweep", "a").best("val"), "production")

    for source in path, "tensorloft://sweep/a@production", open_checkpoint(best, loft):
        model = Model.load_from_checkpoint(source)
        assert same_weights(model, loft, best)
    weight = "state_dict", "net.0.weight"
    assert loft.tensor(best, weight)[1].tolist() == model.net[0].weight[1].tolist()
    assert weight in loft.stats(best)
    with pytest.raises(tensorloft.InvalidInput, match="not a Lightning checkpoint"):
        open_checkpoint(loft.save("other", {"w": np.ones(2)}), loft)


def test_evaluating_the_best_logs_at_its_step_and_rolls_nothing_back(loft):
    trainer = fit(loft)
    before = curves(loft, "a")

    trainer.test(ckpt_path="best", verbose=False)

    assert same_weights(trainer.lightning_module, loft, "sweep/a@2")
    trial = loft.get_trial("sweep", "a")
    assert (trial.best("test").step, trial.latest().step, trial.state) == (8, 16, "finished")
    assert curves(loft, "a") == before
    path = trainer.checkpoint_callback.best_model_path
    fresh = make_trainer(TensorloftLogger("sweep", "a", loft), TensorloftCheckpoint())
    fresh.validate(Model(scores=[0.25]), ckpt_path=path, verbose=False)
    assert curves(loft, "a") == before


def test_training_from_an_older_checkpoint_rolls_back_or_forks(loft):
    fit(loft)
    fit(loft, "fork", start="tensorloft://sweep/a@2")
    assert curves(loft, "fork") == curves(loft, "a")

    fit(loft, start="tensorloft://sweep/a@2", max_epochs=3)

    assert curves(loft, "a")["loss_step"][0] == list(range(1, 13))
    assert loft.get_trial("sweep", "a").latest().step == 12


def test_offline_launches_go_on_from_each_other(loft, workspace, tmp_path):
    fit(loft, "whole")
    for epochs in 2, 4:
        with tensorloft.connect(offline=True, spool="spool", workspace=workspace) as offline:
            fit(offline, max_epochs=epochs)
    loft.upload("spool")
    assert_same_run(loft, "a", "whole")


def test_a_new_trial_trains_while_the_server_is_away(start_server, tmp_path):
    server = start_server()
    with server.connect(retry_s=0.1, spool=tmp_path / "spool") as loft:
        fit(loft, "whole")
        server.kill()
        for resume, epochs in ("never", 2), ("allow", 4):
            with pytest.raises(tensorloft.Unavailable, match="only in the spool"):
                fit(loft, resume=resume, max_epochs=epochs)
    with server.start().connect() as loft:
        loft.upload(tmp_path / "spool")
        assert_same_run(loft, "a", "whole")


def test_launches_go_on_from_each_other_past_a_quota(loft):
    fit(loft, "whole")
    loft.access.set_quota(0)
    for epochs in 2, 4:
        with pytest.raises(tensorloft.QuotaExceeded, match="kept in the spool"):
            fit(loft, max_epochs=epochs)
    loft.access.set_quota(None)
    loft.upload()
    assert_same_run(loft, "a", "whole")


@dataclasses.dataclass
class Config:
    folder: Path
    depth: int


def test_hyperparameters_are_stored_as_data_or_named_as_left_out(loft):
    extra = {"config": Config(Path("data"), 2), "weights": np.arange(3)}
    fit(loft, model=lambda: Model(5, extra=extra), max_epochs=1)
    loaded = Model.load_from_checkpoint("tensorloft://sweep/a", weights_only=False).hparams
    assert (loaded.width, loaded.extra["config"].folder) == (5, Path("data"))
    assert isinstance(loaded.extra["weights"], np.ndarray)
    assert loft.trials("sweep")[0].hparams["extra/config/depth"] == 2

    with pytest.warns(UserWarning, match=r"\['extra'\] are not plain data"):
        fit(loft, "b", model=lambda: Model(5, extra=[torch.nn.ReLU]), max_epochs=1)
    with pytest.warns(UserWarning, match=r"\['extra'\] are not plain data"):
        assert Model.load_from_checkpoint("tensorloft://sweep/b", extra=1).hparams.width == 5


def test_a_hyperparameter_too_large_to_log_costs_no_other(loft):
    logger = TensorloftLogger("sweep", "a", loft)
    with pytest.warns(UserWarning, match="'table' is not logged"):
        logger.log_hyperparams({"table": torch.zeros(500_000), "lr": 0.1})
    logger.finalize("success")
    assert loft.trials("sweep")[0].hparams == {"lr": 0.1}


def test_resuming_in_the_middle_of_an_epoch_shows_each_step_once(loft):
    keep = {"every_n_train_steps": 5, "save_last": True}
    with pytest.raises(ZeroDivisionError):
        fit(loft, "a", Stop(), keep=keep)
    assert steps(loft) == [10]
    fit(loft, keep=keep)
    assert curves(loft, "a")["loss_step"][0] == list(range(1, 17))
    assert steps(loft) == [16]


def test_setups_that_would_lose_checkpoints_are_refused(loft):
    logger, callback = TensorloftLogger("sweep", "a", loft), TensorloftCheckpoint()
    sharded = make_trainer(logger, callback, strategy=lightning.strategies.ModelParallelStrategy())
    with pytest.raises(tensorloft.InvalidInput, match="ModelParallelStrategy writes its own"):
        callback.setup(sharded, Model(), "fit")
    with pytest.raises(tensorloft.InvalidInput, match="logger=TensorloftLogger"):
        make_trainer(False, callback).fit(Model())
    with pytest.raises(tensorloft.InvalidInput, match="no dirpath"):
        TensorloftCheckpoint(dirpath="folder")


def test_without_lightning_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    monkeypatch.delitem(sys.modules, "tensorloft.integrations.lightning")
    with pytest.raises(ImportError, match=r"tensorloft\[lightning\]"):
        import tensorloft.integrations.lightning  # noqa: F401


if __name__ == "__main__":
    name, stop, options = json.loads(sys.argv[1])
    loft = tensorloft.connect() if options else None
    trainer = fit(loft, name, *([Stop(stop)] if stop else []), **options)
    if options:
        trainer.test(ckpt_path="best", verbose=False)
