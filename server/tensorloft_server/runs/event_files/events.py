"""Turning the records of an event file into a batch of points."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from tensorloft._core.errors import InvalidInput
from tensorloft._values.blocks import View
from tensorloft_server.runs.event_files import layouts
from tensorloft_server.runs.event_files.layouts import Crowd, Found, WideSummary
from tensorloft_server.runs.event_files.long_records import LongEvent
from tensorloft_server.runs.event_files.records import Damage, Records
from tensorloft_server.runs.series import summaries
from tensorloft_server.runs.series.batch import Batch, SeriesKey
from tensorloft_server.runs.series.batch_builder import BatchBuilder
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.summaries import Datum

_WIDE_EVENTS_KEPT: Final = 4


class _WideEvent(NamedTuple):
    """An event of many scalars that differ from `like` only by their tags."""

    like: Datum
    tags: list[str]
    summary: WideSummary | None
    """None until the same tags have come twice, since finding it takes as long as parsing."""


class WideEvents(deque[_WideEvent]):
    """The last few such events of a file, which one part hands on to the next."""

    def __init__(self) -> None:
        super().__init__(maxlen=_WIDE_EVENTS_KEPT)


def read_events(
    records: Records, stored: Callable[[str], SeriesKey | None], wide: WideEvents | None = None
) -> tuple[Batch, list[Damage]]:
    """Return the points in `records`, and all that was passed over, by offset.

    Args:
        stored: Finds the series that a tag had before these records.
    """
    waiting: list[Found] = [(*each, None) for each in records.singles]
    for table in records.tables:
        waiting += layouts.split(table)
    heapq.heapify(waiting)
    reader = _Reader(stored, WideEvents() if wide is None else wide)
    while waiting:
        offset, payload, alike = heapq.heappop(waiting)
        if alike is None:
            reader.read_alone(offset, payload)
            continue
        data = reader.read(offset, payload)
        if isinstance(alike, Crowd):
            if len(data) == 1 and reader.are_plain(data):
                reader.add_many(data[0], alike.tags, alike.counts, alike.points, alike.offsets)
            else:
                for family in alike.by_family():
                    heapq.heappush(waiting, family)
        elif len(data) == len(alike.values) and _distinct_scalars(data):
            for datum, points in zip(data, alike.values, strict=True):
                reader.gathering.add_scalars(datum, points, alike.offsets)
        else:  # They only looked like scalars.
            for later in alike.one_by_one():
                heapq.heappush(waiting, (*later, None))
    batch = reader.gathering.batch(reader.begin_time, reader.start_step)
    return batch, sorted(records.damage + reader.damage)


def _distinct_scalars(data: list[Datum]) -> bool:
    return len({datum.key for datum in data if isinstance(datum.value, float)}) == len(data)


class _Many:
    """Scalars that were added at once, for the rare value that asks what its tag has been."""

    def __init__(self, like: SeriesKey, tags: Sequence[str], offsets: NDArray[Any]) -> None:
        self.like, self._tags, self._offsets = like, tags, offsets

    @cached_property
    def first_offsets(self) -> dict[str, int]:
        return dict(zip(self._tags, self._offsets.tolist(), strict=True))


class _Reader:
    """Turns the events of part of a file into a batch."""

    def __init__(self, stored: Callable[[str], SeriesKey | None], wide: WideEvents) -> None:
        self.gathering = BatchBuilder()
        self.damage: list[Damage] = []
        self.begin_time: float | None = None
        self.start_step: int | None = None
        self._stored = stored
        self._wide = wide
        self._keys: dict[str, tuple[int, SeriesKey | None]] = {}
        """By tag, the offset of its last value, and the series that this was in."""
        self._many: list[_Many] = []
        self._offset = 0
        self._has_asked = False
        """Whether the event's meaning has depended on what came before it."""

    def read_alone(self, offset: int, payload: View) -> None:
        """Gather the points of an event that is in no table."""
        for like, tags, summary in self._wide:
            if summary and (points := summary.points_in(payload)) is not None:
                self._note_time(float(points.wall_times[0]))
                self.add_many(like, tags, [1] * len(tags), points, np.full(len(tags), offset))
                return
        damage_count, data = len(self.damage), self.read(offset, payload)
        is_wide = len(data) >= layouts.LEAST_TAGS_OF_CROWD and len(self.damage) == damage_count
        if is_wide and self.are_plain(data):
            tags, summary = [each.key.tag for each in data], None
            if any(each.tags == tags for each in self._wide):
                summary = WideSummary.of(bytes(payload))
            if summary is None or len(summary.points_in(payload) or ()) == len(tags):
                self._wide.appendleft(_WideEvent(data[0], tags, summary))

    def are_plain(self, data: list[Datum]) -> bool:
        """Say whether the last event's values are scalars that differ by their tags alone."""
        kinds = {(each.key[1:], each.summary_metadata) for each in data}
        return len(kinds) == 1 and not self._has_asked and _distinct_scalars(data)

    def add_many(
        self,
        like: Datum,
        tags: list[str],
        counts: list[int],
        points: Columns,
        offsets: NDArray[Any],
    ) -> None:
        self.gathering.add_stretches(like, tags, counts, points, offsets)
        starts = np.arange(len(tags)) if len(tags) == len(offsets) else np.cumsum([0, *counts[:-1]])
        self._many.append(_Many(like.key, tags, offsets[starts]))

    def read(self, offset: int, payload: View) -> list[Datum]:
        """Gather the points of one event, and return them."""
        self._offset, self._has_asked = offset, False
        long = LongEvent(payload) if isinstance(payload, memoryview) else None
        try:
            event = Event.FromString(long.shortened if long else payload)
        except DecodeError:
            self.damage.append(Damage(offset, "the record is not a TensorBoard event"))
            return []
        step, wall_time, what = event.step, event.wall_time, event.WhichOneof("what")
        self._note_time(wall_time)
        if what == "session_log" and event.session_log.status == SessionLog.START:
            self.start_step = step if self.start_step is None else min(step, self.start_step)
        data = []
        for part in event.summary.value if what == "summary" else [event]:
            try:
                if datum := self._datum(what, part):
                    datum = long.restored(datum) if long else datum
                    self.gathering.add(datum, step, wall_time, offset)
                    self._keys[datum.key.tag] = offset, datum.key
                    data.append(datum)
            except InvalidInput as error:
                self.damage.append(Damage(offset, str(error)))
        return data

    def _datum(self, what: str | None, part: Any) -> Datum | None:
        if what == "summary":
            return summaries.datum_of(part, self._earlier)
        if what == "graph_def":
            return summaries.graph(part.graph_def)
        if what == "tagged_run_metadata":
            tagged = part.tagged_run_metadata
            return summaries.run_metadata(tagged.tag, tagged.run_metadata)
        return None

    def _note_time(self, wall_time: float) -> None:
        if self.begin_time is None and wall_time and math.isfinite(wall_time):
            self.begin_time = wall_time

    def _earlier(self, tag: str) -> SeriesKey | None:
        self._has_asked = True
        for many in self._many:
            offset = many.first_offsets.get(tag, self._offset)
            if self._keys.get(tag, (-1,))[0] < offset < self._offset:
                self._keys[tag] = offset, many.like._replace(tag=tag)
        if tag not in self._keys:
            self._keys[tag] = -1, self._stored(tag)
        return self._keys[tag][1]
