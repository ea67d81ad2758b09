"""One run, as its training script sees it."""

import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from tensorloft._api import checkpoints, logged_values, run_records
from tensorloft._api.files import Push
from tensorloft._api.launch import Launch
from tensorloft._api.run_records import Attempt, State
from tensorloft._api.saving import Save, describe_ranks
from tensorloft._core.errors import NotFound, TensorloftError, Unavailable
from tensorloft._core.limits import HPARAMS_BYTES, LOGGED_VALUE_BYTES
from tensorloft._core.progress import Progress
from tensorloft._transport.outbox import exits
from tensorloft._transport.outbox.batches import Entry
from tensorloft._transport.paging import items
from tensorloft._values.hparams import encode_hparams
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.versions import Version
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

if TYPE_CHECKING:
    from tensorloft._api.loft import Loft

_Values = Mapping[str, Any] | None


class Trial:
    """One run of an experiment, from `Loft.trial`, or for reading from `Loft.get_trial`.

    The `log` methods check and copy their values, and return without waiting for the network. A
    `step` is a whole number in any numeric form. A `wall_time` is in seconds since the epoch, and
    is now by default. The methods that read first wait for what this client has logged and saved.

    Threads and signal handlers may share it. A forked or unpickled copy writes to the same attempt.
    """

    name: str
    experiment: str
    """The name of its experiment."""

    loft: "Loft"
    """The `Loft` that opened it."""

    def __init__(self, loft: "Loft", launch: Launch, tree_name: str) -> None:
        self.loft = loft
        self.name = launch.destination.trial
        self.experiment = launch.destination.experiment
        self._launch = launch
        self._tree_name = tree_name
        self._checked_tags: set[str] = set()
        weakref.finalize(self, launch.abandon).atexit = False

    @property
    def id(self) -> int:
        """Unique on the server. It is 0 until the server has been reached."""
        return self._launch.destination.trial_id

    @property
    def tree_name(self) -> str:
        """The tree that `save` adds to. It is `experiment/trial` wherever that name is free."""
        if self.id and not self._launch.session.is_closed:
            stub = self._launch.session.outbox.connection.stub(RunServiceStub)
            with suppress(Unavailable, NotFound):
                self._tree_name = stub.GetTrial(
                    pb.GetTrialRequest(trial_id=self.id)
                ).trial.tree_name
        return self._tree_name

    @property
    def state(self) -> State:
        """As the server has it now: "running", "finished", "failed", "crashed" or "unknown"."""
        self._launch.settle()
        request = pb.GetTrialRequest(trial_id=self._launch.trial_id())
        return run_records.STATES[self._launch.session.runs.GetTrial(request).trial.state]

    def attempts(self) -> list[Attempt]:
        """Return the launches that have written to the trial, oldest first."""
        self._launch.settle()
        request = pb.ListAttemptsRequest(trial_id=self._launch.trial_id())
        found = items(self._launch.session.runs.ListAttempts, request, "attempts")
        return list(map(run_records.decode_attempt, found))

    # Logging

    def log(self, values: Mapping[str, Any], step: int, *, wall_time: float | None = None) -> None:
        """Log scalars by tag: numbers, or NumPy, torch or JAX arrays of one element.

        The keys of nested dicts are joined by "/", and a value of None is skipped.

        Raises:
            InvalidInput: A value is no number. Nothing of this call is logged.
        """
        pairs = []
        # The usual call, with tags seen before, is checked by one lookup a value.
        if type(values) is dict and self._checked_tags.issuperset(values):
            for tag, value in values.items():
                if type(value) is not float:
                    if value is None or isinstance(value, Mapping):
                        pairs = self._checked(values)
                        break
                    value = logged_values.as_number(value, repr(tag))
                pairs.append((tag, value))
        else:
            pairs = self._checked(values)
        self._add((logged_values.as_step(step), _seconds(wall_time), pairs))

    def log_hparams(self, hparams: Any) -> None:
        """Add to the trial's hyperparameters, replacing those of the same name.

        Args:
            hparams: A dict, a dataclass, an `argparse.Namespace` or another config object. Nested
                ones are joined by "/". A value that JSON cannot hold becomes text.
        """
        flat = logged_values.as_hparams(hparams)
        HPARAMS_BYTES.check(len(str(flat).encode()), "this set of hyperparameters")
        self._add(encode_hparams(flat))

    def log_histogram(
        self, tag: str, values: Any, step: int, *, bins: int = 30, wall_time: float | None = None
    ) -> None:
        """Log how the finite numbers of an array fall into `bins` buckets of one width."""
        self._log_media(tag, step, wall_time, histogram=logged_values.as_histogram(values, bins))

    def log_image(self, tag: str, image: Any, step: int, *, wall_time: float | None = None) -> None:
        """Log an array, a PIL image, or the bytes of a PNG, JPEG or GIF file.

        An array is (height, width), with 1 to 4 channels last or first if it has any. Integers
        run from 0 to 255, and floats from 0 to 1.
        """
        self._log_media(tag, step, wall_time, image=logged_values.as_image(image))

    def log_text(self, tag: str, text: str, step: int, *, wall_time: float | None = None) -> None:
        """Log text, which a board shows as Markdown."""
        self._log_media(tag, step, wall_time, text=logged_values.as_text(text))

    # Checkpoints

    def save(
        self,
        tree: Any,
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        keep_last: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str = "min",
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
        first_rank_wins: bool = False,
        delta: bool = False,
    ) -> Version:
        """Save a checkpoint at a step, and return once it is durable. See `Loft.save` for ranks.

        Args:
            metrics: Scores that were measured on these weights. Without one, the checkpoint's
                score is the point that this launch, or else an evaluator, logs at its step.
            keep_last, keep_best: With either, the server deletes the trial's other checkpoints
                as it commits this one, except for that many of the newest and of the best, and
                for those with an alias.
            metric, mode: The tag that `keep_best` ranks by, and whether "min" or "max" is best.

        Raises:
            InvalidInput: A leaf or key cannot be stored. The text gives its path.
            Unavailable: The server stayed away. `save_async` would have kept the checkpoint.
            QuotaExceeded, StorageFull: There is no room. `save_async` would have kept it too.
            TensorloftError: This save worked, but an earlier one failed in the background.
        """
        checkpoint = step, metadata, metrics, keep_last, keep_best, metric, mode
        ranks = rank, world_size, save_id, timeout_s, first_rank_wins
        return self._save(checkpoint, ranks, delta=delta).now(encode_tree(tree))

    def save_async(
        self,
        tree: Any,
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        keep_last: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str = "min",
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
        first_rank_wins: bool = False,
        delta: bool = False,
    ) -> Future[Version]:
        """Copy the tree's values and `save` them in the background, as `Loft.save_async` does."""
        checkpoint = step, metadata, metrics, keep_last, keep_best, metric, mode
        ranks = rank, world_size, save_id, timeout_s, first_rank_wins
        return self._save(checkpoint, ranks, delta=delta).of_tree_later(tree)

    def resume(
        self, like: Any = None, framework: str = "numpy", *, version: str | Version | None = None
    ) -> tuple[Any, int | None]:
        """Return the tree and step of the checkpoint to go on from, or `(like, None)` if none.

        Once this launch logs past that step, it replaces what earlier ones logged after it.

        Args:
            like, framework: As for `Loft.load`.
            version: Go back to this one instead of the `latest`. Another trial's makes a fork.

        Raises:
            Unavailable: The server is away, and the spool has no checkpoint of this trial.
        """
        return checkpoints.resume(self._launch, like, framework, version)

    def resume_step(self) -> int | None:
        """Return the step that `resume` would, from the server or the spool, and load nothing."""
        return checkpoints.resume_step(self._launch)

    def mark_resumed(self, version: str | Version) -> None:
        """Go on from a checkpoint that has been read in another way, as `resume` would."""
        found = checkpoints.find_to_resume(self._launch, version)
        assert found
        checkpoints.note_resumed(self._launch, found)

    def push(
        self,
        folder: str | os.PathLike[str],
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        exclude: str | Iterable[str] = (),
        notice: Callable[[str], object] | None = None,
        metrics: Mapping[str, Any] | None = None,
        keep_last: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str = "min",
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
        first_rank_wins: bool = False,
        progress: Progress | None = None,
    ) -> Version:
        """Store a folder as the checkpoint of a step, and return once it is durable.

        The arguments are those of `Loft.push` and of `save`. Ranks that have separate disks each
        push their own files, and the version has them all.
        """
        checkpoint = step, metadata, metrics, keep_last, keep_best, metric, mode
        ranks = rank, world_size, save_id, timeout_s, first_rank_wins
        return Push(folder, exclude, notice, rank).now(self._save(checkpoint, ranks), progress)

    def push_async(
        self,
        folder: str | os.PathLike[str],
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        exclude: str | Iterable[str] = (),
        notice: Callable[[str], object] | None = None,
        metrics: Mapping[str, Any] | None = None,
        keep_last: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str = "min",
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
        first_rank_wins: bool = False,
    ) -> Future[Version]:
        """Open a folder's files, and `push` them in the background, as `save_async` does.

        Once this returns, the files may be deleted or replaced, but not rewritten in place.
        """
        checkpoint = step, metadata, metrics, keep_last, keep_best, metric, mode
        ranks = rank, world_size, save_id, timeout_s, first_rank_wins
        return Push(folder, exclude, notice, rank).later(self._save(checkpoint, ranks))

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
            Unavailable: The server is away, and the spool has no checkpoint of this trial.
        """
        return checkpoints.restore(self._launch, folder, version, progress)

    def versions(self) -> list[Version]:
        """Return the trial's checkpoints, oldest first, with those that are `abandoned`."""
        return checkpoints.versions(self._launch)

    def latest(self) -> Version | None:
        """Return the newest checkpoint that no rollback has abandoned, if there is one."""
        return checkpoints.latest(self._launch)

    def best(self, metric: str, mode: str = "min") -> Version:
        """Return the checkpoint with the least or, with "max", the greatest score by `metric`.

        Raises:
            NotFound: No checkpoint has that score.
        """
        return checkpoints.best(self._launch, metric, mode)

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

    def close(self, *, failed: bool = False) -> None:
        """End the attempt, and `flush`. What the server has not taken is left in the spool.

        Args:
            failed: Record that the run failed. A `with` block does so when it ends by an exception.

        Raises:
            TensorloftError: As for `flush`, but not `Unavailable`.
        """
        self._launch.close(failed)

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
        return Trial, (self.loft, self._launch, self._tree_name)

    def __repr__(self) -> str:
        return f"<Trial {self.id} {self.experiment!r} {self.name!r}>"

    def _save(
        self,
        checkpoint: tuple[int, _Values, _Values, int | None, int | None, str | None, str],
        ranks: tuple[int, int, str | None, float, bool],
        *,
        delta: bool = False,
    ) -> Save:
        new, launch = checkpoints.describe_checkpoint(*checkpoint), self._launch
        return Save(launch.session, new, describe_ranks(*ranks), launch, delta=delta)

    def _add(self, entry: Entry) -> None:
        launch = self._launch
        writer = launch.writer
        if writer and writer.is_open:
            writer.inbox.append(entry)
        else:
            launch.open_writer().inbox.append(entry)
            launch.session.outbox.finish_if_exiting()

    def _checked(self, values: Mapping[str, Any]) -> list[tuple[str, float]]:
        pairs = logged_values.as_scalars(values)
        self._checked_tags.update(tag for tag, _ in pairs)
        return pairs

    def _log_media(self, tag: str, step: int, wall_time: float | None, **value: Any) -> None:
        point = pb.MediaPoint(
            tag=logged_values.as_tag(tag),
            step=logged_values.as_step(step),
            wall_time=_seconds(wall_time),
            **value,
        )
        LOGGED_VALUE_BYTES.check(point.ByteSize(), f"the value of {tag[:80]!r}")
        self._add(point)


def _seconds(wall_time: float | None) -> float:
    return time.time() if wall_time is None else logged_values.as_number(wall_time, "wall_time")
