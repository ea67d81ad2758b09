"""Watches of a tree's new versions, and of an alias's moves."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.refs import Ref
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.permits import Permit
from tensorloft_server.access.service import Access
from tensorloft_server.runtime.feeds import Wait
from tensorloft_server.storage import paging
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.trees import tables, versions
from tensorloft_server.trees.tables import alias_changes, trees
from tensorloft_server.trees.versions import StoredVersion

_BATCH: Final = 16
"""Few enough that a response with the largest metadata is one that any client accepts."""
_VERSION: Final = tables.versions.c
_CHANGE: Final = alias_changes.c
_MARKS: Final = sa.select(
    trees.c.workspace_id,
    trees.c.name,
    trees.c.last_number,
    sa.select(sa.func.max(_VERSION.number))
    .where(_VERSION.tree_id == trees.c.id, versions.IS_LIVE)
    .scalar_subquery(),
    sa.select(sa.func.max(alias_changes.c.id))
    .where(alias_changes.c.tree_id == trees.c.id)
    .scalar_subquery(),
)


class News(NamedTuple):
    """What is new to a watcher, the cursor that resumes after it, and what its ref names now."""

    versions: Sequence[StoredVersion]
    cursor: str
    current: StoredVersion | None


class _Position(NamedTuple):
    """The last version, or change of an alias, that a watcher knows of. A cursor holds this."""

    id: int = 0
    time_us: int = 0
    """When it was made, since a store that is restored from a backup gives its ids out again."""
    number: int = 0
    """A version's. Once that has reached `after_number`, no later one is left out."""


class Watches:
    """Makes the streams of `WatchVersions`."""

    def __init__(self, catalog: Catalog, access: Access) -> None:
        self._catalog = catalog
        self._access = access

    def watch(
        self, caller: Caller, text: str, cursor: str = "", after_number: int | None = None
    ) -> Iterator[News | Wait]:
        """Yield the present state at once, and then each change. It follows a renamed trial."""
        workspace_id, ref = caller.require(Role.VIEWER), Ref.parse(text)
        if ref.number or ref.step is not None:
            raise InvalidInput(
                f"{ref} is a fixed version, which never changes; watch {ref.name}, or "
                f"{ref.name}@ALIAS"
            )
        permit = Permit(self._access, caller, workspace_id)
        position = None
        if cursor:
            with self._catalog.read() as connection:
                position = _resume(connection, ref, cursor)
        told = None
        while True:
            with self._catalog.read() as connection:
                current = _find(connection, workspace_id, ref)
                present = Ref(current.name, alias=ref.alias) if current else ref
                kind = _AliasMoves if ref.alias else _NewVersions
                events = kind(connection, workspace_id, present, after_number)
                start = events.start() if position is None else position
                found, position = events.after(start)
            permit.check()
            state = position, current and current.ref
            if state != told:
                told = state
                yield News(found, paging.page_token(*position), current)
            if not events.has_more:
                names = {ref.name, present.name}
                yield Wait(*((_marks, (workspace_id, name)) for name in names), permit.topic)


class _NewVersions:
    """A tree's versions. A position has a version's id, which a rename does not change."""

    def __init__(
        self, connection: sa.Connection, workspace_id: int, ref: Ref, after_number: int | None
    ) -> None:
        self._connection = connection
        self._query = versions.named(workspace_id, ref.name)
        self._after_number = after_number
        self.has_more = False

    def start(self) -> _Position:
        query = self._query.with_only_columns(*_VERSION["id", "created_us", "number"])
        if self._after_number is not None:
            query = query.where(_VERSION.number <= self._after_number)
        last = self._connection.execute(query.order_by(_VERSION.id.desc()).limit(1)).first()
        return _Position(*last or ())

    def after(self, position: _Position) -> tuple[list[StoredVersion], _Position]:
        query = self._query.where(_VERSION.id > position.id)
        if self._after_number and position.number < self._after_number:
            query = query.where(_VERSION.number > self._after_number)
        found = versions.select(self._connection, query.order_by(_VERSION.id).limit(_BATCH))
        self.has_more = len(found) == _BATCH
        if not found:
            return [], position
        last = found[-1]
        return found, _Position(last.id, last.created_us, max(last.number, position.number))


class _AliasMoves:
    """The versions that an alias has moved to. A position is that of a change in its history."""

    def __init__(
        self, connection: sa.Connection, workspace_id: int, ref: Ref, after_number: int | None
    ) -> None:
        self._connection = connection
        self._workspace_id = workspace_id
        self._after_ref = None if after_number is None else f"{ref.name}@{after_number}"
        self._query = (
            sa.select(*_CHANGE["id", "changed_us", "ref"])
            .join(trees)
            .where(trees.c.workspace_id == workspace_id, trees.c.name == ref.name)
            .where(alias_changes.c.alias == ref.alias)
        )
        self.has_more = False

    def start(self) -> _Position:
        last, ref = self._last()
        if self._after_ref is None:
            return last
        moved_there, _ = self._last(_CHANGE.ref == self._after_ref)
        return moved_there if moved_there.id else self._last(_CHANGE.ref != ref)[0]

    def after(self, position: _Position) -> tuple[list[StoredVersion], _Position]:
        query = self._query.where(_CHANGE.id > position.id).order_by(_CHANGE.id)
        rows = self._connection.execute(query.limit(_BATCH)).all()
        self.has_more = len(rows) == _BATCH
        if not rows:
            return [], position
        refs = [self._last(_CHANGE.id <= position.id)[1], *(row.ref for row in rows)]
        moves = [Ref.parse(new) for old, new in pairwise(refs) if new not in ("", old)]
        found = (_find(self._connection, self._workspace_id, ref) for ref in moves)
        return [each for each in found if each], _Position(rows[-1].id, rows[-1].changed_us)

    def _last(self, *conditions: sa.ColumnElement[bool]) -> tuple[_Position, str]:
        query = self._query.where(*conditions).order_by(_CHANGE.id.desc()).limit(1)
        row = self._connection.execute(query).first()
        return (_Position(row.id, row.changed_us), row.ref) if row else (_Position(), "")


def _resume(connection: sa.Connection, ref: Ref, cursor: str) -> _Position:
    """Return a cursor's position, moved back before all that has been made since with its ids."""
    position = _Position(*paging.after_key(cursor, int, int, int) or ())
    key, made = _CHANGE["id", "changed_us"] if ref.alias else _VERSION["id", "created_us"]
    known = sa.select(key).where(key <= position.id, made <= position.time_us)
    return position._replace(id=connection.scalar(known.order_by(key.desc()).limit(1)) or 0)


def _find(connection: sa.Connection, workspace_id: int, ref: Ref) -> StoredVersion | None:
    with suppress(NotFound):
        return versions.resolve(connection, workspace_id, ref)
    return None


def _marks(
    connection: sa.Connection, keys: Sequence[tuple[int, str]]
) -> Mapping[tuple[int, str], object]:
    """The feed of trees, by workspace and name: their last and newest numbers, and last move."""
    workspace_ids, names = map(set, zip(*keys, strict=True))
    query = _MARKS.where(trees.c.workspace_id.in_(workspace_ids), trees.c.name.in_(names))
    return {(row[0], row[1]): row[2:] for row in connection.execute(query)}
