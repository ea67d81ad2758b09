"""The Hugging Face `Trainer`: its curves, hyperparameters and checkpoints as one trial."""

import atexit
import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Final, Self
from weakref import WeakValueDictionary

from transformers import TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK, rewrite_logs

import tensorloft
from tensorloft.integrations import _evaluations as evaluations
from tensorloft.integrations import _ranks as ranks
from tensorloft.integrations import _trainer_files as files
from tensorloft.integrations import _trainer_settings as settings

__all__ = ["TensorloftCallback"]

_log = logging.getLogger("tensorloft")

_KEPT_IN_SPOOL: Final = (tensorloft.Unavailable, tensorloft.QuotaExceeded, tensorloft.StorageFull)


@dataclass
class _Restored:
    """What `restore` wrote, until the training that goes on from it has ended."""

    folder: Path
    step: int
    version: str | tensorloft.Version | None
    is_used: bool = False


@dataclass
class _Training:
    """One pass through the Trainer's loop."""

    first_step: int
    is_over: bool
    """It resumed at the last step. In mid-epoch the Trainer takes one more, which is not kept."""
    write_times: dict[int, int] = field(default_factory=dict)
    pushed_step: int = 0
    is_preempted: bool = False


class TensorloftCallback(TrainerCallback):  # type: ignore[misc]
    """A `Trainer` callback that logs to a trial, and pushes checkpoints in the background.

    Add it on every rank.

    Args:
        experiment: The default is `TENSORLOFT_EXPERIMENT`, then the Trainer's `project`.
        trial: The default is `TENSORLOFT_TRIAL`, then the Trainer's `run_name`, then a trial that
            is named after the Trainer's `output_dir` and belongs to that folder alone.
        loft: The client to use. By default the callback connects as `tensorloft.connect()` does.
        checkpoints: False sends only metrics and hyperparameters.
        resume: As for `Loft.trial`.
        exclude: Patterns of files to leave out of each checkpoint, as for `Loft.push`.
            "!training_args.bin" stores that file, with any secrets in it.
    """

    def __init__(
        self,
        experiment: str | None = None,
        trial: str | None = None,
        *,
        loft: tensorloft.Loft | None = None,
        checkpoints: bool = True,
        resume: str = "allow",
        exclude: str | Iterable[str] = (),
    ) -> None:
        self._experiment = experiment or os.environ.get("TENSORLOFT_EXPERIMENT")
        self._name: str | Path | None = trial or os.environ.get("TENSORLOFT_TRIAL")
        self._loft = loft
        self._pushes_checkpoints = checkpoints
        self._resume = resume
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        self._trial: tensorloft.Trial | None = None
        self._restored: _Restored | None = None
        self._declared_step: int | None = None
        """Where `restore` told the trial that the launch begins, if nothing was said since."""
        self._training: _Training | None = None
        self._best_step: int | None = None
        """That of the weights which the Trainer loaded at its end, if it did."""
        self._baseline: dict[str, Any] = {}
        self._logged_step: int | None = None
        self._logged: dict[str, Any] = {}

    @property
    def loft(self) -> tensorloft.Loft:
        self._loft = self._loft or tensorloft.connect()
        return self._loft

    @property
    def trial(self) -> tensorloft.Trial:
        """The trial. Use it to log other values, or to find the `best` checkpoint."""
        if self._trial is None:
            if not (self._experiment and self._name):
                raise tensorloft.InvalidInput(
                    "the trial has no name until training begins; to use it earlier, pass the "
                    'names, as in TensorloftCallback("sweep", "a")'
                )
            if ranks.rank() and self._resume == "new":
                raise tensorloft.InvalidInput(
                    'with resume="new", only rank 0 can use `trial` before `restore` or `train` is '
                    "called"
                )
            resume = "allow" if ranks.rank() else self._resume
            self._trial = self.loft.trial(self._experiment, self._name, resume=resume)
        return self._trial

    def restore(
        self, folder: str | os.PathLike[str], version: str | tensorloft.Version | None = None
    ) -> str | None:
        """Download the checkpoint to resume from to `folder/checkpoint-N`, and return that path.

        Pass the result to `train(resume_from_checkpoint=...)`. The result is None if the trial has
        no checkpoint. Every rank must call this method, and gets the step that rank 0 finds.

        Args:
            version: Resume from this checkpoint instead of the newest. A checkpoint of another
                trial makes a fork.

        Raises:
            Unavailable: The server is unreachable, and the spool has no checkpoint of this trial.
                A trial that is known to be new, or an offline first launch, gives None instead.
            Conflict: Another rank cannot get that checkpoint.
        """
        self._prepare_launch()
        parent, self._restored = Path(folder).expanduser(), None
        target = parent / "checkpoint-{step}"
        step = ranks.together(lambda: self.trial.restore(target, version), not ranks.rank())
        self._declared_step = step or 0
        if step is None:
            return None

        def restore_the_same() -> None:
            is_known = version is not None or self.trial.resume_step() == step
            if self.trial.restore(target, version if is_known else self._ref(step)) != step:
                raise tensorloft.Conflict(
                    f"rank 0 found step {step}, but this rank found a different step"
                )

        ranks.after_rank_zero(restore_the_same)
        self._restored = _Restored(files.folder_of(parent, step), step, version)
        return str(self._restored.folder)

    def __enter__(self) -> Self:
        """In a `with` block, an exception marks the run as failed at once, and not at exit."""
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end_if_interrupted()

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._name_after(args)
        if added := _added_by_report_to.pop(id(control), None):
            added.stand_down()

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, optimizer: Any = None, **_: Any
    ) -> None:
        self._name_after(args)
        self._prepare_launch()
        step, restored = state.global_step, self._restored
        if restored and restored.is_used and restored.step != step:
            restored = self._restored = None
        self._training = _Training(step, is_over=0 < step >= state.max_steps, pushed_step=step)
        self._best_step = self._logged_step = None
        _in_training[self._key] = self
        atexit.register(self._end_if_interrupted)  # The Trainer has no hook for an exception.
        _check_start(state, restored)
        if self._trial and self._declared_step != step:
            self._declare(step, restored)
        self._declared_step = None
        if restored:
            restored.is_used = True
            files.load_renamed_weights(model, restored.folder, args)
            if args.load_best_model_at_end:
                self._restore_best(args, state, restored)
        self._training.write_times = files.write_times(args.output_dir)
        baseline, self._baseline = self._baseline, {}
        if state.is_world_process_zero:
            is_first = not step or bool(restored and restored.version)
            values = settings.hyperparameters(args, state, model, is_first)
            trains_further = step and not self._training.is_over
            if trains_further and (rate := settings.rate_in_use(optimizer, args.learning_rate)):
                values["learning_rate_in_use"] = rate
                _log.warning(
                    "the Trainer continues at the checkpoint's learning rate, %g, and ignores "
                    "learning_rate=%g. To train at that rate, load the weights with "
                    "`from_pretrained` and start a new trial",
                    rate,
                    args.learning_rate,
                )
            self.trial.log_hparams(values)
            if baseline and not step:
                self.trial.log(baseline, 0)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, model: Any, **_: Any) -> None:
        self._name_after(args)
        if "train_runtime" in logs:  # The last call before the Trainer tidies its folder.
            self._push_if_preempted(args, state, control)
        if not state.is_world_process_zero or (self._training and self._training.is_over):
            return
        values = {
            tag: value
            for tag, value in rewrite_logs(logs).items()
            if isinstance(value, Real) or getattr(value, "shape", None) == ()
        }
        if self._training:
            self.trial.log(self._not_yet_logged(values, state.global_step), state.global_step)
        else:
            values.pop("train/epoch", None)
            self._log_evaluation(values, state.global_step, model)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._push_if_preempted(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._push_if_preempted(args, state, control)
        training = self._training
        if training and control.should_save and state.global_step == training.pushed_step:
            # The Trainer is about to write over the files that are being sent.
            if self._trial:
                with suppress(*_KEPT_IN_SPOOL):
                    self._trial.flush()
            ranks.barrier()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training:
            self._training.write_times = files.write_times(args.output_dir)
            self._push(args, state, self._training, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            files.load_renamed_weights(model, Path(state.best_model_checkpoint), args)
            self._best_step = files.step_of(state.best_model_checkpoint)
        self._restored = None
        is_preempted = bool(self._training and self._training.is_preempted)
        error = "It was ended by SIGTERM, after it had saved a checkpoint."
        self._end(failed=is_preempted, error=error if is_preempted else None)

    @property
    def _key(self) -> tuple[object, ...]:
        return repr(self.loft), self._experiment, self._name

    def _name_after(self, args: Any) -> None:
        self._experiment = self._experiment or args.project
        chosen = args.run_name != args.output_dir and args.run_name
        self._name = self._name or chosen or Path(args.output_dir).resolve()

    def _ref(self, step: int) -> str:
        return f"{self.trial.tree_name}@step={step}"

    def _prepare_launch(self) -> None:
        """End a launch that an exception cut short, and have all ranks open rank 0's trial."""
        self._end_if_interrupted()
        if interrupted := _in_training.get(self._key):
            interrupted._end_if_interrupted()

        def open_trial() -> str | Path | None:
            name = self.trial.name
            return self._name if isinstance(self._name, Path) else name

        name = ranks.together(open_trial, not ranks.rank())
        if ranks.rank():
            self._name, self._resume = name, "allow"

    def _declare(self, step: int, restored: _Restored | None) -> None:
        if restored and restored.version:
            self.trial.mark_resumed(restored.version)
        elif step:
            self.trial.mark_resumed(step=step)
        else:
            self.trial.mark_started()

    def _not_yet_logged(self, values: dict[str, Any], step: int) -> dict[str, Any]:
        if step != self._logged_step:
            self._logged_step, self._logged = step, {}
        new = {tag: value for tag, value in values.items() if self._logged.get(tag) != value}
        self._logged |= new
        return new

    def _log_evaluation(self, values: dict[str, Any], step: int, model: Any) -> None:
        """Log what the Trainer measured outside of `train`, as a launch that only measures."""
        version = self._declared_step = None
        if restored := self._restored:
            source = Path(getattr(model, "name_or_path", None) or "")
            if source.resolve() == restored.folder.resolve():
                step, version = restored.step, restored.version
        if step:
            prefix = "best/" * (self._best_step is not None)
            new = self._not_yet_logged({prefix + tag: each for tag, each in values.items()}, step)
            evaluations.mark_measuring(self.trial, version or self._ref(self._best_step or step))
            self.trial.log(new, step)
        else:
            self._baseline |= values  # It is one if this Trainer goes on to train from step 0.
            self.trial.mark_measuring()
            evaluations.log_without_step(self.trial, values)
        self.trial.close()

    def _push(self, args: Any, state: Any, training: _Training, step: int) -> None:
        if not self._pushes_checkpoints or training.is_over or step == training.first_step:
            return
        if not (ranks.has_ranks() or state.is_world_process_zero):
            return
        training.pushed_step, folder = step, files.folder_of(args.output_dir, step)
        if (share := files.share_of(folder)) is None:
            return
        if state.is_world_process_zero:
            logged = self._logged if step == self._logged_step else {}
            scores = {tag: value for tag, value in logged.items() if tag.startswith("eval/")}
            share |= {"metrics": scores, **settings.retention(args)}
        share["exclude"] = [*self._exclude, *share["exclude"]]
        self.trial.push_async(folder, step, notice=_log.debug, **share)

    def _push_if_preempted(self, args: Any, state: Any, control: Any) -> None:
        """Push what `enable_jit_checkpoint` wrote on SIGTERM, of which no callback is told."""
        training, may_be = self._training, getattr(args, "enable_jit_checkpoint", False)
        if not (training and may_be and control.should_training_stop):
            return
        before, training.write_times = training.write_times, files.write_times(args.output_dir)
        written = [step for step, at in training.write_times.items() if at != before.get(step)]
        if (step := ranks.gather(max(written, default=None))[0]) is None:
            return
        training.is_preempted = state.global_step < state.max_steps
        if step == training.pushed_step and self._trial:
            with suppress(
                tensorloft.TensorloftError
            ):  # Its files were rewritten as they were sent.
                self._trial.flush()
        self._push(args, state, training, step)

    def _end(self, *, failed: bool, error: str | None = None) -> None:
        if _in_training.get(self._key) is self:
            del _in_training[self._key]
        self._training = None
        atexit.unregister(self._end_if_interrupted)
        if self._trial:
            self._trial.close(failed=failed, error=error)

    def _end_if_interrupted(self) -> None:
        if self._training:
            with suppress(tensorloft.TensorloftError):  # It is logged, and is not the news.
                self._end(failed=True)

    def _restore_best(self, args: Any, state: Any, restored: _Restored) -> None:
        """The Trainer loads the best checkpoint from disk, and forgets one that is not there."""
        saved = json.loads((restored.folder / "trainer_state.json").read_bytes())
        if not (path := saved.get("best_model_checkpoint")):
            return
        step, on_disk = files.step_of(path), path if os.path.isdir(path) else None
        tree = str(restored.version or self.trial.tree_name).partition("@")[0]  # A fork's parent.

        def pull() -> None:
            state.best_model_checkpoint = on_disk
            try:
                try:
                    folder = files.folder_of(args.output_dir, step)
                    self.loft.pull(f"{tree}@step={step}", f"{folder}/")
                except tensorloft.NotFound:
                    best = self.trial.best(**settings.ranking(args))
                    folder = files.folder_of(args.output_dir, best.step or 0)
                    self.loft.pull(best, f"{folder}/")
            except (tensorloft.NotFound, tensorloft.Unavailable) as error:
                if not on_disk:
                    _log.warning("the best checkpoint, of step %d, is missing: %s", step, error)
            else:
                state.best_model_checkpoint = str(folder)

        ranks.together(pull, not ranks.rank())
        ranks.after_rank_zero(pull)


class _AddedByReportTo(TensorloftCallback):
    """Gives way to a callback that the same Trainer is given, or all would be stored twice."""

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._name_after(args)
        self._control = control  # While it lives, no other has its id.
        _added_by_report_to[id(control)] = self

    def stand_down(self) -> None:
        for hook in vars(TensorloftCallback):
            if hook.startswith("on_"):
                setattr(self, hook, lambda *_, **__: None)


_added_by_report_to: Final = WeakValueDictionary[int, _AddedByReportTo]()
"""By the `control` of its Trainer, which is all that tells a callback whose it is."""
_in_training: Final[dict[tuple[object, ...], TensorloftCallback]] = {}
"""By their trials, the callbacks whose training has begun and has not been seen to end."""

INTEGRATION_TO_CALLBACK["tensorloft"] = _AddedByReportTo


def _check_start(state: Any, restored: _Restored | None) -> None:
    if state.is_hyper_param_search:
        raise tensorloft.InvalidInput(
            "`hyperparameter_search` would mix its runs in one trial; make a Trainer and a "
            "TensorloftCallback for each run instead"
        )
    ranks.check_same_step(
        state.global_step, "pass the result of `restore` to `train` on every rank"
    )
    if restored and restored.step != state.global_step:
        raise tensorloft.InvalidInput(
            f"{restored.folder} was restored, but the Trainer begins at step {state.global_step}; "
            "pass the result of `restore` to `train(resume_from_checkpoint=...)`"
        )
