"""Checkpoints on a board: norms, non-finite counts and histograms by step, with no logging code.

They come from the figures that findings keep. A board is answered with what has been measured, so
an old history fills in over a few refreshes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft_server.programs.findings.service import Findings
from tensorloft_server.programs.grouping import WHOLE
from tensorloft_server.programs.summaries import Summary
from tensorloft_server.programs.tables import checkpoint_groups
from tensorloft_server.runs.series import sampling, summaries
from tensorloft_server.runs.series.source import Points, Selection, SeriesInfo, SeriesKind
from tensorloft_server.runs.series.summaries import Datum
from tensorloft_server.storage.catalog import Catalog, batches
from tensorloft_server.trees.tables import versions

_BUCKETS: Final = 30


def _histogram(summary: Summary) -> Datum:
    return summaries.histogram("", *summary.histogram(_BUCKETS))


# By plugin, each section of the board, and what it shows of a group.
_SECTIONS: Final[Mapping[str, Mapping[str, Callable[[Summary], Datum]]]] = {
    "scalars": {
        "checkpoint_norm": lambda each: summaries.scalar("", each.norm),
        "checkpoint_nonfinite": lambda each: summaries.scalar("", each.nan_count + each.inf_count),
    },
    "histograms": {"checkpoint_weights": _histogram},
}
_KINDS: Final = {"scalars": SeriesKind.SCALAR, "histograms": SeriesKind.TENSOR}


class _Series(NamedTuple):
    """One chart of one trial, with a summary for each step."""

    trial_id: int
    tag: str
    show: Callable[[Summary], Datum]
    steps: Sequence[int]
    wall_times: Sequence[float]
    summaries: Sequence[bytes]

    def datum(self, position: int) -> Datum:
        return self.show(Summary.decode(self.summaries[position]))

    def points(self, positions: Sequence[int], values: Sequence[Any]) -> Points[Any]:
        steps = [self.steps[position] for position in positions]
        wall_times = [self.wall_times[position] for position in positions]
        return Points(self.trial_id, self.tag, steps, wall_times, values)


class CheckpointSeries:
    """A `SeriesSource` of the floating-point tensors in trials' versions."""

    def __init__(self, catalog: Catalog, findings: Findings) -> None:
        self._catalog = catalog
        self._findings = findings

    def plugins(self, trial_ids: Sequence[int]) -> set[str]:
        saved = sa.exists().where(versions.c.step.is_not(None), versions.c.deleted_us.is_(None))
        with self._catalog.read() as connection:
            queries = (saved.where(versions.c.trial_id.in_(ids)) for ids in batches(trial_ids))
            has_any = any(connection.scalar(sa.select(each)) for each in queries)
        return set(_SECTIONS) if has_any else set()

    def list_series(self, kind: SeriesKind, selection: Selection) -> list[SeriesInfo]:
        return [
            SeriesInfo(
                each.trial_id,
                each.tag,
                each.datum(-1).summary_metadata,
                each.steps[-1],
                max(each.wall_times),
            )
            for each in self._series(kind, selection)
        ]

    def read_scalars(self, selection: Selection, most_points: int) -> list[Points[float]]:
        found = []
        for each in self._series(SeriesKind.SCALAR, selection):
            values = np.array([each.datum(n).value for n in range(len(each.steps))], np.float64)
            kept = sampling.keeping_extremes(values, most_points)
            found.append(each.points(kept.tolist(), values[kept].tolist()))
        return found

    def read_tensors(self, selection: Selection, most_points: int) -> list[Points[bytes]]:
        found = []
        for each in self._series(SeriesKind.TENSOR, selection):
            kept = sampling.evenly(len(each.steps), most_points).tolist()
            values: list[Any] = [each.datum(position).value for position in kept]
            found.append(each.points(kept, [value[0] for value in values]))
        return found

    def read_blob_keys(self, selection: Selection, most_points: int) -> list[Points[list[str]]]:
        return []

    def read_blob(self, trial_ids: Sequence[int], key: str) -> Iterator[bytes]:
        raise NotFound("the series that are computed from checkpoints have no blobs")

    def _series(self, kind: SeriesKind, selection: Selection) -> Iterator[_Series]:
        if _KINDS.get(selection.plugin) != kind:
            return
        sections = _SECTIONS[selection.plugin]
        query = sa.select(checkpoint_groups)
        tags = None if selection.tags is None else set(selection.tags)
        if tags is not None:
            parts = (tag.partition("/") for tag in tags)
            names = {name for section, _, name in parts if section in sections}
            if not names:  # A chart of something that was logged never waits here.
                return
            if len(names) == 1:
                query = query.where(checkpoint_groups.c.name == names.pop())
        shown = {each.id: each for each in self._findings.drawn(selection.trial_ids)}
        groups: dict[tuple[int, str], dict[int, tuple[float, bytes]]] = defaultdict(dict)
        with self._catalog.read() as connection:
            for ids in batches(list(shown)):
                rows = connection.execute(query.where(checkpoint_groups.c.version_id.in_(ids)))
                for version_id, name, summary in rows:
                    each = shown[version_id]
                    groups[each.trial_id, name][each.step] = each.created_us / 1e6, summary
        for (trial_id, name), by_step in groups.items():
            steps = sorted(by_step)
            wall_times, encoded = zip(*(by_step[step] for step in steps), strict=True)
            for section, show in sections.items():
                tag = section if name == WHOLE else f"{section}/{name}"
                if tags is None or tag in tags:
                    yield _Series(trial_id, tag, show, steps, wall_times, encoded)
