"""The last, least and greatest value of each scalar series, kept in its row for listings.

Points that extend a curve update the row as they are stored. What can change a curve further back,
such as a resume or a repeated step, marks the row stale, and `refresh` reads that curve once.
"""

import math
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import sqlalchemy as sa

from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.curves import Curve, Curves
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import series, trials, writers
from tensorloft_server.runs.trials.attempts import Attempt
from tensorloft_server.storage.catalog import AnyRow

COLUMNS: Final = (
    "shown_count",
    "last",
    "last_step",
    "least",
    "least_step",
    "greatest",
    "greatest_step",
)
STALE: Final[dict[str, Any]] = dict.fromkeys(COLUMNS)
EMPTY: Final[dict[str, Any]] = {**STALE, "shown_count": 0}


@dataclass(frozen=True)
class ScalarSummary:
    """One curve as it is shown. `least` and `greatest` skip NaN, unless there is nothing else."""

    tag: str
    count: int
    last: float
    last_step: int
    least: float
    least_step: int
    greatest: float
    greatest_step: int


def extended(stored: dict[str, Any], points: Columns) -> dict[str, Any]:
    """Return the `COLUMNS` once `points` are added, or `STALE` unless they extend the curve."""
    count, steps, values = stored["shown_count"], points.steps, points.values
    if count is None or (count and steps[0] <= stored["last_step"]):
        return STALE
    if len(steps) > 1 and not (steps[:-1] < steps[1:]).all():
        return STALE
    grown = {**stored, "shown_count": count + len(steps)}
    grown.update(last=_stored(values[-1]), last_step=int(steps[-1]))
    for name, sign, at in ("least", 1, values.argmin()), ("greatest", -1, values.argmax()):
        if math.isnan(values[at]):
            at = (sign * values == np.fmin.reduce(sign * values)).argmax()
        value, old = _stored(values[at]), stored[name]
        if not count or (value is not None and (old is None or sign * value < sign * old)):
            grown.update({name: value, f"{name}_step": int(steps[at])})
    return grown


def of_curve(curve: Curve) -> dict[str, Any]:
    stored = EMPTY
    for block in curve.blocks():
        stored = extended(stored, block)
    return stored


def of_row(curves: Curves, row: AnyRow) -> ScalarSummary | None:
    """Return the summary of a row from `selected` with `COLUMNS`, or None if nothing is shown."""
    values = row[3:]
    if values[0] is None:
        fresh = of_curve(curves.of(row.trial_id, row.id))
        values = tuple(fresh[name] for name in COLUMNS)
    figures: list[Any] = [math.nan if each is None else each for each in values]
    return ScalarSummary(row[2].decode(), *figures) if values[0] else None


def mark_trial(connection: sa.Connection, trial_id: int) -> None:
    """Note that some of the trial's rows are stale."""
    connection.execute(trials.update().where(trials.c.id == trial_id).values(summaries_stale=True))


def invalidate(connection: sa.Connection, trial_id: int) -> None:
    """Mark every row of the trial stale."""
    fresh = series.c.trial_id == trial_id, series.c.shown_count.is_not(None)
    connection.execute(series.update().where(*fresh).values(shown_count=None))
    mark_trial(connection, trial_id)


def follow_the_line(connection: sa.Connection, attempt: Attempt) -> None:
    """Mark what may be stale now that an attempt has a new place on the line."""
    others = (
        writers.c.trial_id == attempt.trial_id,
        writers.c.attempt_id.is_distinct_from(attempt.id),
    )
    if connection.scalar(sa.select(sa.exists().where(*others))):
        invalidate(connection, attempt.trial_id)


def refresh(connection: sa.Connection, trial_id: int) -> None:
    """Compute the stale rows of a trial, which the caller has locked."""
    stale = sa.select(series.c.id).filter_by(
        trial_id=trial_id, kind=SeriesKind.SCALAR, shown_count=None
    )
    curves = Curves(connection)
    for series_id in connection.scalars(stale).all():
        fresh = of_curve(curves.of(trial_id, series_id))
        connection.execute(series.update().where(series.c.id == series_id).values(fresh))
    connection.execute(trials.update().where(trials.c.id == trial_id).values(summaries_stale=False))


def _stored(value: float) -> float | None:
    """SQLite has no NaN, and PostgreSQL sorts it above every number, so it is kept as NULL."""
    return None if math.isnan(value) else float(value)
