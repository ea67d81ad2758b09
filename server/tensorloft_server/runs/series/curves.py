"""Reading a series: the order of its writers, the resume rule, and the last write at a step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import CorruptData, NotFound
from tensorloft_server.runs.series import sampling
from tensorloft_server.runs.series.columns import Columns, checksum, joined, unpack
from tensorloft_server.runs.tables import chunks, series, trials
from tensorloft_server.runs.trials.attempts import Attempt
from tensorloft_server.runs.trials.lineage import (
    FORK_WRITER,
    GREATEST_STEP,
    LEAST_STEP,
    Line,
    Writer,
)
from tensorloft_server.storage.catalog import batches

_BLOCK_POINTS: Final = 1 << 17
_POINTS_SAMPLED_WHOLE: Final = 1 << 20
_OTHER_SCALE: Final = 10


class _Chunk(NamedTuple):
    """What a chunk's row says of its points."""

    id: int
    writer_id: int
    point_count: int
    first_step: int
    min_step: int
    max_step: int


@dataclass
class _WriterPoints:
    """One writer's points in the series."""

    writer: Writer
    chunks: list[_Chunk] = field(default_factory=list)
    last_shown: int = GREATEST_STEP


class _Span(NamedTuple):
    """A chunk with points to show, up to the step `high`. Sorts in the order written."""

    rank: int
    chunk: _Chunk
    high: int


class RawPlace(NamedTuple):
    """A place among a series' points that stays put while the series grows."""

    writer_id: int
    points_before: int


_CHUNKS: Final = (
    sa.select(*(chunks.c[name] for name in _Chunk._fields))
    .where(chunks.c.series_id == sa.bindparam("series_id"))
    .order_by(chunks.c.id)
)
_DATA: Final = sa.select(chunks.c.id, chunks.c.checksum, chunks.c.data).where(
    chunks.c.id.in_(sa.bindparam("ids", expanding=True))
)


class Curves:
    """The series of one snapshot of the catalog."""

    def __init__(self, connection: sa.Connection, as_resumed_by: Attempt | None = None) -> None:
        self._connection = connection
        self._fork = as_resumed_by
        self._writers: dict[int, list[Writer]] = {}

    def of(self, trial_id: int, series_id: int, attempt_id: int = 0) -> "Curve":
        """Return the series as it is shown, or else all that one attempt logged in it."""
        if trial_id not in self._writers:
            line = Line(self._connection, trial_id, as_resumed_by=self._fork)
            self._writers[trial_id] = line.writers
        order = self._writers[trial_id]
        if attempt_id:
            order = [
                each._replace(last_shown=GREATEST_STEP, may_hide=False, yields=False, outdated=())
                for each in order
                if each.attempt_id == attempt_id and each.name != FORK_WRITER
            ]
        return Curve(self._connection, series_id, order)


