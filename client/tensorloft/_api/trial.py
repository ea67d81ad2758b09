"""One run, as its training script sees it."""

import logging
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from operator import countOf
from typing import Any, Self, Unpack

from tensorloft._api import analysis, annotations, checkpoints, logged_values, records, run_records
from tensorloft._api.files import Push
from tensorloft._api.launch import Launch
from tensorloft._api.logged_images import Caption, as_images
from tensorloft._api.logged_rows import as_point, as_row
from tensorloft._api.logged_tables import as_table
from tensorloft._api.logged_values import number_in
from tensorloft._api.records import SystemCurve
from tensorloft._api.run_records import Attempt, State
from tensorloft._api.save_options import CheckpointOptions, describe_checkpoint
from tensorloft._api.saving import Save
from tensorloft._core.errors import TensorloftError
from tensorloft._core.limits import HPARAMS_BYTES
from tensorloft._core.progress import Progress
from tensorloft._transport.outbox import exits
from tensorloft._transport.outbox.batches import Entry
from tensorloft._transport.paging import items
from tensorloft._values.findings import Finding
from tensorloft._values.hparams import decode_hparams, encode_hparams
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.versions import Version
from tensorloft.proto.v1 import runs_pb2 as pb

log = logging.getLogger("tensorloft")


class Trial:
    """One run of an experiment. Get it from `Loft.trial`, or read-only from `Loft.get_trial`.

    The `log` methods check and copy their values, and return without waiting for the network. A
    `step` is a whole number of any numeric type. If you pass no step, `log` advances to the next
    step, and the other `log_` methods use the current step. A `wall_time` is in seconds since the
    epoch, and defaults to now. Methods that read from the server first wait until this client's
    writes have been sent.

    Threads and signal handlers may share a trial. A forked or unpickled copy writes to the same
    attempt.
    """

    loft: Any
    """The `Loft` that opened the trial."""

    def __init__(self, loft: Any, launch: Launch) -> None:
        self.loft = loft
        self._launch = launch
        self._checked_tags: set[str] = set()
        self._has_warned = False
        self._handled_when_opened = id(sys.exception())  # The exception would keep its frames.
        weakref.finalize(self, launch.abandon).atexit = False

    @property
    def name(self) -> str:
        """The name that the trial was opened under. With `resume="new"`, it may end in a number."""
        return self._launch.name

    @property
    def experiment(self) -> str:
        """The name of its experiment."""
        return self._launch.destination.experiment

    @property
    def id(self) -> int:
        """The trial's unique id on the server, or 0 until the server has been reached."""
        return self._launch.destination.trial_id

    @property
    def tree_name(self) -> str:
        """The name of the tree that `save` adds to: `experiment/trial`, if that name is free."""
        return self._launch.refresh().tree_name or self._launch.destination.tree_name

    @property
    def url(self) -> str | None:
        """The URL of the trial's page in the console, or None until the server has been reached."""
        return self._launch.url

    @property
    def hparams(self) -> dict[str, Any]:
        """The hyperparameters of the run that the trial shows, as the server has them now."""
        self._launch.settle()
        request = pb.GetTrialRequest(trial_id=self._launch.trial_id(), with_hparams=True)
        return dict(decode_hparams(self._launch.session.runs.GetTrial(request).trial.hparams))

    @property
    def state(self) -> State:
        """The state on the server: "running", "finished", "failed", "crashed" or "unknown"."""
        return run_records.STATES[self._stored().state]

    @property
    def labels(self) -> list[str]:
        """Its labels, as the server has them now."""
        return list(self._stored().labels)

    @property
    def note(self) -> str:
        """Its note, as the server has it now."""
        return self._stored().note

    @property
    def declared(self) -> str | None:
        """The kind that this launch has declared: "starts", "continues", "measures", or None."""
        kind = self._launch.attempt and self._launch.attempt.kind
        return pb.AttemptKind.Name(kind).removeprefix("ATTEMPT_KIND_").lower() if kind else None

    @property
    def step(self) -> int | None:
        """The highest step that this launch has logged or resumed from, or None."""
        steps = self._launch.progress.last_step, self._resumed_step()
        return max((each for each in steps if each is not None), default=None)

    def annotate(self, labels: str | Iterable[str] | None = None, note: str | None = None) -> None:
        """Replace the trial's labels, its note, or both. `[]` and `""` clear them.

        This does not create an attempt, and also works on a trial from `Loft.get_trial`. For a
        trial from `Loft.trial`, the change waits in the spool if the server is unreachable.

        Raises:
            InvalidInput: A label is empty or has a control character, or a limit is exceeded.
        """
        self._annotate(annotations.describe(labels, note))

    def attempts(self) -> list[Attempt]:
        """Return the trial's attempts, one for each process of each launch, oldest first.

        Those that finished without resuming, logging a point or saving are left out.
        """
        self._launch.settle()
        request = pb.ListAttemptsRequest(trial_id=self._launch.trial_id())
        found = items(self._launch.session.runs.ListAttempts, request, "attempts")
        return list(map(run_records.decode_attempt, found))

    def attempt(self, id: int | None = None) -> Attempt | None:
        """Return the attempt with this id, or by default the newest that is not an evaluator.

        If the newest launch has several ranks, the default is the rank that failed first, or else
        the rank that saves or logs. Returns None if there is no such attempt.
        """
        return records.find_attempt(self._launch, id)

    def output(self, attempt: Attempt | int | None = None, *, tail: int | None = None) -> str:
        """Return an attempt's stdout and stderr: its first 256 KiB and its last 1 MiB.

        Args:
            attempt: One of `attempts()`, or its id. The default is the attempt that `attempt()`
                returns.
            tail: Return only this many lines from the end.
        """
        return records.output(self._launch, attempt, tail)

    def follow_output(
        self, attempt: Attempt | int | None = None, *, tail: int | None = None
    ) -> Iterator[str]:
        """Yield `output`, and then the lines that are added to it, until the attempt ends."""
        return records.follow_output(self._launch, attempt, tail)

    def system_metrics(self, attempt: Attempt | int | None = None) -> dict[str, SystemCurve]:
        """Return an attempt's CPU, memory, disk and GPU usage, as a dict of curves by name."""
        return records.system_metrics(self._launch, attempt)

    # Logging

    def log(
        self,
        values: Mapping[str, Any],
        step: int | None = None,
        *,
        wall_time: float | None = None,
    ) -> None:
        """Log values by tag. The keys of nested dicts are joined by "/", and None is skipped.

        Args:
            values: A dict from tag to value. A value is a number, or a NumPy, torch or JAX array of
                one element. It can also be text, an image or a batch as for `log_image`, an
                `Image`, or a table as a list of dicts or a DataFrame.
            step: The default is one more than the highest step that this launch has logged or
                resumed from. The first default step is 0, or with `resume="must"` one more than the
                trial's last step. A launch that measures a checkpoint logs at that checkpoint's
                step.

        Raises:
            InvalidInput: A value has an unsupported type. Nothing from this call is logged.
        """
        media: Sequence[pb.MediaPoint] = ()
        # The usual call, with tags seen before, is checked by one lookup a value.
        if type(values) is dict and self._checked_tags.issuperset(values):
            scalars = values.copy()
            if countOf(map(type, scalars.values()), float) != len(scalars):
                for tag, value in scalars.items():
                    if (number := value if type(value) is float else number_in(value)) is None:
                        scalars, media = self._checked(values)
                        break
                    scalars[tag] = number
        else:
            scalars, media = self._checked(values)
        if type(step) is not int or not -(2**63) <= step < 2**63:
            step = self._next_step() if step is None else logged_values.as_step(step)
        wall_time = time.time() if wall_time is None else _seconds(wall_time)
        self._add((step, wall_time, scalars))
        progress = self._launch.progress
        if progress.last_step is None or progress.last_step < step:
            progress.last_step = step
        if media:
            self._log_media(media, step, wall_time)

    def log_hparams(self, hparams: Any) -> None:
        """Add to this run's hyperparameters, replacing those of the same name.

        A launch that resumes inherits the hyperparameters of the run that it continues, and gets a
        warning if it changes one. The trial shows the new values once the launch trains.

        Args:
            hparams: A dict, a dataclass, an `argparse.Namespace` or another config object. Nested
                keys are joined by "/". A value that JSON cannot hold becomes text.
        """
        flat = logged_values.as_hparams(hparams)
        HPARAMS_BYTES.check(len(str(flat).encode()), "this set of hyperparameters")
        encoded = encode_hparams(flat)
        self._add(encoded)
        self._launch.hparams |= encoded

    def log_histogram(
        self,
        tag: str,
        values: Any,
        step: int | None = None,
        *,
        bins: int = 30,
        wall_time: float | None = None,
    ) -> None:
        """Log a histogram of an array's finite values, with `bins` buckets of equal width."""
        point = as_point(tag, histogram=logged_values.as_histogram(values, bins))
        self._log_media([point], step, wall_time)

    def log_image(
        self,
        tag: str,
        image: Any,
        step: int | None = None,
        *,
        caption: Caption = None,
        wall_time: float | None = None,
    ) -> None:
        """Log an image or a batch of images.

        Args:
            image: An array, a PIL image, a matplotlib figure, or the bytes or path of a PNG, JPEG
                or GIF file. An array has the shape (height, width), with an optional first or last
                axis of 1 to 4 channels. Integers run from 0 to 255, and floats from 0 to 1; another
                range is scaled to fit. A batch is a list of images, or an array with four axes.
            caption: One caption for all the images, or a list with a caption for each.
        """
        points = [as_point(tag, image=each) for each in as_images(image, caption)]
        self._log_media(points, step, wall_time)

    def log_text(
        self, tag: str, text: str, step: int | None = None, *, wall_time: float | None = None
    ) -> None:
        """Log text, which a board shows as Markdown."""
        self._log_media([as_point(tag, text=logged_values.as_text(text))], step, wall_time)

    def log_table(
        self,
        tag: str,
        rows: Any,
        step: int | None = None,
        *,
        columns: Sequence[str] | None = None,
        wall_time: float | None = None,
    ) -> None:
        """Log a table, such as one of prompts and their completions.

        Args:
            rows: A list of dicts, a dict of columns, a pandas DataFrame, or a list of lists with
                `columns`. A cell that JSON cannot hold becomes text, and an array becomes a list.
            columns: The names of the columns, in order.

        Raises:
            InvalidInput: A row does not fit the columns, or a cell is an image.
        """
        self._log_media([as_point(tag, table=as_table(rows, columns))], step, wall_time)

    # Checkpoints

    def save(
        self,
        tree: Any,
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        delta: bool = False,
        **options: Unpack[CheckpointOptions],
    ) -> Version:
        """Save a checkpoint at a step, and return once it is durable.

        Args:
            metrics: Scores that were measured on these weights. For a metric that is not passed
                here, the score is the point that this launch, or else an evaluator, logs at the
                checkpoint's step.
            keep_last, keep_best: If you pass either, the server deletes this checkpoint's ancestors
                when it commits the checkpoint. It keeps the `keep_last` newest, the `keep_best`
                best, and any that have an alias. The ancestors are this launch's checkpoints, the
                checkpoint that it resumed from, and the checkpoints that led to that one.
                Checkpoints that a rollback abandoned go to the trash. docs/training.md has the
                rules in full.
            metric, mode: The tag that `keep_best` ranks by, and whether "min" or "max" is best.
                With no mode, the tag's name decides, as for `best`.
            rank, world_size, save_id, timeout_s, first_rank_wins, delta: As for `Loft.save`.

        Raises:
            InvalidInput: A leaf or key cannot be stored. The message gives its path.
            Unavailable: The server stayed unreachable. `save_async` would have kept the checkpoint.
            QuotaExceeded, StorageFull: The workspace's quota or the server's disk is full.
                `save_async` would have kept the checkpoint.
            TensorloftError: This save worked, but an earlier one failed in the background.
        """
        return self._save(step, metadata, options, delta=delta).now(encode_tree(tree))

    def save_async(
        self,
        tree: Any,
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        delta: bool = False,
        **options: Unpack[CheckpointOptions],
    ) -> Future[Version]:
        """Copy the tree's values and `save` them in the background, as `Loft.save_async` does."""
        return self._save(step, metadata, options, delta=delta).of_tree_later(tree)

    def resume(
        self, like: Any = None, framework: str = "numpy", *, version: str | Version | None = None
    ) -> tuple[Any, int | None]:
        """Return the tree and step of the checkpoint to resume from, or else `(like, None)`.

        This call also declares what kind of launch this is. If there is a checkpoint, the launch
        continues it: once the launch logs or saves past the checkpoint's step, its points replace
        those that earlier launches logged after that step. If there is no checkpoint, the launch
        starts a new run.

        Args:
            like, framework: As for `Loft.load`.
            version: Resume from this checkpoint instead of the `latest`. A checkpoint of another
                trial makes this trial a fork.

        Raises:
            Unavailable: The server is unreachable, and the spool lacks the newest checkpoint.
            Conflict: Ranks resumed from different steps, because the newest checkpoint was only in
                one rank's spool.
        """
        return checkpoints.resume(self._launch, like, framework, version)

    def resume_step(self) -> int | None:
        """Return the step that `resume` would return, without loading the checkpoint.

        The checkpoint can be on the server or in the spool.
        """
        return checkpoints.resume_step(self._launch)

    def mark_resumed(
        self, version: str | Version | None = None, *, step: int | None = None
    ) -> None:
        """Declare that the launch continues a checkpoint that you loaded without `resume`.

        Args:
            version: The checkpoint, as for `resume`.
            step: The checkpoint's step, passed instead of `version`. The trial does not have to
                have that checkpoint, which can be on the job's own disk, for example.
        """
        checkpoints.mark_resumed(self._launch, version, step)

    def mark_started(self) -> None:
        """Declare that the launch trains from the beginning, even if the trial has checkpoints.

        An earlier run keeps its checkpoints, and its curves can still be read by attempt.
        """
        self._launch.declare(pb.ATTEMPT_KIND_STARTS)

    def mark_measuring(self, version: str | Version | None = None) -> None:
        """Declare that the launch only evaluates. `version` is the checkpoint, if you know it.

        Values that the launch logs at a checkpoint's step become that checkpoint's scores. The
        launch replaces no points, and does not change the trial's state, hyperparameters or
        `latest` checkpoint.
        """
        checkpoints.mark_measuring(self._launch, version)

    def push(
        self,
        folder: str | os.PathLike[str],
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        exclude: str | Iterable[str] = (),
        notice: Callable[[str], object] | None = None,
        progress: Progress | None = None,
        **options: Unpack[CheckpointOptions],
    ) -> Version:
        """Store a folder as the checkpoint of a step, and return once it is durable.

        The arguments are those of `Loft.push` and of `save`. Ranks that have separate disks each
        push their own files, and the version has them all.
        """
        push = Push(folder, exclude, notice, options.get("rank", 0))
        return push.now(self._save(step, metadata, options), progress)

    def push_async(
        self,
        folder: str | os.PathLike[str],
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        exclude: str | Iterable[str] = (),
        notice: Callable[[str], object] | None = None,
        **options: Unpack[CheckpointOptions],
    ) -> Future[Version]:
        """Open a folder's files, and `push` them in the background, as `save_async` does.

        Once this returns, the files may be deleted or replaced, but not rewritten in place.
        """
        push = Push(folder, exclude, notice, options.get("rank", 0))
        return push.later(self._save(step, metadata, options))

    def restore(
        self,
        folder: str | os.PathLike[str],
        version: str | Version | None = None,
        *,
        progress: Progress | None = None,
    ) -> int | None:
        """Download the folder to resume from, and return its step, or None if there is none.

        This is `resume` for checkpoints that were pushed as folders. Files that are already in
        `folder` are checked instead of being downloaded again.

        Args:
            folder: Where to write the files. "{step}" in the path is replaced by the checkpoint's
                step.
            version: As for `resume`.

        Raises:
            InvalidInput: The checkpoint was not pushed as a folder.
            Unavailable, Conflict: As for `resume`.
        """
        return checkpoints.restore(self._launch, folder, version, progress)

    def versions(self) -> list[Version]:
        """Return the trial's checkpoints, oldest first, including those that are `abandoned`."""
        return checkpoints.versions(self._launch)

    def latest(self) -> Version | None:
        """Return the server's checkpoint that `resume` would continue from, if there is one."""
        return checkpoints.latest(self._launch)

    def best(self, metric: str, mode: str | None = None) -> Version:
        """Return the run's checkpoint with the best score by `metric`. The first wins a tie.

        It may be one that a rollback has abandoned, but never one of an earlier run.

        Args:
            mode: "min" or "max". The default is the mode that `keep_best` had for this metric, or
                else "max" for a name such as "accuracy", "reward" or "f1", and otherwise "min".

        Raises:
            NotFound: No checkpoint has that score.
        """
        return checkpoints.best(self._launch, metric, mode)

    def findings(self) -> list[Finding]:
        """Return the problems that the server found in the run's checkpoints, alarms before notes.

        The server first measures any stored checkpoints that it has not yet measured in the
        background.
        """
        self._launch.settle_for_reading()
        return analysis.findings(self._launch.session, self._launch.trial_id())

    def last_finite(self) -> Version:
        """Return the newest checkpoint with no NaN or infinity, or raise `NotFound`."""
        return checkpoints.last_finite(self._launch)

    def first_nonfinite(self) -> Version:
        """Return the oldest checkpoint with a NaN or an infinity, or raise `NotFound`."""
        return checkpoints.first_nonfinite(self._launch)

    # Ending

    def flush(self) -> None:
        """Wait until the server has everything that was logged and saved so far.

        An offline client waits until the data is in the spool.

        Raises:
            Unavailable: The server stayed unreachable for `retry_s`. Everything is kept.
            QuotaExceeded, StorageFull: The server has no space for some of the data. Everything is
                kept, and is sent once there is space.
            TensorloftError: Sending points or a background save failed, and no earlier call has
                raised that error.
        """
        self._launch.flush()

    def close(self, *, failed: bool | None = None, error: str | None = None) -> None:
        """End the attempt, and `flush`. Data that the server has not accepted stays in the spool.

        Args:
            failed: Whether the run failed. By default it has failed if an exception is propagating
                or being handled, as in a `finally` or an `except` block.
            error: Mark the run as failed, with this reason, such as "the loss is NaN".

        Raises:
            Unavailable: The server stayed unreachable, and a checkpoint is only in the spool.
            TensorloftError: The other errors of `flush`.
        """
        if failed is None:
            handled = sys.exception()
            failed = id(handled) != self._handled_when_opened and exits.is_failure(handled)
        self._launch.close(failed, "" if error is None else str(error))

    def __enter__(self) -> Self:
        if self._launch.origin is not None:
            self._launch.open_writer()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A loss is logged as well, so it need not hide why the training stopped.
        failed = exits.is_failure(error)
        with suppress(*([TensorloftError] if failed else [])):
            self.close(failed=failed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Trial, (self.loft, self._launch)

    def __repr__(self) -> str:
        return f"<Trial {self.id} {self.experiment!r} {self.name!r}>"

    def _save(
        self,
        step: int,
        metadata: Mapping[str, Any] | None,
        options: CheckpointOptions,
        *,
        delta: bool = False,
    ) -> Save:
        if unknown := options.keys() - CheckpointOptions.__optional_keys__:
            raise TypeError(f"a checkpoint has no option {min(unknown)!r}; see `Trial.save`")
        new, ranks = describe_checkpoint(step, metadata, **options)
        progress = self._launch.progress
        if progress.counts_steps and new.step < (self.step or 0):
            if new.retention.keep_best and new.retention.metric.tag not in new.metrics:
                new.ClearField("retention")
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "this checkpoint is saved at step %d, but `log` was called with no step and "
                    "has counted to %d. The scores logged at the checkpoint's step therefore "
                    "belong to earlier weights, and `keep_best` will not delete checkpoints by "
                    "them. Save at `trial.step`, or pass `step=` to `log`",
                    new.step,
                    self.step,
                )
        save = Save(self._launch.session, new, ranks, self._launch, delta=delta)
        progress.has_saved = True
        return save

    def _add(self, entry: Entry) -> None:
        launch = self._launch
        writer = launch.writer
        if writer and writer.is_open:
            writer.inbox.append(entry)
        else:
            launch.open_writer().inbox.append(entry)
            launch.session.outbox.finish_if_exiting()

    def _stored(self) -> pb.Trial:
        self._launch.settle()
        request = pb.GetTrialRequest(trial_id=self._launch.trial_id())
        found: pb.Trial = self._launch.session.runs.GetTrial(request).trial
        return found

    def _annotate(self, annotation: pb.Annotation | None) -> None:
        if annotation is not None:
            annotations.send(self._launch, annotation, self._add)

    def _checked(self, values: Mapping[str, Any]) -> tuple[dict[str, float], list[pb.MediaPoint]]:
        scalars, media = as_row(values)
        self._checked_tags.update(scalars)
        return scalars, media

    def _log_media(
        self, points: Sequence[pb.MediaPoint], step: int | None, wall_time: float | None
    ) -> None:
        wall_time = _seconds(wall_time)
        step_reached = self._first_step() if self.step is None else self.step
        at = step_reached if step is None else logged_values.as_step(step)
        for point in points:
            point.step, point.wall_time = at, wall_time
            self._add(point)
        progress = self._launch.progress
        if step is not None and (progress.last_step is None or progress.last_step < at):
            progress.last_step = at

    def _resumed_step(self) -> int | None:
        attempt = self._launch.attempt
        return attempt.resumed.step if attempt and attempt.resumed.HasField("step") else None

    def _first_step(self) -> int:
        return 0 if self._launch.progress.is_declared else self._launch.first_step

    def _go_on_from_last_step(self) -> None:
        shown = (e for e in self.attempts() if not e.abandoned and e.kind != "measures")
        steps = [each.last_step for each in shown if each.last_step is not None]
        self._launch.first_step = steps[-1] + 1 if steps else 0

    def _next_step(self) -> int:
        attempt, progress, step = self._launch.attempt, self._launch.progress, self._resumed_step()
        if attempt and step is not None and attempt.kind == pb.ATTEMPT_KIND_MEASURES:
            return step
        first, progress.counts_steps = self._first_step(), True
        # Nothing is called between reading and writing, so no other thread gets the same step.
        if (last := progress.last_step) is not None and (step is None or step < last):
            step = last
        progress.last_step = step = first if step is None else step + 1
        return logged_values.as_step(step)


def _seconds(wall_time: float | None) -> float:
    return time.time() if wall_time is None else logged_values.as_number(wall_time, "wall_time")
