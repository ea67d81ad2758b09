"""Keeping a trial and its tree together, as versions are added and trials are made or renamed."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.refs import Ref
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.room import Room
from tensorloft_server.runs import logged
from tensorloft_server.runs.series import scalar_summaries
from tensorloft_server.runs.tables import attempts as attempt_rows
from tensorloft_server.runs.tables import experiments, trial_saves, trials
from tensorloft_server.runs.trials import attempts, registry, states
from tensorloft_server.runs.trials.attempts import Attempt, ResumePoint
from tensorloft_server.runs.trials.registry import Trial
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.trees import aliases, retention, scoring, tables, trash, versions
from tensorloft_server.trees.moving import TreeMover
from tensorloft_server.trees.tables import trees
from tensorloft_server.trees.versions import CheckedManifest, NewVersion, StoredVersion

_ATTEMPT: Final = attempt_rows.c
_LINK_TO_SPOOLED: Final = (
    attempt_rows.update()
    .where(_ATTEMPT.trial_id == sa.bindparam("of_trial_id"))
    .where(_ATTEMPT.resumed_attempt_key == sa.bindparam("of_key"))
    .where(_ATTEMPT.resumed_step == sa.bindparam("of_step"), _ATTEMPT.resumed_version_id.is_(None))
    .where(
        sa.func.coalesce(_ATTEMPT.resumed_save_time, sa.bindparam("of_save_time"))
        == sa.bindparam("of_save_time")
    )
    .values(
        resumed_ref=sa.bindparam("of_ref"),
        resumed_version_id=sa.bindparam("of_version_id"),
        resumed_save_time=sa.bindparam("of_save_time"),
    )
)


@dataclass(frozen=True)
class Committed:
    """A version that a commit made or found, and what its saver should be told."""

    version: StoredVersion
    warnings: tuple[str, ...] = ()


class Checkpoints:
    """Adds versions to their trials, and is the `TrialTrees` of runs."""

    def __init__(self, catalog: Catalog, room: Room) -> None:
        self._catalog = catalog
        self._room = room

    def place(self, connection: sa.Connection, new: NewVersion) -> NewVersion:
        """Return `new` with the tree and trial that it belongs to now, both locked."""
        trial_id = new.trial_id
        if trial_id is None:
            self._catalog.lock(connection, f"tree {new.workspace_id} {new.name}")
            if new.step is None or "/" not in new.name:
                return new
            if not (owner := registry.trial_of_tree(connection, new.workspace_id, new.name)):
                return new
            trial_id = owner.id
        query = registry.ALL_TRIALS.where(trials.c.id == trial_id)
        if row := connection.execute(query.with_for_update(of=trials, key_share=True)).first():
            trial = Trial(*row)
            name = trial.tree_name if trial.saves_to(new.name) else new.name
            return replace(new, name=name, trial_id=trial_id)
        if new.trial_id is None:
            return new
        raise NotFound(f"trial {trial_id} was deleted; open the trial again to start from scratch")

    def add(
        self,
        connection: sa.Connection,
        new: NewVersion,
        manifest: CheckedManifest,
        rank_attempt_ids: Sequence[int] = (),
        **row: Any,
    ) -> Committed:
        """Add a version from `place`, apply its retention, and hold the result to the quota."""
        version = versions.insert(self._catalog, connection, new, manifest, **row)
        warnings = []
        if version.trial_id is not None:
            saver = _record_save(connection, version, rank_attempt_ids)
            if saver:
                name = connection.scalar(sa.select(trials.c.name).filter_by(id=saver.trial_id))
                warnings = logged.taken_over(connection, name or "", saver)
            if new.retention is not None:
                aliases.hold_still(self._catalog, connection, new.workspace_id)
                warnings += retention.apply(connection, version, saver, new.retention)
        self._room.quotas.check(connection, new.workspace_id)
        return Committed(version, tuple(warnings))

    def release_versions(self, connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
        rows = tables.versions.c
        theirs = tables.versions.update().where(
            rows.trial_id.in_(sa.select(trials.c.id).where(which))
        )
        connection.execute(theirs.values(trial_id=None, former_trial_id=rows.trial_id))

    def discard_checkpoints(self, caller: Caller, which: sa.ColumnElement[bool]) -> None:
        workspace_id = caller.require(Role.EDITOR)
        trash.discard_checkpoints(self._catalog, workspace_id, caller.username, which)

    def return_versions(self, connection: sa.Connection, which: sa.ColumnElement[bool]) -> set[int]:
        rows, ids = tables.versions.c, sa.select(trials.c.id).where(which)
        theirs = tables.versions.update().where(
            rows.former_trial_id.is_not(None), rows.former_trial_id.in_(ids)
        )
        connection.execute(theirs.values(trial_id=rows.former_trial_id, former_trial_id=None))
        placed = sa.exists().where(rows.tree_id == trees.c.id).correlate(trials, experiments)
        has_strays = placed.where(rows.trial_id == trials.c.id, trees.c.name != trials.c.tree_name)
        has_strangers = placed.where(
            trees.c.workspace_id == experiments.c.workspace_id,
            trees.c.name == trials.c.tree_name,
            rows.had_trial,
            rows.trial_id.is_distinct_from(trials.c.id),
        )
        return set(connection.scalars(ids.join(experiments).where(has_strays | has_strangers)))

    def resume_point(
        self, connection: sa.Connection, trial: Trial, given: ResumePoint
    ) -> ResumePoint:
        if not given.ref:
            spooled = _arrived_from_spool(connection, trial, given)
            return (
                replace(scoring.resume_point_of(spooled), is_chosen=given.is_chosen)
                if spooled
                else given
            )
        ref = Ref.parse(given.ref)
        if ref.number is None:
            raise InvalidInput(
                f"{given.ref!r} may point to a different version later; resume from an exact ref, "
                "as in NAME@3"
            )
        try:
            found = versions.resolve(connection, trial.workspace_id, ref)
        except NotFound:
            return replace(given, ref=str(ref))
        # A version of no trial gives weights to begin with, and no parent to copy.
        return replace(scoring.resume_point_of(found), ref=str(ref), is_chosen=given.is_chosen)

    def rescore(
        self,
        connection: sa.Connection,
        trial_id: int,
        tags: Collection[str] = (),
        steps: Sequence[int] = (),
    ) -> None:
        scoring.rescore(connection, trial_id, tags, steps)

    def give_tree(self, connection: sa.Connection, trial: Trial, name: str) -> None:
        rows, mover = tables.versions.c, TreeMover(self._catalog, connection, trial, name)
        mover.move_others_out()
        if not trial.tree_name and mover.tree_id:
            pushed = rows.tree_id == mover.tree_id, rows.step.is_not(None)
            adopt = tables.versions.update().where(*pushed)
            connection.execute(adopt.values(trial_id=trial.id, had_trial=True))
            for version in versions.of_trial(connection, trial.id):
                _record_save(connection, version)
        else:
            mover.move_own_in()


def _record_save(
    connection: sa.Connection, version: StoredVersion, rank_attempt_ids: Sequence[int] = ()
) -> Attempt | None:
    """Note a new checkpoint of a locked trial, and return the attempt that it belongs to."""
    assert version.trial_id is not None
    if version.step is not None:
        row = {"trial_id": version.trial_id, "step": version.step, "version_id": version.id}
        connection.execute(trial_saves.insert(), {**row, "save_time": version.saved_at})
    ranks = attempts.by_id(connection, [version.attempt_id or 0, *rank_attempt_ids])
    ranks = {each.id: each for each in ranks.values() if each.trial_id == version.trial_id}
    if (saver := ranks.get(version.attempt_id or 0)) is None:
        return None
    _check_same_start(ranks.values())
    is_first = not all(each.has_saved for each in ranks.values())
    was_where_it_resumed = saver.is_where_it_resumed
    for each in ranks.values():
        attempts.record_save(connection, each, saver.id, version.saved_at, version.step)
    if is_first or was_where_it_resumed != saver.is_where_it_resumed:
        scalar_summaries.follow_the_line(connection, saver)
    if is_first:
        scoring.rescore(connection, version.trial_id, (), ())
        states.refresh(connection, saver)
    # A launch may have resumed from it while it was still in a spool.
    spooled = {"trial_id": version.trial_id, "key": saver.key, "step": version.step}
    found = {"ref": version.ref, "version_id": version.id, "save_time": version.saved_at}
    connection.execute(_LINK_TO_SPOOLED, {f"of_{k}": v for k, v in (spooled | found).items()})
    return saver


def _check_same_start(ranks: Iterable[Attempt]) -> None:
    steps = {each.resumed_step or 0 for each in ranks if each.is_declared}
    if len(steps) > 1:
        raise InvalidInput(
            f"the ranks of this save resumed from different steps, {sorted(steps)}, so their "
            "shards do not belong together. Restart the job, and have every rank resume from the "
            "version that `latest` returns on rank 0"
        )


def _arrived_from_spool(
    connection: sa.Connection, trial: Trial, point: ResumePoint
) -> StoredVersion | None:
    """Return the checkpoint that was read from a spool, if the server has it by now."""
    if not point.attempt_key:
        return None
    query = versions.ALL_VERSIONS.filter(
        tables.versions.c.trial_id == trial.id, tables.versions.c.step == point.step
    )
    found = versions.select(connection, query.order_by(tables.versions.c.id.desc()))
    return next(
        (
            each
            for each in found
            if each.attempt_key == point.attempt_key and point.save_time in (None, each.saved_at)
        ),
        None,
    )
