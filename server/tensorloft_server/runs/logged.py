"""Storing a logging client's batch, and what it shows of the attempt that sent it."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import CorruptData, InvalidInput
from tensorloft._core.names import check_name
from tensorloft._values.hparams import Hparam
from tensorloft_server.runs.series import appending, ledgers, run_hparams, scalar_summaries
from tensorloft_server.runs.series.batch import Batch
from tensorloft_server.runs.series.curves import Curves
from tensorloft_server.runs.series.point_sets import Integers
from tensorloft_server.runs.series.stored_points import has_points
from tensorloft_server.runs.tables import attempts as attempt_rows
from tensorloft_server.runs.tables import series, trial_saves, writers
from tensorloft_server.runs.trials import attempts, states
from tensorloft_server.runs.trials.annotations import Annotation, annotate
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
    points: Batch
    hparams: Mapping[str, Hparam]
    attempt_key: str = ""
    annotations: Sequence[Annotation] = ()
    cursor: bytes | None = None

    def __post_init__(self) -> None:
        check_name(self.writer_id, "writer")
        if self.sequence < 1:
            raise InvalidInput(f"sequence is {self.sequence}; count a writer's batches from 1")
        if not math.isfinite(self.begin_time):
            raise InvalidInput(f"begin_time is {self.begin_time}; pass seconds since the epoch")


class Logged(NamedTuple):
    """What came of a batch."""

    sequence: int
    """The writer's last that is stored."""
    warnings: list[str]
    needs_tidying: bool = False


def append_logged(
    connection: sa.Connection,
    trees: TrialTrees | None,
    trial: Trial,
    attempt: Attempt | None,
    logged: LoggedBatch,
    batch: Batch,
) -> Logged:
    """Store `batch`, which is the logged points made ready, in a locked trial."""
    writer = appending.take_writer(connection, trial.id, False, logged.writer_id, 0, attempt)
    if logged.sequence <= writer.position:
        return Logged(writer.position, [])
    batch, warnings = replace(batch, begin_time=logged.begin_time or _first_time(batch)), []
    progress = {"position": logged.sequence, "tail": logged.cursor or b""}
    appended = appending.append(connection, writer, batch, attempt, **progress)
    for annotation in logged.annotations:
        annotate(connection, trial.id, annotation)
    if attempt and len(batch.points):
        went_back = appended.went_back
        if _begins_to_train(connection, trees, attempt, batch, appended.numbers):
            count = ledgers.of(connection, trial.id).series_count
            went_back = np.arange(count) if count <= ledgers.NARROW else appended.numbers
        warnings += taken_over(connection, trial.name, attempt)
        warnings += _warn_of_hiding(connection, trial, attempt, writer.id, went_back)
    if logged.hparams:
        run_hparams.record(connection, writer, logged.hparams)
        warnings += _warn_of_other_hparams(connection, trial, attempt, logged.hparams)
    return Logged(logged.sequence, warnings, appended.needs_tidying)


def _first_time(batch: Batch) -> float:
    times = batch.points.points.wall_times[batch.points.starts]
    times = times[np.isfinite(times)]
    return float(times.min()) if len(times) else time.time()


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
        'Stop one of the two launches, or use a different trial name for each, as resume="new" does'
    ]


