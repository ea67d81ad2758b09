"""One run, as its training script sees it."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from tensorloft._api import logged_values
from tensorloft._api.checkpoints import Checkpoints
from tensorloft._api.loading import load
from tensorloft._api.saving import describe_ranks, save_later, save_now
from tensorloft._api.session import Session
from tensorloft._core.errors import TensorloftError
from tensorloft._core.limits import HPARAMS_BYTES, LOGGED_VALUE_BYTES
from tensorloft._transport.sender import Sender
from tensorloft._values.versions import Version, describe_version
from tensorloft.proto.v1 import runs_pb2 as pb


class Trial:
    """One run of an experiment, from `Loft.trial`. Threads may share it.

    The `log` methods check and copy their values, and return without waiting for the network.
    A `wall_time` is in seconds since the epoch, and is now by default.
    """

    id: int
    name: str
    experiment: str
    """The name of its experiment."""

    def __init__(self, session: Session, message: pb.Trial, sender: Sender) -> None:
        self._session = session
        self._checkpoints = Checkpoints(session, message.id, sender)
        self.id = message.id
        self.name = message.name
        self.experiment = message.experiment_name
        self._sender = sender
        self._checked_tags: set[str] = set()

    def log(self, values: Mapping[str, Any], step: int, *, wall_time: float | None = None) -> None:
        """Log scalars by tag: numbers, or NumPy, torch or JAX arrays of one element.

        The keys of nested dicts are joined by "/". If one value is refused, none is logged.
        """
        pairs = []
        # The usual call, with tags seen before, is checked by one lookup a value.
        if type(values) is dict and self._checked_tags.issuperset(values):
            for tag, value in values.items():
                if type(value) is not float:
                    if isinstance(value, Mapping):
                        pairs = self._checked(values)
                        break
                    value = logged_values.as_number(value, repr(tag))
                pairs.append((tag, value))
        else:
            pairs = self._checked(values)
        self._sender.add_scalars(logged_values.as_step(step), _seconds(wall_time), pairs)

    def log_hparams(self, hparams: Mapping[str, Any]) -> None:
        """Add to the trial's hyperparameters. What is not a number, bool or string becomes text."""
        flat = {
            name: logged_values.as_hparam(value) for name, value in logged_values.flattened(hparams)
        }
        HPARAMS_BYTES.check(len(str(flat).encode()), "this set of hyperparameters")
        self._sender.add_hparams(flat)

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

    @property
    def tree_name(self) -> str:
        """The tree that `save` adds to: `experiment/trial`, with "%40" for any "@"."""
        return f"{self.experiment}/{self.name}".replace("@", "%40")

    def save(
        self,
        tree: Any,
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str = "min",
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
    ) -> Version:
        """Save a checkpoint as `Loft.save` does, tied to this trial and step.

        With `keep_last` or `keep_best`, the trial's other versions are deleted once this one is
        durable, except for the `keep_last` newest and the `keep_best` best by `metric`.
        """
        new = describe_version(self.tree_name, step, metadata, self.id)
        prune = self._checkpoints.retention(self.tree_name, keep_last, keep_best, metric, mode)
        return prune(
            save_now(self._session, new, tree, describe_ranks(rank, world_size, save_id, timeout_s))
        )

    def save_async(
        self,
        tree: Any,
        step: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str = "min",
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
    ) -> Future[Version]:
        """Copy the tree's values and `save` them in the background, as `Loft.save_async` does."""
        new = describe_version(self.tree_name, step, metadata, self.id)
        ranks = describe_ranks(rank, world_size, save_id, timeout_s)
        return save_later(
            self._session,
            new,
            tree,
            ranks,
            self._checkpoints.retention(self.tree_name, keep_last, keep_best, metric, mode),
        )

    def versions(self) -> list[Version]:
        """Return the trial's checkpoints, oldest first, once pending saves have ended."""
        return self._checkpoints.versions()

    def latest(self) -> Version | None:
        """Return the checkpoint that was saved last, if there is one."""
        return next(reversed(self.versions()), None)

    def resume(self, like: Any = None, framework: str = "numpy") -> tuple[Any, int | None]:
        """Return the newest checkpoint's tree and step, or `(like, None)` if there is none."""
        version = self.latest()
        if version is None:
            return like, None
        return load(self._session, version, like=like, framework=framework), version.step

    def best(self, metric: str, mode: str = "min") -> Version:
        """Return the checkpoint whose step has the least or, with "max", the greatest `metric`.

        Raises `NotFound` if none was saved at a step where that was logged.
        """
        return self._checkpoints.best(metric, mode)

    def last_finite(self) -> Version:
        """Return the newest version whose tensors have no NaN or infinity, or raise `NotFound`."""
        return self._checkpoints.last_finite()

    def first_nonfinite(self) -> Version:
        """Return the oldest version with a NaN or an infinity in a tensor, or raise `NotFound`."""
        return self._checkpoints.first_nonfinite()

    def flush(self) -> None:
        """Return once the server has stored everything logged so far.

        Raises:
            Unavailable: The server stored nothing for `patience_s`. The points are kept.
            TensorloftError: Points were given up on since the last flush.
        """
        self._sender.flush()

    def close(self) -> None:
        """Flush, but give up on the points, and raise, if the server stays away."""
        self._sender.flush(give_up=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        # A loss is logged as well, so it need not hide why the training stopped.
        with suppress(*([TensorloftError] if kind else [])):
            self.close()

    def __repr__(self) -> str:
        return f"<Trial {self.id} {self.experiment!r} {self.name!r}>"

    def _checked(self, values: Mapping[str, Any]) -> list[tuple[str, float]]:
        pairs = [
            (tag, logged_values.as_number(value, repr(tag)))
            for tag, value in logged_values.flattened(values)
        ]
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
        self._sender.add_media(point)


def _seconds(wall_time: float | None) -> float:
    return time.time() if wall_time is None else logged_values.as_number(wall_time, "wall_time")
