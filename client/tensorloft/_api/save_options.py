"""The options that all four ways to save a checkpoint share."""

from collections.abc import Mapping
from typing import Any, TypedDict

from tensorloft._api.logged_values import as_scalars
from tensorloft._api.saving import Ranks, describe_ranks
from tensorloft._core.errors import InvalidInput
from tensorloft._core.metric_names import mode_of
from tensorloft._core.names import utf8, whole_number
from tensorloft._values.versions import metadata_json
from tensorloft.proto.v1 import trees_pb2 as pb


class CheckpointOptions(TypedDict, total=False):
    """The keyword options of a checkpoint. `Trial.save` describes each of them."""

    metrics: Mapping[str, Any] | None
    keep_last: int | None
    keep_best: int | None
    metric: str | None
    mode: str | None
    rank: int
    world_size: int
    save_id: str | None
    timeout_s: float
    first_rank_wins: bool


def describe_checkpoint(
    step: int | None,
    metadata: Mapping[str, Any] | None,
    *,
    metrics: Mapping[str, Any] | None = None,
    keep_last: int | None = None,
    keep_best: int | None = None,
    metric: str | None = None,
    mode: str | None = None,
    rank: int = 0,
    world_size: int = 1,
    save_id: str | None = None,
    timeout_s: float = 600.0,
    first_rank_wins: bool = False,
) -> tuple[pb.NewVersion, Ranks]:
    """Check what a trial says of a checkpoint, before any work is done for it."""
    new = pb.NewVersion(
        step=None if step is None else whole_number(step, "the step"),
        metadata_json=metadata_json(metadata),
        metrics=None if metrics is None else dict(as_scalars(metrics)),
    )
    if keep_last is not None or keep_best is not None:
        if keep_best and not metric:
            raise InvalidInput('keep_best needs a metric to rank by, such as metric="loss"')
        keep_last = 1 if keep_last is None else keep_last
        new.retention.keep_last = whole_number(keep_last, "keep_last", range(1, 2**32))
        new.retention.keep_best = whole_number(keep_best or 0, "keep_best", range(2**32))
        new.retention.metric.CopyFrom(describe_metric(metric or "", mode))
    return new, describe_ranks(rank, world_size, save_id, timeout_s, first_rank_wins)


def describe_metric(tag: str, mode: str | None) -> pb.Metric:
    if mode not in ("min", "max", None):
        raise InvalidInput(f'the mode is {mode!r}; use "min" or "max"')
    utf8(tag, "the metric")
    return pb.Metric(tag=tag, maximize=(mode or mode_of(tag)) == "max", by_name=mode is None)
