"""Holding workspaces to their quotas, which count what is in use, and not the trash or garbage."""

import threading
import time
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import QuotaExceeded
from tensorloft._core.units import human_bytes
from tensorloft_server.access.tables import workspaces
from tensorloft_server.admin.holdings import Holdings, blob_bytes, content_bytes, total
from tensorloft_server.contents.tables import leases
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees.tables import versions

_RECOUNT_S: Final = 30


@dataclass
class _Count:
    """What a workspace held when it was last counted, and what has been admitted since."""

    counted_at: float
    catalog_bytes: int
    admitted_bytes: int
    content_bytes: int | None = None
    """With the uploads under way. None if the size of its blobs settled the matter."""
    last_version_id: int = 0

    def most_bytes(self, connection: sa.Connection, workspace_id: int) -> int:
        """Return an upper bound of what the workspace uses now."""
        in_blobs = blob_bytes(connection, workspace_id)
        if self.content_bytes is not None:  # A new version may take its bytes from the trash.
            newer = Holdings(workspace_id).versions.where(versions.c.id > self.last_version_id)
            added_bytes = total(connection, newer.with_only_columns(versions.c.size_bytes))
            in_blobs = min(in_blobs, self.content_bytes + added_bytes)
        return in_blobs + self.catalog_bytes + self.admitted_bytes


class Quotas:
    """Refuses what would take a workspace past its quota.

    An exact count reads every reference to a content, so it is made only when a quick upper bound
    does not settle the matter.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._counts: dict[int, _Count] = {}
        self._lock = threading.Lock()

    def admit(self, workspace_id: int, size_bytes: int) -> None:
        """Raise `QuotaExceeded` if so much more, beside the uploads under way, is too much."""
        with self._catalog.read() as connection:
            self._check(connection, workspace_id, size_bytes)

    def check(self, connection: sa.Connection, workspace_id: int, *, recount: bool = False) -> None:
        """Raise `QuotaExceeded` if this transaction leaves the workspace past its quota.

        Give `recount` if it adds rows that `admit` was not told of.
        """
        if recount:
            self._counts.pop(workspace_id, None)
        self._check(connection, workspace_id, None)

    def _check(self, connection: sa.Connection, workspace_id: int, more_bytes: int | None) -> None:
        query = sa.select(workspaces.c.name, workspaces.c.quota_bytes).filter_by(id=workspace_id)
        name, quota_bytes = connection.execute(query).one()
        if quota_bytes is None:
            return
        with self._lock:
            known = self._counts.get(workspace_id)
            if known and time.monotonic() - known.counted_at < _RECOUNT_S:
                known.admitted_bytes += more_bytes or 0
            else:
                known = None
        if known and known.most_bytes(connection, workspace_id) <= quota_bytes:
            return
        held = Holdings(workspace_id)
        count = _Count(time.monotonic(), held.catalog_bytes(connection), more_bytes or 0)
        needed_bytes = count.catalog_bytes + count.admitted_bytes
        with self._lock:
            self._counts[workspace_id] = count
        if count.most_bytes(connection, workspace_id) <= quota_bytes:
            return
        in_contents = content_bytes(connection, held.content_ids())
        if more_bytes is not None:  # Otherwise the count has rows that are not committed.
            under_way = sa.select(leases.c.sent_bytes).filter_by(workspace_id=workspace_id)
            in_contents += total(connection, under_way.where(leases.c.expires_us > now_us()))
            count.last_version_id = connection.scalar(sa.select(sa.func.max(versions.c.id))) or 0
            count.content_bytes = in_contents
        needed_bytes += in_contents
        if needed_bytes > quota_bytes:
            raise QuotaExceeded(
                f"workspace {name!r} has a quota of {human_bytes(quota_bytes)}, and this would "
                f"take it to at least {human_bytes(needed_bytes)}; delete versions or trials "
                "(`tensorloft usage --by tree` finds the large ones), or ask a server admin to "
                "raise the quota"
            )
