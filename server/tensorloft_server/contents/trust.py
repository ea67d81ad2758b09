"""Blobs that the server has not hashed itself. They serve no other user until it has.

A content is unverified for as long as it lies in such a blob, since whatever moves one hashes it.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, TypeVar

import sqlalchemy as sa

from tensorloft._core.errors import Conflict
from tensorloft._values.blocks import PieceHasher
from tensorloft._values.chunks import ChunkReader
from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft_server.contents.leases import Lease, Leases
from tensorloft_server.contents.pieces import select_by_digest
from tensorloft_server.contents.tables import blobs, contents
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.blobs import BlobStore, MissingBlob
from tensorloft_server.storage.catalog import batches
from tensorloft_server.storage.schema import Text, metadata

T = TypeVar("T")

_ROUNDS: Final = 4

unverified_blobs: Final = sa.Table(
    "unverified_blobs",
    metadata,
    sa.Column("blob_id", sa.ForeignKey("blobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("username", Text, nullable=False),
)


class _Unverified(Exception):
    """A version would rest on blobs that only another user has vouched for."""

    def __init__(self, blob_ids: Collection[int]) -> None:
        self.blob_ids = blob_ids


class Trust:
    """Verifies a blob when another user first needs it."""

    def __init__(self, runtime: Runtime, leases: Leases) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._leases = leases

    def require(
        self,
        connection: sa.Connection,
        workspace_id: int,
        digests: Sequence[bytes],
        usernames: Collection[str],
    ) -> None:
        """Leave the transaction, for `publish`, unless all these users may rest on the contents."""
        others = sa.select(unverified_blobs).join(blobs).where(blobs.c.workspace_id == workspace_id)
        if len(set(usernames)) == 1:
            others = others.where(unverified_blobs.c.username.not_in(usernames))
        if connection.execute(others.limit(1)).first() is None:
            return  # Far cheaper than looking up thousands of digests.
        query = sa.select(unverified_blobs).join(
            contents, contents.c.blob_id == unverified_blobs.c.blob_id
        )
        rows = select_by_digest(connection, query.distinct(), workspace_id, digests)
        if foreign := {row.blob_id for row in rows if set(usernames) != {row.username}}:
            raise _Unverified(foreign)

    def publish(self, transact: Callable[[], T], lease: Lease) -> T:
        """Call `transact` until its `require` passes. Contents that prove false become damaged."""

        def keep_alive() -> None:
            try:
                self._leases.keep_alive(lease)
            except Conflict:  # A commit needs no lease.
                lease.renewed_at = math.inf

        for _ in range(_ROUNDS):
            try:
                return transact()
            except _Unverified as needed:
                blob_ids = sorted(needed.blob_ids)
            for blob_id in blob_ids:
                self._verify(blob_id, keep_alive)
        raise Conflict("other uploads keep replacing the version's pieces; save the version again")

    def _verify(self, blob_id: int, keep_alive: Callable[[], object]) -> None:
        is_here = contents.c.blob_id == blob_id
        with self._catalog.read() as connection:
            key = connection.scalar(
                sa.select(blobs.c.key).join(unverified_blobs).where(blobs.c.id == blob_id)
            )
            rows = connection.execute(sa.select(contents).where(is_here)).mappings().all()
        if key is None:
            return
        false_ids = [row["id"] for row in mismatches(self._blobs, key, rows, keep_alive)]
        with self._leases.transaction(collecting=True) as connection:
            for batch in batches(false_ids):
                false = contents.update().where(is_here, contents.c.id.in_(batch))
                connection.execute(false.values(damaged=True))
            verified = unverified_blobs.c.blob_id == blob_id
            connection.execute(unverified_blobs.delete().where(verified))


def mismatches(
    store: BlobStore, key: str, rows: Iterable[Mapping[Any, Any]], keep_alive: Callable[[], object]
) -> Iterator[Mapping[Any, Any]]:
    """Read a blob of plain pieces once, and yield the rows of `contents` that it belies."""
    in_order = sorted(rows, key=lambda row: row["blob_offset"])

    def chunks() -> Iterator[bytes]:
        end = in_order[-1]["blob_offset"] + in_order[-1]["size_bytes"]
        with suppress(MissingBlob):
            for chunk in store.read(key, 0, end, MESSAGE_BYTES):
                keep_alive()
                yield chunk

    reader, at = ChunkReader(chunks()), 0
    for row in in_order:
        reader.skip(row["blob_offset"] - at)
        hasher = PieceHasher(row["block_bytes"])
        for chunk in reader.take(row["size_bytes"]):
            hasher.update(chunk)
        found = hasher.size_bytes, hasher.digest(), hasher.checksums()
        if found != (row["size_bytes"], row["digest"], row["checksums"]):
            yield row
        at = row["blob_offset"] + row["size_bytes"]
