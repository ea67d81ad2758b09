"""Sorting points into their series, in the order written."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorloft._core.limits import KEY_BYTES
from tensorloft_server.runs.series.batch import Batch, Item, Key, Names
from tensorloft_server.runs.series.columns import Columns, joined
from tensorloft_server.runs.series.point_sets import PointSet, heads_of
from tensorloft_server.runs.series.summaries import Datum


class BatchBuilder:
    """Sorts points into series. A point's `place` is any number that rises as they are written."""

    def __init__(self) -> None:
        self._slots: dict[Key, int] = {}
        self._items: dict[int, list[Sequence[Item]]] = defaultdict(list)
        self._singles: list[tuple[int, int, int, float, float]] = []
        self._single_metadata: list[bytes] = []
        # The slot, length and summary metadata of each stretch that was added at once.
        self._stretch_slots: list[int] = []
        self._stretch_counts: list[int] = []
        self._stretch_metadata: list[bytes] = []
        self._stretches: list[Columns] = []
        self._places: list[NDArray[Any]] = []

    def add(self, datum: Datum, step: int, wall_time: float, place: int) -> None:
        """Add one point. Its place is not before that of the last one so added."""
        slot, value = self._slot_of(datum.key), datum.value
        if not isinstance(value, float):
            self._items[slot].append(value)
            value = 0.0
        self._singles.append((slot, place, step, wall_time, value))
        self._single_metadata.append(datum.summary_metadata)

    def add_scalars(self, like: Datum, points: Columns, places: NDArray[Any]) -> None:
        if len(points):
            self._slot_of(like.key)
            self.add_stretches(like, [like.key.tag], [len(points)], points, places)

    def add_stretches(
        self,
        like: Datum,
        tags: Sequence[str],
        counts: Sequence[int],
        points: Columns,
        places: NDArray[Any],
    ) -> None:
        """Add some points to each of many scalar series, which differ from `like` by their tags.

        The tags must be within the limit on their length.
        """
        slots, keys = self._slots, zip(tags, repeat(like.key.kind), repeat(like.key.plugin))
        self._stretch_slots += [slots.setdefault(key, len(slots)) for key in keys]
        self._stretch_counts += counts
        self._stretch_metadata += [like.summary_metadata] * len(tags)
        self._stretches.append(points)
        self._places.append(places)

    def batch(self, begin_time: float | None = None, start_step: int | None = None) -> Batch:
        """Return the points with a stretch for each series, in the order that those first came."""
        if not self._slots:
            return Batch(begin_time=begin_time, start_step=start_step)
        single_slots, single_places, *columns = list(zip(*self._singles, strict=True)) or [()] * 5
        points = joined([Columns.of(*columns), *self._stretches])
        places = np.concatenate([np.array(single_places, np.int64), *self._places])
        slots = np.array([*single_slots, *self._stretch_slots], np.int64)
        counts = np.array([*repeat(1, len(single_slots)), *self._stretch_counts], np.int64)
        metadata = self._single_metadata + self._stretch_metadata

        first_places = places[np.cumsum(counts) - counts]
        by_slot = np.lexsort([first_places, slots])
        firsts = by_slot[heads_of(slots[by_slot])]
        firsts = firsts[np.lexsort([firsts, first_places[firsts]])]
        new_slots = np.argsort(slots[firsts])
        of_points = np.repeat(new_slots[slots], counts)
        order = np.argsort(of_points * (int(places.max()) + 1) + places, kind="stable")

        keys = list(self._slots)
        names = Names.of(
            [keys[each] for each in slots[firsts].tolist()],
            [metadata[each] for each in firsts.tolist()],
        )
        none = np.zeros(len(keys), np.int64)
        gathered = PointSet(np.arange(len(keys)), none, np.bincount(of_points), points[order])
        items = {int(new_slots[slot]): each for slot, each in self._items.items()}
        return Batch(names, gathered, items, begin_time, start_step)

    def _slot_of(self, key: Key) -> int:
        if key not in self._slots:
            KEY_BYTES.check(len(key[0].encode()), f"the tag {key[0][:40]!r}...")
            self._slots[key] = len(self._slots)
        return self._slots[key]