class Curve:
    """One series. It is read a block at a time, so memory does not grow with its length."""

    def __init__(self, connection: sa.Connection, series_id: int, order: list[Writer]) -> None:
        self._connection = connection
        self.series_id = series_id
        written = defaultdict(list)
        for row in connection.execute(_CHUNKS, {"series_id": series_id}):
            written[row.writer_id].append(_Chunk(*row))
        self._order = order
        self._written = written
        self._hiders: set[int] = set()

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

    def written_at(self, writer_id: int, steps: Sequence[int]) -> Columns:
        """Return a writer's points at these steps, shown or not, in the order written."""
        parts, wanted = [], np.array(steps if writer_id in self._written else (), np.int64)
        for chunk in self._written.get(writer_id, ()):
            if ((chunk.min_step <= wanted) & (wanted <= chunk.max_step)).any():
                [points] = self._load([chunk])
                parts.append(points[np.isin(points.steps, wanted)])
        return joined(parts)

    def point_count(self, writer_id: int) -> int:
        return sum(chunk.point_count for chunk in self._written.get(writer_id, ()))

    def is_hidden_by(self, writer_id: int) -> bool:
        """Say whether that writer hides earlier points by having repeated a step."""
        return bool(self._shares) and writer_id in self._hiders

    def _spans(self, low: int, high: int) -> list[_Span]:
        spans = []
        for rank, share in enumerate(self._shares):
            for chunk in share.chunks:
                top = min(chunk.max_step, share.last_shown, high)
                if max(chunk.min_step, low) <= top:
                    spans.append(_Span(rank, chunk, top))
        return spans

    @cached_property
    def _shares(self) -> list[_WriterPoints]:
        """What is shown of each writer: the line's cuts, and then the rule for a repeated step."""
        shares: list[_WriterPoints] = []
        greatest = LEAST_STEP
        for writer in self._order:
            if writer.last_shown < LEAST_STEP or (writer.yields and shares):
                continue
            own = self._written.get(writer.id, [])
            resumed_at = [] if writer.start_step is None else [writer.start_step]
            may_repeat = own and writer.may_hide and own[0].first_step <= greatest
            if may_repeat and self._shows(shares, own[0].first_step):
                resumed_at.append(own[0].first_step)
            for earlier in shares if resumed_at else ():
                if earlier.writer.last_write_time < writer.begin_time:
                    if any(chunk.max_step >= min(resumed_at) for chunk in earlier.chunks):
                        self._hiders.add(writer.id)
                    earlier.last_shown = min(earlier.last_shown, min(resumed_at) - 1)
            if own:
                shares.append(_WriterPoints(writer, own, self._last_shown(writer, own)))
                greatest = max(greatest, *(chunk.max_step for chunk in own))
        return shares

    def _last_shown(self, writer: Writer, own: Sequence[_Chunk]) -> int:
        """Cut at the checkpoint's step or, if the series counts something else, at its time.

        A program may save by epoch and log by step, or log one tag by tokens.
        """
        other_scale = _OTHER_SCALE * (abs(writer.last_shown) + 1)
        if not writer.saved_at or all(chunk.max_step <= other_scale for chunk in own):
            return writer.last_shown
        reached = writer.last_shown
        for chunk in own:
            [points] = self._load([chunk])
            is_earlier = points.wall_times <= writer.saved_at
            reached = int(points.steps.max(where=is_earlier, initial=reached))
            if not is_earlier.all():
                break
        return reached if reached > other_scale else writer.last_shown

    def _shows(self, shares: Sequence[_WriterPoints], step: int) -> bool:
        return any(
            step in (chunk.min_step, chunk.max_step) or step in self._load([chunk])[0].steps
            for share in reversed(shares)
            if step <= share.last_shown
            for chunk in share.chunks
            if chunk.min_step <= step <= chunk.max_step
        )

    def _resolved(self, group: list[_Span], low: int) -> Columns:
        group = sorted(group)
        parts = []
        for span, part in zip(group, self._load([span.chunk for span in group]), strict=True):
            for step, wall_time in self._shares[span.rank].writer.outdated:
                part = part[(part.steps <= step) | (part.wall_times >= wall_time)]
            whole = low <= span.chunk.min_step and span.chunk.max_step <= span.high
            parts.append(part if whole else part[(low <= part.steps) & (part.steps <= span.high)])
        points = joined(parts)
        if (points.steps[:-1] < points.steps[1:]).all():
            return points
        order = np.argsort(points.steps, kind="stable")
        steps = points.steps[order]
        return points[order[np.append(steps[:-1] != steps[1:], True)]]

    def _load(self, wanted: Sequence[_Chunk]) -> list[Columns]:
        loaded = {}
        for ids in batches([chunk.id for chunk in wanted]):
            for chunk_id, expected, data in self._connection.execute(_DATA, {"ids": ids}):
                if checksum(data) != expected:
                    raise damaged(self._connection, self.series_id)
                loaded[chunk_id] = unpack(data)
        return [loaded[chunk.id] for chunk in wanted]


def describe(connection: sa.Connection, series_id: int) -> str:
    query = sa.select(series.c.tag, trials.c.name, trials.c.id).join(trials)
    if not (row := connection.execute(query.where(series.c.id == series_id)).first()):
        raise NotFound("the series has been deleted")
    tag, name, trial_id = row
    return f"series {tag.decode(errors='replace')[:200]!r} of trial {name!r} (id {trial_id})"


def damaged(connection: sa.Connection, series_id: int) -> CorruptData:
    return CorruptData(
        f"stored points of {describe(connection, series_id)} are damaged; restore a backup, or "
        "delete the trial and sync its event files again"
    )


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
