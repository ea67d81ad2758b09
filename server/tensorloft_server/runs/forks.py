"""Copying the start of a trial into its fork, so that the fork outlives it."""

import sqlalchemy as sa

from tensorloft_server.runs.series import appending, run_hparams, scalar_summaries
from tensorloft_server.runs.series.batch import Batch, NewPoints, SeriesKey
from tensorloft_server.runs.series.curves import Curves
from tensorloft_server.runs.series.items import item_batches
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.runs.tables import series, trials
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.attempts import Attempt
from tensorloft_server.runs.trials.lineage import FORK_WRITER, Line


def copy_parent(connection: sa.Connection, fork: Attempt, parent_id: int) -> None:
    """Copy the parent's hyperparameters, and the points that led to the fork's checkpoint."""
    assert fork.resumed_step is not None
    ours = trials.update().where(trials.c.id == fork.trial_id)
    connection.execute(ours.values(forked_from=fork.resumed_ref))
    earlier = [each for each in attempts.of_trial(connection, fork.trial_id) if each.id != fork.id]
    if any(each.is_fork and _is_same_start(each, fork) for each in earlier):
        return  # Another rank, or an earlier launch, has made the copy.
    writer = appending.take_writer(connection, fork.trial_id, False, FORK_WRITER, attempt=fork)

    def append(*new: NewPoints) -> None:
        appending.append(connection, writer, Batch(new, fork.begin_time), fork)

    line = Line(connection, parent_id, as_resumed_by=fork)
    curves = Curves(connection, line)
    query = sa.select(series).where(series.c.trial_id == parent_id, series.c.plugin != "hparams")
    for row in connection.execute(query.order_by(series.c.id)).all():
        key = SeriesKey(row.tag.decode(), SeriesKind(row.kind), row.plugin)
        for block in curves.of(parent_id, row.id, plugin=row.plugin).blocks():
            if key.kind == SeriesKind.SCALAR:
                append(NewPoints(key, row.summary_metadata, block))
                continue
            for points, values in item_batches(connection, row.id, block):
                append(NewPoints(key, row.summary_metadata, points, values))
    if inherited := run_hparams.shown(connection, parent_id, line):
        run_hparams.record(connection, writer, inherited)
    scalar_summaries.invalidate(connection, fork.trial_id)


def _is_same_start(one: Attempt, other: Attempt) -> bool:
    if one.resumed_version_id and other.resumed_version_id:
        return one.resumed_version_id == other.resumed_version_id
    return one.resumed_ref == other.resumed_ref
