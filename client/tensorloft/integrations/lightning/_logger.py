"""The logger, which owns the trial."""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyExperiment
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn

import tensorloft
from tensorloft import (
    InvalidInput,
    LimitExceeded,
    Loft,
    NotFound,
    QuotaExceeded,
    StorageFull,
    TensorloftError,
    Trial,
    Unavailable,
)
from tensorloft.integrations.lightning._paths import IN_SPOOL, SCHEME, exact_ref, given_lofts
from tensorloft.integrations.lightning._trees import as_checkpoint


def steps_done(trainer: Any) -> int:
    """Count the updates so far. Several optimizers add more than one to `global_step` for each."""
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


class TensorloftLogger(Logger):  # type: ignore[misc]
    """Logs a Trainer's metrics and hyperparameters to a trial, from rank 0.

    Each `fit`, `validate` or `test` is an attempt of the trial.

    Args:
        experiment, name: The trial, which is made on first use.
        loft: The default connects as `connect()` does.
        resume: As for `Loft.trial`. An offline trial's first launch needs "never".
    """

    def __init__(
        self, experiment: str, name: str, loft: Loft | None = None, *, resume: str = "allow"
    ) -> None:
        super().__init__()
        self._experiment_name = experiment
        self._trial_name = name
        self._given_loft = loft
        self._resume = resume
        self._tree_name = ""
        self._loaded_step: int | None = None
        self._own_loft: Loft | None = None
        self._trial: Trial | None = None
        self._trainer: weakref.ref[Any] | None = None
        self._logged_early: tuple[int, Mapping[str, Any]] = 0, {}
        given_lofts[f"{experiment}/{name}"] = loft

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_own_loft": None, "_trial": None, "_trainer": None}

    @property
    def name(self) -> str:
        """The experiment's name."""
        return self._experiment_name

    @property
    def version(self) -> str:
        """The trial's name."""
        return self._trial_name

    @property
    def experiment(self) -> Any:
        """The `Trial`, for images, text and histograms. On other ranks than 0, it does nothing."""
        return self._open() if rank_zero_only.rank == 0 else DummyExperiment()

    def last_checkpoint(self) -> str | None:
        """Return the `ckpt_path` to go on from, or None if the trial has no checkpoint.

        Raises:
            Unavailable: The server is away, and the spool has no checkpoint of this trial.
        """
        was_open = self._trial is not None
        try:
            return self._find_last() if rank_zero_only.rank == 0 else self._find_last_as_reader()
        except Unavailable:
            if self._resume == "never" and self._tree_name:
                return None
            raise
        finally:
            if not was_open:  # The training may run in another process.
                with suppress(QuotaExceeded, StorageFull):  # The spool keeps what is refused.
                    self.finalize("success")

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log at `step`, or where Lightning chose it, at the number of updates so far."""
        if rank_zero_only.rank != 0:
            return
        trainer = self._trainer() if self._trainer else None
        if trainer is not None and (step is None or _is_lightnings_step(trainer, metrics, step)):
            step = steps_done(trainer)
            if trainer.state.fn != "fit":  # The weights are a checkpoint's, but the epoch is not.
                metrics = {tag: value for tag, value in metrics.items() if tag != "epoch"}
                step = step if self._loaded_step is None else self._loaded_step
        early_step, early = self._logged_early
        if step == early_step:
            metrics = {tag: value for tag, value in metrics.items() if early.get(tag) != value}
        self._open().log(metrics, step or 0)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Add to the trial's hyperparameters. A value that JSON cannot hold becomes text.

        One that is too large or too deep is skipped, with a warning.
        """
        trial = self.experiment
        for name, value in (params if isinstance(params, Mapping) else vars(params)).items():
            try:
                trial.log_hparams({name: value})
            except (InvalidInput, LimitExceeded) as error:
                rank_zero_warn(f"the hyperparameter {name!r} is not logged: {error}")

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        # No other call tells a logger of its Trainer.
        if model._trainer is not None:
            self._trainer = weakref.ref(model._trainer)

    def finalize(self, status: str) -> None:
        """Wait for the saves, and end the attempt. A later write begins another."""
        failed = status not in ("success", "finished")
        trial, loft, self._trial, self._own_loft = self._trial, self._own_loft, None, None
        self._logged_early = 0, {}
        # A loss is logged as well, so it need not hide why the training stopped.
        with suppress(*([TensorloftError] if failed else [])), ExitStack() as stack:
            if loft:
                stack.enter_context(loft)
            if trial:
                trial.close(failed=failed)

    # The rest is for this package.

    def _loft(self) -> Loft:
        if loft := self._given_loft or self._own_loft:
            return loft
        self._own_loft = tensorloft.connect()
        return self._own_loft

    def _open(self) -> Trial:
        if self._trial is None:
            resume = "allow" if self._tree_name else self._resume
            self._trial = self._loft().trial(self.name, self.version, resume=resume)
            self._tree_name = self._trial.tree_name
            given_lofts[self._tree_name] = self._given_loft
        return self._trial

    def _attach(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)
        self._loaded_step = None

    def _log_early(self, metrics: Mapping[str, Any], step: int) -> None:
        """Log what Lightning is about to, so that no kill leaves a checkpoint without it."""
        self.log_metrics(metrics)
        self._logged_early = step, metrics

    def _find_last(self) -> str | None:
        trial = self._open()
        with suppress(Unavailable):
            if latest := trial.latest():
                return f"{SCHEME}{latest}"
        _, step = trial.resume(framework="torch")
        return None if step is None else f"{SCHEME}{self._tree_name}{IN_SPOOL}"

    def _find_last_as_reader(self) -> str | None:
        """Rank 0 reads the checkpoint for all, so this need only tell whether there is one."""
        if self._resume == "never":
            return None
        try:
            latest = self._loft().get_trial(self.name, self.version).latest()
        except NotFound:
            return None
        except Unavailable:
            return f"{SCHEME}{self.name}/{self.version}{IN_SPOOL}"
        return f"{SCHEME}{latest}" if latest else None

    def _load(self, path: str, *, to_train: bool) -> dict[str, Any]:
        """Read a checkpoint. Only training on it rolls the trial back to it, or forks."""
        trial, loft = self._open(), self._loft()
        if path == f"{SCHEME}{self._tree_name}{IN_SPOOL}":
            tree, self._loaded_step = trial.resume(framework="torch")
        else:
            latest, version = trial.latest(), loft.version(exact_ref(loft, path))
            self._loaded_step = version.step
            if to_train:  # The spool may have one that is newer than the server's latest.
                chosen = None if version == latest else version
                tree, _ = trial.resume(framework="torch", version=chosen)
            else:
                tree = loft.load(version, framework="torch")
        return as_checkpoint(tree, path)


def _is_lightnings_step(trainer: Any, metrics: Mapping[str, Any], step: int) -> bool:
    """Lightning adds the epoch to the metrics whose step it takes from its own counter."""
    return "epoch" in metrics and step == trainer.fit_loop.epoch_loop._batches_that_stepped
