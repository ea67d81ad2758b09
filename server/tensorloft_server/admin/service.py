"""Who may administer the store, and the background collection and compaction."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from tensorloft._core.errors import Conflict
from tensorloft._core.refs import tree_name
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.admin import backups
from tensorloft_server.admin.checker import Checked, Checker, Damage
from tensorloft_server.admin.cleaner import Cleaner
from tensorloft_server.admin.quotas import Quotas
from tensorloft_server.admin.refusals import Refusals
from tensorloft_server.admin.repairs import Repairs
from tensorloft_server.admin.trash import Trash
from tensorloft_server.admin.usage import Usage
from tensorloft_server.contents.collector import Collected
from tensorloft_server.contents.compactor import Compacted
from tensorloft_server.contents.service import Contents
from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.trees.service import Trees


class Admin:
    """The admin domain: usage, the trash, collection, compaction, checks, repairs and backups."""

    def __init__(self, runtime: Runtime, contents: Contents, runs: Runs, trees: Trees) -> None:
        self.store_id = runtime.store.id
        self._runtime = runtime
        self._leases = contents.leases
        self._trees = trees
        self._checker = Checker(runtime, runs, trees)
        self._refusals = Refusals(runtime.catalog)
        self.usage = Usage(runtime, self._refusals)
        self.repairs = Repairs(runtime.catalog, contents)
        self.trash = Trash(runtime, contents, runs)
        contents.room.quotas = quotas = Quotas(runtime.catalog, self._refusals)
        self._cleaner = Cleaner(runtime, contents, trees, self.trash, quotas)
        contents.room.trim_trash = self._cleaner.trim_trash
        contents.room.note_refusal = self._refusals.note
        contents.room.free_up = self._cleaner.free_up
        self._background = Periodic(
            "collecting garbage", runtime.settings.gc_interval_s, self._cleaner.collect_due
        )
        self._compacting = Periodic(
            "compacting history", runtime.settings.compact_idle_s, trees.history.maintain
        )
        backups.clear_scratch(runtime.settings.data)

    def start(self) -> None:
        self._runtime.catalog.make_room()
        self._refusals.writer.start()
        if self._runtime.settings.gc_interval_s:
            self._background.start()
        if self._runtime.settings.compact_idle_s:
            self._compacting.start()

    def stop(self) -> None:
        self._compacting.stop()
        self._background.stop()
        self._refusals.writer.stop()

    def collect(self, caller: Caller, empty_trash: bool) -> Collected:
        caller.require_admin()
        return self._cleaner.collect_all(caller, empty_trash)

    def compact(self, caller: Caller, name: str) -> Iterator[Compacted]:
        """Compact the history of a tree, or with no name of every tree that the caller may edit."""
        if caller.is_admin and not name:
            return self._trees.history.compact(None, None)
        workspace_id = caller.require(Role.EDITOR)
        name = name and self._trees.resolve(caller, tree_name(name)).name
        return self._trees.history.compact(workspace_id, name)

    def check(self, caller: Caller, deep: bool, trash: bool) -> Iterator[Checked | Damage]:
        caller.require_admin()
        return self._checker.check(deep, trash)

    def backup(
        self, caller: Caller, store_id: str, held: Iterable[str]
    ) -> AbstractContextManager[backups.Snapshot]:
        """Return a snapshot for a caller who has the blobs `held` of the store `store_id`."""
        caller.require_admin()
        if store_id not in ("", self.store_id):
            raise Conflict(
                "the backup folder already holds a backup of another store; use an empty folder"
            )
        return backups.snapshot(self._runtime, self._leases, set(held))
