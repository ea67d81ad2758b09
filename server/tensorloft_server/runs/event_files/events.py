"""Turning the records of an event file into a batch of points."""

import heapq
import math
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from tensorloft._core.errors import InvalidInput
from tensorloft._values.blocks import View
from tensorloft_server.runs.event_files import layouts
from tensorloft_server.runs.event_files.layouts import Repeats
from tensorloft_server.runs.event_files.long_records import LongEvent
from tensorloft_server.runs.event_files.records import Damage, Records
from tensorloft_server.runs.series import summaries
from tensorloft_server.runs.series.batch import Batch, SeriesKey
from tensorloft_server.runs.series.batch_builder import BatchBuilder
from tensorloft_server.runs.series.summaries import Datum


def read_events(
    records: Records, stored: Callable[[str], SeriesKey | None]
) -> tuple[Batch, list[Damage]]:
    """Return the points in `records`, and all that was passed over, by offset.

    Args:
        stored: Finds the series that a tag had before these records.
    """
    waiting: list[tuple[int, View, Repeats | None]] = [(*each, None) for each in records.singles]
    for table in records.tables:
        waiting += layouts.split(table)
    heapq.heapify(waiting)
    reader = _Reader(stored)
    while waiting:
        offset, payload, repeats = heapq.heappop(waiting)
        data = reader.read(offset, payload)
        if repeats is None:
            continue
        if len(data) == len(repeats.values) and _distinct_scalars(data):
            for datum, points in zip(data, repeats.values, strict=True):
                reader.gathering.add_scalars(datum, points, repeats.offsets)
        else:  # They only looked like scalars.
            for later in repeats.one_by_one():
                heapq.heappush(waiting, (*later, None))
    batch = reader.gathering.batch(reader.begin_time, reader.start_step)
    return batch, sorted(records.damage + reader.damage)


def _distinct_scalars(data: list[Datum]) -> bool:
    return len({datum.key for datum in data if isinstance(datum.value, float)}) == len(data)


class _Reader:
    """Turns the events of part of a file into a batch."""

    def __init__(self, stored: Callable[[str], SeriesKey | None]) -> None:
        self.gathering = BatchBuilder()
        self.damage: list[Damage] = []
        self.begin_time: float | None = None
        self.start_step: int | None = None
        self._stored = stored
        self._keys: dict[str, SeriesKey | None] = {}

    def read(self, offset: int, payload: View) -> list[Datum]:
        """Gather the points of one event, and return them."""
        long = LongEvent(payload) if isinstance(payload, memoryview) else None
        try:
            event = Event.FromString(long.shortened if long else payload)
        except DecodeError:
            self.damage.append(Damage(offset, "the record is not a TensorBoard event"))
            return []
        step, wall_time, what = event.step, event.wall_time, event.WhichOneof("what")
        if self.begin_time is None and wall_time and math.isfinite(wall_time):
            self.begin_time = wall_time
        if what == "session_log" and event.session_log.status == SessionLog.START:
            self.start_step = step if self.start_step is None else min(step, self.start_step)
        data = []
        for part in event.summary.value if what == "summary" else [event]:
            try:
                if datum := self._datum(what, part):
                    datum = long.restored(datum) if long else datum
                    self.gathering.add(datum, step, wall_time, offset)
                    self._keys[datum.key.tag] = datum.key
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

    def _earlier(self, tag: str) -> SeriesKey | None:
        if tag not in self._keys:
            self._keys[tag] = self._stored(tag)
        return self._keys[tag]
