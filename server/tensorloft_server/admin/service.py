"""Who may administer the store, and the background collection and compaction."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tensorloft._core.errors import Conflict
from tensorloft._core.refs import tree_name
from tensorloft._core.units import human_bytes
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.tables import workspaces
from tensorloft_server.admin import backups
from tensorloft_server.admin.checker import Checked, Checker, Damage
from tensorloft_server.admin.quotas import Quotas
from tensorloft_server.contents import tables as content_tables
from tensorloft_server.contents.collector import Collected
from tensorloft_server.contents.compactor import Compacted
from tensorloft_server.contents.service import Contents
from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.trees import tables
from tensorloft_server.trees.service import Trees

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Usage:
    """The space that one workspace's trees take."""

    workspace_id: int
    workspace: str
    tree_count: int
    version_count: int
    logical_bytes: int
    live_bytes: int
    stored_bytes: int
    plain_bytes: int
    base_bytes: int


class Admin:
    """The admin domain: usage, garbage collection, compaction, checks and backups."""

    def __init__(self, runtime: Runtime, contents: Contents, runs: Runs, trees: Trees) -> None:
        self.store_id = runtime.store.id
        self._runtime = runtime
        self._leases = contents.leases
        self._trees = trees
        self._checker = Checker(runtime, runs, trees)
        self._collector = contents.collector
        self._collecting = threading.Lock()
        self._background = Periodic(
            "collecting garbage", runtime.settings.gc_interval_s, lambda: self._collect(False)
        )
        self._compacting = Periodic(
            "compacting history", runtime.settings.compact_idle_s, trees.history.maintain
        )
        contents.room.quotas = Quotas(runtime.catalog)
        contents.room.free_up = lambda lacking_bytes: None
        backups.clear_scratch(runtime.settings.data)

    def start(self) -> None:
        self._runtime.catalog.make_room()
        if self._runtime.settings.gc_interval_s:
            self._background.start()
        if self._runtime.settings.compact_idle_s:
            self._compacting.start()

    def stop(self) -> None:
        self._compacting.stop()
        self._background.stop()

    def usage(self, caller: Caller) -> list[Usage]:
        def total(value: sa.ColumnElement[Any], owner: sa.Table) -> sa.Select[Any]:
            return sa.select(sa.func.coalesce(value, 0)).where(
                owner.c.workspace_id == workspaces.c.id
            )

        versions, contents = tables.versions.c, content_tables.contents.c
        of_versions = (
            total(value, tables.trees).join_from(tables.versions, tables.trees)
            for value in (
                sa.func.count(versions.tree_id.distinct()),
                sa.func.count(versions.id),
                sa.func.sum(versions.size_bytes),
            )
        )
        is_used = sa.exists().where(tables.version_contents.c.content_id == contents.id)
        is_base = sa.exists().where(content_tables.encodings.alias().c.base_id == contents.id)
        stored = total(sa.func.sum(content_tables.STORED_BYTES), content_tables.contents)
        stored = stored.select_from(content_tables.WITH_ENCODINGS)
        figures = (
            *of_versions,
            stored.where(is_used | is_base),
            total(sa.func.sum(content_tables.blobs.c.size_bytes), content_tables.blobs),
            total(sa.func.sum(contents.size_bytes), content_tables.contents).where(is_used),
            stored.where(~is_used, is_base),
        )
        query = sa.select(
            workspaces.c.id, workspaces.c.name, *(f.scalar_subquery() for f in figures)
        )
        if not caller.is_admin:
            query = query.where(workspaces.c.id == caller.require(Role.VIEWER))
        with self._runtime.catalog.read() as connection:
            rows = connection.execute(query.order_by(workspaces.c.id)).all()
        return [Usage(row[0], row[1], *map(int, row[2:])) for row in rows]

    def collect(self, caller: Caller) -> Collected:
        caller.require_admin()
        return self._collect(True)

    def compact(self, caller: Caller, name: str) -> Iterator[Compacted]:
        """Compact the history of a tree, or with no name of every tree that the caller may edit."""
        if caller.is_admin and not name:
            return self._trees.history.compact(None, None)
        workspace_id = caller.require(Role.EDITOR)
        name = name and self._trees.resolve(caller, tree_name(name)).name
        return self._trees.history.compact(workspace_id, name)

    def check(self, caller: Caller, deep: bool) -> Iterator[Checked | Damage]:
        caller.require_admin()
        return self._checker.check(deep)

    def backup(
        self, caller: Caller, store_id: str, held: Iterable[str]
    ) -> AbstractContextManager[backups.Snapshot]:
        """Return a snapshot for a caller who has the blobs `held` of the store `store_id`."""
        caller.require_admin()
        if store_id not in ("", self.store_id):
            raise Conflict("that folder has the backup of another store; give an empty folder")
        return backups.snapshot(self._runtime, self._leases, set(held))

    def _collect(self, requested: bool) -> Collected:
        # A background run leaves unknown blobs alone: someone may have put back an old database.
        with self._collecting:
            done = self._collector.collect(unknown_blobs=requested)
            self._trees.expire_deletion_records()
        if done.removed_blob_count:
            log.info("collected %s of garbage", human_bytes(done.freed_bytes))
        return done
