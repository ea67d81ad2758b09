"""A stand-in for Orbax's `CheckpointManager`, whose checkpoints are those of a trial."""

import dataclasses
import json
import logging
import math
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from typing import Any, Final, Self

import numpy as np

from tensorloft import (
    Conflict,
    Loft,
    NotFound,
    QuotaExceeded,
    StorageFull,
    Trial,
    Unavailable,
    Version,
    connect,
)

try:
    import jax
    import orbax.checkpoint as ocp
    from jax.experimental import multihost_utils
except ImportError as error:
    raise ImportError(f"{__name__} needs Orbax; install tensorloft[orbax] ({error})") from error

from tensorloft.integrations import _orbax_items as items

__all__ = ["TensorloftCheckpointManager"]

log = logging.getLogger("tensorloft")

_MESSAGE_BYTES: Final = 4096
_OPTIONS: Final = {
    *("save_interval_steps", "save_on_steps", "should_save_fn"),
    *("max_to_keep", "keep_period", "keep_time_interval", "preservation_policy"),
    *("best_fn", "best_mode", "keep_checkpoints_without_metrics"),
    *("enable_async_checkpointing", "read_only"),
    # These only tidy and name folders, of which there are none.
    *("create", "cleanup_tmp_directories", "step_prefix", "step_format_fixed_length"),
}


class _NoSuchStep(NotFound, FileNotFoundError):
    """Also a `FileNotFoundError`, as Orbax's would be."""


@dataclasses.dataclass
class _Checkpoint:
    """One step, as Orbax's policies see it."""

    step: int
    time: datetime
    metrics: Any
    version: Version | Future[Version] | None
    """None if an earlier launch left it in the spool, and the server is away or has no room."""
    refusal: BaseException | None = None
    """There was no room for it, and it waits in the spool."""


