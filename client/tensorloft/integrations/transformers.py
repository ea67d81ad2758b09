"""The Hugging Face `Trainer`: its curves, hyperparameters and checkpoints as one trial."""

import atexit
import copy
import glob
import json
import logging
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any, Final, Self
from weakref import WeakValueDictionary

import torch.distributed as dist
from safetensors import safe_open
from transformers import PreTrainedModel, TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK, rewrite_logs

import tensorloft

__all__ = ["TensorloftCallback"]

_log = logging.getLogger("tensorloft")

_KEPT_IN_SPOOL: Final = (tensorloft.Unavailable, tensorloft.QuotaExceeded, tensorloft.StorageFull)
_LABEL_TABLES: Final = ("id2label", "label2id")  # Thousands of entries, for some classifiers.


class TensorloftCallback(TrainerCallback):  # type: ignore[misc]
    """Logs to a trial, and pushes each checkpoint folder in the background. Every rank has one.

    Args:
        experiment: The default is `TENSORLOFT_EXPERIMENT`, then the Trainer's `project`.
        trial: The default is `TENSORLOFT_TRIAL`, then the Trainer's `run_name`, then the name of
            its `output_dir`.
        loft: The default connects as `tensorloft.connect()` does.
        checkpoints: False sends only metrics and hyperparameters.
        resume: As for `Loft.trial`. An offline trial's first launch needs "never" to `restore`.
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
        self._name = trial or os.environ.get("TENSORLOFT_TRIAL")
        self._loft = loft
        self._pushes_checkpoints = checkpoints
        self._resume = resume
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        self._trial: tensorloft.Trial | None = None
        self._restored: Path | None = None
        self._is_training = self._has_trained = False
        self._tag_prefix = ""
        self._logged_step: int | None = None
        self._logged: dict[str, Any] = {}
        self._pushed_step: int | None = None

    @property
    def loft(self) -> tensorloft.Loft:
        self._loft = self._loft or tensorloft.connect()
        return self._loft

    @property
    def trial(self) -> tensorloft.Trial:
        """The trial, to log more to or to ask for its `best` checkpoint."""
        if self._trial is None:
            if not (self._experiment and self._name):
                raise tensorloft.InvalidInput(
                    "the trial has no name until training begins; give one, as in "
                    'TensorloftCallback("sweep", "a")'
                )
            # Only one rank can find it new.
            resume = "allow" if self._resume == "never" and _rank() else self._resume
            self._trial = self.loft.trial(self._experiment, self._name, resume=resume)
        return self._trial

    def restore(
        self, folder: str | os.PathLike[str], version: str | tensorloft.Version | None = None
    ) -> str | None:
        """Write the checkpoint to go on from to `folder/checkpoint-N`, and return that path.

        Give the result to `train(resume_from_checkpoint=...)`. It is None if the trial has no
        checkpoint. Every rank must call this.

        Args:
            version: Go back to this one instead of the newest. Another trial's makes a fork.

        Raises:
            Unavailable: The server is away, and the spool has no checkpoint of this trial.
        """
        parent, step = Path(folder).expanduser(), None
        is_new = self._resume == "never" and version is None and self._pushed_step is None
        with _one_rank_of_each_disk_first():
            if not (is_new and _rank()):
                step = self.trial.restore(parent / "checkpoint-{step}", version)
        self._restored = None if step is None else parent / f"checkpoint-{step}"
        return str(self._restored) if self._restored else None

    def __enter__(self) -> Self:
        """In a `with` block, an exception marks the run as failed at once, and not at exit."""
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end_if_interrupted()

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._name_after(args)
        if added := _added_by_report_to.pop(id(control), None):
            added.stand_down()

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._name_after(args)
        self._is_training, self._tag_prefix = True, ""
        self._logged_step = self._pushed_step = None
        atexit.register(self._end_if_interrupted)  # The Trainer has no hook for an exception.
        restored, self._restored = self._restored, None
        _check_start(state, restored)
        if restored:
            _load_renamed_weights(model, restored, args)
            if args.load_best_model_at_end:
                self._restore_best(args, state, restored)
        elif state.global_step and state.is_world_process_zero:
            with suppress(tensorloft.Unavailable):  # It has resumed from a folder of its own.
                if version := self._version_at(state.global_step):
                    self.trial.mark_resumed(version)
        if state.is_world_process_zero:
            self.trial.log_hparams(_hyperparameters(args, model))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        # Between `restore` and `train`, the Trainer has neither the weights nor the step.
        if not state.is_world_process_zero or self._restored:
            return
        self._name_after(args)
        if state.global_step != self._logged_step:
            self._logged_step, self._logged = state.global_step, {}
        values = {
            self._tag_prefix + tag: value
            for tag, value in rewrite_logs(logs).items()
            if isinstance(value, Real) or getattr(value, "shape", None) == ()
        }
        new = {tag: value for tag, value in values.items() if self._logged.get(tag) != value}
        self._logged |= new
        self.trial.log(new, state.global_step)
        if self._has_trained and not self._is_training:
            self.trial.close()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save and state.global_step == self._pushed_step:
            # The Trainer is about to write over the files that are being sent.
            if self._trial:
                with suppress(*_KEPT_IN_SPOOL):
                    self._trial.flush()
            _barrier()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._pushes_checkpoints or not (_has_ranks() or state.is_world_process_zero):
            return
        self._pushed_step = step = state.global_step
        folder = Path(args.output_dir, f"checkpoint-{step}")
        if (share := _share_of(folder)) is None:
            return
        if state.is_world_process_zero:
            logged = self._logged if step == self._logged_step else {}
            scores = {tag: value for tag, value in logged.items() if tag.startswith("eval/")}
            share |= {"metrics": scores, **_retention(args)}
        share["exclude"] = [*self._exclude, *share["exclude"]]
        self.trial.push_async(folder, step, notice=_log.debug, **share)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            _load_renamed_weights(model, Path(state.best_model_checkpoint), args)
            self._tag_prefix = "best/"  # What is measured from now on is not of the last step.
        self._has_trained = True
        self._end(failed=False)

    def _name_after(self, args: Any) -> None:
        self._experiment = self._experiment or args.project
        self._name = self._name or args.run_name or Path(args.output_dir).resolve().name

    def _end(self, *, failed: bool) -> None:
        self._is_training = False
        atexit.unregister(self._end_if_interrupted)
        if self._trial:
            self._trial.close(failed=failed)

    def _end_if_interrupted(self) -> None:
        if self._is_training:
            with suppress(tensorloft.TensorloftError):  # It is logged, and is not the news.
                self._end(failed=True)

    def _version_at(self, step: int) -> tensorloft.Version | None:
        found = [each for each in self.trial.versions() if each.step == step and not each.abandoned]
        return found[-1] if found else None

    def _restore_best(self, args: Any, state: Any, restored: Path) -> None:
        """The Trainer loads the best checkpoint from disk, and forgets one that is not there."""
        saved = json.loads((restored / "trainer_state.json").read_bytes())
        if not (path := saved.get("best_model_checkpoint")):
            return
        step = int(path.rpartition("-")[2])
        with _one_rank_of_each_disk_first():
            try:
                version = self._version_at(step) or self.trial.best(**_ranking(args))
                folder = Path(args.output_dir, f"checkpoint-{version.step}")
                self.loft.pull(version, f"{folder}/")
            except (tensorloft.NotFound, tensorloft.Unavailable) as error:
                _log.warning("the best checkpoint, of step %d, was not restored: %s", step, error)
            else:
                state.best_model_checkpoint = str(folder)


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

INTEGRATION_TO_CALLBACK["tensorloft"] = _AddedByReportTo


def _check_start(state: Any, restored: Path | None) -> None:
    if state.is_hyper_param_search:
        raise tensorloft.InvalidInput(
            "`hyperparameter_search` would mix its runs in one trial; make a Trainer and a "
            "TensorloftCallback for each run instead"
        )
    if len(steps := set(_gather(state.global_step))) > 1:
        raise tensorloft.InvalidInput(
            f"the ranks begin at different steps, {sorted(steps)}; have each pass the result of "
            "`restore` to `train`"
        )
    if restored and restored.name != f"checkpoint-{state.global_step}":
        raise tensorloft.InvalidInput(
            f"{restored} was restored, but the Trainer begins at step {state.global_step}; pass "
            "the result of `restore` to `train(resume_from_checkpoint=...)`"
        )


def _ranking(args: Any) -> dict[str, Any]:
    metric = f"eval/{args.metric_for_best_model.removeprefix('eval_')}"
    return {"metric": metric, "mode": "max" if args.greater_is_better else "min"}


def _retention(args: Any) -> dict[str, Any]:
    if (args.save_total_limit or 0) <= 0:
        return {}
    best = {"keep_best": 1, **_ranking(args)} if args.metric_for_best_model else {}
    return {"keep_last": args.save_total_limit, **best}


def _hyperparameters(args: Any, model: Any) -> dict[str, Any]:
    values = args.to_dict()
    if hasattr(config := getattr(model, "config", None), "to_dict"):
        values["model"] = config.to_dict()  # type: ignore[union-attr]
    if adapters := getattr(model, "peft_config", None):
        described = {name: each.to_dict() for name, each in adapters.items()}
        values["peft"] = next(iter(described.values())) if len(described) == 1 else described
    return _without_label_tables(values)


def _without_label_tables(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(name): _without_label_tables(value) if isinstance(value, Mapping) else value
        for name, value in values.items()
        if name not in _LABEL_TABLES
    }


def _load_renamed_weights(model: Any, folder: Path, args: Any) -> None:
    """Load a model that is saved under other names than it has in memory, as Mixtral is.

    The Trainer only warns of those tensors. `from_pretrained` knows how to convert them.
    """
    if not isinstance(model, PreTrainedModel) or args.fsdp or args.deepspeed:
        return
    saved: set[str] = set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            saved.update(file.keys())
    if saved - set(model.state_dict()):
        config = copy.deepcopy(model.config)
        converted = type(model).from_pretrained(folder, config=config, dtype=model.dtype)
        model.load_state_dict(converted.state_dict())


def _share_of(folder: Path) -> dict[str, Any] | None:
    """Return the arguments for this rank's part of a push, or None if it has no part.

    Each file is pushed by the lowest rank that sees it: on a shared disk, all by rank 0.
    """
    _barrier()  # The Trainer does not wait for the other ranks' files.
    own = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    listings, save_ids = zip(*_gather((own, uuid.uuid4().hex)), strict=True)
    taken: set[str] = set()
    others_files: dict[int, set[str]] = {}
    for rank, listing in enumerate(listings):
        if listing - taken or not rank:
            others_files[rank] = listing & taken
        taken |= listing
    if (rank := _rank()) not in others_files:
        return None
    return {
        "exclude": [f"/{glob.escape(name)}" for name in others_files[rank]],
        "rank": list(others_files).index(rank),
        "world_size": len(others_files),
        "save_id": save_ids[0],
    }


@contextmanager
def _one_rank_of_each_disk_first() -> Iterator[None]:
    """Take turns: rank 0, each machine's first rank, and the rest, who only check the files."""
    turn = 0 if _rank() == 0 else 1 if os.environ.get("LOCAL_RANK") == "0" else 2
    for _ in range(turn):
        _barrier()
    yield
    for _ in range(3 - turn):
        _barrier()


def _has_ranks() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def _rank() -> int:
    return int(dist.get_rank()) if _has_ranks() else 0


def _barrier() -> None:
    if _has_ranks():
        dist.barrier()


def _gather(value: Any) -> list[Any]:
    if not _has_ranks():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
