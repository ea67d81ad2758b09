"""The trash, as one list over versions, trials and experiments: who may see it and restore."""

import re
import secrets
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import AlreadyExists, Conflict, InvalidInput, NotFound
from tensorloft._core.refs import Ref
from tensorloft._core.text import trimmed
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.service import Contents
from tensorloft_server.runs import trash as run_trash
from tensorloft_server.runs.service import Runs
from tensorloft_server.runs.tables import trials
from tensorloft_server.runs.trials.registry import TREES_AT_ONCE
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage import paging
from tensorloft_server.storage.catalog import AnyRow, batches
from tensorloft_server.storage.schema import Text, now_us
from tensorloft_server.trees import tables, versions
from tensorloft_server.trees import trash as tree_trash

_NO_SIZE: Final = sa.cast(None, sa.BigInteger).label("size_bytes")
_IS_LISTED: Final = ~sa.exists().where(tree_trash.WITH_ITS_TRIAL).correlate(tables.versions)
_ENTRIES: Final = sa.union_all(
    *(
        query.add_columns(
            sa.cast(sa.literal(kind), Text).label("kind"), size, is_listed.label("is_listed")
        )
        for kind, query, size, is_listed in (
            ("experiment", run_trash.EXPERIMENTS, _NO_SIZE, sa.true()),
            ("trial", run_trash.TRIALS, _NO_SIZE, sa.true()),
            ("version", tree_trash.VERSIONS, tables.versions.c.size_bytes, _IS_LISTED),
        )
    )
).subquery()
"""A checkpoint that went with its trial is not listed, but can still be restored by its ref."""
_ENTRY: Final = _ENTRIES.c
_ORDER: Final = _ENTRY.deleted_us, _ENTRY.kind, _ENTRY.id
_ID: Final = re.compile("(experiment|trial|version):([0-9]{1,18})")


@dataclass(frozen=True)
class TrashEntry:
    """Something that was deleted, and can be restored."""

    id: str
    """Such as "trial:12"."""
    kind: str
    """One of "version", "trial" and "experiment"."""
    name: str
    deleted_by: str
    deleted_us: int
    expires_us: int
    size_bytes: int | None
    """Of a version's tensors, or of the checkpoints that went with a trial or an experiment."""
    checkpoint_count: int


class Trash:
    """Lists, restores and empties what people have deleted."""

    def __init__(self, runtime: Runtime, contents: Contents, runs: Runs) -> None:
        self._catalog = runtime.catalog
        self._stopping = runtime.stopping
        self._leases = contents.leases
        self._room = contents.room
        self._runs = runs
        self.kept_us = round(runtime.settings.trash_days * 86_400e6)

    def entries(
        self, caller: Caller, page_size: int = 0, page_token: str = "", search: str = ""
    ) -> tuple[list[TrashEntry], str]:
        """Return a page of the workspace's trash, the last deleted first.

        Each word of `search` must be part of an entry's name, its kind or who deleted it.
        """
        query = sa.select(_ENTRIES).filter_by(workspace_id=caller.require(Role.VIEWER))
        query = query.where(_ENTRY.is_listed).order_by(*map(sa.desc, _ORDER))
        words = search.casefold().split()

        def matches(row: AnyRow) -> bool:  # Not in SQL: the databases fold only ASCII alike.
            text = f"{row.name} {row.kind} {row.deleted_by}".casefold()
            return all(word in text for word in words)

        size = paging.page_size(page_size)
        if after := paging.after_key(page_token, int, str, int):
            last = sa.tuple_(*after, types=[sa.BigInteger(), Text, sa.BigInteger()])
            query = query.where(sa.tuple_(*_ORDER) < last)
        with self._catalog.read() as connection:
            with connection.execute(query if words else query.limit(size + 1)) as found:
                rows = list(islice(filter(matches, found), size + 1))
            page = [self._decode(connection, row) for row in rows[:size]]
        if len(rows) <= size:
            return page, ""
        return page, paging.page_token(*(rows[size - 1]._mapping[each] for each in _ORDER))

    def restore(self, caller: Caller, target: str, new_name: str = "", request_id: str = "") -> int:
        """Put back an entry, given by its id or name, and return how many entries that was.

        A name means what was last deleted under it: an experiment, a trial, or a tree's versions.
        """
        workspace_id = caller.require(Role.EDITOR)
        key = versions.key_of("undelete", workspace_id, target, request_id or secrets.token_hex())
        done = tables.deletions.c
        with self._leases.transaction() as connection:
            self._catalog.lock(connection, "trash")
            count = connection.scalar(sa.select(done.deleted_count).where(done.request_key == key))
            if count is not None:
                return int(count)
            found = _find(connection, workspace_id, target, bool(new_name))
            if new_name and {row.kind for row in found} == {"version"}:
                raise InvalidInput(
                    "a version can only be restored under its original ref; do not pass a new name"
                )
            left: list[int] = []
            count = sum(self._restore(connection, caller, row, new_name, left) for row in found)
            if not count:
                raise NotFound(
                    f"the trash has nothing named {target[:600]!r}; see `tensorloft trash list`"
                )
            self._room.quotas.check(connection, workspace_id, recount=True)
            noted = {"request_key": key, "deleted_count": count, "created_us": now_us()}
            connection.execute(tables.deletions.insert(), noted)
        self._restore_trials(left)
        if found[0].kind == "experiment":
            self._runs.name_trees(found[0].id)
        return count

    def deletion_times(self, workspace_id: int | None = None) -> list[int]:
        with self._catalog.read() as connection:
            return deletion_times(connection, workspace_id)

    def empty(
        self,
        until_us: int,
        reason: str,
        caller: Caller | None = None,
        workspace_id: int | None = None,
    ) -> int:
        """Remove for good what was deleted until then, and return how many entries that was.

        Without `workspace_id` it covers every workspace. It also finishes what an earlier call
        left. There is no access check.
        """
        due = sa.select(_ENTRY.workspace_id, _ENTRY.kind).where(_ENTRY.deleted_us <= until_us)
        due = due.where(_ENTRY.is_listed, _is_in(workspace_id))
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        self._catalog.make_room()
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "trash")
            for its_id, kind in connection.execute(due):
                counts[its_id][f"{kind}s"] += 1
            for its_id, kinds in counts.items():
                record(
                    connection, caller, "trash.empty", reason, workspace_id=its_id, details=kinds
                )
            run_trash.give_up(connection, until_us, workspace_id)
            tree_trash.give_up(connection, until_us, workspace_id)
        tree_trash.remove_given_up(self._catalog, self._leases, self._stopping)
        run_trash.remove_given_up(self._catalog, self._stopping)
        return sum(kinds.total() for kinds in counts.values())

    def _restore_trials(self, ids: list[int]) -> None:
        """Put back, a few at a time, the trials that their experiment has come back without."""
        for start in range(0, len(ids), TREES_AT_ONCE):
            with self._catalog.write() as connection:
                self._catalog.lock(connection, "trash")
                for trial_id in ids[start : start + TREES_AT_ONCE]:
                    # One that cannot come back stays listed, and restoring it says why.
                    with suppress(AlreadyExists, Conflict, NotFound), connection.begin_nested():
                        run_trash.restore_trial(connection, self._runs, trial_id, "")

    def _restore(
        self, connection: sa.Connection, caller: Caller, row: AnyRow, name: str, left: list[int]
    ) -> bool:
        """Put back one entry, and add to `left` the trials that are still to follow it."""
        if row.kind != "version":
            tree_trash.restore_checkpoints(connection, _trials_of(row))
        if row.kind == "experiment":
            left += run_trash.restore_experiment(connection, self._runs, row.id, name)
        elif row.kind == "trial":
            run_trash.restore_trial(connection, self._runs, row.id, name)
        elif not tree_trash.restore(connection, row.id):
            return False
        record(
            connection,
            caller,
            f"{row.kind}.restore",
            row.name,
            workspace_id=row.workspace_id,
            details={"as": (row.kind != "version" and name) or None},
        )
        return True

    def _decode(self, connection: sa.Connection, row: AnyRow) -> TrashEntry:
        count, size_bytes = 0, row.size_bytes
        if row.kind != "version":
            count, size_bytes = tree_trash.count_checkpoints(connection, _trials_of(row))
        times = row.deleted_us, row.deleted_us + self.kept_us
        return TrashEntry(
            f"{row.kind}:{row.id}", row.kind, row.name, row.deleted_by, *times, size_bytes, count
        )