class TensorloftCheckpointManager:
    """A replacement for `ocp.CheckpointManager` that saves and restores a trial's checkpoints.

    In a job with several JAX processes, every process must create the manager and make the same
    calls.

    Args:
        experiment, name, resume: The trial, as for `Loft.trial`.
        options: An `ocp.CheckpointManagerOptions`.
        loft: The client to use. By default the manager connects as `connect()` does, and
            disconnects in `close`.

    Raises:
        InvalidInput: An option is set that this manager does not support. The message names it.
        Conflict: Some process cannot find the step that the first process would resume from.
    """

    trial: Trial
    """The trial, which you can log to."""

    def __init__(
        self,
        experiment: str,
        name: str,
        options: Any = None,
        *,
        loft: Loft | None = None,
        resume: str = "allow",
    ) -> None:
        self._options = options = options or ocp.CheckpointManagerOptions()
        items.refuse_unsupported(options, _OPTIONS)
        self._checkpoints: dict[int, _Checkpoint] = {}
        self._ranks: dict[str, Any] = {}
        self._has_saved = self._has_warned = self._is_measuring = False
        self._resumed_step: int | None = None
        self._filler: Trial | None = None
        self._own: set[str] = set()
        """The refs that it has saved, and those that led to the one that it resumed from."""
        self._found: set[str] = set()
        """The refs that were there when it was made."""
        with ExitStack() as stack:
            self._loft = loft or stack.enter_context(connect())
            stack.push(self._collect_at_end)
            if options.read_only:
                self.trial = self._loft.get_trial(experiment, name)
            else:
                self.trial = self._open_trial(experiment, name, resume)
                stack.push(self.trial)
            if resume not in ("never", "new"):
                self._find_steps()
            if not (options.read_only or self._checkpoints):
                self.trial.mark_started()
            self._found = self._refs()
            self._stack = stack.pop_all()

    def _open_trial(self, experiment: str, name: str, resume: str) -> Trial:
        """The first process opens it first, so that only it can find the trial new."""
        rank, count = jax.process_index(), jax.process_count()
        first = None if rank else self._loft.trial(experiment, name, resume=resume)
        if count > 1:
            name, save_id = _gather([first and first.name, secrets.token_hex(16)])[0]
            self._ranks = {"rank": rank, "world_size": count, "save_id": save_id}
        return first or self._loft.trial(experiment, name)

    def _find_steps(self) -> None:
        try:
            self.reload()
        except Unavailable:
            if self._options.read_only:
                raise
        step = None if self._options.read_only else self.trial.resume_step()
        if step is not None and step not in self._checkpoints:
            self._forget_after(step)
            self._checkpoints[step] = _Checkpoint(step, datetime.now(UTC), None, None)
        if self._ranks:  # Each process has a spool of its own, so the first one decides.
            self._forget_after(step := _gather(self.latest_step())[0])
            if any(each != step for each in _gather(self.latest_step())):
                raise Conflict(
                    f"the first process would resume from step {step}, which another process "
                    "cannot find; run `tensorloft upload` on each machine, and start the job again"
                )

    def _forget_after(self, last: int | None) -> None:
        known = self._checkpoints.items()
        self._checkpoints = {
            step: each for step, each in known if last is not None and step <= last
        }

    def _refs(self) -> set[str]:
        versions = (each.version for each in self._checkpoints.values())
        return {each.ref for each in versions if isinstance(each, Version)}

    # Steps

    def reload(self) -> None:
        """Ask the server for the steps again, to see those that other processes have saved."""
        self._checkpoints = {
            each.step: _Checkpoint(each.step, each.created, _metrics_of(each), each)
            for each in self.trial.versions()
            if each.step is not None and not each.abandoned
        }

    def all_steps(self, read: bool = False) -> list[int]:
        """Return the steps that are saved or being saved. With `read=True`, `reload` first."""
        if read:
            self.reload()
        return sorted(self._checkpoints)

    def latest_step(self) -> int | None:
        return max(self._checkpoints, default=None)

    def best_step(self) -> int | None:
        """Return the step with the best `best_fn` value, ignoring NaN.

        If there is no `best_fn`, return the latest step.
        """
        if (best_fn := self._options.best_fn) is None:
            return self.latest_step()
        scored = [
            (self._merit(each.metrics), step)
            for step, each in self._checkpoints.items()
            if each.metrics is not None and not math.isnan(best_fn(each.metrics))
        ]
        return max(scored)[1] if scored else None

    def metrics(self, step: int) -> Any:
        """Return the `metrics` that the step was saved with, or None."""
        return self._find(step).metrics

    def item_metadata(self, step: int) -> Any:
        """Return what `restore` would, with a `jax.ShapeDtypeStruct` for each array."""
        return items.describe(self._loft, _result(self._find(step).version))

    def delete(self, step: int) -> None:
        """Move a step to the trash. Raises `Conflict` if it has an alias."""
        self._delete(self._find(step), permanent=False)

    # Saving

    def reached_preemption(self, step: int) -> bool:
        return bool(ocp.utils.reached_preemption(step))

    def should_save(self, step: int) -> bool:
        """Whether `save` would save this step without `force`."""
        options, latest, step = self._options, self.latest_step(), int(step)
        if options.read_only:
            return False
        if latest is not None and step <= latest:
            if step < latest and not self._has_warned:
                self._has_warned = True
                self._found.clear()  # It is going over their steps again, as another run.
                log.warning(
                    "step %d is not saved, because the later step %d already exists; to continue "
                    "from an earlier checkpoint, restore it with resume=True, and for a new run "
                    'pass resume="new"',
                    step,
                    latest,
                )
            return False
        if self.reached_preemption(step):
            return True
        if options.should_save_fn is not None:
            return bool(options.should_save_fn(step, latest))
        is_due = bool(options.save_interval_steps) and step % options.save_interval_steps == 0
        return is_due or latest is None or step in options.save_on_steps

    def save(
        self,
        step: int,
        *,
        args: Any,
        metrics: Any = None,
        force: bool = False,
        custom_metadata: Mapping[str, Any] | None = None,
    ) -> bool:
        """Save a step if it is due or `force` is set, and return whether it was saved.

        Args:
            args: `StandardSave`, `PyTreeSave`, `JsonSave`, or a `Composite` of them.
            metrics: The value that is passed to `best_fn`. Its numbers also become the checkpoint's
                scores.
            custom_metadata: Becomes the version's `metadata`.

        Raises:
            InvalidInput: A leaf cannot be stored, or `args` asks for what is not supported.
            TensorloftError: An earlier save failed in the background.
        """
        self._collect()
        step, latest = int(step), self.latest_step()
        if self._is_measuring and latest is not None and step > latest:  # It trains after all.
            self._is_measuring = False
            self.trial.mark_resumed(step=latest)
        if not force and not self.should_save(step):
            return False
        if step in self._checkpoints:
            raise ocp.checkpoint_manager.StepAlreadyExistsError(
                f"step {step} is saved already; `delete` it first"
            )
        tree, metadata = items.to_save(args)
        metadata |= custom_metadata or {}
        if metrics is not None:
            metrics = metadata["orbax_metrics"] = items.as_json(metrics, "the metrics")
        trial = self._open_filler() if latest is not None and step < latest else self.trial
        future = trial.save_async(
            tree, step, metadata, metrics=_scores(metrics), first_rank_wins=True, **self._ranks
        )
        self._checkpoints[step] = _Checkpoint(step, datetime.now(UTC), metrics, future)
        self._has_saved |= trial is self.trial
        if not self._options.enable_async_checkpointing or self.reached_preemption(step):
            self.wait_until_finished()
        return True

    def _open_filler(self) -> Trial:
        """Return a launch whose saves stand beside the run's, so that later steps stay."""
        if self._filler is None:
            self._filler = self._loft.trial(self.trial.experiment, self.trial.name)
            self._filler.mark_measuring()
        return self._filler

    def check_for_errors(self) -> None:
        """Raise the error of a background save that failed, or that the server has no space for."""
        self._collect()
        if any(each.refusal for each in self._checkpoints.values()):
            self.wait_until_finished()

    def is_saving_in_progress(self) -> bool:
        versions = (each.version for each in self._checkpoints.values())
        return any(isinstance(each, Future) and not each.done() for each in versions)

    def wait_until_finished(self) -> None:
        """Return once the server has every save and point, and retention has been applied."""
        try:
            self.trial.flush()
        finally:
            self._collect()
        self._find_refused(math.inf)

    # Restoring

    def restore(
        self, step: int | None = None, *, args: Any = None, resume: bool | None = None
    ) -> Any:
        """Return the tree of `step`, or of the latest step. Several items come as a `Composite`.

        Args:
            args: `StandardRestore`, `PyTreeRestore`, `JsonRestore`, or a `Composite` of them.
            resume: Whether the run continues from this step, replacing what was logged and saved
                after it. By default the run continues if the step is the latest and this manager
                has saved nothing yet. Otherwise the step is only read, as for evaluation.

        Raises:
            NotFound: There is no such step. It is also a `FileNotFoundError`.
            InvalidInput: The target does not match. The message gives the path.
        """
        checkpoint = self._find(step)
        if checkpoint.version is None and not self._has_saved:
            self._note_resumed(checkpoint.step)
            return items.restore_latest(self.trial, args)
        version = _result(checkpoint.version)
        restored = items.restore(self._loft, version, args)
        if resume is None:
            resume = checkpoint.step == self.latest_step() and not self._has_saved
        may_train = self._resumed_step is not None and checkpoint.step <= self._resumed_step
        if resume:
            self.wait_until_finished()
            self.trial.mark_resumed(version)
            self._note_resumed(checkpoint.step)
        elif not (self._has_saved or may_train):
            self.trial.mark_measuring(version)
            self._is_measuring, self._resumed_step = not self._options.read_only, None
        return restored

    def _note_resumed(self, step: int) -> None:
        self._forget_after(step)
        self._is_measuring, self._resumed_step, self._own = False, step, self._refs()

    # Ending

    def close(self) -> None:
        """Finish the saves, and close the trial."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _find(self, step: int | None) -> _Checkpoint:
        wanted = self.latest_step() if step is None else int(step)
        if wanted not in self._checkpoints:
            raise _NoSuchStep(
                f"{self.trial.experiment}/{self.trial.name} has no checkpoint"
                + (
                    ""
                    if step is None
                    else f" at step {step}; its last steps are {self.all_steps()[-9:]}"
                )
            )
        return self._checkpoints[wanted]

    def _merit(self, metrics: Any) -> float:
        """Return `best_fn` such that more is better, and NaN is worst."""
        score = float(self._options.best_fn(metrics))
        if math.isnan(score):
            return -math.inf
        return score if self._options.best_mode == "max" else -score

    def _collect(self) -> None:
        """Take note of the saves that have ended, raising a failure once, and apply retention."""
        for each in list(self._checkpoints.values()):
            if isinstance(each.version, Future) and each.version.done():
                failure = each.version.exception()
                if isinstance(failure, QuotaExceeded | StorageFull):
                    each.refusal = failure
                    continue
                if failure:
                    del self._checkpoints[each.step]
                    raise failure
                each.version = each.version.result()
                self._own.add(each.version.ref)
                self._find_refused(each.step)
                self._apply_retention()

    def _collect_at_end(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._collect()
        if error is None:
            self._find_refused(math.inf)

    def _find_refused(self, before_step: float) -> None:
        """Look up the saves that waited for room and have had their turn. Raise if one is lost."""
        refused = [e for e in self._checkpoints.values() if e.refusal and e.step < before_step]
        if not refused:
            return
        stored: dict[int | None, Version] = {}
        with suppress(Unavailable):
            stored = {each.step: each for each in self.trial.versions() if not each.abandoned}
        for each in refused:
            if each.refusal and each.step not in stored:
                del self._checkpoints[each.step]
                raise each.refusal
            each.version, each.refusal = stored[each.step], None
            self._own.add(each.version.ref)
        self._apply_retention()

    def _apply_retention(self) -> None:
        """Only what is durable counts, and the newest of that stays, for the run to resume from.

        What it saved or resumed from goes for good. Steps that it only found go to the trash.
        """
        in_order = (self._checkpoints[step] for step in self.all_steps())
        durable = [each for each in in_order if isinstance(each.version, Version)]
        context = ocp.checkpoint_managers.PreservationContext()
        verdicts = _policy(self._options, self._merit).should_preserve(durable, context=context)
        expired = [each for each, kept in zip(durable[:-1], verdicts, strict=False) if not kept]
        with suppress(Unavailable):  # They go after the next save.
            if not (expired and self._leads_the_run(_result(durable[-1].version))):
                return
            for each in expired:
                if (ref := _result(each.version).ref) in self._own or ref in self._found:
                    with suppress(Conflict):
                        self._delete(each, permanent=ref in self._own)

    def _leads_the_run(self, newest: Version) -> bool:
        """Say whether no newer launch has taken over, which would descend from the older steps."""
        with suppress(NotFound):
            is_shown = self._loft.version(f"{newest.name}@step={newest.step}").ref == newest.ref
            return is_shown and (newest.ref in self._own or newest.ref in self._found)
        return False

    def _delete(self, checkpoint: Any, permanent: bool) -> None:
        with suppress(NotFound):  # Every process of a job deletes it.
            self._loft.delete(_result(checkpoint.version), permanent=permanent)
        del self._checkpoints[checkpoint.step]


def _gather(value: Any) -> list[Any]:
    """Return each process's value, which is small and plain, in their order."""
    own = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return [json.loads(each.tobytes()) for each in multihost_utils.process_allgather(own)]


