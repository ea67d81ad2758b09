"""The logged value that was measured on each checkpoint's own weights."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import sqlalchemy as sa

from tensorloft_server.runs.series.batch import SCALARS_PLUGIN
from tensorloft_server.runs.series.curves import Curve
from tensorloft_server.runs.series.source import Selection, SeriesKind
from tensorloft_server.runs.series.stored import selected
from tensorloft_server.runs.tables import chunks, series, trial_saves
from tensorloft_server.runs.trials.attempts import Attempt
from tensorloft_server.runs.trials.lineage import FORK_WRITER, Checkpoint, Line, Writer


class _Point(NamedTuple):
    """A writer's point at a checkpoint's step."""

    writer: Writer
    wall_time: float
    value: float


def logged_scores(
    connection: sa.Connection, line: Line, checkpoints: Sequence[Checkpoint], tag: str
) -> dict[int, float]:
    """Return, by id, the value of `tag` for each checkpoint that has one. It may be NaN."""
    stepped = [each for each in checkpoints if each.step is not None]
    rows = selected(
        connection, SeriesKind.SCALAR, Selection([line.trial_id], SCALARS_PLUGIN, [tag])
    )
    if not (stepped and rows):
        return {}
    scorer = _Scorer(connection, line, Curve(connection, rows[0].id, line.writers), stepped)
    # A point scores one checkpoint: of several that a launch saved at its step, the last.
    scored = {
        id(p): (each.id, p.value) for each in line.in_order(stepped) if (p := scorer.point_of(each))
    }
    return dict(scored.values())


class _Scorer:
    """Tells, for one tag, whose point belongs to which checkpoint."""

    def __init__(
        self, connection: sa.Connection, line: Line, curve: Curve, checkpoints: Sequence[Checkpoint]
    ) -> None:
        self._connection = connection
        self._line = line
        self._curve = curve
        self._writers = [each for each in line.writers if each.name != FORK_WRITER]
        self._points: dict[int | None, list[_Point]] = defaultdict(list)
        steps = [each.step for each in checkpoints if each.step is not None]
        for writer in self._writers:
            points = curve.written_at(writer.id, steps)
            columns = points.steps.tolist(), points.wall_times.tolist(), points.values.tolist()
            for step, wall_time, value in zip(*columns, strict=True):
                self._points[step].append(_Point(writer, wall_time, value))
        self._evaluators: dict[int, bool] = {}

    def point_of(self, checkpoint: Checkpoint) -> _Point | None:
        if not (points := self._points[checkpoint.step]):
            return None
        own = self._own_writers(checkpoint)
        launch = [each for each in points if each.writer in own] or [
            each for each in points if self._is_beside(each.writer, checkpoint, own)
        ]
        if launch:  # If it passed the step twice, it had these weights around the time of the save.
            return min(reversed(launch), key=lambda each: abs(each.wall_time - checkpoint.saved_at))
        return next((each for each in reversed(points) if self._evaluates(each, checkpoint)), None)

    def _own_writers(self, checkpoint: Checkpoint) -> list[Writer]:
        if attempt := self._line.attempts.get(checkpoint.attempt_id or 0):
            own = [each for each in self._writers if each.attempt_id == attempt.id]
            if attempt.resumed_step is not None or any(e.id in self._first_steps for e in own):
                return own
        # Saved by something that logs no scalars: take the newest launch that had passed its step.
        assert checkpoint.step is not None
        passed = [
            each
            for each in self._writers
            if self._first_steps.get(each.id, checkpoint.step + 1) <= checkpoint.step
            and (not each.attempt_id or self._line.attempts[each.attempt_id].trains)
        ]
        before = [each for each in passed if each.begin_time <= self._line.made_at(checkpoint)]
        return before[-1:] or [each for each in passed[:1] if not each.attempt_id]

    def _is_beside(self, writer: Writer, checkpoint: Checkpoint, own: Sequence[Writer]) -> bool:
        """Say whether the writer is another rank, or an event file, of the checkpoint's launch."""
        saver = self._line.attempts.get(checkpoint.attempt_id or 0)
        if other := self._line.attempts.get(writer.attempt_id):
            trains_apart = saver and other.has_saved and other.resumed_step != saver.resumed_step
            if trains_apart or not other.trains:
                return False
        launch: list[Writer | Attempt] = [*own, saver] if saver else [*own]
        return any(
            writer.begin_time < each.last_write_time and each.begin_time < writer.last_write_time
            for each in launch
        )

    def _evaluates(self, point: _Point, checkpoint: Checkpoint) -> bool:
        attempt = self._line.attempts.get(point.writer.attempt_id)
        if attempt and attempt.resumed_step == checkpoint.step:
            return self._line.resumed_from(attempt, checkpoint)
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
        if writer.id not in self._evaluators:
            written = self._curve.written_at(writer.id, list(self._saves))
            points = zip(written.steps.tolist(), written.wall_times.tolist(), strict=True)
            after_saves = sum(self._saves[step][0][0] <= wall_time for step, wall_time in points)
            self._evaluators[writer.id] = after_saves == self._curve.point_count(writer.id)
        return self._evaluators[writer.id]

    @cached_property
    def _first_steps(self) -> dict[int, int]:
        query = (
            sa.select(chunks.c.writer_id, sa.func.min(chunks.c.min_step))
            .join(series)
            .where(series.c.trial_id == self._line.trial_id, series.c.kind == SeriesKind.SCALAR)
        )
        return dict(self._connection.execute(query.group_by(chunks.c.writer_id)).tuples().all())

    @cached_property
    def _saves(self) -> dict[int, list[tuple[float, int]]]:
        """By step, the time and version id of each save, deleted ones too, oldest first."""
        query = sa.select(trial_saves).where(trial_saves.c.trial_id == self._line.trial_id)
        found: dict[int, list[tuple[float, int]]] = {}
        for row in self._connection.execute(query.order_by(trial_saves.c.save_time)):
            found.setdefault(row.step, []).append((row.save_time, row.version_id))
        return found
