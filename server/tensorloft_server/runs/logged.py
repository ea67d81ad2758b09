"""Storing a logging client's batch, and what it shows of the attempt that sent it."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import CorruptData, InvalidInput
from tensorloft._core.names import check_name
from tensorloft._values.hparams import Hparam
from tensorloft_server.runs.series import appending, run_hparams, scalar_summaries
from tensorloft_server.runs.series.batch import Batch, NewPoints
from tensorloft_server.runs.series.batch_builder import BatchBuilder
from tensorloft_server.runs.series.curves import Curve, is_logged_by_training
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import attempts as attempt_rows
from tensorloft_server.runs.tables import series, trial_saves
from tensorloft_server.runs.trials import attempts, states
from tensorloft_server.runs.trials.attempts import Attempt, Kind, Notice
from tensorloft_server.runs.trials.lineage import Line
from tensorloft_server.runs.trials.registry import Trial, TrialTrees

_DIFFERENCES_NAMED: Final = 8
_LAST_TRAINING: Final = (
    sa.select(attempt_rows.c.last_write_time)
    .where(attempt_rows.c.trial_id == sa.bindparam("trial_id"), attempt_rows.c.trains)
    .order_by(attempt_rows.c.last_write_time.desc())
    .limit(1)
)


@dataclass(frozen=True)
class LoggedBatch:
    """One batch of a logging client."""

    trial_id: int
    writer_id: str
    sequence: int
    begin_time: float
    """0 for the time of its first point."""
    points: BatchBuilder
    hparams: Mapping[str, Hparam]
    attempt_key: str = ""

    def __post_init__(self) -> None:
        check_name(self.writer_id, "writer")
        if self.sequence < 1:
            raise InvalidInput(f"sequence is {self.sequence}; count a writer's batches from 1")
        if not math.isfinite(self.begin_time):
            raise InvalidInput(f"begin_time is {self.begin_time}; give seconds since the epoch")


def append_logged(
    connection: sa.Connection,
    trees: TrialTrees | None,
    trial: Trial,
    attempt: Attempt | None,
    logged: LoggedBatch,
    new: Sequence[NewPoints],
) -> tuple[int, list[str]]:
    """Store a batch in a locked trial, and return the writer's last sequence and any warnings."""
    first_times = (float(each.points.wall_times[0]) for each in new)
    begin_time = logged.begin_time or min(filter(math.isfinite, first_times), default=time.time())
    writer = appending.take_writer(connection, trial.id, False, logged.writer_id, 0, attempt)
    if logged.sequence <= writer.position:
        return writer.position, []
    batch, warnings = Batch(new, begin_time), []
    went_back = appending.append(connection, writer, batch, attempt, position=logged.sequence)
    if attempt and new:
        if _begins_to_train(connection, trees, attempt, batch):
            own = sa.select(series.c.id).where(series.c.trial_id == trial.id)
            went_back = list(connection.scalars(own)) if attempt.kind == Kind.SILENT else []
        warnings += taken_over(connection, trial.name, attempt)
        warnings += _warn_of_hiding(connection, trial, attempt, writer.id, went_back)
    if logged.hparams:
        run_hparams.record(connection, writer, logged.hparams)
        warnings += _warn_of_other_hparams(connection, trial, attempt, logged.hparams)
    return logged.sequence, warnings


def taken_over(connection: sa.Connection, trial_name: str, attempt: Attempt) -> list[str]:
    """Tell an attempt that has just written, once, if a newer launch has its trial now."""
    if not (attempt.trains and (newer := attempts.successors(connection, attempt))):
        return []
    scalar_summaries.invalidate(connection, attempt.trial_id)
    is_live = attempt.current_state == attempts.State.RUNNING or attempt.end_time is None
    if not (is_live and attempts.is_news(connection, attempt, Notice.TAKEN_OVER)):
        return []
    origin = f"{newer[0].username}, on {newer[0].origin.host or 'another machine'}"
    return [
        f"a newer launch ({origin}) has taken over trial {trial_name!r}. What this launch logs and "
        "saves from here on is kept, but is not on the trial's curves and is not resumed from. "
        'Stop one of the two, or give each a name of its own, as resume="new" does'
    ]


