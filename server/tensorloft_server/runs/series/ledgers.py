"""A trial's ledger: how far the rows of its series have followed its points.

A trial's revision rises with each batch, and each time that its line changes. A series' row counts
the points up to its own revision. A narrow batch is counted as it is stored, and a wide one later.
"""

from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft_server.runs.tables import trials

NARROW: Final = 256
"""The most series for which a transaction does work on each."""


class Ledger(NamedTuple):
    """Columns of `trials`, which says what they mean."""

    id: int
    series_count: int
    revision: int
    counted_revision: int
    line_revision: int
    uncounted_points: int
    summaries_stale: bool


LEDGERS: Final = sa.select(*trials.c[Ledger._fields])
_OF_TRIAL: Final = LEDGERS.where(trials.c.id == sa.bindparam("row"))
_LOCKED: Final = _OF_TRIAL.with_for_update(key_share=True)
_UPDATE: Final = trials.update().where(trials.c.id == sa.bindparam("row"))


def of(connection: sa.Connection, trial_id: int, lock: bool = False) -> Ledger:
    """Return a trial's ledger. `lock` locks the trial until the transaction ends."""
    if row := connection.execute(_LOCKED if lock else _OF_TRIAL, {"row": trial_id}).first():
        return Ledger(*row)
    raise NotFound(f"trial {trial_id} was deleted; open the trial again to start from scratch")


def update(connection: sa.Connection, trial_id: int, **values: int) -> None:
    connection.execute(_UPDATE, {"row": trial_id, **values})
