"""Naming the damaged pieces, and taking good copies of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft._values.blocks import View
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller
from tensorloft_server.access.tables import workspaces
from tensorloft_server.contents.collector import is_referenced
from tensorloft_server.contents.receiving import receive
from tensorloft_server.contents.service import Contents
from tensorloft_server.contents.tables import WITH_ENCODINGS, contents, encodings
from tensorloft_server.storage.catalog import AnySelect, Catalog


@dataclass(frozen=True)
class DamagedPiece:
    """A content that a read or a check has marked."""

    workspace_id: int
    digest: bytes
    size_bytes: int
    has_damaged_base: bool


class Repairs:
    """Lets a server admin replace damaged contents, whatever their workspace's quota."""

    def __init__(self, catalog: Catalog, byte_store: Contents) -> None:
        self._catalog = catalog
        self._leases = byte_store.leases
        self._packs = byte_store.packs

    def damaged(self, caller: Caller) -> list[DamagedPiece]:
        """Return the marked contents that something needs."""
        caller.require_admin()
        base = contents.alias()
        has_damaged_base = sa.exists().where(base.c.id == encodings.c.base_id, base.c.damaged)
        query: AnySelect = (
            sa.select(*contents.c["workspace_id", "digest", "size_bytes"], has_damaged_base)
            .select_from(WITH_ENCODINGS)
            .where(contents.c.damaged, is_referenced())
            .order_by(contents.c.workspace_id, contents.c.id)
        )
        with self._catalog.read() as connection:
            return [DamagedPiece(*row) for row in connection.execute(query)]

    def replace(
        self,
        caller: Caller,
        workspace_id: int,
        digests: Sequence[bytes],
        sizes: Sequence[int],
        chunks: Iterable[View],
    ) -> None:
        """Store pieces. Each takes the place of the workspace's copy, if that is damaged."""
        caller.require_admin()
        with self._catalog.read() as connection:
            name = connection.scalar(sa.select(workspaces.c.name).filter_by(id=workspace_id))
        if name is None:
            raise NotFound(f"there is no workspace with id {workspace_id}")
        with self._leases.held(workspace_id) as lease:
            receive(self._packs, lease, digests, sizes, chunks)
        with self._catalog.write() as connection:
            details = {"pieces": len(digests), "bytes": sum(sizes)}
            record(
                connection, caller, "store.repair", name, workspace_id=workspace_id, details=details
            )
