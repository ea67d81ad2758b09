"""What the console asks of trees: searches, and pages of versions by position."""

from collections.abc import Sequence

import sqlalchemy as sa

from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.runs.tables import attempts
from tensorloft_server.runs.trials.ancestry import Ancestry
from tensorloft_server.runs.trials.attempts import Kind
from tensorloft_server.runs.trials.lineage import Line
from tensorloft_server.storage.catalog import AnySelect, Catalog
from tensorloft_server.trees import tables, versions
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import ALL_VERSIONS, StoredVersion

_ID = tables.versions.c.id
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
        """Return a checkpoint's parent, or the version before this one, or else the next one."""
        if version.trial_id and (parent := self._parents_in(version.trial_id).get(version.id)):
            return parent
        query = _named(caller, version.name).where(sa.literal(version.number) != _NUMBER)
        query = query.order_by(version.number < _NUMBER, sa.func.abs(_NUMBER - version.number))
        return next(iter(self._select(query.limit(1))), None)

    def parents(self, caller: Caller, page: Sequence[StoredVersion]) -> dict[int, StoredVersion]:
        """Return, by id, what each of a page of one tree's versions, newest first, came from.

        That is a checkpoint's nearest stored ancestor, and for any other version the one before it.
        """
        earlier = [*page[1:], *(self.neighbour(caller, each) for each in page[-1:])]
        found = {
            each.id: before
            for each, before in zip(page, earlier, strict=True)
            if before and before.number < each.number and not each.trial_id
        }
        for trial_id in {each.trial_id for each in page if each.trial_id}:
            found |= self._parents_in(trial_id)
        return found

    def _parents_in(self, trial_id: int) -> dict[int, StoredVersion]:
        """Launches that said what they are decide. For the others, the steps do."""
        with self._catalog.read() as connection:
            line, ancestry = Line(connection, trial_id), Ancestry(connection, trial_id)
            every = line.in_order(versions.of_trial(connection, trial_id))
            forked = [each.resumed_version_id for each in line.attempts.values() if each.is_fork]
            origins = versions.select(connection, ALL_VERSIONS.where(_ID.in_(forked)))
        found: dict[int, StoredVersion] = {}
        newest_of: dict[int, StoredVersion] = {}
        for before, version in zip([None, *every], every, strict=False):
            parent = before
            if attempt := line.attempts.get(version.attempt_id or 0):
                if attempt.id in newest_of:
                    parent = newest_of[attempt.id]
                elif attempt.is_fork:
                    parent = next((e for e in origins if e.id == attempt.resumed_version_id), None)
                elif attempt.kind != Kind.SILENT:
                    parent = next(reversed(ancestry.inherited(attempt, every)), None)
                newest_of[attempt.id] = version
            while parent and _is_not_before(parent, version):
                parent = found.get(parent.id)
            if parent and parent.id != version.id:
                found[version.id] = parent
        return found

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


def _is_not_before(earlier: StoredVersion, later: StoredVersion) -> bool:
    """Whoever saves at a step that the trial has passed went back, and left what came after it."""
    if earlier.trial_id != later.trial_id or earlier.step is None or later.step is None:
        return False
    is_repeat = earlier.step == later.step and earlier.attempt_id != later.attempt_id
    return is_repeat or earlier.step > later.step


def _visible(caller: Caller) -> AnySelect:
    return ALL_VERSIONS.where(tables.trees.c.workspace_id == caller.require(Role.VIEWER))


def _named(caller: Caller, name: str) -> AnySelect:
    return versions.named(caller.require(Role.VIEWER), name)