def _begins_to_train(
    connection: sa.Connection,
    trees: TrialTrees | None,
    attempt: Attempt,
    batch: Batch,
    numbers: Integers,
) -> bool:
    """Record the attempt's points, and say whether they are the first to show that it trains."""
    scalars = batch.scalars
    counted = batch.points if attempt.kind == Kind.CONTINUES else scalars
    step = int(counted.points.steps.max()) if len(counted) else None
    had_points = attempt.last_point_time is not None
    was_where_it_resumed = attempt.is_where_it_resumed
    attempts.record_points(connection, attempt, batch.last_point_time, step)
    if attempt.trains:
        if was_where_it_resumed != attempt.is_where_it_resumed:
            scalar_summaries.follow_the_line(connection, attempt)
        return False
    if attempt.kind == Kind.SILENT:
        trains = _seems_to_train(
            connection, attempt, numbers[scalars.numbers], scalars.points.steps
        )
    else:
        trains = step is not None and attempts.shows_training(attempt, step)
    if trains:
        attempts.update(connection, attempt, trains=True)
        scalar_summaries.follow_the_line(connection, attempt)
    if trees and not trains and len(scalars):
        tags = list(dict.fromkeys(batch.names.keys[slot][0] for slot in scalars.numbers.tolist()))
        trees.rescore(connection, attempt.trial_id, tags, np.unique(scalars.points.steps).tolist())
    elif trees and trains and had_points:  # What it logged so far scored nobody's checkpoint.
        trees.rescore(connection, attempt.trial_id)
    states.refresh(connection, attempt)
    return trains


def _seems_to_train(
    connection: sa.Connection, attempt: Attempt, numbers: Integers, steps: Integers
) -> bool:
    """Guess whether an attempt that said nothing does more than score or annotate the trial.

    It does not if it logs only at checkpoints' steps, or only new tags once training has stopped.
    """
    if not len(numbers):
        return False
    saved = sa.select(trial_saves.c.step).where(trial_saves.c.trial_id == attempt.trial_id)
    saved_steps = np.array(connection.scalars(saved).all(), np.int64)
    if np.isin(steps, saved_steps).all():
        return False
    stopped_time = connection.scalar(_LAST_TRAINING, {"trial_id": attempt.trial_id})
    if stopped_time is None or stopped_time > attempt.begin_time:
        return True
    joined = writers.outerjoin(attempt_rows, attempt_rows.c.id == writers.c.attempt_id)
    trainers = sa.select(writers.c.id).select_from(joined)
    trainers = trainers.where(
        writers.c.trial_id == attempt.trial_id, attempt_rows.c.trains.is_not(False)
    )
    return has_points(connection, attempt.trial_id, connection.scalars(trainers).all(), numbers)


def _warn_of_hiding(
    connection: sa.Connection, trial: Trial, attempt: Attempt, writer_id: int, numbers: Integers
) -> list[str]:
    """Say, once, that an attempt which said nothing hides points of an earlier one."""
    is_guessed = attempt.trains and attempt.kind == Kind.SILENT
    if not (len(numbers) and is_guessed) or attempt.notices & Notice.HIDES_POINTS:
        return []
    line = Line(connection, trial.id)
    if all(each.last_write_time >= attempt.begin_time for each in line.writers):
        return []
    query = sa.select(*series.c["id", "trial_id", "number"]).filter_by(trial_id=trial.id)
    query = query.where(series.c.number.in_(appending.sample_of(numbers).tolist()))
    rows, curves = (
        connection.execute(query.order_by(series.c.number)).all(),
        Curves(connection, line),
    )
    with suppress(CorruptData):  # Damage must not stop a run from logging.
        shares = (curves.of(each).share_of(writer_id) for each in rows)
        if hiding := [each for each in shares if each and each.hidden_count]:
            attempts.is_news(connection, attempt, Notice.HIDES_POINTS)
            if any(each.hides_all and each.hidden_count > 1 for each in hiding):
                attempts.update(connection, attempt, restarted=True)
                scalar_summaries.mark_trial(connection, trial.id)
            return [
                f"this launch repeats steps of trial {trial.name!r} without having resumed, which "
                "hides the earlier points from there on (`tensorloft scalars --raw` shows them). "
                'Call `resume` to continue from a checkpoint, or open trials with resume="new"'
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
        f"{named}{' and more' if changes[_DIFFERENCES_NAMED:] else ''}. The trial shows the new "
        "values only if this launch trains further. An optimizer that is loaded from the "
        "checkpoint keeps the checkpoint's learning rate. To start a separate run, pass another "
        'name or resume="new"'
    ]
