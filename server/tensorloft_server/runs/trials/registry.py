"""Experiments and trials: finding, making, listing, renaming and deleting them."""

import enum
import hashlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Protocol

import sqlalchemy as sa

from tensorloft._core.errors import AlreadyExists, InvalidInput, NotFound
from tensorloft._core.limits import MIB, NAME_BYTES
from tensorloft._core.names import check_name, names_near
from tensorloft._core.text import trimmed
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.runs.tables import experiments, trials
from tensorloft_server.runs.trials import annotations, naming
from tensorloft_server.runs.trials.attempts import ResumePoint, State, check_time, state_now
from tensorloft_server.storage.catalog import AnySelect, Catalog, batches
from tensorloft_server.storage.paging import page_by_id
from tensorloft_server.storage.paging import page_token as token_after
from tensorloft_server.storage.schema import now_us

_NAMES_COMPARED: Final = 10_000
_PAGE_TEXT_BYTES: Final = MIB
TREES_AT_ONCE: Final = 10


@dataclass(frozen=True)
class Experiment:
    """A named group of trials."""

    id: int
    workspace_id: int
    name: str
    created_us: int
    trial_count: int


@dataclass(frozen=True)
class Trial:
    """One run: a row of `trials`, and the experiment and workspace that it is in."""

    id: int
    experiment_id: int
    name: str
    created_us: int
    updated_us: int
    tree_name: str
    forked_from: str
    request_key: bytes | None
    state: int
    username: str
    alive_until_us: int
    summaries_stale: bool
    label_lines: str
    note: str
    experiment_name: str
    workspace_id: int

    @property
    def current_state(self) -> State:
        return state_now(self.state, self.alive_until_us)

    @property
    def labels(self) -> list[str]:
        return self.label_lines.split("\n")[1:-1]

    @property
    def has_plain_tree_name(self) -> bool:
        return self.tree_name == plain_tree_name(self.experiment_name, self.name)

    def saves_to(self, name: str) -> bool:
        """Say whether a client that has this trial open means its tree by `name`."""
        plain = plain_tree_name(self.experiment_name, self.name)
        return name in ("", self.tree_name, plain)


class Opened(NamedTuple):
    """A trial that a launch has opened."""

    trial: Trial
    created: bool
    """This request made it."""
    warnings: list[str]


class ResumePolicy(enum.IntEnum):
    """Whether a trial that is opened may be there already. Numbered as in the proto."""

    ALLOW = 0
    NEVER = 1
    MUST = 2
    NEW = 3


