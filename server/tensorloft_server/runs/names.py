"""Experiments and trials: finding, making, listing, renaming and deleting them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import AlreadyExists, InvalidInput, NotFound
from tensorloft._core.names import check_name
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.runs.tables import experiments, trials
from tensorloft_server.storage.catalog import Catalog, batches
from tensorloft_server.storage.paging import page_by_id
from tensorloft_server.storage.schema import now_us

_NAMES_SHOWN: Final = 8


@dataclass(frozen=True)
class Experiment:
    id: int
    workspace_id: int
    name: str
    created_us: int
    trial_count: int


@dataclass(frozen=True)
class Trial:
    id: int
    experiment_id: int
    name: str
    created_us: int
    updated_us: int
    experiment_name: str
    workspace_id: int


_EXPERIMENTS: Final = sa.select(
    experiments,
    sa.select(sa.func.count()).where(trials.c.experiment_id == experiments.c.id).scalar_subquery(),
)
_TRIALS: Final = sa.select(trials, experiments.c.name, experiments.c.workspace_id).join(experiments)
_TRIALS_AMONG: Final = [
    _TRIALS.where(
        experiments.c.workspace_id == sa.bindparam("workspace_id"),
        column.in_(sa.bindparam("ids", expanding=True)),
    )
    for column in (trials.c.experiment_id, trials.c.id)
]
_TRIAL_BY_ID: Final = _TRIALS.where(trials.c.id == sa.bindparam("id"))


class Names:
    """What is in a workspace where the caller has no role is `NotFound` by id."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def experiment(self, caller: Caller, experiment_id: int) -> Experiment:
        with self._catalog.read() as connection:
            return experiment_by_id(connection, caller, experiment_id)

    def trial(self, caller: Caller, trial_id: int) -> Trial:
        with self._catalog.read() as connection:
            return trial_by_id(connection, caller, trial_id)

    def experiment_named(self, caller: Caller, name: str) -> Experiment:
        with self._catalog.read() as connection:
            return experiment_by_id(connection, caller, experiment_id_of(connection, caller, name))

    def trials_of(
        self, workspace_id: int, experiment_ids: Sequence[int], trial_ids: Sequence[int]
    ) -> list[Trial]:
        """Return the trials of these experiments and these trials, oldest first, unchecked."""
        found = {}
        with self._catalog.read() as connection:
            for query, ids in zip(_TRIALS_AMONG, (experiment_ids, trial_ids), strict=True):
                for part in batches(list(ids)):
                    rows = connection.execute(query, {"workspace_id": workspace_id, "ids": part})
                    found.update({row[0]: Trial(*row) for row in rows})
        return [found[each] for each in sorted(found)]

    def experiment_counts(self) -> dict[int, int]:
        """Return how many experiments each workspace has, by its id, unchecked."""
        query = sa.select(experiments.c.workspace_id, sa.func.count())
        with self._catalog.read() as connection:
            return dict(
                connection.execute(query.group_by(experiments.c.workspace_id)).tuples().all()
            )

    def list_experiments(
        self, caller: Caller, page_size: int = 0, page_token: str = ""
    ) -> tuple[list[Experiment], str]:
        query = _EXPERIMENTS.where(experiments.c.workspace_id == caller.require(Role.VIEWER))
        with self._catalog.read() as connection:
            rows, token = page_by_id(connection, query, experiments.c.id, page_size, page_token)
        return [Experiment(*row) for row in rows], token

    def list_trials(
        self,
        caller: Caller,
        experiment: str = "",
        trial: str = "",
        page_size: int = 0,
        page_token: str = "",
    ) -> tuple[list[Trial], str]:
        """List the trials of the workspace, or of the experiment so named, or just one."""
        with self._catalog.read() as connection:
            query = _TRIALS.where(experiments.c.workspace_id == caller.require(Role.VIEWER))
            if experiment or trial:
                query = query.where(trials_named(connection, caller, experiment, trial))
            rows, token = page_by_id(connection, query, trials.c.id, page_size, page_token)
        return [Trial(*row) for row in rows], token

    def open_experiment(self, caller: Caller, name: str) -> Experiment:
        with self._catalog.write() as connection:
            return experiment_by_id(
                connection, caller, self._open_experiment(connection, caller, name)
            )

    def open_trial(self, caller: Caller, experiment: str, name: str) -> Trial:
        check_name(name, "trial")
        with self._catalog.write() as connection:
            parent_id, now = self._open_experiment(connection, caller, experiment), now_us()
            key = {"experiment_id": parent_id, "name": name}
            trial_id = self._found_or_made(connection, trials, key, created_us=now, updated_us=now)
            return trial_by_id(connection, caller, trial_id)

    def rename_experiment(self, caller: Caller, experiment_id: int, name: str) -> Experiment:
        with self._catalog.write() as connection:
            caller.require(
                Role.EDITOR, experiment_by_id(connection, caller, experiment_id).workspace_id
            )
            _rename(connection, experiments, experiment_id, name, "experiment")
            return experiment_by_id(connection, caller, experiment_id)

    def rename_trial(self, caller: Caller, trial_id: int, name: str) -> Trial:
        with self._catalog.write() as connection:
            trial_by_id(connection, caller, trial_id, Role.EDITOR)
            _rename(connection, trials, trial_id, name, "trial")
            return trial_by_id(connection, caller, trial_id)

    def delete_experiment(self, caller: Caller, experiment_id: int) -> None:
        """Delete it from the call's workspace, if it is there."""
        ours = experiments.c.workspace_id == caller.require(Role.EDITOR)
        self._catalog.make_room()
        with self._catalog.write() as connection:
            connection.execute(experiments.delete().where(ours, experiments.c.id == experiment_id))

    def delete_trial(self, caller: Caller, trial_id: int) -> None:
        """Delete it from the call's workspace, if it is there."""
        ours = sa.exists().where(
            experiments.c.id == trials.c.experiment_id,
            experiments.c.workspace_id == caller.require(Role.EDITOR),
        )
        self._catalog.make_room()
        with self._catalog.write() as connection:
            connection.execute(trials.delete().where(ours, trials.c.id == trial_id))

    def _open_experiment(self, connection: sa.Connection, caller: Caller, name: str) -> int:
        key = {"workspace_id": caller.require(Role.EDITOR), "name": check_name(name, "experiment")}
        return self._found_or_made(connection, experiments, key, created_us=now_us())

    def _found_or_made(
        self, connection: sa.Connection, table: sa.Table, key: dict[str, Any], **rest: int
    ) -> int:
        # Looking first spares the 32-bit ids: PostgreSQL spends one on each insert that conflicts.
        find = sa.select(table.c.id).filter_by(**key).with_for_update(read=True, key_share=True)
        while (found := connection.scalar(find)) is None:
            make = self._catalog.insert(table).values(**key, **rest)
            connection.execute(make.on_conflict_do_nothing())
        return int(found)


