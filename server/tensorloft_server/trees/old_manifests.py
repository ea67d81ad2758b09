"""Moving what is large out of the manifests that earlier releases kept whole in the catalog."""

import logging
import threading
from collections import deque
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import StorageFull
from tensorloft_server.contents import pieces
from tensorloft_server.contents.service import Contents
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.trees import manifests, tables, versions
from tensorloft_server.trees.manifests import Row
from tensorloft_server.trees.versions import STORED_VERSIONS, StoredVersion

log = logging.getLogger(__name__)

_QUEUE: Final = tables.old_manifests
_ID: Final = tables.versions.c.id
_VERSIONS_AT_ONCE: Final = 200


class OldManifests:
    """Works through `old_manifests`. A version reads the same before, during and after its step."""

    def __init__(self, runtime: Runtime, contents: Contents) -> None:
        self._catalog = runtime.catalog
        self._stopping = runtime.stopping
        self._leases = contents.leases
        self._values = contents.values
        self._working = threading.Lock()

    def move_large_leaves(self) -> int:
        """Rewrite the waiting manifests, one a transaction, and return how many that was.

        It ends early when the server stops, and leaves for its next call those that have no room.
        """
        moved_count = after_id = 0
        waiting = STORED_VERSIONS.join(_QUEUE, _QUEUE.c.version_id == _ID)
        with self._working:
            while not self._stopping.is_set():
                page = waiting.where(after_id < _QUEUE.c.version_id).order_by(_QUEUE.c.version_id)
                with self._catalog.read() as connection:
                    found = versions.select(connection, page.limit(_VERSIONS_AT_ONCE))
                if not found:
                    break
                after_id = found[-1].id
                try:
                    moved_count += self._move_each(found)
                except StorageFull:
                    log.info("there is no room yet to move large leaves out of the catalog")
                    break
        return moved_count

    def _move_each(self, found: list[StoredVersion]) -> int:
        moved_count, small_ids = 0, []
        for version in found:
            if self._stopping.is_set():
                break
            try:
                if self._move(version):
                    moved_count += 1
                else:
                    small_ids.append(version.id)
            except (StorageFull, pieces.Unreadable):  # A smaller one may still fit.
                continue
        if small_ids:
            with self._catalog.write() as connection:
                connection.execute(_QUEUE.delete().where(_QUEUE.c.version_id.in_(small_ids)))
        return moved_count

    def _move(self, version: StoredVersion) -> bool:
        """Return False if there is nothing to move, or the manifest is for `fsck` to report."""
        own_row = tables.manifests.c.version_id == version.id
        with self._catalog.read() as connection:
            stored = connection.scalar(sa.select(tables.manifests.c.data).where(own_row))
        if not stored or not (old := Row.decode(stored)).data or stored[0] == 0:
            return False
        row, digest, _, values = manifests.encode_row(
            old.data, old.leaves, manifests.held(old.leaves)
        )
        if not values or not old.digest == digest == version.manifest_digest:
            return False
        with self._leases.held(version.workspace_id) as lease:
            ids = self._values.store(lease, values)
            with self._catalog.read() as connection:
                copies = pieces.by_id(connection, ids)
            for copy in copies.values():  # One that was there already may have rotted unnoticed.
                deque(self._values.stream(copy), 0)
            with self._leases.transaction() as connection:
                self._leases.renew(connection, lease)
                still_there = sa.select(_ID).filter_by(id=version.id).with_for_update(read=True)
                done = _QUEUE.delete().where(_QUEUE.c.version_id == version.id)
                if connection.scalar(still_there) and connection.execute(done).rowcount:
                    connection.execute(tables.manifests.update().where(own_row).values(data=row))
                    connection.execute(
                        self._catalog.insert(tables.version_contents).on_conflict_do_nothing(),
                        [{"version_id": version.id, "content_id": each} for each in copies],
                    )
        return True
