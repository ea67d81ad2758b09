"""What Lightning's logger says of each launch, and the setups that its users have."""

import io
import signal
import sys
from pathlib import Path

import pytest

import tensorloft
from tests.support import needs

integration = needs.module("tensorloft.integrations.lightning")

from tests.client.integrations.test_lightning import (  # noqa: E402
    Model,
    curves,
    empty_folder,  # noqa: F401
    fit,
    lightning,
    make_trainer,
    steps,
    torch,
)

TensorloftCheckpoint, TensorloftLogger = (
    integration.TensorloftCheckpoint,
    integration.TensorloftLogger,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class Tuned(Model):
    def __init__(self, lr: float = 0.5):
        super().__init__()
        self.save_hyperparameters("lr")

    def validation_step(self, batch):
        self.log("val", self.net(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def logger_of(loft, name="a", **options):
    return TensorloftLogger("sweep", name, loft, **options)


def points(loft, tag, name="a"):
    found = loft.scalars("sweep", name, tag)
    return dict(zip(found.steps.tolist(), found.values.tolist(), strict=True))


@pytest.mark.parametrize("source", ["stored", "file"])
def test_a_logger_alone_scores_the_checkpoint_that_is_loaded(loft, source):
    files = lightning.callbacks.ModelCheckpoint("files", monitor="val")
    ours = fit(loft, "a", files).checkpoint_callback
    before, path = curves(loft, "a"), (ours if source == "stored" else files).best_model_path

    trainer = make_trainer(logger_of(loft))
    trainer.validate(model := Model(), ckpt_path=path, verbose=False)
    trainer.test(model, verbose=False)

    trial = loft.get_trial("sweep", "a")
    assert (curves(loft, "a"), list(points(loft, "test"))) == (before, [8])
    assert trial.best("test").step == 8
    assert [each.kind for each in trial.attempts()] == ["starts", "measures", "measures"]


def test_weights_of_no_known_step_are_scored_beside_the_curves(loft):
    trainer = fit(loft)
    fit(loft, "other", max_epochs=1)
    before = curves(loft, "a")

    trainer.validate(Model(scores=[3.0] * 5), verbose=False)
    assert points(loft, "eval_only/val") == {0: 3.0}
    trainer.validate(Model(scores=[4.0] * 5), ckpt_path="tensorloft://sweep/other", verbose=False)

    assert (curves(loft, "a"), points(loft, "eval_only/val")) == (before, {0: 4.0})


def test_each_run_from_step_0_has_its_own_baseline_best_and_checkpoints(loft):
    for scores in [0.25, 0.125], [0.5, 0.75]:
        ours = TensorloftCheckpoint("val")
        trainer, model = make_trainer(logger_of(loft), ours, max_epochs=2), Model(scores=scores)
        trainer.validate(model, verbose=False)
        trainer.fit(model)
        assert points(loft, "val") == {0: scores[0], 4: scores[0], 8: scores[1]}
        assert ours.best_model_score == min(scores)
    assert steps(loft) == [8, 4, 8]


def test_a_finished_run_that_is_launched_again_stays_as_it_is(loft, caplog):
    files = lightning.callbacks.ModelCheckpoint("files")
    fit(loft, "a", files, model=Tuned, max_epochs=2)
    trial = loft.get_trial("sweep", "a")
    before = curves(loft, "a"), trial.versions(), trial.hparams

    for start in None, files.best_model_path:
        caplog.clear()
        fit(loft, model=lambda: Tuned(0.25), max_epochs=2, start=start)
        assert "changes lr from 0.5 to 0.25" in caplog.text
        assert (curves(loft, "a"), trial.versions(), trial.hparams) == before


class WarmingUp(Tuned):
    def on_train_batch_start(self, *_):
        self.trainer.optimizers[0].param_groups[0]["lr"] = self.hparams.lr * self.global_step / 99


@pytest.mark.parametrize(
    ("model", "rate", "in_use"), [(Tuned, 0.25, 0.5), (Tuned, 0.5, None), (WarmingUp, 0.5, None)]
)
def test_a_run_that_goes_on_with_another_rate_has_the_one_in_use(loft, caplog, model, rate, in_use):
    fit(loft, model=model, max_epochs=1)
    fit(loft, model=lambda: model(rate), max_epochs=2)

    hparams = loft.get_trial("sweep", "a").hparams
    assert (hparams["lr"], hparams.get("learning_rate_in_use")) == (rate, in_use)
    assert ("continues at the checkpoint's learning rate, 0.5," in caplog.text) == bool(in_use)


def test_the_trial_has_the_rate_that_the_tuner_found(loft):
    options = {"max_epochs": 8, "limit_val_batches": 0}
    trainer, model = make_trainer(logger_of(loft), TensorloftCheckpoint(), **options), Tuned()
    search = {"num_training": 30, "min_lr": 1e-5, "max_lr": 0.01, "early_stop_threshold": None}
    lightning.tuner.Tuner(trainer).lr_find(model, **search)
    trainer.fit(model)

    assert loft.get_trial("sweep", "a").hparams["lr"] == model.hparams.lr != 0.5
    assert list(points(loft, "loss_step")) == [*range(1, 33)]


def test_a_new_trial_keeps_its_name_from_fit_to_test(loft):
    for _ in range(2):
        fit(loft, resume="new", max_epochs=1).test(ckpt_path="best", verbose=False)
    assert [(each.name, list(points(loft, "test", each.name))) for each in loft.trials()] == [
        ("a", [4]),
        ("a-2", [4]),
    ]


@pytest.mark.parametrize(
    ("other", "kept"),
    [
        ({"every_n_train_steps": 6, "save_top_k": -1}, [6, 8, 12, 16]),
        ({"every_n_train_steps": 3}, [8, 16]),
        ({"monitor": "val", "mode": "max"}, [8, 12, 16]),
    ],
)
def test_a_checkpoint_stays_while_any_callback_keeps_it(loft, other, kept):
    trainer = fit(loft, "a", TensorloftCheckpoint(**other))
    assert steps(loft) == kept
    assert trainer.checkpoint_callback.best_model_path == (
        f"tensorloft://{loft.version('sweep/a@step=8')}"
    )


@pytest.mark.parametrize(
    ("every", "top", "scores"),
    [
        (5, -1, {8: 0.25, 10: None, 15: None}),
        (6, 1, {8: 0.25, 12: 0.75}),
        (2, 2, {8: 0.25, 14: None, 16: 0.375}),
    ],
)
def test_a_checkpoint_has_only_a_score_of_its_own_weights(loft, every, top, scores):
    fit(loft, keep={"monitor": "val", "every_n_train_steps": every, "save_top_k": top})
    found = {each.step: each.metrics.get("val") for each in loft.versions("sweep/a")}
    assert {step: score for step, score in found.items() if step > 5} == scores


def test_a_rollback_cuts_a_curve_that_counts_epochs(loft):
    class ByEpoch(Model):
        def on_validation_epoch_end(self):
            self.log("step", float(self.current_epoch))

    fit(loft, model=ByEpoch)
    fit(loft, model=ByEpoch, start="tensorloft://sweep/a@step=8", max_epochs=3)
    assert list(points(loft, "val")) == [0, 1, 2]


def test_the_checkpoint_of_slurms_warning_is_stored_before_the_job_is_requeued(loft, monkeypatch):
    class Warned(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 6:
                signal.raise_signal(signal.SIGUSR1)

    def requeue(command):
        stored.extend(steps(loft))
        raise SystemExit(1)

    stored, slurm = [], needs.module("lightning.pytorch.plugins.environments").SLURMEnvironment
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", requeue)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(SystemExit):
        fit(loft, "a", Warned(), plugins=[slurm()])
    Path("hpc_ckpt_1.ckpt").unlink()
    fit(loft)

    assert stored == [4, 6]
    attempts = loft.get_trial("sweep", "a").attempts()
    assert [(e.state, e.resumed_step) for e in attempts] == [("failed", None), ("finished", 6)]
    assert list(points(loft, "loss_step")) == [*range(1, 17)]


def test_ranks_that_disagree_on_whether_to_resume_are_stopped(loft, monkeypatch):
    monkeypatch.setattr("tensorloft.integrations._ranks.gather", lambda own: [own, True])
    with pytest.raises(tensorloft.Conflict, match="only some ranks found a checkpoint"):
        fit(loft)


class Nested(Model):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters("config")


class Whole(Model):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)


@pytest.mark.parametrize("kind", [Nested, Whole])
def test_a_hydra_config_comes_back_as_one(loft, kind):
    omegaconf = needs.module("omegaconf").OmegaConf
    net = {"depth": 2, "twin": "${net.depth}", "unset": "???", "text": r"\${oc.env:HOME}"}
    model = kind(omegaconf.create({"net": net, "sizes": [{"n": 1}]}))
    trainer = make_trainer(
        logger_of(loft), TensorloftCheckpoint(), max_epochs=1, limit_val_batches=0
    )
    trainer.fit(model)

    hparams = kind.load_from_checkpoint("tensorloft://sweep/a").hparams
    config = hparams.config if kind is Nested else hparams
    assert (config.net.twin, config.sizes[0].n, config.net.text) == (2, 1, "${oc.env:HOME}")
    assert omegaconf.is_missing(config.net, "unset")


def test_a_missing_value_and_a_buffer_are_hyperparameters_like_others(loft):
    logger = logger_of(loft)
    logger.log_hyperparams(needs.module("omegaconf").OmegaConf.create({"data": "???", "lr": 1}))
    logger.finalize("success")
    assert loft.get_trial("sweep", "a").hparams == {"data": "???", "lr": 1}

    trainer = fit(loft, "b", model=lambda: Model(extra=io.BytesIO(b"state")), max_epochs=1)
    stored = loft.load(loft.get_trial("sweep", "b").latest(), ("hyper_parameters", "extra"))
    assert stored.getvalue() == trainer.lightning_module.hparams.extra.getvalue()


def test_a_checkpoint_cannot_name_a_function_for_lightning_to_call(loft):
    fit(loft, max_epochs=1)
    tree = loft.load("sweep/a", framework="torch")
    tree["hyper_parameters"]["_instantiator"] = "builtins.print"
    with pytest.raises(tensorloft.InvalidInput, match=r"would be built by 'builtins\.print'"):
        integration.open_checkpoint(loft.save("altered", tree), loft)


def test_lightnings_command_line_runs_twice(loft, server, workspace, monkeypatch):
    needs.module("jsonargparse")
    cli = needs.module("lightning.pytorch.cli")
    monkeypatch.setattr(sys, "argv", ["train"])
    monkeypatch.setenv("TENSORLOFT_ADDRESS", server.address)
    monkeypatch.setenv("TENSORLOFT_TOKEN", server.token)
    monkeypatch.setenv("TENSORLOFT_WORKSPACE", workspace)
    for epochs in 1, 2:
        arguments = [
            *("fit", "--ckpt_path=last", f"--trainer.max_epochs={epochs}"),
            f"--trainer.logger={integration.__name__}.TensorloftLogger",
            *("--trainer.logger.experiment=sweep", "--trainer.logger.name=a"),
            f"--trainer.callbacks+={integration.__name__}.TensorloftCheckpoint",
            *("--trainer.enable_progress_bar=false", "--trainer.limit_val_batches=0"),
        ]
        cli.LightningCLI(Tuned, args=arguments)

    assert [each.resumed_step for each in loft.get_trial("sweep", "a").attempts()] == [None, 4]
    assert len(list(Path("lightning_logs").glob("*/config.yaml"))) == 2


def test_the_other_package_of_lightning_works_alike(loft):
    other = needs.module("pytorch_lightning")

    class Older(other.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for epochs in 1, 2:
        ours = TensorloftCheckpoint()
        options = {"max_epochs": epochs, "log_every_n_steps": 1, "enable_progress_bar": False}
        trainer = other.Trainer(logger=logger_of(loft), callbacks=[ours], **options)
        trainer.fit(Older(), torch.utils.data.DataLoader(torch.ones(2, 1)), ckpt_path="last")

    assert trainer.checkpoint_callbacks == [ours]
    assert (list(points(loft, "loss")), steps(loft)) == ([1, 2, 3, 4], [4])
    assert Older.load_from_checkpoint(ours.best_model_path).layer.bias == trainer.model.layer.bias


def test_the_best_checkpoint_is_tested_offline(loft, workspace):
    for epochs in 2, 4:
        with tensorloft.connect(offline=True, spool="spool", workspace=workspace) as offline:
            trainer = fit(offline, max_epochs=epochs)
            if epochs == 4:
                trainer.test(ckpt_path="best", verbose=False)
    loft.upload("spool")

    trial = loft.get_trial("sweep", "a")
    assert (trial.best("test").step, trial.latest().step) == (8, 16)
