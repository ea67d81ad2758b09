"""A trial's checkpoints: versions that are tied to its steps, and so to its metrics."""

import logging
from collections.abc import Callable

from tensorloft._api.session import Session
from tensorloft._api.trees import read_versions
from tensorloft._core.errors import InvalidInput, TensorloftError
from tensorloft._core.names import utf8, whole_number
from tensorloft._transport.sender import Sender
from tensorloft._values.versions import Version, decode_version
from tensorloft.proto.v1 import programs_pb2
from tensorloft.proto.v1 import trees_pb2 as pb

log = logging.getLogger("tensorloft")


class Checkpoints:
    """Finds and prunes the versions of one trial."""

    def __init__(self, session: Session, trial_id: int, sender: Sender) -> None:
        self._session = session
        self._trial_id = trial_id
        self._sender = sender

    def versions(self) -> list[Version]:
        self._session.saves.finish()
        return read_versions(self._session, pb.ListVersionsRequest(trial_id=self._trial_id))

    def best(self, metric: str, mode: str) -> Version:
        request = pb.GetBestVersionRequest(trial_id=self._trial_id, metric=_metric(metric, mode))
        self._session.saves.finish()
        self._sender.flush()
        return decode_version(self._session.trees.GetBestVersion(request).version)

    # These two have no deadline, since the server may have many checkpoints to read.

    def last_finite(self) -> Version:
        request = programs_pb2.GetLastFiniteRequest(trial_id=self._trial_id)
        return decode_version(self._session.programs.GetLastFinite(request, timeout=None).version)

    def first_nonfinite(self) -> Version:
        request = programs_pb2.GetFirstNonfiniteRequest(trial_id=self._trial_id)
        response = self._session.programs.GetFirstNonfinite(request, timeout=None)
        return decode_version(response.version)

    def retention(
        self,
        tree_name: str,
        keep_last: int | None,
        keep_best: int | None,
        metric: str | None,
        mode: str,
    ) -> Callable[[Version], Version]:
        """Check the rule now, and return what applies it after a save."""
        if keep_last is None and keep_best is None:
            return lambda version: version
        if keep_best and not metric:
            raise InvalidInput('keep_best needs a metric to rank by, such as metric="loss"')
        request = pb.PruneVersionsRequest(
            name=tree_name,
            trial_id=self._trial_id,
            keep_last=whole_number(
                1 if keep_last is None else keep_last, "keep_last", range(1, 2**32)
            ),
            keep_best=whole_number(keep_best or 0, "keep_best", range(2**32)),
            metric=_metric(metric or "", mode),
        )

        def prune(version: Version) -> Version:
            try:
                if request.keep_best:
                    self._sender.flush()
                self._session.trees.PruneVersions(request)
            except TensorloftError as error:  # The save has succeeded, and the next one prunes.
                log.warning("%s is saved, but no older version was deleted: %s", version.ref, error)
            return version

        return prune


def _metric(tag: str, mode: str) -> pb.Metric:
    if mode not in ("min", "max"):
        raise InvalidInput(f'the mode is {mode!r}; use "min" or "max"')
    utf8(tag, "the metric")
    return pb.Metric(tag=tag, maximize=mode == "max")
