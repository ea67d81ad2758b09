"""What one transaction adds to a trial, from an event file or from a logging client."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorloft._values.blocks import View
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.source import SeriesKind

SCALARS_PLUGIN: Final = "scalars"


class SeriesKey(NamedTuple):
    """What names a series in its trial. A tag that is used for two kinds of data is two series."""

    tag: str
    kind: SeriesKind
    plugin: str


class InContent(NamedTuple):
    """An item that lies in the byte store."""

    content_id: int
    size_bytes: int


Item: TypeAlias = View | InContent
"""A point's tensor, or one of its blobs."""


@dataclass(frozen=True)
class NewPoints:
    """The points that a batch adds to one series."""

    key: SeriesKey
    summary_metadata: bytes
    """Kept only if these are the series' first points, as TensorBoard does."""
    points: Columns
    items: Sequence[Sequence[Item]] = ()
    """Unless they are scalars, each point's one tensor or its blobs, in place of a value."""


@dataclass(frozen=True)
class Batch:
    """The points of one writer that are stored together."""

    series: Sequence[NewPoints]
    """Each has a key of its own, and at least one point."""
    begin_time: float | None = None
    start_step: int | None = None

    @cached_property
    def last_point_time(self) -> float:
        return max((latest(each.points.wall_times) for each in self.series), default=0.0)


def tag_digest(tag: str) -> bytes:
    return hashlib.sha256(tag.encode()).digest()[:16]


def latest(wall_times: NDArray[np.float64]) -> float:
    """Return the greatest finite time, since a column of the catalog can hold no other."""
    return float(wall_times.max(where=np.isfinite(wall_times), initial=0.0))
