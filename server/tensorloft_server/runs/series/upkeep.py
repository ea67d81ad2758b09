"""The work that a batch leaves for later: counting its points, merging them, and fresh summaries.

It is all computed on snapshots and written in short transactions. Any of it may be cut off or run
twice at once, and readers get the same answers whether or not it has been done.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Final

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import CorruptData, NotFound, StorageFull, Unavailable
from tensorloft_server.runs.series import (
    ledgers,
    merging,
    run_hparams,
    scalar_summaries,
    tallies,
)
from tensorloft_server.runs.series.batch import SCALARS_PLUGIN
from tensorloft_server.runs.series.curves import Curves
from tensorloft_server.runs.series.ledgers import Ledger
from tensorloft_server.runs.series.point_sets import Integers
from tensorloft_server.runs.series.source import Selection, SeriesKind
from tensorloft_server.runs.series.stored import ANY_BEHIND, selected
from tensorloft_server.runs.series.tallies import Tally
from tensorloft_server.runs.series.tiles import WHOLE
from tensorloft_server.runs.tables import IS_UNCOUNTED, experiments, series, tiles, trials
from tensorloft_server.storage.catalog import Catalog

_STALE: Final = sa.select(trials.c.id).where(trials.c.summaries_stale == sa.true())
_UNCOUNTED: Final = sa.select(trials.c.id).where(IS_UNCOUNTED)
_HAS_STALE_ROWS: Final = sa.select(
    sa.exists().where(
        series.c.trial_id == sa.bindparam("trial_id"),
        series.c.kind == int(SeriesKind.SCALAR),
        series.c.shown_count.is_(None) | (series.c.revision < sa.bindparam("line_revision")),
    )
)


def tidy(catalog: Catalog, trial_id: int, is_idle: bool = False) -> None:
    """Count and merge a trial's batches after a write. The write stands even if this fails."""
    with suppress(StorageFull, Unavailable, NotFound):
        count(catalog, trial_id)
        merging.merge(catalog, trial_id, is_idle)


def count(catalog: Catalog, trial_id: int, numbers: Integers | None = None) -> None:
    """Bring the rows of these series, or of all, up to date with the trial's batches."""
    with catalog.read() as connection:
        ledger = ledgers.of(connection, trial_id)
        if not (uncounted := tallies.uncounted_tiles(connection, ledger)):
            return
        is_whole = numbers is None
        if numbers is None:
            has_points = np.full(ledger.series_count, not all(e.is_sound for e in uncounted))
            for tile in (each for each in uncounted if each.is_sound):
                has_points[tile.stretches()[0]] = True
            numbers = np.flatnonzero(has_points)
        counted = [Tally(connection, ledger, piece) for piece in tallies.pieces(numbers)]
        for tally in counted:
            tally.catch_up(uncounted)
    for tally in counted:
        if tally.is_changed:
            with catalog.write() as connection:
                _store(connection, ledger, tally)
    if is_whole:
        with catalog.write() as connection:
            _note_counted(connection, trial_id, ledger.revision)


def refresh(catalog: Catalog, scope: sa.ColumnElement[bool], tags: Collection[str] | None) -> None:
    """Make the summaries of some trials' `tags`, or of all their tags, fit to be searched.

    On a full disk nothing is written, and listings compute what they show.
    """
    with catalog.read() as connection:
        stale, uncounted = (
            connection.scalars(query.join(experiments).where(scope)).all() if has_any else []
            for query, has_any in zip(
                (_STALE, _UNCOUNTED), connection.execute(ANY_BEHIND).one(), strict=True
            )
        )
        wanted: dict[int, list[int]] = {}
        if uncounted and tags:
            selection = Selection(uncounted, SCALARS_PLUGIN, tags)
            for row in selected(connection, SeriesKind.SCALAR, selection):
                wanted.setdefault(row.trial_id, []).append(row.number)
    with suppress(StorageFull):
        for trial_id in uncounted if tags is None else wanted:
            with suppress(NotFound):
                count(catalog, trial_id, np.unique(wanted[trial_id]) if wanted else None)
        if uncounted:  # Counting may have found a step that was repeated.
            with catalog.read() as connection:
                stale = connection.scalars(_STALE.join(experiments).where(scope)).all()
        for trial_id in stale:
            # Damage is reported by whatever reads that trial, and must not stop the others.
            with suppress(CorruptData, NotFound):
                _recompute(catalog, trial_id)


def _recompute(catalog: Catalog, trial_id: int) -> None:
    """Compute a trial's stale summaries, a piece at a time, and its hyperparameters."""
    index, is_last = 0, False
    while not is_last:
        with catalog.read() as connection:
            ledger, tally = ledgers.of(connection, trial_id), None
            if not ledger.summaries_stale:
                return
            if left := tallies.pieces(np.arange(ledger.series_count))[index:]:
                tally = Tally(connection, ledger, left[0])
                tally.catch_up(tallies.uncounted_tiles(connection, ledger))
                tally.recompute(Curves(connection))
        index, is_last = index + 1, len(left) <= 1
        if is_last or (tally and tally.is_changed):
            with catalog.write() as connection:
                now = _store(connection, ledger, tally)
                if is_last:
                    run_hparams.refresh(connection, trial_id)
                    which = {"trial_id": trial_id, "line_revision": now.line_revision}
                    if not connection.scalar(_HAS_STALE_ROWS, which):
                        ledgers.update(connection, trial_id, summaries_stale=False)


def _store(connection: sa.Connection, then: Ledger, tally: Tally | None) -> Ledger:
    """Lock the trial, write what was computed when its ledger was `then`, and return it now."""
    now = ledgers.of(connection, then.id, lock=True)
    if tally and tally.store(connection, then.revision):
        scalar_summaries.mark_trial(connection, then.id)
    return now


def _note_counted(connection: sa.Connection, trial_id: int, revision: int) -> None:
    ledger = ledgers.of(connection, trial_id, lock=True)
    if ledger.counted_revision < revision:
        query = sa.select(sa.func.sum(tiles.c.point_count)).filter_by(
            trial_id=trial_id, width=WHOLE
        )
        query = query.where(tiles.c.revision.between(ledger.counted_revision + 1, revision))
        left = ledger.uncounted_points - (connection.scalar(query) or 0)
        ledgers.update(connection, trial_id, counted_revision=revision, uncounted_points=left)
