"""Sorting points into their series, in the order written."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensorloft._core.limits import KEY_BYTES
from tensorloft._values.blocks import View
from tensorloft_server.runs.series.batch import NewPoints, SeriesKey
from tensorloft_server.runs.series.columns import Columns, joined
from tensorloft_server.runs.series.summaries import Datum


@dataclass
class _Series:
    """The points of one series that have been added so far."""

    summary_metadata: bytes
    places: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    wall_times: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    items: list[Sequence[View]] = field(default_factory=list)
    bulk: list[tuple[NDArray[np.intp], Columns]] = field(default_factory=list)


class BatchBuilder:
    """Sorts points into series. A point's `place` is any number that rises as they are written."""

    def __init__(self) -> None:
        self._series: dict[SeriesKey, _Series] = {}

    def add(self, datum: Datum, step: int, wall_time: float, place: int) -> None:
        """Add one point. Its place is not before that of the last one so added."""
        series = self._of(datum)
        series.places.append(place)
        series.steps.append(step)
        series.wall_times.append(wall_time)
        if isinstance(datum.value, float):
            series.values.append(datum.value)
        else:
            series.values.append(0.0)
            series.items.append(datum.value)

    def add_scalars(self, like: Datum, points: Columns, places: NDArray[np.intp]) -> None:
        if len(points):
            self._of(like).bulk.append((places, points))

    def series(self) -> list[NewPoints]:
        gathered = []
        for key, series in self._series.items():
            points = Columns.of(series.steps, series.wall_times, series.values)
            if series.bulk:
                places, parts = zip(
                    (np.array(series.places, int), points), *series.bulk, strict=True
                )
                points, place = joined(parts), np.concatenate(places)
                if (place[1:] < place[:-1]).any():
                    points = points[np.argsort(place, kind="stable")]
            gathered.append(NewPoints(key, series.summary_metadata, points, series.items))
        return gathered

    def _of(self, datum: Datum) -> _Series:
        if datum.key not in self._series:
            KEY_BYTES.check(len(datum.key.tag.encode()), f"the tag {datum.key.tag[:40]!r}...")
            self._series[datum.key] = _Series(datum.summary_metadata)
        return self._series[datum.key]
