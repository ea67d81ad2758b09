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
    """One run of an experiment, from `Loft.trial`, or for reading from `Loft.get_trial`.

    The `log` methods check and copy their values, and return without waiting for the network. A
    `step` is a whole number in any numeric form. Without one, `log` goes on to the next step, and
    the others add to the step that has been reached. A `wall_time` is in seconds since the epoch,
    and is now by default. The methods that read first wait for what this client has written.

    Threads and signal handlers may share it. A forked or unpickled copy writes to the same attempt.
    """

    loft: Any
    """The `Loft` that opened it."""

    def __init__(self, loft: Any, launch: Launch) -> None:
        self.loft = loft
        self._launch = launch
        self._checked_tags: set[str] = set()
        self._has_warned = False
        self._handled_when_opened = id(sys.exception())  # The exception would keep its frames.
        weakref.finalize(self, launch.abandon).atexit = False

    @property
    def name(self) -> str:
        """The name that it was opened under. With `resume="new"`, that may end in a number."""
        return self._launch.name

    @property
    def experiment(self) -> str:
        """The name of its experiment."""
        return self._launch.destination.experiment

    @property
    def id(self) -> int:
        """Unique on the server. It is 0 until the server has been reached."""
        return self._launch.destination.trial_id

    @property
    def tree_name(self) -> str:
        """The tree that `save` adds to. It is `experiment/trial` wherever that name is free."""
        return self._launch.refresh().tree_name or self._launch.destination.tree_name

    @property
    def url(self) -> str | None:
        """Its page in the console. It is None until the server has been reached."""
        return self._launch.url

    @property
    def hparams(self) -> dict[str, Any]:
        """The hyperparameters of the run that the trial shows, as the server has them now."""
        self._launch.settle()
        request = pb.GetTrialRequest(trial_id=self._launch.trial_id(), with_hparams=True)
        return dict(decode_hparams(self._launch.session.runs.GetTrial(request).trial.hparams))

    @property
    def state(self) -> State:
        """As the server has it now: "running", "finished", "failed", "crashed" or "unknown"."""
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
        """What this launch has said that it is: "starts", "continues", "measures", or None."""
        kind = self._launch.attempt and self._launch.attempt.kind
        return pb.AttemptKind.Name(kind).removeprefix("ATTEMPT_KIND_").lower() if kind else None

    @property
    def step(self) -> int | None:
        """The greatest step that this launch has logged or resumed from, if there is one."""
        steps = self._launch.progress.last_step, self._resumed_step()
        return max((each for each in steps if each is not None), default=None)

    def annotate(self, labels: str | Iterable[str] | None = None, note: str | None = None) -> None:
        """Replace the trial's labels, its note, or both. `[]` and `""` clear them.

        This makes no attempt, and also works on a trial from `Loft.get_trial`. For a trial from
        `Loft.trial`, the change waits in the spool if the server is unreachable.

        Raises:
            InvalidInput: A label is empty or has a control character, or a limit is passed.
        """
        self._annotate(annotations.describe(labels, note))

    def attempts(self) -> list[Attempt]:
        """Return the launches that have written to the trial, oldest first."""
        self._launch.settle()
        request = pb.ListAttemptsRequest(trial_id=self._launch.trial_id())
        found = items(self._launch.session.runs.ListAttempts, request, "attempts")
        return list(map(run_records.decode_attempt, found))

    def attempt(self, id: int | None = None) -> Attempt | None:
        """Return the attempt with this id, or else the newest that is no evaluator, if any.

        Of several ranks, that is the one that failed first, or else the one that saves or logs.
        """
        return records.find_attempt(self._launch, id)

    def output(self, attempt: Attempt | int | None = None, *, tail: int | None = None) -> str:
        """Return an attempt's stdout and stderr: its first 256 KiB and its last 1 MiB.

        Args:
            attempt: One of `attempts()`, or its id. The default is that of `attempt()`.
            tail: Return only so many lines, from the end.
        """
        return records.output(self._launch, attempt, tail)

    def follow_output(
        self, attempt: Attempt | int | None = None, *, tail: int | None = None
    ) -> Iterator[str]:
        """Yield `output`, and then the lines that are added to it, until the attempt ends."""
        return records.follow_output(self._launch, attempt, tail)

    def system_metrics(self, attempt: Attempt | int | None = None) -> dict[str, SystemCurve]:
        """Return the use of an attempt's CPUs, memory, disk and GPUs, as curves by name."""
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
            values: Each is a number, or a NumPy, torch or JAX array of one element; or text, an
                image or a batch as for `log_image`, an `Image`, a list of dicts or a DataFrame.
            step: The default is one after the greatest that this launch has logged or resumed
                from. At first it is 0, or with `resume="must"` one after the trial's last. A launch
                that measures a checkpoint logs at its step.

        Raises:
            InvalidInput: A value is none of those. Nothing of this call is logged.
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

        A launch that resumes has those of the run that it continues, and is warned if it changes
        one. Its own values count once it trains.

        Args:
            hparams: A dict, a dataclass, an `argparse.Namespace` or another config object. Nested
                ones are joined by "/". A value that JSON cannot hold becomes text.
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
        """Log how the finite numbers of an array fall into `bins` buckets of one width."""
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
                or GIF file. An array is (height, width), with 1 to 4 channels last or first if it
                has any. Integers run from 0 to 255, and floats from 0 to 1; another range is
                scaled to fit. A batch is a list of images, or an array with four axes.
            caption: Text for every image, or a list with one for each.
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
                `columns`. A cell that JSON cannot hold becomes text, and an array a list.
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
            metrics: Scores that were measured on these weights. Without one, the checkpoint's
                score is the point that this launch, or else an evaluator, logs at its step.
            keep_last, keep_best: With either, the server deletes this checkpoint's ancestors as it
                commits it, except for that many of the newest and of the best, and for those with
                an alias. Its ancestors are this launch's checkpoints and those that it resumed.
            metric, mode: The tag that `keep_best` ranks by, and whether "min" or "max" is best.
                With no mode, the tag's name decides, as for `best`.
            rank, world_size, save_id, timeout_s, first_rank_wins, delta: As for `Loft.save`.

        Raises:
            InvalidInput: A leaf or key cannot be stored. The text gives its path.
            Unavailable: The server stayed away. `save_async` would have kept the checkpoint.
            QuotaExceeded, StorageFull: There is no room. `save_async` would have kept it too.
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
        """Return the tree and step of the checkpoint to go on from, or `(like, None)` if none.

        This declares the launch. With a checkpoint it continues that one: once it logs past the
        step, it replaces what earlier launches logged after it. With none, it starts a new run.

        Args:
            like, framework: As for `Loft.load`.
            version: Go back to this one instead of the `latest`. Another trial's makes a fork.

        Raises:
            Unavailable: The server is unreachable, and the spool lacks the newest checkpoint.
            Conflict: One rank's spool has made the ranks go on from different steps.
        """
        return checkpoints.resume(self._launch, like, framework, version)

    def resume_step(self) -> int | None:
        """Return the step that `resume` would, from the server or the spool, and load nothing."""
        return checkpoints.resume_step(self._launch)

    def mark_resumed(
        self, version: str | Version | None = None, *, step: int | None = None
    ) -> None:
        """Declare that the launch continues a checkpoint which it has read in another way.

        Args:
            version: The checkpoint, as for `resume`.
            step: In its place, the step of a checkpoint that the trial may or may not have, such
                as one on the job's own disk.
        """
        checkpoints.mark_resumed(self._launch, version, step)

    def mark_started(self) -> None:
        """Declare that the launch trains from the beginning, whatever the trial has.

        An earlier run keeps its checkpoints, and its curves can still be read by attempt.
        """
        self._launch.declare(pb.ATTEMPT_KIND_STARTS)

    def mark_measuring(self, version: str | Version | None = None) -> None:
        """Declare that the launch only evaluates, and which checkpoint if that is known.

        What it logs at a checkpoint's step scores that checkpoint. It replaces no point, and
        changes neither the trial's state, its hyperparameters nor its `latest` checkpoint.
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
        """Write the pushed folder to go on from, and return its step, or None if there is none.

        This is `resume` for folders. Files that are there already are checked, and not fetched.

        Args:
            folder: Where to write. "{step}" in it stands for the checkpoint's step.

        Raises:
            InvalidInput: The checkpoint was not pushed as a folder.
            Unavailable, Conflict: As for `resume`.
        """
        return checkpoints.restore(self._launch, folder, version, progress)

    def versions(self) -> list[Version]:
        """Return the trial's checkpoints, oldest first, with those that are `abandoned`."""
        return checkpoints.versions(self._launch)

    def latest(self) -> Version | None:
        """Return the newest checkpoint that no rollback has abandoned, if there is one."""
        return checkpoints.latest(self._launch)

    def best(self, metric: str, mode: str | None = None) -> Version:
        """Return the run's checkpoint with the best score by `metric`, the first of equals.

        Args:
            mode: "min" or "max". The default is the mode that `keep_best` had for this metric, or
                else "max" for a name such as "accuracy", "reward" or "f1", and otherwise "min".

        Raises:
            NotFound: No checkpoint has that score.
        """
        return checkpoints.best(self._launch, metric, mode)

    def findings(self) -> list[Finding]:
        """Return what the server has found wrong in the run's checkpoints: alarms, and then notes.

        It first measures the stored checkpoints that it has not measured in the background.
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
        """Return once the server, or offline the spool, has all that was logged and saved so far.

        Raises:
            Unavailable: The server stayed away for `retry_s`. Everything is kept.
            QuotaExceeded, StorageFull: The server has no room for some of it. Everything is kept,
                and is sent once there is.
            TensorloftError: Points or a background save failed, and nobody has been told yet.
        """
        self._launch.flush()

    def close(self, *, failed: bool | None = None, error: str | None = None) -> None:
        """End the attempt, and `flush`. What the server has not taken is left in the spool.

        Args:
            failed: Whether the run failed. By default it has if an exception is on its way or is
                being handled, as in a `finally` or an `except` block.
            error: Record that it failed, and give the reason, as in "the loss is NaN".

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
                    "this checkpoint is saved at step %d, but `log` with no step has counted to "
                    "%d, so its logged scores are those of earlier weights, and `keep_best` will "
                    "delete nothing by them. Save at `trial.step`, or give `log` the step",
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