def _policy(options: Any, merit: Callable[[Any], float]) -> Any:
    if options.preservation_policy is not None:
        return options.preservation_policy
    kinds = ocp.checkpoint_managers
    policies = [kinds.LatestN(options.max_to_keep)]
    if options.best_fn is not None:
        unscored = options.keep_checkpoints_without_metrics
        policies[0] = kinds.BestN(
            get_metric_fn=merit, n=options.max_to_keep, keep_checkpoints_without_metrics=unscored
        )
    if options.keep_period is not None:
        policies.append(kinds.EveryNSteps(options.keep_period))
    if options.keep_time_interval is not None:
        policies.append(kinds.EveryNSeconds(int(options.keep_time_interval.total_seconds())))
    return kinds.AnyPreservationPolicy(policies)


def _result(version: Version | Future[Version] | None) -> Version:
    if version is None:
        raise Unavailable("this step is only in the spool; call `reload` once the server has it")
    return version.result() if isinstance(version, Future) else version


def _metrics_of(version: Version) -> Any:
    return version.metadata.get("orbax_metrics", version.metrics or None)


def _scores(metrics: Any) -> dict[str, Any]:
    """Return the numbers among the metrics, by their paths, for `Trial.best` and boards."""
    leaves = jax.tree.leaves_with_path(metrics if isinstance(metrics, Mapping) else {})
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): value
        for path, value in leaves
        if isinstance(value, int | float) and not isinstance(path[-1], jax.tree_util.SequenceKey)
    }
