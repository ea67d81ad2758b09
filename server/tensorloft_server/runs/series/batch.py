"""What one transaction adds to a trial, from an event file or from a logging client."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import KEY_BYTES
from tensorloft._values.blocks import View
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.point_sets import Integers, PointSet, concatenated
from tensorloft_server.runs.series.source import SeriesKind

SCALARS_PLUGIN: Final = "scalars"


class SeriesKey(NamedTuple):
    """What names a series in its trial. A tag that is used for two kinds of data is two series."""

    tag: str
    kind: SeriesKind
    plugin: str


Key: TypeAlias = tuple[str, SeriesKind, str]
"""A `SeriesKey`, or the plain tuple that equals it and is quicker to make by the thousand."""


class InContent(NamedTuple):
    """An item that lies in the byte store."""

    content_id: int
    size_bytes: int


Item: TypeAlias = View | InContent
"""A point's tensor, or one of its blobs."""


class Names:
    """The series of a batch, each at an index that is called its slot. Scalars may repeat.

    Args:
        read: Returns the keys, and the summary metadata of each, which is kept only for a new
            series, as TensorBoard does. It is not called for a list that has been seen before.
        digest: The same for the same list, if the batch came with one.
    """

    def __init__(
        self,
        count: int,
        read: Callable[[], tuple[Sequence[Key], Sequence[bytes]]],
        digest: bytes = b"",
    ) -> None:
        self._count, self._read, self.digest = count, read, digest

    @classmethod
    def of(cls, keys: Sequence[Key], summary_metadata: Sequence[bytes]) -> Self:
        return cls(len(keys), lambda: (keys, summary_metadata))

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> Sequence[Key]:
        return self._lists[0]

    @property
    def summary_metadata(self) -> Sequence[bytes]:
        return self._lists[1]

    @cached_property
    def _lists(self) -> tuple[Sequence[Key], Sequence[bytes]]:
        return self._read()


class NewPoints(NamedTuple):
    """One stretch of a batch."""

    key: SeriesKey
    summary_metadata: bytes
    points: Columns
    items: Sequence[Sequence[Item]]


@dataclass(frozen=True)
class Batch:
    """The points of one writer that are stored together."""

    names: Names = field(default_factory=lambda: Names.of((), ()))
    points: PointSet = field(default_factory=lambda: concatenated([]))
    """Its `numbers` are slots of `names`, and it has no writer yet."""
    items: Mapping[int, Sequence[Sequence[Item]]] = field(default_factory=dict)
    """By the slot of each series that is no scalar, each point's one tensor or its blobs, in place
    of a value. Such a series has one stretch, whose index is its slot."""
    begin_time: float | None = None
    start_step: int | None = None
    numbers: Integers | None = None
    """The number in its trial of each slot's series, if that has been looked up."""

    @cached_property
    def scalars(self) -> PointSet:
        if not self.items:
            return self.points
        return self.points.take(~np.isin(self.points.numbers, list(self.items)))

    @cached_property
    def last_point_time(self) -> float:
        return float(finite(self.points.points.wall_times).max(initial=0.0))

    def stretches(self) -> Iterator[NewPoints]:
        for index, slot in enumerate(self.points.numbers.tolist()):
            key, points = SeriesKey(*self.names.keys[slot]), self.points.part(index, index + 1)
            described = self.names.summary_metadata[slot]
            yield NewPoints(key, described, points.points, self.items.get(slot, []))


def checked_tag(tag: str) -> str:
    if not tag:
        raise InvalidInput("a tag is empty; pass a name")
    if 4 * len(tag) > KEY_BYTES.maximum:
        KEY_BYTES.check(len(tag.encode()), f"the tag {tag[:40]!r}...")
    return tag


def tag_digest(tag: str) -> bytes:
    return hashlib.sha256(tag.encode()).digest()[:16]


def finite(wall_times: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the times with 0 for those that a column of the catalog cannot hold."""
    is_finite = np.isfinite(wall_times)
    return wall_times if is_finite.all() else np.where(is_finite, wall_times, 0.0)
