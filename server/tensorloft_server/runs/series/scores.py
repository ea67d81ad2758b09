"""The logged value that was measured on each checkpoint's own weights."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import sqlalchemy as sa

from tensorloft_server.runs.series.batch import SCALARS_PLUGIN
from tensorloft_server.runs.series.source import Selection, SeriesKind
from tensorloft_server.runs.series.stored import selected
from tensorloft_server.runs.series.stored_points import AtSteps, Series, point_count
from tensorloft_server.runs.tables import trial_saves, writers
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.ancestry import Checkpoint
from tensorloft_server.runs.trials.attempts import Attempt, Kind
from tensorloft_server.runs.trials.lineage import FORK_WRITER, WRITERS, Writer
from tensorloft_server.storage.catalog import batches


class _Point(NamedTuple):
    """A point at a checkpoint's step, and who logged it."""

    writer: Writer
    attempt: Attempt | None
    wall_time: float
    value: float


def logged_scores(
    connection: sa.Connection, trial_id: int, checkpoints: Sequence[Checkpoint], tag: str
) -> dict[int, float]:
    """Return, by id, the value of `tag` for each checkpoint that has one. It may be NaN."""
    return scores_by_tag(connection, trial_id, checkpoints, [tag])[tag]


def scores_by_tag(
    connection: sa.Connection, trial_id: int, checkpoints: Sequence[Checkpoint], tags: Sequence[str]
) -> dict[str, dict[int, float]]:
    """Return what `logged_scores` does for each tag."""
    found: dict[str, dict[int, float]] = {tag: {} for tag in tags}
    stepped = [each for each in checkpoints if each.step is not None]
    if not stepped:
        return found
    scorer = _Scorer(connection, trial_id, stepped)
    # A point scores one checkpoint: of several that a launch saved at its step, the last.
    in_order = sorted(stepped, key=lambda each: (each.saved_at, each.id))
    for row in selected(connection, SeriesKind.SCALAR, Selection([trial_id], SCALARS_PLUGIN, tags)):
        scorer.read(row)
        scored = {id(p): (each.id, p.value) for each in in_order if (p := scorer.point_of(each))}
        found[row.tag.decode()] = dict(scored.values())
    return found


