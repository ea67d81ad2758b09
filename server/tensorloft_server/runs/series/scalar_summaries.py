"""The last, least and greatest value of each scalar series, kept in its row for listings."""

import math
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft_server.runs.series import ledgers
from tensorloft_server.runs.tables import trials, writers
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
_INVALIDATE: Final = (
    trials.update()
    .where(trials.c.id == sa.bindparam("row"))
    .values(
        revision=trials.c.revision + 1, line_revision=trials.c.revision + 1, summaries_stale=True
    )
)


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


def of_row(row: AnyRow) -> ScalarSummary | None:
    """Return the summary of a row from `selected` with `COLUMNS`, or None if nothing is shown."""
    figures = [math.nan if each is None else each for each in row[-len(COLUMNS) :]]
    return ScalarSummary(row[2].decode(), *figures) if figures[0] else None  # type: ignore[arg-type]


def mark_trial(connection: sa.Connection, trial_id: int) -> None:
    """Note that some of the trial's rows are stale."""
    ledgers.update(connection, trial_id, summaries_stale=True)


def invalidate(connection: sa.Connection, trial_id: int) -> None:
    """Make every summary of the trial stale. It changes no row of a series."""
    connection.execute(_INVALIDATE, {"row": trial_id})


def follow_the_line(connection: sa.Connection, attempt: Attempt) -> None:
    """Mark what may be stale now that an attempt has a new place on the line."""
    others = (
        writers.c.trial_id == attempt.trial_id,
        writers.c.attempt_id.is_distinct_from(attempt.id),
    )
    if connection.scalar(sa.select(sa.exists().where(*others))):
        invalidate(connection, attempt.trial_id)
