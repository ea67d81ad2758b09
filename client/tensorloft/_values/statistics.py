"""What `stats` and `diff` give, and their messages."""

from dataclasses import dataclass
from typing import Final, Literal

from tensorloft._values.structure.folders import FILES
from tensorloft._values.structure.paths import Path, decode_path, encode_path
from tensorloft.proto.v1 import programs_pb2 as pb

Status = Literal["added", "removed", "changed"]

_STATUSES: Final[dict[Status, pb.DiffStatus.ValueType]] = {
    "added": pb.DIFF_STATUS_ADDED,
    "removed": pb.DIFF_STATUS_REMOVED,
    "changed": pb.DIFF_STATUS_CHANGED,
}
_STATUS_NAMES: Final = {number: name for name, number in _STATUSES.items()}
_FIGURES: Final = ("min", "max", "mean", "std", "norm", "nan_count", "inf_count")
_DISTANCES: Final = tuple(pb.Distance.DESCRIPTOR.fields_by_name)


@dataclass(frozen=True, slots=True)
class TensorStats:
    """The statistics of one stored tensor.

    `min`, `max`, `mean`, `std` and `norm` are computed over the finite values. If there are no
    finite values, `norm` is 0 and the others are NaN.
    """

    path: Path
    dtype: str
    shape: tuple[int, ...]
    min: float
    max: float
    mean: float
    std: float
    norm: float
    nan_count: int
    inf_count: int


@dataclass(frozen=True, slots=True)
class LeafDiff:
    """How one leaf differs between two versions.

    The numeric fields are None unless both leaves are numbers, or tensors of the same shape.
    `max_abs`, `mean_abs`, `norm` and `relative_norm` are computed over the positions where both
    values are finite.
    """

    path: Path
    status: Status
    before: str
    """A description of the first leaf, such as "float32[3, 4]" or "0.001". Empty if it is absent.
    """
    after: str
    max_abs: float | None = None
    mean_abs: float | None = None
    norm: float | None = None
    relative_norm: float | None = None
    """`norm` divided by the norm of the first leaf."""
    changed_count: int | None = None
    nonfinite_count: int | None = None
    """How many of the changed positions have NaN or an infinity on either side."""
    nonfinite_before_count: int | None = None
    """How many values of the first leaf are NaN or infinite."""
    nonfinite_after_count: int | None = None

    @property
    def file(self) -> str | None:
        """The file's path in its folder, if this is a file of a pushed folder."""
        return str(self.path[1]) if self.path[:1] == (FILES,) else None


def encode_stats(stats: TensorStats) -> pb.TensorStats:
    figures = {name: getattr(stats, name) for name in _FIGURES}
    return pb.TensorStats(
        path=encode_path(stats.path), dtype=stats.dtype, shape=stats.shape, **figures
    )


def decode_stats(message: pb.TensorStats) -> TensorStats:
    figures = [getattr(message, name) for name in _FIGURES]
    return TensorStats(decode_path(message.path), message.dtype, tuple(message.shape[:]), *figures)


def encode_diff(diff: LeafDiff) -> pb.LeafDiff:
    figures = {name: getattr(diff, name) for name in _DISTANCES}
    return pb.LeafDiff(
        path=encode_path(diff.path),
        status=_STATUSES[diff.status],
        before=diff.before,
        after=diff.after,
        distance=None if diff.max_abs is None else pb.Distance(**figures),
    )


def decode_diff(message: pb.LeafDiff) -> LeafDiff:
    known = _DISTANCES if message.HasField("distance") else ()
    return LeafDiff(
        decode_path(message.path),
        _STATUS_NAMES[message.status],
        message.before,
        message.after,
        **{name: getattr(message.distance, name) for name in known},
    )
