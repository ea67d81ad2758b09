"""Moving a trial's versions to the tree of its name, and other trials' versions out of the way.

Renaming an experiment does this for each of its trials, so every statement is built only once.
"""

import itertools
from collections.abc import Mapping
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import AlreadyExists
from tensorloft_server.runs.trials import registry
from tensorloft_server.runs.trials.registry import Trial
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.trees import tables, versions
from tensorloft_server.trees.tables import alias_changes, aliases, former_refs, trees

_VERSION: Final = tables.versions.c
_SOURCE: Final = sa.bindparam("source", type_=sa.BigInteger)
_TARGET: Final = sa.bindparam("target", type_=sa.BigInteger)
_TREE_ID: Final = sa.select(trees.c.id).filter_by(
    workspace_id=sa.bindparam("workspace"), name=sa.bindparam("name")
)
_LAST_NUMBER: Final = sa.select(trees.c.last_number).where(trees.c.id == _SOURCE)
_MOVE_ALIAS_HISTORY: Final = (
    alias_changes.update()
    .where(alias_changes.c.tree_id == _SOURCE)
    .where(alias_changes.c.alias.not_in(sa.select(aliases.c.name).filter_by(tree_id=_SOURCE)))
    .values(tree_id=_TARGET)
)


class _Move:
    """The statements that move the versions that `which` selects, with their aliases."""

    def __init__(self, which: sa.ColumnElement[bool]) -> None:
        moved = sa.and_(_VERSION.tree_id == _SOURCE, which)
        refs = sa.select(*_VERSION["tree_id", "number", "id"]).where(moved)
        is_theirs = aliases.c.version_id.in_(sa.select(_VERSION.id).where(moved))
        renumbered = {"tree_id": _TARGET, "number": _VERSION.number + sa.bindparam("shift")}
        self.first_number = sa.select(sa.func.min(_VERSION.number)).where(moved)
        self.keep_refs = former_refs.insert().from_select(list(former_refs.c), refs)
        self.move_aliases = aliases.update().where(is_theirs).values(tree_id=_TARGET)
        self.move_versions = tables.versions.update().where(moved).values(renumbered)


_TRIAL: Final = sa.bindparam("trial", type_=sa.Integer)
_IS_OWN: Final = _VERSION.trial_id == _TRIAL
# While it was in the trash, a new trial of its name may have moved its versions aside.
_IS_ASIDE: Final = sa.and_(
    _IS_OWN,
    _VERSION.id.in_(sa.select(former_refs.c.version_id).filter_by(tree_id=sa.bindparam("old"))),
    _VERSION.tree_id != sa.bindparam("old"),
    _VERSION.tree_id != sa.bindparam("new"),
)
_TREES_ASIDE: Final = sa.select(_VERSION.tree_id).where(_IS_ASIDE).distinct()
_OTHERS: Final = _Move(_VERSION.had_trial & _VERSION.trial_id.is_distinct_from(_TRIAL))
_ASIDE: Final = _Move(_IS_ASIDE)
_OWN: Final = _Move(_IS_OWN)
_OWN_AND_PLAIN: Final = _Move(_IS_OWN | ~_VERSION.had_trial)


class TreeMover:
    """Gives one trial the tree `name`, inside a write transaction."""

    def __init__(
        self, catalog: Catalog, connection: sa.Connection, trial: Trial, name: str
    ) -> None:
        self._catalog = catalog
        self._connection = connection
        self._trial = trial
        self._name = name
        self.tree_id = self._id_of(name)
        """Of the tree that had the name before, if one did."""

    def move_others_out(self) -> None:
        """Move the versions that other trials have saved there to a tree of a like name."""
        if self.tree_id:
            names = (registry.with_suffix(self._name, f"old{n or ''}") for n in itertools.count())
            unused = next(n for n in names if not self._id_of(n) and not self._owner_of(n))
            self._move(_OTHERS, {"source": self.tree_id}, unused)

    def move_own_in(self) -> None:
        """Bring its versions, and those of no trial unless its old tree is another trial's."""
        if not (old_id := self._id_of(self._trial.tree_name)):
            return
        given = {"trial": self._trial.id, "old": old_id, "new": self.tree_id or 0}
        for aside_id in self._connection.scalars(_TREES_ASIDE, given).all():
            self._move(_ASIDE, {**given, "source": aside_id}, self._name)
        if old_id != self.tree_id:
            owner = self._owner_of(self._trial.tree_name)
            move = _OWN if owner and owner.id != self._trial.id else _OWN_AND_PLAIN
            self._move(move, {"source": old_id}, self._name)

    def _move(self, move: _Move, given: Mapping[str, int], name: str) -> None:
        """The versions keep their numbers, unless the tree `name` has used those.

        Their old refs go on working.
        """
        connection, workspace_id = self._connection, self._trial.workspace_id
        given = {**given, "trial": self._trial.id}
        if (first := connection.scalar(move.first_number, given)) is None:
            return
        self._catalog.lock(connection, f"aliases {workspace_id}")
        target_id, used = versions.take_numbers(self._catalog, connection, workspace_id, name, 0)
        shift = max(0, used + 1 - first)
        spent = connection.scalar(_LAST_NUMBER, given) or 0
        versions.take_numbers(self._catalog, connection, workspace_id, name, spent + shift - used)
        connection.execute(move.keep_refs, given)
        given = {**given, "target": target_id, "shift": shift}
        try:
            connection.execute(move.move_aliases, given)
        except sa.exc.IntegrityError:
            raise AlreadyExists(
                f"the tree {name!r} and this trial's tree have an alias with the same name; remove "
                "the alias from one of the trees, or choose another name"
            ) from None
        connection.execute(_MOVE_ALIAS_HISTORY, given)
        connection.execute(move.move_versions, given)

    def _id_of(self, name: str) -> int | None:
        key = {"workspace": self._trial.workspace_id, "name": name}
        tree_id: int | None = self._connection.scalar(_TREE_ID, key)
        return tree_id

    def _owner_of(self, name: str) -> Trial | None:
        return registry.trial_of_tree(self._connection, self._trial.workspace_id, name)