def trial_by_id(
    connection: sa.Connection, caller: Caller, trial_id: int, role: Role = Role.VIEWER
) -> Trial:
    row = connection.execute(_TRIAL_BY_ID, {"id": trial_id}).first() if _is_id(trial_id) else None
    if row is None or not caller.has(Role.VIEWER, row.workspace_id):
        raise NotFound(f"there is no trial with id {trial_id}; see `tensorloft trial list`")
    caller.require(role, row.workspace_id)
    return Trial(*row)


def experiment_id_of(connection: sa.Connection, caller: Caller, name: str) -> int:
    ours = experiments.c.workspace_id == caller.require(Role.VIEWER)
    if not name:
        raise InvalidInput("no experiment is named; give one")
    return _id_named(connection, experiments, ours, name, "experiment", "this workspace")


def trial_id_of(connection: sa.Connection, caller: Caller, experiment: str, name: str) -> int:
    ours = trials.c.experiment_id == experiment_id_of(connection, caller, experiment)
    return _id_named(connection, trials, ours, name, "trial", f"experiment {experiment!r}")


def trials_named(
    connection: sa.Connection, caller: Caller, experiment: str, trial: str
) -> sa.ColumnElement[bool]:
    """Return the condition for one trial, or for a whole experiment if `trial` is empty."""
    if trial:
        return trials.c.id == trial_id_of(connection, caller, experiment, trial)
    return trials.c.experiment_id == experiment_id_of(connection, caller, experiment)


def not_among(noun: str, name: str, place: str, others: Iterable[str]) -> NotFound:
    """Return the error for an unknown name, which shows some names that do exist."""
    shown = [repr(each[:80]) for each in others]
    listing = ", ".join(shown[:_NAMES_SHOWN]) + (" and more" if len(shown) > _NAMES_SHOWN else "")
    return NotFound(f"{place} has no {noun} {name[:200]!r}; it has {listing or 'none yet'}")


def _is_id(number: int) -> bool:
    return 0 < number < 2**31


def experiment_by_id(connection: sa.Connection, caller: Caller, experiment_id: int) -> Experiment:
    query = _EXPERIMENTS.where(experiments.c.id == experiment_id)
    row = connection.execute(query).first() if _is_id(experiment_id) else None
    if row is None or not caller.has(Role.VIEWER, row.workspace_id):
        raise NotFound(
            f"there is no experiment with id {experiment_id}; see `tensorloft experiment list`"
        )
    return Experiment(*row)


def _id_named(
    connection: sa.Connection,
    table: sa.Table,
    ours: sa.ColumnElement[bool],
    name: str,
    noun: str,
    place: str,
) -> int:
    named = table.c.name == check_name(name, noun)
    found = connection.scalar(sa.select(table.c.id).where(ours, named))
    if found is None:
        others = sa.select(table.c.name).where(ours).order_by(table.c.name).limit(_NAMES_SHOWN + 1)
        raise not_among(noun, name, place, connection.scalars(others))
    return int(found)


def _rename(connection: sa.Connection, table: sa.Table, row_id: int, name: str, noun: str) -> None:
    check_name(name, noun)
    try:
        connection.execute(table.update().where(table.c.id == row_id).values(name=name))
    except sa.exc.IntegrityError:
        raise AlreadyExists(f"another {noun} is named {name!r}; choose a free name") from None