class _Scorer:
    """Tells, a series at a time, whose point is which checkpoint's. It reads only those steps."""

    def __init__(
        self, connection: sa.Connection, trial_id: int, checkpoints: Sequence[Checkpoint]
    ) -> None:
        self._connection = connection
        self._trial_id = trial_id
        self._at_steps = AtSteps(connection, [each.step or 0 for each in checkpoints])
        self._saver_ids = [each.attempt_id or 0 for each in checkpoints]
        self._attempts: dict[int, Attempt] = {}
        self._in_order: dict[frozenset[int], list[Writer]] = {}

    def read(self, series: Series) -> None:
        """Make this the series that `point_of` answers for."""
        self._series, found = series, self._at_steps.of(series)
        self._after_saves: dict[int, int] | None = None
        self._points: dict[int | None, list[_Point]] = defaultdict(list)
        if (ids := frozenset(found)) not in self._in_order:
            self._in_order[ids] = self._writers(list(ids), self._saver_ids)
        for writer in self._in_order[ids]:
            own, attempt = found[writer.id], self._attempts.get(writer.attempt_id)
            columns = own.steps.tolist(), own.wall_times.tolist(), own.values.tolist()
            for step, wall_time, value in zip(*columns, strict=True):
                self._points[step].append(_Point(writer, attempt, wall_time, value))

    def point_of(self, checkpoint: Checkpoint) -> _Point | None:
        points = self._points[checkpoint.step]
        saver = self._attempts.get(checkpoint.attempt_id or 0)
        launch = [each for each in points if saver and each.attempt is saver]
        if points and not launch:
            trainers = [each for each in points if not each.attempt or each.attempt.trains]
            launch = [each for each in trainers if saver and _is_beside(each, saver)]
            if not (launch or (saver and (saver.is_declared or saver.last_point_time))):
                launch = self._of_last_launch(trainers, checkpoint)
        if launch:  # If it passed the step twice, it had these weights around the time of the save.
            return min(reversed(launch), key=lambda each: abs(each.wall_time - checkpoint.saved_at))
        return next((each for each in reversed(points) if self._evaluates(each, checkpoint)), None)

    def _of_last_launch(self, points: Sequence[_Point], checkpoint: Checkpoint) -> list[_Point]:
        """Whoever saved it logs nothing, so take the newest launch that had passed its step."""
        passed = [each for each, step in self._trainers if step <= (checkpoint.step or 0)]
        before = [each for each in passed if each.begin_time <= checkpoint.saved_at]
        own = before[-1:] or [each for each in passed[:1] if not each.attempt_id]
        return [each for each in points if each.writer in own] or [
            each for each in points if any(_overlap(each.writer, other) for other in own)
        ]

    def _evaluates(self, point: _Point, checkpoint: Checkpoint) -> bool:
        attempt = point.attempt
        if attempt and attempt.resumed_step == checkpoint.step:
            return attempt.resumed_version_id == checkpoint.id
        if attempt and attempt.kind == Kind.MEASURES and attempt.resumed_ref:
            return False  # It has said which weights it measures.
        if attempt.trains if attempt else not self._is_evaluator(point.writer):
            return False
        # It scored the save of that step that was the newest when it logged.
        saves = self._saves.get(checkpoint.step or 0, [])
        earlier = [version_id for save_time, version_id in saves if save_time <= point.wall_time]
        return checkpoint.id in (earlier[-1:] or [version_id for _, version_id in saves[:1]])

    def _is_evaluator(self, writer: Writer) -> bool:
        """Say whether a writer without an attempt has this tag only at steps that were saved.

        A launch logs a step before or as it saves it, and an evaluator after.
        """
        if self._after_saves is None:
            self._after_saves = self._counts_after_saves()
        return self._after_saves[writer.id] == point_count(
            self._connection, self._series, writer.id
        )

    def _writers(self, ids: Sequence[int], attempt_ids: Sequence[int] = ()) -> list[Writer]:
        """Return writers in their order, and load their attempts and those others."""
        query = WRITERS.where(writers.c.name != FORK_WRITER)
        found = [
            Writer(*row)
            for part in batches(ids)
            for row in self._connection.execute(query.where(writers.c.id.in_(part)))
        ]
        wanted = {*attempt_ids, *(each.attempt_id for each in found)} - self._attempts.keys()
        for part in batches(list(wanted)):
            self._attempts |= attempts.by_id(self._connection, part)
        return sorted(
            each._replace(begin_time=own.begin_time, last_write_time=own.last_write_time)
            if (own := self._attempts.get(each.attempt_id))
            else each
            for each in found
        )

    @cached_property
    def _trainers(self) -> list[tuple[Writer, int]]:
        """The writers that are no evaluators, each with the least step that it has logged."""
        query = sa.select(writers.c.id, writers.c.least_step).filter_by(trial_id=self._trial_id)
        rows = self._connection.execute(query.where(writers.c.least_step.is_not(None)))
        steps = dict(rows.all())
        return [
            (each, steps[each.id])
            for each in self._writers(list(steps))
            if not each.attempt_id or self._attempts[each.attempt_id].trains
        ]

    def _counts_after_saves(self) -> dict[int, int]:
        counts: dict[int, int] = defaultdict(int)
        for writer_id, own in AtSteps(self._connection, self._saves).of(self._series).items():
            for step, wall_time in zip(own.steps.tolist(), own.wall_times.tolist(), strict=True):
                counts[writer_id] += self._saves[step][0][0] <= wall_time
        return counts

    @cached_property
    def _saves(self) -> dict[int, list[tuple[float, int]]]:
        """By step, the time and version id of each save, deleted ones too, oldest first."""
        query = sa.select(trial_saves).where(trial_saves.c.trial_id == self._trial_id)
        found: dict[int, list[tuple[float, int]]] = {}
        for row in self._connection.execute(query.order_by(trial_saves.c.save_time)):
            found.setdefault(row.step, []).append((row.save_time, row.version_id))
        return found


def _is_beside(point: _Point, saver: Attempt) -> bool:
    """Say whether the point is of another rank, or of an event file, of the saver's launch."""
    return point.attempt.is_beside(saver) if point.attempt else _overlap(point.writer, saver)


def _overlap(one: Writer, other: Writer | Attempt) -> bool:
    return one.begin_time < other.last_write_time and other.begin_time < one.last_write_time