def _begins_to_train(
    connection: sa.Connection, trees: TrialTrees | None, attempt: Attempt, batch: Batch
) -> bool:
    """Record the attempt's points, and say whether they are the first to show that it trains."""
    scalars = [each for each in batch.series if each.key.kind == SeriesKind.SCALAR]
    counted = batch.series if attempt.kind == Kind.CONTINUES else scalars
    step = max((int(each.points.steps.max()) for each in counted), default=None)
    had_points = attempt.last_point_time is not None
    attempts.record_points(connection, attempt, batch.last_point_time, step)
    if attempt.trains:
        return False
    if attempt.kind == Kind.SILENT:
        trains = _seems_to_train(connection, attempt, scalars)
    else:
        trains = step is not None and attempts.shows_training(attempt, step)
    if trains:
        attempts.update(connection, attempt, trains=True)
        scalar_summaries.follow_the_line(connection, attempt)
    if trees and not trains and scalars:
        steps = np.unique(np.concatenate([each.points.steps for each in scalars])).tolist()
        trees.rescore(connection, attempt.trial_id, [each.key.tag for each in scalars], steps)
    elif trees and trains and had_points:  # What it logged so far scored nobody's checkpoint.
        trees.rescore(connection, attempt.trial_id)
    states.refresh(connection, attempt)
    return trains


def _seems_to_train(connection: sa.Connection, attempt: Attempt, new: Sequence[NewPoints]) -> bool:
    """Guess whether an attempt that said nothing does more than score or annotate the trial.

    It does not if it logs only at checkpoints' steps, or only new tags once training has stopped.
    """
    if not new:
        return False
    saved = sa.select(trial_saves.c.step).where(trial_saves.c.trial_id == attempt.trial_id)
    saved_steps = np.array(connection.scalars(saved).all(), np.int64)
    if np.isin(np.concatenate([each.points.steps for each in new]), saved_steps).all():
        return False
    stopped_time = connection.scalar(_LAST_TRAINING, {"trial_id": attempt.trial_id})
    if stopped_time is None or stopped_time > attempt.begin_time:
        return True
    return is_logged_by_training(connection, attempt.trial_id, [each.key.tag for each in new])


def _warn_of_hiding(
    connection: sa.Connection, trial: Trial, attempt: Attempt, writer_id: int, series_ids: list[int]
) -> list[str]:
    """Say, once, that an attempt which said nothing hides points of an earlier one."""
    is_guessed = attempt.trains and attempt.kind == Kind.SILENT
    if not (series_ids and is_guessed) or attempt.notices & Notice.HIDES_POINTS:
        return []
    order = Line(connection, trial.id).writers
    if all(each.last_write_time >= attempt.begin_time for each in order):
        return []
    with suppress(CorruptData):  # Damage must not stop a run from logging.
        shares = (Curve(connection, each, order).share_of(writer_id) for each in series_ids)
        if hiding := [each for each in shares if each and each.hidden_count]:
            attempts.is_news(connection, attempt, Notice.HIDES_POINTS)
            if any(each.hides_all and each.hidden_count > 1 for each in hiding):
                attempts.update(connection, attempt, restarted=True)
                scalar_summaries.mark_trial(connection, trial.id)
            return [
                f"this launch repeats steps of trial {trial.name!r} without having resumed, which "
                "hides the earlier points from there on (`tensorloft scalars --raw` shows them). "
                'Call `resume` to go on from a checkpoint, or open trials with resume="new"'
            ]
    return []


def _warn_of_other_hparams(
    connection: sa.Connection, trial: Trial, attempt: Attempt | None, values: Mapping[str, Hparam]
) -> list[str]:
    if attempt is None or attempt.kind != Kind.CONTINUES or attempt.is_fork:
        return []
    every = attempts.of_trial(connection, trial.id)
    before = run_hparams.AttemptHparams(connection, trial.id, every).of_parent(attempt)
    changes = [
        f"{name[:80]} from {before[name]!r:.60} to {value!r:.60}"
        for name, value in sorted(values.items())
        if name in before and value != before[name] and repr(value) != repr(before[name])
    ]
    if not (changes and attempts.is_news(connection, attempt, Notice.OTHER_HPARAMS)):
        return []
    named = ", ".join(changes[:_DIFFERENCES_NAMED])
    return [
        f"this launch resumes trial {trial.name!r} at step {attempt.resumed_step} and changes "
        f"{named}{' and more' if changes[_DIFFERENCES_NAMED:] else ''}. The new values apply only "
        "to what it trains from that step on, and if it trains nothing the trial keeps the old "
        'ones. For a run of its own, give another name or resume="new"'
    ]
