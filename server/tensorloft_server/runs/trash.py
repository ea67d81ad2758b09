"""Experiments and trials in the trash: finding them, restoring them, and removing them for good."""

import threading
from collections.abc import Collection
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import AlreadyExists, Conflict, NotFound
from tensorloft._core.names import check_name
from tensorloft_server.runs.embeddings import embedding_parts, embeddings
from tensorloft_server.runs.record_tables import attempt_output, attempt_samples
from tensorloft_server.runs.tables import (
    attempts,
    chunks,
    experiments,
    items,
    series,
    tiles,
    trials,
)
from tensorloft_server.runs.trials.registry import TrialRegistry
from tensorloft_server.storage.catalog import AnyRow, Catalog, batches

_ROWS_AT_ONCE: Final = 200
_TILES_AT_ONCE: Final = 50
_SAMPLES_AT_ONCE: Final = 2000
_TRIALS_AT_ONCE: Final = 20

EXPERIMENTS: Final = sa.select(
    experiments.c.id,
    experiments.c.former_workspace_id.label("workspace_id"),
    *experiments.c["name", "deleted_us", "deleted_by"],
).where(experiments.c.former_workspace_id.is_not(None))
"""Those that can be restored."""
_HOME: Final = sa.func.coalesce(experiments.c.workspace_id, experiments.c.former_workspace_id)
_TRIAL_NAME: Final = experiments.c.name.concat("/").concat(trials.c.name)
TRIALS: Final = (
    sa.select(
        trials.c.id,
        _HOME.label("workspace_id"),
        _TRIAL_NAME.label("name"),
        *trials.c["deleted_us", "deleted_by"],
    )
    .join_from(trials, experiments, experiments.c.id == trials.c.former_experiment_id)
    .where(trials.c.former_experiment_id.is_not(None))
)
"""Those that were deleted on their own, and can be restored."""
ANY_TRIALS: Final = sa.select(trials.c.id, _HOME.label("workspace_id")).join_from(
    trials,
    experiments,
    experiments.c.id == sa.func.coalesce(trials.c.experiment_id, trials.c.former_experiment_id),
)
"""Every trial with its workspace, in the trash or not."""
_GIVEN_UP_EXPERIMENTS: Final = (
    sa.select(experiments.c.id)
    .where(experiments.c.deleted_us.is_not(None), experiments.c.former_workspace_id.is_(None))
    .correlate(None)
)
GIVEN_UP: Final = (
    sa.select(trials.c.id)
    .where(trials.c.deleted_us.is_not(None), trials.c.former_experiment_id.is_(None))
    .where(trials.c.experiment_id.is_(None) | trials.c.experiment_id.in_(_GIVEN_UP_EXPERIMENTS))
    .correlate(None)
)
"""The trials whose removal has begun, so that some of their rows may be gone."""


def restore_experiment(
    connection: sa.Connection, registry: TrialRegistry, experiment_id: int, name: str
) -> list[int]:
    """Put an experiment back with the trials that it had, under `name` if that is not empty.

    Moving a trial's tree out of another's way is slow. If many need that, most stay in the trash
    as entries of their own, and their ids are returned for `restore_trial`.
    """
    row = _locked(connection, experiments, experiment_id, experiments.c.former_workspace_id)
    home = {"workspace_id": row.former_workspace_id, "former_workspace_id": None}
    _put_back(connection, experiments, row, name, "experiment", home)
    its_own = trials.c.experiment_id == experiment_id
    connection.execute(trials.update().where(its_own).values(deleted_us=None))
    left = registry.return_trees(connection, its_own)
    place = {"experiment_id": None, "former_experiment_id": experiment_id}
    mark = {"deleted_us": row.deleted_us, "deleted_by": row.deleted_by}
    for ids in batches(left):
        connection.execute(trials.update().where(trials.c.id.in_(ids)).values(**place, **mark))
        if registry.trees:
            registry.trees.release_versions(connection, trials.c.id.in_(ids))
    return left


def restore_trial(
    connection: sa.Connection, registry: TrialRegistry, trial_id: int, name: str
) -> None:
    """Put a trial back in its experiment, under `name` if that is not empty."""
    parent_id = sa.select(trials.c.former_experiment_id).filter_by(id=trial_id).scalar_subquery()
    query = sa.select(experiments).where(experiments.c.id == parent_id)
    parent = connection.execute(query.with_for_update(read=True)).first()
    if parent and parent.deleted_us is not None:
        raise Conflict(
            f"the trial's experiment {parent.name!r} is in the trash too; restore the experiment "
            f"first, with `tensorloft trash restore experiment:{parent.id}`"
        )
    row = _locked(connection, trials, trial_id, trials.c.former_experiment_id)
    home = {"experiment_id": row.former_experiment_id, "former_experiment_id": None}
    _put_back(connection, trials, row, name, "trial", home)
    registry.return_trees(connection, trials.c.id == trial_id)


