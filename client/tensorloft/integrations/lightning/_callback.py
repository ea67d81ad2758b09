"""The checkpoint callback, and the plug-in that it gives the Trainer."""

import math
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_info

from tensorloft import InvalidInput, Unavailable
from tensorloft.integrations.lightning._logger import TensorloftLogger, steps_done
from tensorloft.integrations.lightning._paths import AT_STEP, SCHEME, is_stored
from tensorloft.integrations.lightning._trees import OURS, as_tree, random_state, set_random_state


class TensorloftCheckpoint(ModelCheckpoint):  # type: ignore[misc]
    """Saves in the background to the trial of the Trainer's `TensorloftLogger`.

    The newest checkpoint and those with an alias are always kept.

    Args:
        monitor, mode: The metric that ranks checkpoints, and whether "min" or "max" is best.
        save_top_k: How many of the trial's best to keep as well. -1 keeps every checkpoint.
        options: Those of `ModelCheckpoint` that say when to save, such as `every_n_train_steps`.

    Raises:
        InvalidInput: `dirpath` or `filename` is given. Or, when the Trainer starts: it has no
            `TensorloftLogger`, two of these callbacks, or a strategy that writes its own files.
    """

    best_k_models: dict[str, Any]
    best_model_path: str
    last_model_path: str

    def __init__(
        self, monitor: str | None = None, save_top_k: int = 1, mode: str = "min", **options: Any
    ) -> None:
        if options.get("dirpath") or options.get("filename"):
            raise InvalidInput(
                "TensorloftCheckpoint writes no files, so it takes no dirpath or filename; for "
                "files as well, add a ModelCheckpoint"
            )
        super().__init__(monitor=monitor, save_top_k=save_top_k, mode=mode, **options)
        self._random_state: dict[str, Any] | None = None
        self._must_reshuffle = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        if type(strategy).load_checkpoint is not Strategy.load_checkpoint:
            raise InvalidInput(
                f"{type(strategy).__name__} writes its own checkpoint files, which bypass "
                "TensorloftCheckpoint; keep the logger, save with ModelCheckpoint, and store the "
                "result with `tensorloft push`"
            )
        if sum(isinstance(each, TensorloftCheckpoint) for each in trainer.callbacks) > 1:
            raise InvalidInput(
                "two TensorloftCheckpoints would delete each other's checkpoints; use one, which "
                "keeps both the best and the newest"
            )
        if trainer.fast_dev_run:  # It has no loggers, and saves nothing.
            return
        _logger_of(trainer)._attach(trainer)
        files = strategy.checkpoint_io
        strategy.checkpoint_io = _IO(trainer, files.files if isinstance(files, _IO) else files)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._last_global_step_saved = trainer.global_step
        self._read_ranking(trainer)
        self._must_reshuffle = self._random_state is not None
        if self._random_state:
            set_random_state(self._random_state, trainer.strategy.root_device)
            self._random_state = None

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # A resumed loop began its first pass over the data before the generators were restored.
        loop = trainer.fit_loop
        if self._must_reshuffle and loop.is_resuming and not loop.restarting:
            iter(loop._data_fetcher)
        self._must_reshuffle = False

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._read_ranking(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = [random_state(trainer.strategy.root_device)] * trainer.world_size
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_gather_object(states, states[0])
        checkpoint[OURS] = {"random": states}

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
        self._save_checkpoint(trainer)

    _save_none_monitor_checkpoint = _save_monitor_checkpoint

    def _save_last_checkpoint(self, trainer: Any, monitor_candidates: dict[str, Any]) -> None:
        if self.save_last and not trainer.fast_dev_run and not self._is_saved(trainer):
            self._save_checkpoint(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._save_last_checkpoint(trainer, {})

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if trainer.state.fn == "fit" and self._should_save_on_exception(trainer):
            self._save_checkpoint(trainer, is_scored=False)

    def _find_last_checkpoints(self, trainer: Any) -> set[str | None]:
        return {_logger_of(trainer).last_checkpoint()}

    def _is_saved(self, trainer: Any) -> bool:
        return bool(self._last_global_step_saved == trainer.global_step)

    def _save_checkpoint(self, trainer: Any, filepath: str = "", is_scored: bool = True) -> None:
        logger, step = _logger_of(trainer), steps_done(trainer)
        path = trainer.strategy.broadcast(f"{SCHEME}{logger._tree_name}{AT_STEP}{step}")
        options: dict[str, Any] = {"step": step, "metadata": {"epoch": trainer.current_epoch}}
        self.last_model_path = path
        if is_scored:
            _log_pending(trainer, logger, step)
        if (
            self.monitor
            and is_scored
            and self.monitor in (found := self._monitor_candidates(trainer))
        ):
            self.current_score = found[self.monitor]
            score = self._untied(trainer.strategy.broadcast(float(self.current_score)))
            options["metrics"] = {self.monitor: score}
            self._rank({**self.best_k_models, path: score})
        else:
            self._rank(self.best_k_models)
        if self.save_top_k != -1:
            best = self.save_top_k if self.monitor else 0
            options.update(keep_last=1, keep_best=best, metric=self.monitor, mode=self.mode)
        trainer.save_checkpoint(path, self.save_weights_only, storage_options={OURS: options})
        self._last_global_step_saved = trainer.global_step
        self._last_checkpoint_saved = path
        if self.verbose:
            rank_zero_info(f"Saving {path}; the best is {self.best_model_path}")

    def _untied(self, score: float) -> float:
        """Lose a tie by the last bit: Lightning prefers the older one, and the server the newer.

        Ties are common, as a save between two validations is given the last one's score.
        """
        taken = {float(each) for each in self.best_k_models.values()}
        while score in taken and math.isfinite(score):
            score = math.nextafter(score, math.inf if self.mode == "min" else -math.inf)
        return score

    def _rank(self, scores: dict[str, Any]) -> None:
        """Set Lightning's attributes from the scores by path, as the server's retention ranks."""
        paths = [path for path in reversed(scores) if not math.isnan(scores[path])]
        paths.sort(key=lambda path: float(scores[path]), reverse=self.mode == "max")
        paths = paths if self.save_top_k == -1 else paths[: self.save_top_k]
        self.best_k_models = {p: torch.tensor(float(scores[p]), dtype=torch.float64) for p in paths}
        self.best_model_path = paths[0] if paths else self.last_model_path
        self.best_model_score = self.best_k_models.get(self.best_model_path)
        if paths:
            self.kth_best_model_path, self.kth_value = paths[-1], self.best_k_models[paths[-1]]

    def _read_ranking(self, trainer: Any) -> None:
        """Take the trial's checkpoints from the server: every launch's, under their numbers."""
        if trainer.fast_dev_run:
            return
        versions = None
        if trainer.is_global_zero:
            with suppress(Unavailable):
                versions = _logger_of(trainer).experiment.versions()
        if (versions := trainer.strategy.broadcast(versions)) is not None:
            on_line = [f"{SCHEME}{each}" for each in versions if not each.abandoned]
            self.last_model_path = on_line[-1] if on_line else ""
            scored = [each for each in versions if self.monitor in each.metrics]
            self._rank({f"{SCHEME}{each}": each.metrics[self.monitor] for each in scored})


class _IO(CheckpointIO):  # type: ignore[misc]
    """Serves `tensorloft://` paths, and leaves the others to the plug-in that it replaced."""

    def __init__(self, trainer: Any, files: Any) -> None:
        self._trainer = trainer
        self.files = files

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if not is_stored(path):
            self.files.save_checkpoint(checkpoint, path, storage_options=storage_options)
            return
        logger, tree = _logger_of(self._trainer), as_tree(checkpoint)
        if storage_options and OURS in storage_options:
            logger.experiment.save_async(tree, **storage_options[OURS])
        else:
            logger._loft().save(path.removeprefix(SCHEME), tree, steps_done(self._trainer))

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


def _logger_of(trainer: Any) -> TensorloftLogger:
    for logger in trainer.loggers:
        if isinstance(logger, TensorloftLogger):
            return logger
    raise InvalidInput(
        "TensorloftCheckpoint saves to a logger's trial; give the Trainer "
        'logger=TensorloftLogger("EXPERIMENT", "TRIAL")'
    )


def _log_pending(trainer: Any, logger: TensorloftLogger, step: int) -> None:
    """Log the metrics of the batch or epoch that has just ended, which Lightning does later."""
    connector = trainer._logger_connector
    if trainer.training and (connector._first_loop_iter is None or connector.should_update_logs):
        pending = {tag: float(value) for tag, value in connector.metrics["log"].items()}
        if pending and "step" not in pending:
            logger._log_early({"epoch": trainer.current_epoch, **pending}, step)
