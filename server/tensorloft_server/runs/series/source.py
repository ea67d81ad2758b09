"""Series as a board reads them, whether they were logged or are derived from checkpoints."""

import enum
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

V = TypeVar("V")


class SeriesKind(enum.IntEnum):
    """Numbered as TensorBoard's `DataClass`."""

    SCALAR = 1
    TENSOR = 2
    BLOBS = 3


@dataclass(frozen=True)
class Selection:
    """The trials, plugin and tags that a board asks for."""

    trial_ids: Sequence[int]
    """Already checked: a source does not ask who is reading."""
    plugin: str
    tags: Collection[str] | None = None
    """None selects every tag, and an empty collection none."""


@dataclass(frozen=True)
class SeriesInfo:
    """One series, without its points."""

    trial_id: int
    tag: str
    summary_metadata: bytes
    """A serialised `tensorboard.SummaryMetadata`, with the plugin's name and content."""
    max_step: int
    max_wall_time: float
    max_length: int = 0
    """For blobs, the most at any one step."""


class Points(NamedTuple, Generic[V]):
    """A sample of one series, sorted by step. It always has the last point."""

    trial_id: int
    tag: str
    steps: Sequence[int]
    wall_times: Sequence[float]
    values: Sequence[V]


class SeriesSource(Protocol):
    """What a board reads series from."""

    def plugins(self, trial_ids: Sequence[int]) -> set[str]:
        """Return the names of the plugins that these trials have data for."""

    def list_series(self, kind: SeriesKind, selection: Selection) -> list[SeriesInfo]: ...

    def read_scalars(self, selection: Selection, most_points: int) -> list[Points[float]]: ...

    def read_tensors(self, selection: Selection, most_points: int) -> list[Points[bytes]]:
        """Each value is a serialised `tensorboard.TensorProto`."""

    def read_blob_keys(self, selection: Selection, most_points: int) -> list[Points[list[str]]]:
        """Each value is the URL-safe keys of one step's blobs."""

    def read_blob(self, trial_ids: Sequence[int], key: str) -> Iterator[bytes]:
        """Yield a blob in pieces, or raise `NotFound` unless it belongs to one of these trials."""
