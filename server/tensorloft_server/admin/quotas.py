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

_RECOUNT_S: Final = 30


@dataclass
class _CatalogBytes:
    """What a workspace had in the catalog when last counted, and all that was admitted since."""

    size_bytes: int
    counted_at: float


class Quotas:
    """Refuses what would take a workspace past its quota.

    An exact count reads every reference to a content, so it is made only when a quick upper bound
    does not settle the matter.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._in_catalog: dict[int, _CatalogBytes] = {}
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
            self._in_catalog.pop(workspace_id, None)
        self._check(connection, workspace_id, None)

    def _check(self, connection: sa.Connection, workspace_id: int, more_bytes: int | None) -> None:
        query = sa.select(workspaces.c.name, workspaces.c.quota_bytes).filter_by(id=workspace_id)
        name, quota_bytes = connection.execute(query).one()
        if quota_bytes is None:
            return
        with self._lock:
            known = self._in_catalog.get(workspace_id)
            if known and time.monotonic() - known.counted_at < _RECOUNT_S:
                known.size_bytes += more_bytes or 0
            else:
                known = None
        if known and blob_bytes(connection, workspace_id) + known.size_bytes <= quota_bytes:
            return
        held = Holdings(workspace_id)
        catalog_bytes = held.catalog_bytes(connection)
        with self._lock:
            estimate = catalog_bytes + (more_bytes or 0)
            self._in_catalog[workspace_id] = _CatalogBytes(estimate, time.monotonic())
        if blob_bytes(connection, workspace_id) + estimate <= quota_bytes:
            return
        needed_bytes = estimate + content_bytes(connection, workspace_id, held.has())
        if more_bytes is not None:
            under_way = sa.select(leases.c.sent_bytes).filter_by(workspace_id=workspace_id)
            needed_bytes += total(connection, under_way.where(leases.c.expires_us > now_us()))
        if needed_bytes > quota_bytes:
            raise QuotaExceeded(
                f"workspace {name!r} has a quota of {human_bytes(quota_bytes)}, and this would "
                f"take it to at least {human_bytes(needed_bytes)}; delete versions or trials "
                "(`tensorloft usage --by tree` finds the large ones), or ask a server admin to "
                "raise the quota"
            )
