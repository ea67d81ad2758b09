"""Telling a rank that waits for the others when it should ask after them again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import sqlalchemy as sa

from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.leases import Lease, Leases
from tensorloft_server.contents.tables import leases
from tensorloft_server.runtime.feeds import Wait
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.trees.ranks import LACKS_ROOM
from tensorloft_server.trees.tables import rank_parts

_WAITING: Final = (
    sa.select(leases.c.id, leases.c.workspace_id)
    .join_from(rank_parts, leases)
    .where(
        rank_parts.c.lease_id.in_(sa.bindparam("ids")),
        rank_parts.c.failure.is_(None),
        rank_parts.c.request_key.not_in(
            sa.select(rank_parts.c.request_key).where(LACKS_ROOM).correlate(None)
        ),
        leases.c.expires_us >= sa.bindparam("due_us"),
    )
)


class RankWatches:
    """Makes the streams of `WatchRanks`. One read of the catalog serves all of them."""

    def __init__(self, catalog: Catalog, leases: Leases) -> None:
        self._catalog = catalog
        self._leases = leases

    def watch(self, caller: Caller, upload_id: str) -> Iterator[Wait]:
        """End when the upload's part is gone, its save has failed, or its lease is due."""
        lease = Lease(upload_id, caller.require(Role.EDITOR))
        while lease.has_valid_id:
            yield Wait((self._waiting, lease.id))  # The first wait ends at the next poll.
            with self._catalog.read() as connection:
                if self._waiting(connection, [lease.id]).get(lease.id) != lease.workspace_id:
                    return

    def _waiting(self, connection: sa.Connection, lease_ids: Sequence[str]) -> Mapping[str, int]:
        """The feed of uploads: the workspace of each one whose rank has nothing new to hear."""
        rows = connection.execute(_WAITING, {"ids": lease_ids, "due_us": self._leases.due_us()})
        return {row.id: row.workspace_id for row in rows}