class TrialTrees(Protocol):
    """What runs need of trees, the layer above. A call with a connection joins its transaction."""

    def give_tree(self, connection: sa.Connection, trial: Trial, name: str) -> None:
        """Make the tree `name` the trial's: move its versions there, and adopt pushed ones."""

    def release_versions(self, connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
        """Make plain versions of the checkpoints of trials that go to the trash."""

    def discard_checkpoints(self, caller: Caller, which: sa.ColumnElement[bool]) -> None:
        """Move to the trash the checkpoints of trials that are there, in its own transactions."""

    def return_versions(self, connection: sa.Connection, which: sa.ColumnElement[bool]) -> set[int]:
        """Undo the release, and return the ids of the trials whose tree another has had since."""

    def resume_point(
        self, connection: sa.Connection, trial: Trial, given: ResumePoint
    ) -> ResumePoint:
        """Return `given`, completed from its version if that is still there."""

    def rescore(
        self,
        connection: sa.Connection,
        trial_id: int,
        tags: Collection[str] = (),
        steps: Sequence[int] = (),
    ) -> None:
        """Show an evaluator's new points in its checkpoints' metrics; with none, check those."""


_EXPERIMENTS: Final[AnySelect] = sa.select(
    *experiments.c["id", "workspace_id", "name", "created_us"],
    sa.select(sa.func.count()).where(trials.c.experiment_id == experiments.c.id).scalar_subquery(),
).where(experiments.c.deleted_us.is_(None))
ALL_TRIALS: Final[AnySelect] = (
    sa.select(*trials.c[Trial.__match_args__[:-2]], experiments.c.name, experiments.c.workspace_id)
    .join_from(trials, experiments)
    .where(trials.c.deleted_us.is_(None))
)
_TRIALS_AMONG: Final = [
    ALL_TRIALS.where(
        experiments.c.workspace_id == sa.bindparam("workspace_id"),
        column.in_(sa.bindparam("ids", expanding=True)),
    )
    for column in (trials.c.experiment_id, trials.c.id)
]
_TRIALS_OF_TREE: Final = ALL_TRIALS.where(trials.c.tree_name == sa.bindparam("name"))
_UPDATE_TRIAL: Final = trials.update().where(trials.c.id == sa.bindparam("row"))
_TRIAL_BY_ID: Final = ALL_TRIALS.where(trials.c.id == sa.bindparam("id"))


class TrialRegistry:
    """Finds, makes, renames and deletes experiments and trials.

    What is in a workspace where the caller has no role is `NotFound` by id.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.trees: TrialTrees | None = None
        """Set by `Trees`, as it is made."""

    def trial_named(self, caller: Caller, experiment: str, name: str) -> Trial:
        with self._catalog.read() as connection:
            trial_id = trial_id_of(connection, caller, experiment, name)
            return trial_by_id(connection, caller, trial_id)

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
            query = ALL_TRIALS.where(experiments.c.workspace_id == caller.require(Role.VIEWER))
            if experiment or trial:
                query = query.where(trials_named(connection, caller, experiment, trial))
            rows, token = page_by_id(connection, query, trials.c.id, page_size, page_token)
        page: list[Trial] = []
        size_bytes = 0
        for row in rows:
            if size_bytes > _PAGE_TEXT_BYTES:
                return page, token_after(page[-1].id)
            page.append(Trial(*row))
            size_bytes += len((row.label_lines + row.note).encode())
        return page, token

    def open_experiment(self, caller: Caller, name: str, folder: str = "") -> Experiment:
        """Find or make an experiment. `folder` is the path that its name was taken from, if any."""
        with self._catalog.write() as connection:
            experiment_id = self._open_experiment(connection, caller, name, folder)
            return experiment_by_id(connection, caller, experiment_id)

    def open_trial(
        self,
        caller: Caller,
        experiment: str,
        name: str,
        resume: ResumePolicy = ResumePolicy.ALLOW,
        request_id: str = "",
        folder: str = "",
        begin_time: float = 0,
    ) -> Opened:
        """Find or make a trial.

        Args:
            folder: The path that its name was taken from, if any.
            begin_time: For a run that is copied from elsewhere, when it was created.

        Raises:
            AlreadyExists: It is there, and `resume` is NEVER.
            NotFound: It is not there, and `resume` is MUST.
        """
        wanted = check_name(name, "trial")
        check_time(begin_time, "begin_time")
        request_key = hashlib.sha256(request_id.encode()).digest()[:16] if request_id else None
        caller.require(Role.EDITOR)
        with self._catalog.write() as connection:
            if resume == ResumePolicy.MUST:
                parent = {"experiment_id": experiment_id_of(connection, caller, experiment)}
            else:
                parent = {"experiment_id": self._open_experiment(connection, caller, experiment)}
            if resume == ResumePolicy.NEW or folder:
                self._catalog.lock(connection, f"trial names {parent}")
                name = (
                    naming.of_new_trial(connection, parent, name, request_key)
                    if resume == ResumePolicy.NEW
                    else naming.of_folder(connection, trials, parent, name, folder)
                )
            if resume == ResumePolicy.MUST:
                trial_id = trial_id_of(connection, caller, experiment, name)
                return Opened(trial_by_id(connection, caller, trial_id), False, [])
            trial_id = self._found_or_made(
                connection,
                trials,
                {**parent, "name": name},
                created_us=min(round(begin_time * 1e6) or now_us(), now_us()),
                updated_us=now_us(),
                request_key=request_key,
                username=caller.username,
                summaries_stale=False,
                folder="",
            )
            trial = trial_by_id(connection, caller, trial_id)
            if not trial.tree_name:
                self._name_tree(connection, trial)
                if folder:
                    naming.give_folder(connection, parent, trial_id, folder)
                warnings = _why_new(connection, trial, wanted) if not resume else []
                return Opened(trial_by_id(connection, caller, trial_id), True, warnings)
        is_repeat = request_key is not None and request_key == trial.request_key
        if resume == ResumePolicy.NEVER and not is_repeat:
            raise AlreadyExists(
                f"experiment {experiment!r} already has a trial {name!r}; choose another name, "
                'pass resume="new" to use the next free name, or pass resume="allow" to continue '
                "that trial"
            )
        return Opened(trial, is_repeat, [])

    def rename_experiment(self, caller: Caller, experiment_id: int, name: str) -> Experiment:
        with self._catalog.write() as connection:
            old = experiment_by_id(connection, caller, experiment_id)
            caller.require(Role.EDITOR, old.workspace_id)
            _rename(connection, experiments, experiment_id, name, "experiment")
            naming.note_rename(connection, old.workspace_id, old.name, "", experiment_id)
            ours = ALL_TRIALS.where(trials.c.experiment_id == experiment_id).order_by(trials.c.id)
            for trial in _locked(connection, ours.limit(TREES_AT_ONCE)):
                self._name_tree(connection, trial)
            renamed = experiment_by_id(connection, caller, experiment_id)
        self.name_trees(experiment_id)
        return renamed

    def rename_trial(self, caller: Caller, trial_id: int, name: str) -> Trial:
        with self._catalog.write() as connection:
            old = trial_by_id(connection, caller, trial_id, Role.EDITOR)
            _rename(connection, trials, trial_id, name, "trial")
            naming.note_rename(connection, old.workspace_id, old.experiment_name, old.name, old.id)
            self._name_tree(connection, trial_by_id(connection, caller, trial_id))
            return trial_by_id(connection, caller, trial_id)

    def annotate_trial(
        self, caller: Caller, trial_id: int, annotation: annotations.Annotation
    ) -> Trial:
        with self._catalog.write() as connection:
            trial_by_id(connection, caller, trial_id, Role.EDITOR)
            annotations.annotate(connection, trial_id, annotation)
            return trial_by_id(connection, caller, trial_id)

    def delete_experiment(
        self, caller: Caller, experiment_id: int, checkpoints: bool = False
    ) -> None:
        """Move it to the trash, with its trials, if it is in the call's workspace."""
        workspace_id = caller.require(Role.EDITOR)
        one = experiments.update().filter_by(id=experiment_id, workspace_id=workspace_id)
        mark, its_own = _deleted(caller), trials.c.experiment_id == experiment_id
        gone = one.values(workspace_id=None, former_workspace_id=workspace_id, **mark)
        self._catalog.make_room()
        with self._catalog.write() as connection:
            if name := connection.scalar(gone.returning(experiments.c.name)):
                marked = connection.execute(
                    trials.update().where(its_own), {"deleted_us": mark["deleted_us"]}
                )
                if self.trees:
                    self.trees.release_versions(connection, its_own)
                record(
                    connection,
                    caller,
                    "experiment.delete",
                    name,
                    workspace_id=workspace_id,
                    details={"trials": marked.rowcount},
                )
        if checkpoints and self.trees:
            self.trees.discard_checkpoints(caller, its_own)

    def delete_trial(self, caller: Caller, trial_id: int, checkpoints: bool = False) -> None:
        """Move it to the trash, if it is in the call's workspace."""
        workspace_id, one = caller.require(Role.EDITOR), trials.c.id == trial_id
        query = ALL_TRIALS.where(one, experiments.c.workspace_id == workspace_id)
        self._catalog.make_room()
        with self._catalog.write() as connection:
            if row := connection.execute(query.with_for_update(of=trials)).first():
                trial = Trial(*row)
                place = {"experiment_id": None, "former_experiment_id": trial.experiment_id}
                connection.execute(trials.update().where(one).values(**place, **_deleted(caller)))
                if self.trees:
                    self.trees.release_versions(connection, one)
                record(
                    connection,
                    caller,
                    "trial.delete",
                    f"{trial.experiment_name}/{trial.name}",
                    workspace_id=workspace_id,
                    details={"run_by": trial.username or None},
                )
        if checkpoints and self.trees:
            self.trees.discard_checkpoints(caller, one)

    def return_trees(
        self, connection: sa.Connection, restored: sa.ColumnElement[bool]
    ) -> list[int]:
        """Give trials that are back from the trash their checkpoints, and trees of their names.

        Of those that only have a new name, all but the first few are left for `name_trees`. Of
        those whose tree another trial has had, all but the first few are left without one, and
        their ids are returned: they must not be live when the transaction ends.
        """
        disturbed = self.trees.return_versions(connection, restored) if self.trees else set()
        other, its_experiment = trials.alias(), experiments.alias()
        its_workspace = sa.select(its_experiment.c.workspace_id).where(
            its_experiment.c.id == other.c.experiment_id
        )
        has_rival = sa.exists().where(
            other.c.tree_name == trials.c.tree_name,
            other.c.id != trials.c.id,
            its_workspace.scalar_subquery() == experiments.c.workspace_id,
        )
        query = ALL_TRIALS.add_columns(has_rival).where(restored).order_by(trials.c.id)
        named_count, left = 0, []
        for *row, is_claimed in connection.execute(query).all():
            trial = Trial(*row)
            is_taken = is_claimed or trial.id in disturbed
            if named_count < TREES_AT_ONCE and (is_taken or not trial.has_plain_tree_name):
                named_count += 1
                connection.execute(_UPDATE_TRIAL, {"row": trial.id, "tree_name": ""})
                self._name_tree(connection, trial, is_restored=True)
            elif is_taken:
                left.append(trial.id)
        return left

    def name_trees(self, experiment_id: int) -> None:
        """Move a large experiment's trees to their trials' names, in short transactions.

        A trial works as well with its old tree, and keeps that if an alias is in the way.
        """
        ours = ALL_TRIALS.where(trials.c.experiment_id == experiment_id).order_by(trials.c.id)
        with self._catalog.read() as connection:
            found = [Trial(*row) for row in connection.execute(ours)]
        ids = [each.id for each in found if not each.has_plain_tree_name]
        for start in range(0, len(ids), TREES_AT_ONCE):
            some = ALL_TRIALS.where(trials.c.id.in_(ids[start : start + TREES_AT_ONCE]))
            with self._catalog.write() as connection:
                for trial in _locked(connection, some.order_by(trials.c.id)):
                    with suppress(AlreadyExists), connection.begin_nested():
                        self._name_tree(connection, trial)

    def _name_tree(
        self, connection: sa.Connection, trial: Trial, is_restored: bool = False
    ) -> None:
        """Give a trial the tree of its name, or a like one if another trial has that."""
        name = plain = plain_tree_name(trial.experiment_name, trial.name)
        self._catalog.lock(connection, f"tree {trial.workspace_id} {name}")
        count = 1
        while (
            owner := trial_of_tree(connection, trial.workspace_id, name)
        ) and owner.id != trial.id:
            count += 1
            name = with_suffix(plain, str(count))
        if self.trees and (is_restored or name != trial.tree_name):
            self.trees.give_tree(connection, trial, name)
        connection.execute(_UPDATE_TRIAL, {"row": trial.id, "tree_name": name})

    def _open_experiment(
        self, connection: sa.Connection, caller: Caller, name: str, folder: str = ""
    ) -> int:
        parent, name = {"workspace_id": caller.require(Role.EDITOR)}, check_name(name, "experiment")
        if folder:
            self._catalog.lock(connection, f"experiment names {parent}")
            name = naming.of_folder(connection, experiments, parent, name, folder)
        key = {**parent, "name": name}
        return self._found_or_made(connection, experiments, key, created_us=now_us(), folder=folder)

    def _found_or_made(
        self, connection: sa.Connection, table: sa.Table, key: dict[str, Any], **rest: Any
    ) -> int:
        # Looking first spares the 32-bit ids: PostgreSQL spends one on each insert that conflicts.
        find = sa.select(table.c.id).filter_by(**key).with_for_update(read=True, key_share=True)
        while (found := connection.scalar(find)) is None:
            make = self._catalog.insert(table).values(**key, **rest)
            connection.execute(make.on_conflict_do_nothing())
        return int(found)


def _why_new(connection: sa.Connection, trial: Trial, wanted: str) -> list[str]:
    """Warn a launch that may have expected to find an earlier trial under the name it wanted."""
    new = f"{trial.experiment_name}/{trial.name}"
    if trial.name != wanted:
        return [
            f"the name {wanted!r} comes from a folder's name, and another run already has that "
            f"name, so this run is the new trial {new}. To continue the other run, pass its name "
            "explicitly"
        ]
    if now := naming.renamed_to(connection, trial.workspace_id, trial.experiment_name, wanted):
        return [
            f"{new} is a new trial, which starts from the beginning. The trial that had this name "
            f"has been renamed to {now}; to continue that trial, use its new name"
        ]
    return []


def plain_tree_name(experiment: str, trial: str) -> str:
    """Return `experiment/trial` with "%40" for any "@", shortened if it is too long for a name."""
    name = trimmed(f"{experiment}/{trial}".replace("@", "%40"))
    if len(name.encode()) <= NAME_BYTES.maximum:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"{name.encode()[:460].decode(errors='ignore')}~{digest}"


def with_suffix(name: str, suffix: str) -> str:
    """Return `name~suffix`, with the name cut short if the whole would be too long."""
    room = NAME_BYTES.maximum - len(suffix) - 1
    return f"{name.encode()[:room].decode(errors='ignore')}~{suffix}"


def trial_of_tree(connection: sa.Connection, workspace_id: int, name: str) -> Trial | None:
    """Return the trial whose tree has this name, if there is one."""
    rows = connection.execute(_TRIALS_OF_TREE, {"name": name}).all()
    return next((Trial(*row) for row in rows if row.workspace_id == workspace_id), None)


def trial_by_id(
    connection: sa.Connection, caller: Caller, trial_id: int, role: Role = Role.VIEWER
) -> Trial:
    row = connection.execute(_TRIAL_BY_ID, {"id": trial_id}).first() if _is_id(trial_id) else None
    if row is None or not caller.has(Role.VIEWER, row.workspace_id):
        entry = _is_id(trial_id) and _trash_entry(connection, caller, trial_id)
        hint = f"the trial is in the trash, and `tensorloft trash restore {entry}` brings it back"
        raise NotFound(
            f"there is no trial with id {trial_id}; "
            + (hint if entry else "see `tensorloft trial list`")
        )
    caller.require(role, row.workspace_id)
    return Trial(*row)


def _trash_entry(connection: sa.Connection, caller: Caller, trial_id: int) -> str | None:
    """Return the id of the entry in the caller's trash that has this trial, if there is one."""
    parent_id = sa.func.coalesce(trials.c.experiment_id, trials.c.former_experiment_id)
    home_id = sa.func.coalesce(experiments.c.workspace_id, experiments.c.former_workspace_id)
    query = sa.select(trials.c.experiment_id, home_id.label("home_id"))
    query = query.join_from(trials, experiments, experiments.c.id == parent_id)
    row = connection.execute(query.where(trials.c.id == trial_id, home_id.is_not(None))).first()
    if row is None or not caller.has(Role.VIEWER, row.home_id):
        return None
    return f"experiment:{row.experiment_id}" if row.experiment_id else f"trial:{trial_id}"


def experiment_id_of(connection: sa.Connection, caller: Caller, name: str) -> int:
    ours = experiments.c.workspace_id == caller.require(Role.VIEWER)
    if not name:
        raise InvalidInput("the experiment name is empty; pass the name of an experiment")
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
    return NotFound(f"{place} has no {noun} {name[:200]!r}; it has {names_near(name, others)}")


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
        others = sa.select(table.c.name).where(ours).order_by(table.c.name).limit(_NAMES_COMPARED)
        raise not_among(noun, name, place, connection.scalars(others))
    return int(found)


def _locked(connection: sa.Connection, query: AnySelect) -> list[Trial]:
    locking = query.with_for_update(of=trials, key_share=True)
    return [Trial(*row) for row in connection.execute(locking)]


def _deleted(caller: Caller) -> dict[str, Any]:
    return {"deleted_us": now_us(), "deleted_by": caller.username}


def _rename(connection: sa.Connection, table: sa.Table, row_id: int, name: str, noun: str) -> None:
    check_name(name, noun)
    try:
        connection.execute(table.update().where(table.c.id == row_id).values(name=name))
    except sa.exc.IntegrityError:
        raise AlreadyExists(f"another {noun} is named {name!r}; choose a different name") from None
