"""Reading a series: the points that it shows, sorted, with the last write at each step."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft_server.runs.series import sampling
from tensorloft_server.runs.series.columns import Columns, joined
from tensorloft_server.runs.series.resumes import Chunk, Share, shares_of
from tensorloft_server.runs.series.stored_points import Finder, Series, StoredPoints
from tensorloft_server.runs.trials.lineage import (
    FORK_WRITER,
    GREATEST_STEP,
    LEAST_STEP,
    Line,
    Writer,
)

REPEATABLE_PLUGINS: Final = ("images", "tables", "text")
"""A script that logs several of these at one step wants them all."""

_BLOCK_POINTS: Final = 1 << 17
_POINTS_SAMPLED_WHOLE: Final = 1 << 20


class _Span(NamedTuple):
    """A chunk with points to show, up to the step `high`. Sorts in the order written."""

    rank: int
    chunk: Chunk
    high: int


class RawPlace(NamedTuple):
    """A place among a series' points that stays put while the series grows."""

    writer_id: int
    points_before: int


class Curves:
    """The series of one snapshot of the catalog."""

    def __init__(self, connection: sa.Connection, line: Line | None = None) -> None:
        self._connection = connection
        self._finder = Finder(connection)
        self._writers = {line.trial_id: line.writers} if line else {}

    def of(self, series: Series, attempt_id: int = 0, plugin: str = "") -> "Curve":
        """Return the series as it is shown, or else all that one attempt logged in it."""
        order = self._order(series.trial_id)
        if attempt_id:
            own = (e for e in order if e.attempt_id == attempt_id and e.name != FORK_WRITER)
            order = [each.as_stored() for each in own]
        return Curve(self._finder.of(series), order, plugin in REPEATABLE_PLUGINS)

    def in_groups(self, scalars: Sequence[Series]) -> Iterator[tuple[Sequence[Series], "Curve"]]:
        """Yield a trial's series, given by ascending number, in groups that show the same steps.

        The `blocks` of a group's curve are tables, as `StoredPoints` describes them.
        """
        if scalars:
            order = self._order(scalars[0].trial_id)
            needs_times = any(e.outdated or (e.cut and e.cut.save_time is not None) for e in order)
            for group, stored in self._finder.in_groups(scalars, needs_times):
                yield group, Curve(stored, order)

    def _order(self, trial_id: int) -> list[Writer]:
        if trial_id not in self._writers:
            self._writers[trial_id] = Line(self._connection, trial_id).writers
        return self._writers[trial_id]


class Curve:
    """One series. It is read a block at a time, so memory does not grow with its length.

    Args:
        keeps_repeats: Show all that an attempt logged at one step, and not only its last point.
    """

    def __init__(
        self, stored: StoredPoints, order: list[Writer], keeps_repeats: bool = False
    ) -> None:
        self.series_id = stored.series_id
        self._written, self._load = stored.written, stored.load
        self._order = order
        self._keeps_repeats = keeps_repeats

    @property
    def stored_count(self) -> int:
        """How many points it has, with the hidden ones."""
        return sum(chunk.point_count for own in self._written.values() for chunk in own)

    def blocks(self, low: int = LEAST_STEP, high: int = GREATEST_STEP) -> Iterator[Columns]:
        """Yield the points shown between two steps, in blocks that are sorted and not empty."""
        for group in _groups(self._spans(low, high), _BLOCK_POINTS):
            if len(block := self._resolved(group, low)):
                yield block

    def sample(self, most: int, low: int = LEAST_STEP, high: int = GREATEST_STEP) -> Columns:
        """Return at most `most` of a scalar series' points, with its extremes."""
        spans = self._spans(low, high)
        if most == 1:
            blocks = (self._resolved(group, low) for group in reversed(_groups(spans, 1)))
            return next(filter(len, blocks), joined([]))[-1:]
        stored = sum(span.chunk.point_count for span in spans)
        parts = []
        for block in self.blocks(low, high):
            if stored > _POINTS_SAMPLED_WHOLE:  # Thin each block first, to well above its share.
                share = max(8 * most * len(block) // stored, most)
                block = block[sampling.keeping_extremes(block.values, share)]
            parts.append(block)
        points = joined(parts)
        return points[sampling.keeping_extremes(points.values, most)]

    def raw(self, start: RawPlace | None, most: int) -> tuple[Columns, RawPlace | None]:
        """Return up to `most` points in the order written, and the place of the next, if any."""
        parts: list[Columns] = []
        for writer in self._order:
            if start and writer.id != start.writer_id:
                continue
            wanted, before, start = start.points_before if start else 0, 0, None
            for chunk in self._written.get(writer.id, ()):
                while wanted < before + chunk.point_count:
                    if not most:
                        return joined(parts), RawPlace(writer.id, wanted)
                    parts.append(self._load([chunk])[0][wanted - before :][:most])
                    most -= len(parts[-1])
                    wanted += len(parts[-1])
                before += chunk.point_count
        return joined(parts), None

    def share_of(self, writer_id: int) -> Share | None:
        return next((each for each in self._shares if each.writer.id == writer_id), None)

    def _spans(self, low: int, high: int) -> list[_Span]:
        spans = []
        for rank, share in enumerate(self._shares):
            for chunk in share.chunks:
                top = min(chunk.max_step, share.last_shown, high)
                if max(chunk.min_step, low) <= top:
                    spans.append(_Span(rank, chunk, top))
        return spans

    @cached_property
    def _shares(self) -> list[Share]:
        return shares_of(self._order, self._written, self._load)

    def _resolved(self, group: list[_Span], low: int) -> Columns:
        group = sorted(group)
        parts = self._load([span.chunk for span in group])
        for at, (span, part) in enumerate(zip(group, parts, strict=True)):
            for step, wall_time in self._shares[span.rank].writer.outdated:
                part = part[(part.steps <= step) | (part.wall_times >= wall_time)]
            whole = low <= span.chunk.min_step and span.chunk.max_step <= span.high
            parts[at] = part if whole else part[(low <= part.steps) & (part.steps <= span.high)]
        points = joined(parts)
        if (points.steps[:-1] < points.steps[1:]).all():
            return points
        order = np.argsort(points.steps, kind="stable")
        steps = points.steps[order]
        is_kept = np.append(steps[:-1] != steps[1:], True)
        if self._keeps_repeats:
            ids = [self._shares[span.rank].writer.attempt_id for span in group]
            attempt_ids = np.repeat(ids, list(map(len, parts)))[order]
            last_at_step = attempt_ids[np.searchsorted(steps, steps, side="right") - 1]
            is_kept |= (attempt_ids == last_at_step) & (attempt_ids != 0)
        return points[order[is_kept]]


def _groups(spans: Sequence[_Span], least_points: int) -> list[list[_Span]]:
    """Gather spans, by ascending step, so that no two groups share a step."""
    groups: list[list[_Span]] = []
    points, high = 0, LEAST_STEP
    for span in sorted(spans, key=lambda span: span.chunk.min_step):
        if not groups or (points >= least_points and span.chunk.min_step > high):
            groups.append([])
            points = 0
        groups[-1].append(span)
        points += span.chunk.point_count
        high = max(high, span.high)
    return groups
