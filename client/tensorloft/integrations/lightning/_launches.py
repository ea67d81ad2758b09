"""Telling the trial what each `fit`, `validate` or `test` is."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tensorloft import NotFound, Trial, Unavailable
from tensorloft.integrations import _evaluations as evaluations
from tensorloft.integrations import _ranks as ranks
from tensorloft.integrations.lightning._packages import bases
from tensorloft.integrations.lightning._paths import AT_STEP, IN_SPOOL, SCHEME, is_stored

_log = logging.getLogger("tensorloft")


def steps_done(trainer: Any) -> int:
    """Count the updates so far. Several optimizers add more than one to `global_step` for each."""
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


@dataclass
class _Weights:
    """What is known of the weights that a module holds."""

    module_id: int = 0
    step: int | None = None
    ref: str | None = None


class Launches(*bases("Callback")):  # type: ignore[misc]
    """The callback that a logger gives its Trainer, since a logger is not told what is running."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._weights = _Weights()
        self._loaded_step: int | None = None
        self.is_declared = False
        self.baseline: dict[str, Any] = {}
        """Scores of weights with no known step, which are step 0 if `fit` then starts from them."""
        self.rate_in_use: float | None = None
        """The checkpoint's learning rate, if this `fit` has asked for another."""

    def note_loaded(self, checkpoint: dict[str, Any], module: Any) -> None:
        with suppress(KeyError):  # Nothing is loaded yet, or it has only weights.
            if module.automatic_optimization:
                self._loaded_step = int(checkpoint["global_step"])
            else:
                batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
                self._loaded_step = int(batches["total"]["processed"])

    def measured_step(self, trainer: Any) -> int | None:
        """Return the step of the weights that the Trainer has, if it is one of this trial's."""
        is_same = self._weights.module_id == id(trainer.lightning_module)
        return self._weights.step if is_same else None

    def end(self) -> None:
        self.is_declared, self._loaded_step = False, None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self.note_loaded(checkpoint, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        ranks.check_same_step(steps_done(trainer), "pass the same `ckpt_path` on every rank")
        self._declare_training(trainer, pl_module)
        if self.rate_in_use and trainer.is_global_zero and self._logger in trainer.loggers:
            self._logger.log_hyperparams({"learning_rate_in_use": self.rate_in_use})
            _log.warning(
                "Lightning continues at the checkpoint's learning rate, %g, and ignores the new "
                "one. To train at another rate, load the weights with `load_from_checkpoint` and "
                "start a new trial",
                self.rate_in_use,
            )

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._declare_training(trainer, pl_module)  # With nothing left to do, it never starts.
        self._weights = _Weights(id(pl_module), steps_done(trainer) or None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if trainer.state.fn == "fit":
            self._weights = _Weights(id(pl_module), steps_done(trainer) or None)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" or not (trial := self._undeclared(trainer)):
            return
        if trainer.ckpt_path:
            self._weights = self._loaded(trial, str(trainer.ckpt_path), pl_module)
        elif self._weights.module_id != id(pl_module):
            self._weights, self.baseline = _Weights(id(pl_module)), {}
        step = self._weights.step
        own = None if step is None else f"{trial.tree_name}{AT_STEP}{step}"
        evaluations.mark_measuring(trial, self._weights.ref or own)

    on_test_start = on_predict_start = on_validation_start

    def _undeclared(self, trainer: Any) -> Trial | None:
        """Return the trial if this rank is now to declare the launch."""
        if self.is_declared or not trainer.is_global_zero or self._logger not in trainer.loggers:
            return None
        self.is_declared = True
        trial: Trial = self._logger.experiment
        return trial

    def _declare_training(self, trainer: Any, module: Any) -> None:
        baseline, self.baseline = self.baseline, {}
        if not (trial := self._undeclared(trainer)):
            return
        if step := steps_done(trainer):
            trial.mark_resumed(step=step)
            return
        trial.mark_started()
        if baseline and self._weights.module_id == id(module):
            trial.log(baseline, 0)

    def _loaded(self, trial: Trial, path: str, module: Any) -> _Weights:
        self.baseline = {}
        if not is_stored(path) or path.endswith(IN_SPOOL):
            return _Weights(id(module), self._loaded_step)
        ref, step = path.removeprefix(SCHEME), self._loaded_step
        with suppress(NotFound, Unavailable):
            version = trial.loft.version(ref)
            ref, step = version.ref, version.step if version.trial_id == trial.id else None
        return _Weights(id(module), step, ref)
