"""Reading a series: the order of its writers, the resume rule, and the last write at a step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import CorruptData
from tensorloft_server.runs import sampling
from tensorloft_server.runs.columns import Columns, checksum, joined, unpack
from tensorloft_server.runs.tables import chunks, series, trials, writers
from tensorloft_server.storage.catalog import batches

LEAST_STEP: Final = -(2**63)
GREATEST_STEP: Final = 2**63 - 1
_BLOCK_POINTS: Final = 1 << 17
_POINTS_SAMPLED_WHOLE: Final = 1 << 20


class _Writer(NamedTuple):
    """Sorts in the order of writers."""

    begin_time: float
    name: str
    generation: int
    id: int
    last_point_time: float
    start_step: int | None


class _Chunk(NamedTuple):
    id: int
    writer_id: int
    point_count: int
    first_step: int
    min_step: int
    max_step: int


@dataclass
class _Share:
    """One writer's points in the series."""

    writer: _Writer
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


_WRITERS: Final = sa.select(
    sa.func.coalesce(writers.c.begin_time, 0.0),
    writers.c.name,
    writers.c.generation,
    writers.c.id,
    sa.func.coalesce(writers.c.last_point_time, 0.0),
    writers.c.start_step,
).where(writers.c.trial_id == sa.bindparam("trial_id"))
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

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._writers: dict[int, list[_Writer]] = {}

    def of(self, trial_id: int, series_id: int) -> "Curve":
        if trial_id not in self._writers:
            rows = self._connection.execute(_WRITERS, {"trial_id": trial_id})
            self._writers[trial_id] = sorted(_Writer(*row) for row in rows)
        return Curve(self._connection, series_id, self._writers[trial_id])


class Curve:
    """One series. It is read a block at a time, so memory does not grow with its length."""

    def __init__(self, connection: sa.Connection, series_id: int, order: list[_Writer]) -> None:
        self._connection = connection
        self._series_id = series_id
        written = defaultdict(list)
        for row in connection.execute(_CHUNKS, {"series_id": series_id}):
            written[row.writer_id].append(_Chunk(*row))
        self._order = order
        self._written = written
        self._shares: list[_Share] | None = None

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

    def _spans(self, low: int, high: int) -> list[_Span]:
        if self._shares is None:
            self._shares = self._after_resumes()
        spans = []
        for rank, share in enumerate(self._shares):
            for chunk in share.chunks:
                top = min(chunk.max_step, share.last_shown, high)
                if max(chunk.min_step, low) <= top:
                    spans.append(_Span(rank, chunk, top))
        return spans

    def _after_resumes(self) -> list[_Share]:
        shares: list[_Share] = []
        greatest = LEAST_STEP
        for writer in self._order:
            own = self._written.get(writer.id, [])
            resumed_at = [] if writer.start_step is None else [writer.start_step]
            if own and own[0].first_step <= greatest and self._shows(shares, own[0].first_step):
                resumed_at.append(own[0].first_step)
            if resumed_at:
                for earlier in shares:
                    if earlier.writer.last_point_time < writer.begin_time:
                        earlier.last_shown = min(earlier.last_shown, min(resumed_at) - 1)
            if own:
                shares.append(_Share(writer, own))
                greatest = max(greatest, *(chunk.max_step for chunk in own))
        return shares

    def _shows(self, shares: Sequence[_Share], step: int) -> bool:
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
                    raise damaged(self._connection, self._series_id)
                loaded[chunk_id] = unpack(data)
        return [loaded[chunk.id] for chunk in wanted]


def describe(connection: sa.Connection, series_id: int) -> str:
    query = sa.select(series.c.tag, trials.c.name, trials.c.id).join(trials)
    tag, name, trial_id = connection.execute(query.where(series.c.id == series_id)).one()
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
