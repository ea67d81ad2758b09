"""Reading a series: the points that it shows, sorted, with the last write at each step."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import CorruptData, NotFound
from tensorloft_server.runs.series import sampling
from tensorloft_server.runs.series.batch import tag_digest
from tensorloft_server.runs.series.columns import Columns, checksum, joined, unpack
from tensorloft_server.runs.series.resumes import Chunk, Share, shares_of
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import attempts, chunks, series, trials, writers
from tensorloft_server.runs.trials.lineage import (
    FORK_WRITER,
    GREATEST_STEP,
    LEAST_STEP,
    Line,
    Writer,
)
from tensorloft_server.storage.catalog import batches

REPEATABLE_PLUGINS: Final = ("images", "text")
"""A script that logs several of these at one step wants them all."""

_BLOCK_POINTS: Final = 1 << 17
_POINTS_SAMPLED_WHOLE: Final = 1 << 20
_STEPS_LOOKED_UP: Final = 32


class _Span(NamedTuple):
    """A chunk with points to show, up to the step `high`. Sorts in the order written."""

    rank: int
    chunk: Chunk
    high: int


class RawPlace(NamedTuple):
    """A place among a series' points that stays put while the series grows."""

    writer_id: int
    points_before: int


_CHUNKS: Final = (
    sa.select(*(chunks.c[name] for name in Chunk._fields))
    .where(chunks.c.series_id == sa.bindparam("series_id"))
    .order_by(chunks.c.id)
)
_DATA: Final = sa.select(chunks.c.id, chunks.c.checksum, chunks.c.data).where(
    chunks.c.id.in_(sa.bindparam("ids", expanding=True))
)


class Curves:
    """The series of one snapshot of the catalog."""

    def __init__(self, connection: sa.Connection, line: Line | None = None) -> None:
        self._connection = connection
        self._writers = {line.trial_id: line.writers} if line else {}

    def of(self, trial_id: int, series_id: int, attempt_id: int = 0, plugin: str = "") -> "Curve":
        """Return the series as it is shown, or else all that one attempt logged in it."""
        if trial_id not in self._writers:
            self._writers[trial_id] = Line(self._connection, trial_id).writers
        order = self._writers[trial_id]
        if attempt_id:
            own = (e for e in order if e.attempt_id == attempt_id and e.name != FORK_WRITER)
            order = [each.as_stored() for each in own]
        return Curve(self._connection, series_id, order, plugin in REPEATABLE_PLUGINS)


class Curve:
    """One series. It is read a block at a time, so memory does not grow with its length.

    Args:
        keeps_repeats: Show all that an attempt logged at one step, and not only its last point.
    """

    def __init__(
        self,
        connection: sa.Connection,
        series_id: int,
        order: list[Writer],
        keeps_repeats: bool = False,
    ) -> None:
        self._connection = connection
        self.series_id = series_id
        written = defaultdict(list)
        for row in connection.execute(_CHUNKS, {"series_id": series_id}):
            written[row.writer_id].append(Chunk(*row))
        self._order = order
        self._written = dict(written)
        self._keeps_repeats = keeps_repeats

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
                    parts.append(
                        load_chunks(self._connection, self.series_id, [chunk])[0][
                            wanted - before :
                        ][:most]
                    )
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
        load = partial(load_chunks, self._connection, self.series_id)
        return shares_of(self._order, self._written, load)

    def _resolved(self, group: list[_Span], low: int) -> Columns:
        group = sorted(group)
        parts = load_chunks(self._connection, self.series_id, [span.chunk for span in group])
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


def load_chunks(
    connection: sa.Connection, series_id: int, wanted: Sequence[Chunk]
) -> list[Columns]:
    loaded = {}
    for ids in batches([chunk.id for chunk in wanted]):
        for chunk_id, expected, data in connection.execute(_DATA, {"ids": ids}):
            if checksum(data) != expected:
                raise damaged(connection, series_id)
            loaded[chunk_id] = unpack(data)
    return [loaded[chunk.id] for chunk in wanted]


def written_at(
    connection: sa.Connection, series_id: int, steps: Collection[int]
) -> dict[int, Columns]:
    """Return, by writer, the points at these steps, shown or not, in the order written."""
    query, wanted = _CHUNKS, np.array(sorted(set(steps)), np.int64)
    if len(wanted) <= _STEPS_LOOKED_UP:
        holds = ((chunks.c.min_step <= e) & (chunks.c.max_step >= e) for e in wanted.tolist())
        query = query.where(sa.or_(sa.false(), *holds))
    found = [Chunk(*row) for row in connection.execute(query, {"series_id": series_id})]
    parts = defaultdict(list)
    for some in batches(
        [e for e in found if ((e.min_step <= wanted) & (wanted <= e.max_step)).any()]
    ):
        for chunk, points in zip(some, load_chunks(connection, series_id, some), strict=True):
            parts[chunk.writer_id].append(points[np.isin(points.steps, wanted)])
    return {writer_id: joined(own) for writer_id, own in parts.items()}


def point_count(connection: sa.Connection, series_id: int, writer_id: int) -> int:
    query = sa.select(sa.func.sum(chunks.c.point_count))
    return int(connection.scalar(query.filter_by(series_id=series_id, writer_id=writer_id)) or 0)


def first_steps(connection: sa.Connection, trial_id: int) -> dict[int, int]:
    """Return, by writer, the least step at which it has logged a scalar."""
    query = sa.select(chunks.c.writer_id, sa.func.min(chunks.c.min_step)).join(series)
    query = query.where(series.c.trial_id == trial_id, series.c.kind == SeriesKind.SCALAR)
    return dict(connection.execute(query.group_by(chunks.c.writer_id)).tuples().all())


def is_logged_by_training(connection: sa.Connection, trial_id: int, tags: Sequence[str]) -> bool:
    """Say whether an event file, or an attempt that trains, has points under any of these tags."""
    logged = chunks.join(series).join(writers, writers.c.id == chunks.c.writer_id)
    logged = logged.outerjoin(attempts, attempts.c.id == writers.c.attempt_id)
    query = sa.select(chunks.c.id).select_from(logged).limit(1)
    query = query.where(series.c.trial_id == trial_id, attempts.c.trains.is_not(False))
    return any(
        connection.scalar(query.where(series.c.tag_digest.in_(map(tag_digest, part))))
        for part in batches(tags)
    )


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
