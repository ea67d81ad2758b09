"""Holding workspaces to their quotas."""

import sqlalchemy as sa

from tensorloft._core.errors import QuotaExceeded
from tensorloft_server.access.workspaces import quota_bytes
from tensorloft_server.contents.tables import blobs
from tensorloft_server.storage.catalog import Catalog


class Quotas:
    """Refuses what would take a workspace past its quota."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def admit(self, workspace_id: int, size_bytes: int) -> None:
        with self._catalog.read() as connection:
            self.check(connection, workspace_id, size_bytes)

    def check(self, connection: sa.Connection, workspace_id: int, size_bytes: int = 0) -> None:
        if (quota := quota_bytes(connection, workspace_id)) is not None:
            stored = sa.select(sa.func.sum(blobs.c.size_bytes)).filter_by(workspace_id=workspace_id)
            if (connection.scalar(stored) or 0) + size_bytes > quota:
                raise QuotaExceeded("the workspace is past its quota; delete something")
