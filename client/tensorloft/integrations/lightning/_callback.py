"""The checkpoint callback, and the plug-in that it gives the Trainer."""

import math
import os
import re
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Final

import torch
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.utilities import rank_zero_info

from tensorloft import (
    Conflict,
    InvalidInput,
    NotFound,
    QuotaExceeded,
    StorageFull,
    Unavailable,
    Version,
    mode_of,
)
from tensorloft.integrations import _ranks as ranks
from tensorloft.integrations.lightning._launches import steps_done
from tensorloft.integrations.lightning._logger import TensorloftLogger
from tensorloft.integrations.lightning._packages import bases
from tensorloft.integrations.lightning._paths import AT_STEP, SCHEME, is_stored
from tensorloft.integrations.lightning._trees import OURS, as_tree, random_state, set_random_state

_KEPT_IN_SPOOL: Final = Unavailable, QuotaExceeded, StorageFull
_AT_TIME_LIMIT: Final = re.compile(r"hpc_ckpt_\d+\.ckpt")
"""The file that Lightning writes when Slurm warns of the job's end."""


class TensorloftCheckpoint(*bases("callbacks.ModelCheckpoint")):  # type: ignore[misc]
    """A `ModelCheckpoint` that saves in the background to the `TensorloftLogger`'s trial.

    The newest checkpoint and those with an alias are always kept. With several of these callbacks,
    a checkpoint stays while any of them keeps it.

    Args:
        monitor, mode: The metric that ranks checkpoints, and whether "min" or "max" is best.
            Without a `mode`, a name such as `val_acc` is maximised, and any other is minimised.
        save_top_k: How many of the trial's best checkpoints to keep besides the newest. -1 keeps
            every checkpoint.
        options: The arguments of `ModelCheckpoint` that say when to save, such as
            `every_n_train_steps`.

    Raises:
        InvalidInput: `dirpath` or `filename` is passed. Also raised when the Trainer starts, if it
            has no `TensorloftLogger`, or has a strategy that writes its own files.
    """

    best_k_models: dict[str, Any]
    best_model_path: str
    last_model_path: str

    def __init__(
        self,
        monitor: str | None = None,
        save_top_k: int = 1,
        mode: str | None = None,
        **options: Any,
    ) -> None:
        if options.get("dirpath") or options.get("filename"):
            raise InvalidInput(
                "TensorloftCheckpoint writes no files, so it takes no dirpath or filename; to "
                "write files as well, add a ModelCheckpoint"
            )
        mode = mode or mode_of(monitor or "") or "min"
        super().__init__(monitor=monitor, save_top_k=save_top_k, mode=mode, **options)
        self._random_state: dict[str, Any] | None = None
        self._must_reshuffle = False
        self._earlier_score: object = None
        """What Lightning held under `monitor` before the current batch changed the weights."""
        self._is_due = False
        self._saved_paths: set[str] = set()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        plain = [each.load_checkpoint for each in bases("strategies.Strategy")]
        if type(strategy).load_checkpoint not in plain:
            raise InvalidInput(
                f"{type(strategy).__name__} writes its own checkpoint files, which bypass "
                "TensorloftCheckpoint; keep the logger, save with ModelCheckpoint, and store the "
                "result with `tensorloft push`"
            )
        if trainer.fast_dev_run:  # It has no loggers, and saves nothing.
            return
        logger = _logger_of(trainer)
        logger._attach(trainer)
        has_found, logger._has_found_last = logger._has_found_last, None
        if {True, False} <= set(ranks.gather(has_found)):
            raise Conflict(
                "only some ranks found a checkpoint to resume from, because it is in one machine's "
                "spool and not on the server; run `tensorloft upload` on that machine, and start "
                "the job again"
            )
        files = strategy.checkpoint_io
        strategy.checkpoint_io = _IO(trainer, files.files if isinstance(files, _IO) else files)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._last_global_step_saved = trainer.global_step
        self._saved_paths, self._is_due = set(), False
        if steps_done(trainer):
            self._read_ranking(trainer)
        else:  # Whatever the trial has is of an earlier run.
            self.last_model_path = ""
            self._rank({})
        self._must_reshuffle = self._random_state is not None
        if self._random_state:
            set_random_state(self._random_state, trainer.strategy.root_device)
            self._random_state = None

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # A resumed loop began its first pass over the data before the generators were restored.
        loop = trainer.fit_loop
        keeps_pass = getattr(loop, "is_resuming", False)  # Lightning 2.5.0 always begins another.
        if self._must_reshuffle and keeps_pass and not loop.restarting:
            iter(loop._data_fetcher)
        self._must_reshuffle = False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._earlier_score = trainer._logger_connector._callback_metrics.get(self.monitor)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_validation_end(trainer, pl_module)
        self._save_if_due_or_best(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._save_if_due_or_best(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._read_ranking(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if OURS not in checkpoint:
            checkpoint[OURS] = {"random": ranks.gather(random_state(trainer.strategy.root_device))}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get(OURS, {}).get("random", [])
        if trainer.state.fn == "fit" and len(states) == trainer.world_size:
            self._random_state = states[trainer.global_rank]

    def state_dict(self) -> dict[str, Any]:
        return {"best_k_models": self.best_k_models}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Offline, there is no other record. Testing an old checkpoint must not undo the ranking.
        if not self.best_model_path:
            self._rank(state_dict["best_k_models"])

    # Lightning decides when to save, and calls these.

    def _save_topk_checkpoint(self, trainer: Any, monitor_candidates: dict[str, Any]) -> None:
        if self.save_top_k == 0:
            self._save_checkpoint(trainer)
        else:
            super()._save_topk_checkpoint(trainer, monitor_candidates)

    def _save_monitor_checkpoint(self, trainer: Any, monitor_candidates: dict[str, Any]) -> None:
        if _is_about_to_validate(trainer) and self._score(trainer) is None:
            self._is_due = True  # These weights are about to get their score.
        else:
            self._save_checkpoint(trainer)

    def _save_none_monitor_checkpoint(self, trainer: Any, monitor_candidates: Any) -> None:
        self._save_checkpoint(trainer)

    def _save_last_checkpoint(self, trainer: Any, monitor_candidates: dict[str, Any]) -> None:
        is_wanted = self.save_last and not (trainer.fast_dev_run or self._is_due)
        if is_wanted and not self._is_saved(trainer):
            self._save_checkpoint(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._is_due = False
        self._save_last_checkpoint(trainer, {})
        if len(_callbacks_of(trainer)) > 1 and trainer.is_global_zero and not trainer.fast_dev_run:
            with suppress(*_KEPT_IN_SPOOL):
                _logger_of(trainer).experiment.flush()
            trainer.strategy.checkpoint_io.delete_unwanted()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        is_wanted = getattr(self, "save_on_exception", False)  # Lightning 2.5.0 has no such option.
        if is_wanted and trainer.state.fn == "fit" and self._should_save_on_exception(trainer):
            self._save_checkpoint(trainer, is_scored=False)

    def _find_last_checkpoints(self, trainer: Any) -> set[str | None]:
        return {_logger_of(trainer).last_checkpoint()}

    def _is_saved(self, trainer: Any) -> bool:
        return bool(self._last_global_step_saved == trainer.global_step)

    def _score(self, trainer: Any) -> float | None:
        """Return rank 0's value of `monitor`, if that was measured since the last update."""
        found = trainer.callback_metrics.get(self.monitor)
        if self.monitor in ("epoch", "step"):
            found = self._monitor_candidates(trainer)[self.monitor]
        is_fresh = found is not None and found is not self._earlier_score
        score: float | None = trainer.strategy.broadcast(float(found) if is_fresh else None)
        return score

    def _save_if_due_or_best(self, trainer: Any) -> None:
        """Saves by steps or time may all miss the weights that are scored, so save the best too."""
        if self._should_skip_saving_checkpoint(trainer):
            return
        is_ranked = self.monitor and self.save_top_k and not self._every_n_epochs
        is_periodic = self._every_n_train_steps or self._train_time_interval
        if self._is_due or (is_ranked and is_periodic and self._is_among_best(trainer)):
            self._save_checkpoint(trainer)

    def _is_among_best(self, trainer: Any) -> bool:
        if (score := self._score(trainer)) is None or math.isnan(score):
            return False
        sign = -1 if self.mode == "max" else 1
        as_good = sum(sign * float(each) <= sign * score for each in self.best_k_models.values())
        return as_good < max(self.save_top_k, 1)

    def _save_checkpoint(self, trainer: Any, filepath: str = "", is_scored: bool = True) -> None:
        logger, step = _logger_of(trainer), steps_done(trainer)
        path = trainer.strategy.broadcast(f"{SCHEME}{logger._tree_name}{AT_STEP}{step}")
        self._is_due, scores = False, {}
        self._saved_paths.add(path)
        if is_scored:
            _log_pending(trainer, logger, step)
        for each in _callbacks_of(trainer):
            each.last_model_path, ranked = path, dict(each.best_k_models)
            if each.monitor and is_scored and (score := each._score(trainer)) is not None:
                scores[each.monitor] = ranked[path] = score
                each.current_score = torch.tensor(score)
            each._rank(ranked)
        trainer.save_checkpoint(path, self.save_weights_only, storage_options={OURS: scores})
        self._last_global_step_saved = trainer.global_step
        self._last_checkpoint_saved = path
        if self.verbose:
            rank_zero_info(f"Saving {path}; the best is {self.best_model_path}")

    def _retention(self) -> dict[str, Any]:
        if self.save_top_k == -1:
            return {}
        best = self.save_top_k if self.monitor else 0
        return {"keep_last": 1, "keep_best": best, "metric": self.monitor, "mode": self.mode}

    def _keeps(self, path: str) -> bool:
        if self.save_top_k != -1:
            return path in self.best_k_models
        return path in self._saved_paths or path == self.best_model_path

    def _rank(self, scores: dict[str, Any]) -> None:
        """Set Lightning's attributes from the scores by path. The first of equals wins."""
        paths = [path for path in scores if not math.isnan(scores[path])]
        paths.sort(key=lambda path: float(scores[path]), reverse=self.mode == "max")
        paths = paths if self.save_top_k == -1 else paths[: self.save_top_k]
        self.best_k_models = {p: torch.tensor(float(scores[p]), dtype=torch.float64) for p in paths}
        self.best_model_path = paths[0] if paths else self.last_model_path
        self.best_model_score = self.best_k_models.get(self.best_model_path)
        if paths:
            self.kth_best_model_path, self.kth_value = paths[-1], self.best_k_models[paths[-1]]

    def _read_ranking(self, trainer: Any) -> None:
        """Take the checkpoints that led to this step from the server, under their numbers."""
        if trainer.fast_dev_run:
            return
        versions = None
        if trainer.is_global_zero:
            with suppress(Unavailable):
                versions = _logger_of(trainer).experiment.versions()
        if (versions := trainer.strategy.broadcast(versions)) is not None:
            step = steps_done(trainer)
            line = [each for each in versions if not each.abandoned and (each.step or 0) <= step]
            self.last_model_path = f"{SCHEME}{line[-1]}" if line else ""
            scored = [each for each in line if self.monitor in each.metrics]
            self._rank({f"{SCHEME}{each}": each.metrics[self.monitor] for each in scored})


class _IO(CheckpointIO):  # type: ignore[misc]
    """Serves `tensorloft://` paths, and leaves the others to the plug-in that it replaced."""

    def __init__(self, trainer: Any, files: Any) -> None:
        self._trainer = trainer
        self.files = files
        self._saves: list[tuple[str, Future[Version]]] = []
        """With several callbacks, this launch's checkpoints that have not been deleted, by path."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_saves": []}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        trainer = self._trainer
        if not is_stored(path):
            self.files.save_checkpoint(checkpoint, path, storage_options=storage_options)
            if trainer.state.fn == "fit" and _AT_TIME_LIMIT.fullmatch(os.path.basename(path)):
                self._store_at_time_limit(checkpoint)
        elif storage_options and OURS in storage_options:
            self._store(checkpoint, storage_options[OURS])
        else:
            tree = as_tree(checkpoint)
            _logger_of(trainer)._loft().save(path.removeprefix(SCHEME), tree, steps_done(trainer))

    def delete_unwanted(self) -> None:
        """Apply several callbacks' rules, which the server's one rule cannot express."""
        stored = [(p, each) for p, each in self._saves if each.done() and not each.exception()]
        last_at = dict(stored)
        for path, future in stored[:-1]:
            is_kept = any(each._keeps(path) for each in _callbacks_of(self._trainer))
            if not (is_kept and future is last_at[path]):
                self._saves.remove((path, future))
                with suppress(Conflict, NotFound, Unavailable):  # A conflict means an alias.
                    _logger_of(self._trainer)._loft().delete(future.result())

    def _store(self, checkpoint: dict[str, Any], scores: dict[str, float]) -> None:
        trainer = self._trainer
        logger, step, (first, *others) = (
            _logger_of(trainer),
            steps_done(trainer),
            _callbacks_of(trainer),
        )
        future = logger.experiment.save_async(
            as_tree(checkpoint),
            step,
            {"epoch": trainer.current_epoch},
            metrics=scores,
            **({} if others else first._retention()),
        )
        if others:
            self._saves.append((f"{SCHEME}{logger._tree_name}{AT_STEP}{step}", future))
            self.delete_unwanted()

    def _store_at_time_limit(self, checkpoint: dict[str, Any]) -> None:
        """Lightning requeues the job as soon as this returns."""
        trainer = self._trainer
        is_stored_already = any(each._is_saved(trainer) for each in _callbacks_of(trainer))
        if _logger_of(trainer)._launches.is_declared and not is_stored_already:
            self._store(checkpoint, {})
        with suppress(*_KEPT_IN_SPOOL):
            _logger_of(trainer).experiment.flush()

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> Any:
        if not is_stored(path):
            return self.files.load_checkpoint(path, *args, **options)
        trainer, checkpoint = self._trainer, None
        if trainer.is_global_zero:
            checkpoint = _logger_of(trainer)._load(path, to_train=trainer.state.fn == "fit")
        return trainer.strategy.broadcast(checkpoint)

    def remove_checkpoint(self, path: Any) -> None:
        self.files.remove_checkpoint(path)

    def teardown(self) -> None:
        self.files.teardown()


def _callbacks_of(trainer: Any) -> list[TensorloftCheckpoint]:
    return [each for each in trainer.callbacks if isinstance(each, TensorloftCheckpoint)]


def _is_about_to_validate(trainer: Any) -> bool:
    loop = trainer.fit_loop
    is_batch_end = trainer.lightning_module._current_fx_name == "on_train_batch_end"
    return bool(is_batch_end and loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def _logger_of(trainer: Any) -> TensorloftLogger:
    for logger in trainer.loggers:
        if isinstance(logger, TensorloftLogger):
            return logger
    raise InvalidInput(
        "TensorloftCheckpoint saves to a logger's trial; pass "
        'logger=TensorloftLogger("EXPERIMENT", "TRIAL") to the Trainer'
    )


def _log_pending(trainer: Any, logger: TensorloftLogger, step: int) -> None:
    """Log the metrics of the batch or epoch that has just ended, which Lightning does later."""
    connector = trainer._logger_connector
    if trainer.training and (connector._first_loop_iter is None or connector.should_update_logs):
        pending = {tag: float(value) for tag, value in connector.metrics["log"].items()}
        if pending and "step" not in pending:
            logger._log_early({"epoch": trainer.current_epoch, **pending}, step)
