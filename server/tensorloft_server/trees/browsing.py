"""What the console asks of trees: searches, and pages of versions by position."""

from collections.abc import Sequence

import sqlalchemy as sa

from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.runs.tables import attempts
from tensorloft_server.storage.catalog import AnySelect, Catalog
from tensorloft_server.trees import tables, versions
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import ALL_VERSIONS, StoredVersion

_NUMBER = tables.versions.c.number
_STEP = tables.versions.c.step


class TreeBrowser:
    """Read-only questions about the trees of the caller's workspace."""

    def __init__(self, catalog: Catalog, trees: Trees) -> None:
        self._catalog = catalog
        self._trees = trees

    def names(self, caller: Caller, part: str) -> list[str]:
        """Return the names that contain `part`, in any case, sorted."""
        name, wanted = tables.trees.c.name, part.casefold()
        query = _visible(caller).with_only_columns(name).distinct().order_by(name)
        with self._catalog.read() as connection:
            # Here, since the databases fold only ASCII alike.
            return [each for each in connection.scalars(query) if wanted in each.casefold()]

    def newest(self, caller: Caller, names: Sequence[str]) -> list[StoredVersion]:
        """Return the newest version of each of a page of trees, by name."""
        query = _visible(caller).where(tables.trees.c.name.in_(names))
        return self._greatest(query, tables.versions.c.tree_id, _NUMBER)

    def newest_of_trials(
        self, caller: Caller, trial_ids: Sequence[int]
    ) -> dict[int, StoredVersion]:
        """Return, by trial, the last checkpoint that each of a page of trials has not abandoned."""
        trial_id = tables.versions.c.trial_id
        query = _visible(caller).where(trial_id.in_(trial_ids))
        stored = self._greatest(query, trial_id, tables.versions.c.id)
        # Only a second attempt abandons anything, so the others' histories need not be read.
        owner = attempts.c.trial_id
        several = sa.select(owner).where(owner.in_([each.trial_id for each in stored]))
        with self._catalog.read() as connection:
            relaunched = connection.scalars(
                several.group_by(owner).having(sa.func.count() > 1)
            ).all()
        kept = [each for each in stored if each.trial_id not in relaunched]
        return {each.trial_id or 0: each for each in (*kept, *self._trees.on_lines(relaunched))}

    def abandoned(self, shown: Sequence[StoredVersion]) -> set[int]:
        """Return the ids of those versions that their trial has left behind by a rollback."""
        saved = {each.id: each.trial_id for each in shown if each.trial_id}
        return saved.keys() - {each.id for each in self._trees.on_lines(list(set(saved.values())))}

    def count(self, caller: Caller, name: str, after_number: int = 0) -> int:
        query = _named(caller, name).where(after_number < _NUMBER)
        with self._catalog.read() as connection:
            return int(connection.execute(query.with_only_columns(sa.func.count())).scalar_one())

    def page(self, caller: Caller, name: str, start: int, size: int) -> list[StoredVersion]:
        """Return a tree's versions from position `start`, newest first."""
        query = _named(caller, name).order_by(_NUMBER.desc())
        return self._select(query.offset(sa.literal(start, sa.BigInteger)).limit(size))

    def nearest(self, caller: Caller, name: str, value: int, by_step: bool) -> StoredVersion | None:
        """Return the version whose number or step is nearest `value`; the newest of equals."""
        column = _STEP if by_step else _NUMBER
        distance = sa.func.abs(sa.cast(column, sa.Double) - float(value))
        query = _named(caller, name).where(column.is_not(None))
        return next(iter(self._select(query.order_by(distance, _NUMBER.desc()).limit(1))), None)

    def neighbour(self, caller: Caller, version: StoredVersion) -> StoredVersion | None:
        """Return the version before this one, or else the one after it."""
        query = _named(caller, version.name).where(sa.literal(version.number) != _NUMBER)
        query = query.order_by(version.number < _NUMBER, sa.func.abs(_NUMBER - version.number))
        return next(iter(self._select(query.limit(1))), None)

    def _greatest(
        self, query: AnySelect, group: sa.Column[int], key: sa.Column[int]
    ) -> list[StoredVersion]:
        greatest = query.with_only_columns(group.label("part"), sa.func.max(key).label("key"))
        top = greatest.group_by(group).subquery()
        query = ALL_VERSIONS.join(top, (group == top.c.part) & (key == top.c["key"]))
        return self._select(query.order_by(tables.trees.c.name))

    def _select(self, query: AnySelect) -> list[StoredVersion]:
        with self._catalog.read() as connection:
            return versions.select(connection, query)


def _visible(caller: Caller) -> AnySelect:
    return ALL_VERSIONS.where(tables.trees.c.workspace_id == caller.require(Role.VIEWER))


def _named(caller: Caller, name: str) -> AnySelect:
    return versions.named(caller.require(Role.VIEWER), name)