def deletion_times(connection: sa.Connection, workspace_id: int | None) -> list[int]:
    """Return when the entries of one workspace, or of every workspace, were deleted, in order."""
    query = sa.select(_ENTRY.deleted_us).where(_is_in(workspace_id)).distinct()
    return list(connection.scalars(query.order_by(_ENTRY.deleted_us)))


def _is_in(workspace_id: int | None) -> sa.ColumnElement[bool]:
    return sa.true() if workspace_id is None else _ENTRY.workspace_id == workspace_id


def _trials_of(entry: AnyRow) -> sa.ColumnElement[bool]:
    column = trials.c.id if entry.kind == "trial" else trials.c.experiment_id
    return column == int(entry.id)


def _find(
    connection: sa.Connection, workspace_id: int, target: str, is_renamed: bool
) -> list[AnyRow]:
    """Return the entries that `target` means.

    A trial and the last of its checkpoints count as one deletion, in which the trial is first.
    """
    ours = sa.select(_ENTRIES).filter_by(workspace_id=workspace_id)
    if given := _ID.fullmatch(trimmed(target)):
        one = _ENTRY.kind == given[1], _ENTRY.id == sa.literal(int(given[2]), sa.BigInteger)
        if found := list(connection.execute(ours.where(*one))):
            return found
    if "\0" in target:
        return []
    names = {target, trimmed(target)}
    last = ours.where(_ENTRY.name.in_(names)).order_by(_ENTRY.deleted_us.desc())
    holder = connection.execute(last.where(_ENTRY.kind != "version").limit(1)).first()
    saved: list[AnyRow] = []
    with suppress(InvalidInput):  # A trial's name need not be a ref.
        for ids in batches(tree_trash.named(connection, workspace_id, Ref.parse(target))):
            saved += connection.execute(ours.where(_ENTRY.kind == "version", _ENTRY.id.in_(ids)))
    last_us = max((row.deleted_us for row in (holder, *saved) if row), default=0)
    run_trash.refuse_part_of_experiment(connection, workspace_id, names, last_us)
    if not (holder and saved):
        return [holder] if holder else saved
    if holder.deleted_us == saved[0].deleted_us:  # They went with it, and come back with it.
        return [holder]
    ids_saved = {row.id for row in saved}
    if holder.kind == "trial" and tree_trash.were_its_last(connection, holder.id, ids_saved):
        return [holder, *saved]
    return [holder] if is_renamed or holder.deleted_us > saved[0].deleted_us else saved
