"""The logger, which owns the trial."""

import os
import secrets
import sys
import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, Final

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
from tensorloft.integrations import _evaluations as evaluations
from tensorloft.integrations.lightning._configs import as_plain
from tensorloft.integrations.lightning._launches import Launches, steps_done
from tensorloft.integrations.lightning._packages import PACKAGES, bases
from tensorloft.integrations.lightning._paths import AT_STEP, IN_SPOOL, SCHEME, given_lofts, ref_of
from tensorloft.integrations.lightning._rates import rate_in_use
from tensorloft.integrations.lightning._trees import as_checkpoint

_MAKES_TRIAL: Final = "never", "new"


class TensorloftLogger(*bases("loggers.Logger")):  # type: ignore[misc]
    """Logs a Trainer's metrics and hyperparameters to a trial, from rank 0.

    Each `fit`, `validate` or `test` is a launch of the trial.

    Args:
        experiment, name: The names of the experiment and the trial, which are created on first use.
        loft: The client to use. By default the logger connects as `connect()` does.
        resume: As for `Loft.trial`.
        save_dir: Where Lightning puts its own files. `LightningCLI` needs a folder for its config,
            so with `LightningCLI` the default is a new folder in `lightning_logs`.
    """

    def __init__(
        self,
        experiment: str,
        name: str,
        loft: Loft | None = None,
        *,
        resume: str = "allow",
        save_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self._experiment_name = experiment
        self._trial_name = name
        self._given_loft = loft
        self._resume = resume
        self._tree_name = ""
        self._save_dir = os.fspath(save_dir) if save_dir else _default_save_dir()
        self._launches = Launches(self)
        self._has_found_last: bool | None = None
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
    def save_dir(self) -> str | None:
        return self._save_dir

    @property
    def experiment(self) -> Any:
        """The `Trial`, to log images, text and histograms. On ranks other than 0, it is a dummy."""
        return self._open() if rank_zero_only.rank == 0 else DummyExperiment()

    def last_checkpoint(self) -> str | None:
        """Return the `ckpt_path` to resume from, or None if the trial has no checkpoint.

        Raises:
            Unavailable: The server is unreachable, and the spool has no checkpoint of this trial.
                A trial that is known to be new, or an offline first launch, gives None instead.
        """
        was_open = self._trial is not None
        try:
            path = self._find_last() if rank_zero_only.rank == 0 else self._find_last_as_reader()
        except Unavailable:
            if not (self._resume in _MAKES_TRIAL and self._tree_name):
                raise
            path = None
        finally:
            if not was_open:  # The training may run in another process.
                with suppress(QuotaExceeded, StorageFull, Unavailable):  # The spool keeps it.
                    self.finalize("success")
        self._has_found_last = path is not None
        return path

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log metrics at `step`. If Lightning chose the step, use the number of updates so far."""
        if rank_zero_only.rank != 0:
            return
        trainer = self._trainer() if self._trainer else None
        if trainer is not None and (step is None or _is_lightnings_step(trainer, metrics, step)):
            step = steps_done(trainer)
            if trainer.state.fn != "fit":  # The weights are a checkpoint's, but the epoch is not.
                metrics = {tag: value for tag, value in metrics.items() if tag != "epoch"}
                if (step := self._launches.measured_step(trainer)) is None:
                    self._launches.baseline |= metrics
                    evaluations.log_without_step(self._open(), metrics)
                    return
        early_step, early = self._logged_early
        if step == early_step:
            metrics = {tag: value for tag, value in metrics.items() if early.get(tag) != value}
        self._open().log(metrics, step or 0)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Add to the trial's hyperparameters. A value that JSON cannot hold becomes text.

        A value that is too large or too deep is skipped, with a warning.
        """
        trial, params = self.experiment, as_plain(params)
        for name, value in (params if isinstance(params, Mapping) else vars(params)).items():
            try:
                trial.log_hparams({name: value})
            except (InvalidInput, LimitExceeded) as error:
                rank_zero_warn(f"the hyperparameter {name!r} is not logged: {error}")

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        # No other call tells a logger of its Trainer.
        if (trainer := model._trainer) is None:
            return
        self._attach(trainer)
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        self._launches.note_loaded(checkpoint, model)
        if trainer.state.fn == "fit":
            self._launches.rate_in_use = rate_in_use(trainer, checkpoint)
            # Lightning has logged the hyperparameters from before any tuning.
            for owner in model, trainer.datamodule:
                if owner is not None and owner._log_hyperparams:
                    now = as_plain(owner.hparams)
                    self.log_hyperparams({k: v for k, v in now.items() if k != "_class_path"})

    def finalize(self, status: str) -> None:
        """Wait for the saves, and end the attempt. A later write begins a new attempt."""
        trainer = self._trainer() if self._trainer else None
        if status == "finished" and trainer is not None and trainer.state.status == "running":
            return  # Slurm has warned of the time limit, and a checkpoint is about to follow.
        failed = status not in ("success", "finished")
        trial, loft = self._trial, None
        if not (trial and self._resume == "new" and not trial.id):  # No name would find it again.
            loft, self._trial, self._own_loft = self._own_loft, None, None
        self._launches.end()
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
            self._trial_name, self._tree_name = self._trial.name, self._trial.tree_name
            given_lofts[self._tree_name] = self._given_loft
        return self._trial

    def _attach(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)
        if self._launches not in trainer.callbacks:  # A new list, as Lightning may be iterating.
            trainer.callbacks = [self._launches, *trainer.callbacks]

    def _log_early(self, metrics: Mapping[str, Any], step: int) -> None:
        """Log what Lightning is about to, so that no kill leaves a checkpoint without it."""
        self.log_metrics(metrics)
        self._logged_early = step, metrics

    def _find_last(self) -> str | None:
        trial = self._open()
        with suppress(Unavailable):
            if latest := trial.latest():
                return f"{SCHEME}{latest}"
        return None if trial.resume_step() is None else f"{SCHEME}{self._tree_name}{IN_SPOOL}"

    def _find_last_as_reader(self) -> str | None:
        """Rank 0 reads the checkpoint for all, so this need only tell whether there is one."""
        if self._resume in _MAKES_TRIAL:
            return None
        try:
            latest = self._loft().get_trial(self.name, self.version).latest()
        except NotFound:
            return None
        except Unavailable:
            is_spooled = self._loft().trial(self.name, self.version).resume_step() is not None
            return f"{SCHEME}{self.name}/{self.version}{IN_SPOOL}" if is_spooled else None
        return f"{SCHEME}{latest}" if latest else None

    def _load(self, path: str, *, to_train: bool) -> dict[str, Any]:
        """Read a checkpoint. Only training on it rolls the trial back to it, or forks."""
        trial, loft = self._open(), self._loft()
        if path == f"{SCHEME}{self._tree_name}{IN_SPOOL}":
            tree, _ = trial.resume(framework="torch")
        elif path.startswith(f"{SCHEME}{self._tree_name}{AT_STEP}"):  # It may be in the spool.
            tree, _ = trial.resume(framework="torch", version=ref_of(path))
        elif to_train:  # The spool may have one that is newer than the server's latest.
            latest, version = trial.latest(), loft.version(ref_of(path))
            tree, _ = trial.resume(
                framework="torch", version=None if version == latest else version
            )
        else:
            tree = loft.load(ref_of(path), framework="torch")
        self._launches.is_declared = to_train
        return as_checkpoint(tree, path)


def _default_save_dir() -> str | None:
    """`LightningCLI` refuses to write its config where an earlier launch has written one."""
    if any(f"{package}.cli" in sys.modules for package in PACKAGES):
        return os.path.join(
            "lightning_logs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        )
    return None


def _is_lightnings_step(trainer: Any, metrics: Mapping[str, Any], step: int) -> bool:
    """Lightning adds the epoch to the metrics whose step it takes from its own counter."""
    return "epoch" in metrics and step == trainer.fit_loop.epoch_loop._batches_that_stepped
