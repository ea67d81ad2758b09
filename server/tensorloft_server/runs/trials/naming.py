"""Names that nobody chose: the next free one, or the one that belongs to a folder."""

import itertools
from typing import Any

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import NAME_BYTES
from tensorloft_server.runs.tables import experiments, renames, trials

_FOLDER_BYTES = 8192


def first_free(
    connection: sa.Connection, table: sa.Table, parent: dict[str, Any], name: str
) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that no row of `parent` has."""
    stem = name.encode()[: NAME_BYTES.maximum - 12].decode(errors="ignore")
    alike = sa.select(table.c.name).filter_by(**parent)
    alike = alike.where(table.c.name >= stem, sa.func.substr(table.c.name, 1, len(stem)) == stem)
    taken = set(connection.scalars(alike))
    numbered = (f"{stem}-{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def of_new_trial(
    connection: sa.Connection, parent: dict[str, Any], name: str, request_key: bytes | None
) -> str:
    """Return the name of the trial that an earlier try of this request made, or a free one."""
    made = sa.select(trials.c.name).filter_by(**parent, request_key=request_key or b"")
    return connection.scalar(made) or first_free(connection, trials, parent, name)


def give_folder(
    connection: sa.Connection, parent: dict[str, Any], trial_id: int, folder: str
) -> None:
    """A folder belongs to the newest trial that was made for it."""
    connection.execute(trials.update().filter_by(**parent, folder=folder).values(folder=""))
    connection.execute(trials.update().filter_by(id=trial_id).values(folder=folder))


def of_folder(
    connection: sa.Connection, table: sa.Table, parent: dict[str, Any], name: str, folder: str
) -> str:
    """Return the name of the trial or experiment that a folder has, or else a free one.

    One that was stored before folders were recorded goes to the first folder that asks for it.
    """
    if "\0" in folder or len(folder.encode()) > _FOLDER_BYTES:
        raise InvalidInput(f"{folder[:80]!r} is not a valid folder path")
    own = sa.select(table.c.name).filter_by(**parent, folder=folder).order_by(table.c.id)
    unclaimed = table.update().filter_by(**parent, name=name, folder=None).values(folder=folder)
    found = connection.scalar(own) or connection.scalar(unclaimed.returning(table.c.name))
    return found or first_free(connection, table, parent, name)


def note_rename(
    connection: sa.Connection, workspace_id: int, experiment: str, trial: str, row_id: int
) -> None:
    """Remember the old name of a trial or, if `trial` is empty, of an experiment."""
    old = {"workspace_id": workspace_id, "experiment": experiment, "trial": trial}
    connection.execute(renames.delete().filter_by(**old))
    connection.execute(renames.insert().values(**old, row_id=row_id))


def renamed_to(
    connection: sa.Connection, workspace_id: int, experiment: str, trial: str
) -> str | None:
    """Return `experiment/trial` of the trial that had these names until it was renamed."""
    old = sa.select(renames.c.row_id).filter_by(workspace_id=workspace_id, experiment=experiment)
    itself = trials.c.id == old.filter_by(trial=trial).scalar_subquery()
    with_experiment = trials.c.experiment_id == old.filter_by(trial="").scalar_subquery()
    query = sa.select(experiments.c.name, trials.c.name).join_from(trials, experiments)
    query = query.where(experiments.c.workspace_id == workspace_id)
    for which in itself, with_experiment & (trials.c.name == trial):
        row = connection.execute(query.where(which)).first()
        if row and tuple(row) != (experiment, trial):
            return f"{row[0]}/{row[1]}"
    return None