def refuse_part_of_experiment(
    connection: sa.Connection, workspace_id: int, names: Collection[str], since_us: int
) -> None:
    """Raise `Conflict` if a trial so named went to the trash with its experiment, then or later."""
    query = EXPERIMENTS.join(trials, trials.c.experiment_id == experiments.c.id).where(
        experiments.c.former_workspace_id == workspace_id,
        experiments.c.deleted_us >= since_us,
        _TRIAL_NAME.in_(names),
    )
    if row := connection.execute(query.order_by(experiments.c.deleted_us.desc()).limit(1)).first():
        raise Conflict(
            f"the trial was deleted with its experiment {row.name!r}; restore the experiment with "
            f"`tensorloft trash restore experiment:{row.id}`"
        )


def give_up(connection: sa.Connection, until_us: int, workspace_id: int | None) -> None:
    """End the chance to restore what was deleted until then, in one workspace or in all.

    `remove_given_up` does the rest.
    """
    ours = sa.true() if workspace_id is None else _HOME.in_([workspace_id])
    is_old = ours & (experiments.c.deleted_us <= until_us)
    parents = sa.select(experiments.c.id).where(ours).correlate(None)
    parent_id = trials.c.former_experiment_id
    is_due = sa.or_(trials.c.deleted_us <= until_us, parent_id.in_(parents.where(is_old)))
    due = trials.update().where(parent_id.is_not(None), parent_id.in_(parents), is_due)
    connection.execute(due.values(former_experiment_id=None))
    connection.execute(experiments.update().where(is_old).values(former_workspace_id=None))


def remove_given_up(catalog: Catalog, stopping: threading.Event) -> None:
    """Delete the rows in short transactions, which let other writers in and need little room."""
    with catalog.read() as connection:
        trial_ids = connection.scalars(GIVEN_UP).all()
        experiment_ids = connection.scalars(_GIVEN_UP_EXPERIMENTS).all()

    def delete(table: sa.Table, which: sa.ColumnElement[bool], most: int = _ROWS_AT_ONCE) -> None:
        some = sa.select(*table.primary_key).where(which).limit(most).correlate(None)
        count = most
        while count == most and not stopping.is_set():
            with catalog.write() as connection:
                gone = table.delete().where(sa.tuple_(*table.primary_key).in_(some))
                count = connection.execute(gone).rowcount

    for start in range(0, len(trial_ids), _TRIALS_AT_ONCE):
        ids = trial_ids[start : start + _TRIALS_AT_ONCE]
        their_series = sa.select(series.c.id).where(series.c.trial_id.in_(ids))
        their_embeddings = sa.select(embeddings.c.id).where(embeddings.c.trial_id.in_(ids))
        their_attempts = sa.select(attempts.c.id).where(attempts.c.trial_id.in_(ids))
        delete(attempt_output, attempt_output.c.attempt_id.in_(their_attempts))
        delete(attempt_samples, attempt_samples.c.attempt_id.in_(their_attempts), _SAMPLES_AT_ONCE)
        delete(tiles, tiles.c.trial_id.in_(ids), _TILES_AT_ONCE)
        delete(chunks, chunks.c.series_id.in_(their_series))
        delete(items, items.c.series_id.in_(their_series))
        delete(embedding_parts, embedding_parts.c.embedding_id.in_(their_embeddings))
        delete(series, series.c.trial_id.in_(ids))
        delete(trials, trials.c.id.in_(ids))
    for experiment_id in experiment_ids:
        delete(experiments, experiments.c.id == experiment_id)


def _locked(
    connection: sa.Connection, table: sa.Table, row_id: int, former: sa.Column[int]
) -> AnyRow:
    query = sa.select(table).where(table.c.id == row_id, former.is_not(None))
    if row := connection.execute(query.with_for_update()).first():
        return row
    raise NotFound("the entry is no longer in the trash; see `tensorloft trash list`")


def _put_back(
    connection: sa.Connection,
    table: sa.Table,
    row: AnyRow,
    name: str,
    noun: str,
    home: dict[str, int | None],
) -> None:
    name = check_name(name, noun) if name else row.name
    update = table.update().where(table.c.id == row.id)
    try:
        connection.execute(update.values(name=name, deleted_us=None, deleted_by=None, **home))
    except sa.exc.IntegrityError:
        raise AlreadyExists(
            f"another {noun} is now named {name!r}; rename that {noun}, or restore the deleted "
            f"{noun} under a new name with --as"
        ) from None
