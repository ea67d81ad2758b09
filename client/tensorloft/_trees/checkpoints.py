"""A trial's checkpoints: versions that are tied to its steps, and so to its metrics."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from tensorloft._base import TrialBase
from tensorloft._errors import InvalidInput, TensorloftError
from tensorloft._limits import utf8
from tensorloft._trees.methods import describe_ranks
from tensorloft._trees.versions import Version, decode_version, describe_version, whole_number
from tensorloft.proto.v1 import trees_pb2 as pb

log = logging.getLogger("tensorloft")


class TrialCheckpoints(TrialBase):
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
        prune = self._retention(keep_last, keep_best, metric, mode)
        return prune(
            self._loft._save(new, tree, describe_ranks(rank, world_size, save_id, timeout_s))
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
        return self._loft._save_async(
            new, tree, ranks, self._retention(keep_last, keep_best, metric, mode)
        )

    def versions(self) -> list[Version]:
        """Return the trial's checkpoints, oldest first, once pending saves have ended."""
        self._loft._saves.finish()
        return self._loft._versions(pb.ListVersionsRequest(trial_id=self.id))

    def latest(self) -> Version | None:
        """Return the checkpoint that was saved last, if there is one."""
        return next(reversed(self.versions()), None)

    def resume(self, like: Any = None, framework: str = "numpy") -> tuple[Any, int | None]:
        """Return the newest checkpoint's tree and step, or `(like, None)` if there is none."""
        version = self.latest()
        if version is None:
            return like, None
        return self._loft.load(version, like=like, framework=framework), version.step

    def best(self, metric: str, mode: str = "min") -> Version:
        """Return the checkpoint whose step has the least or, with "max", the greatest `metric`.

        Raises `NotFound` if none was saved at a step where that was logged.
        """
        request = pb.GetBestVersionRequest(trial_id=self.id, metric=_metric(metric, mode))
        self._loft._saves.finish()
        self.flush()
        return decode_version(self._loft._trees.GetBestVersion(request).version)

    def _retention(
        self, keep_last: int | None, keep_best: int | None, metric: str | None, mode: str
    ) -> Callable[[Version], Version]:
        """Check the rule now, and return what applies it after a save."""
        if keep_last is None and keep_best is None:
            return lambda version: version
        if keep_best and not metric:
            raise InvalidInput('keep_best needs a metric to rank by, such as metric="loss"')
        request = pb.PruneVersionsRequest(
            name=self.tree_name,
            trial_id=self.id,
            keep_last=whole_number(
                1 if keep_last is None else keep_last, "keep_last", range(1, 2**32)
            ),
            keep_best=whole_number(keep_best or 0, "keep_best", range(2**32)),
            metric=_metric(metric or "", mode),
        )

        def prune(version: Version) -> Version:
            try:
                if request.keep_best:
                    self.flush()
                self._loft._trees.PruneVersions(request)
            except TensorloftError as error:  # The save has succeeded, and the next one prunes.
                log.warning("%s is saved, but no older version was deleted: %s", version.ref, error)
            return version

        return prune


def _metric(tag: str, mode: str) -> pb.Metric:
    if mode not in ("min", "max"):
        raise InvalidInput(f'the mode is {mode!r}; use "min" or "max"')
    utf8(tag, "the metric")
    return pb.Metric(tag=tag, maximize=mode == "max")
