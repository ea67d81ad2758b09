"""Writing pieces into a blob, one after another.

The order is what makes a save durable: the blob's row, then its bytes and their fsync, and only
then the rows of its contents. A crash leaves garbage that the collector knows, and nothing worse.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import KIB, TENSOR_BYTES
from tensorloft._values.blocks import DIGESTS_PER_CALL, PieceHasher, View, block_bytes_for
from tensorloft._values.tensors.memory import aligned
from tensorloft_server.contents.leases import Lease, Leases
from tensorloft_server.contents.pieces import select_by_digest
from tensorloft_server.contents.room import Room
from tensorloft_server.contents.tables import blobs, contents
from tensorloft_server.contents.trust import unverified_blobs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage import bulk
from tensorloft_server.storage.blobs import BlobWriter

BLOB_FOLDER: Final = "packs"
BLOB_KEY: Final = re.compile(f"{BLOB_FOLDER}/[0-9a-f]/[0-9a-f]{{32}}")
_BUFFER_BYTES: Final = 128 * KIB
_MOVED: Final = ", ".join(
    f"{name} = excluded.{name}"
    for name in contents.c.keys()  # noqa: SIM118
    if name not in ("id", "workspace_id", "digest")
)
"""What changes in a content's row when it moves to a new copy."""
_ADD_BLOB: Final = blobs.insert().returning(blobs.c.id)
_FINISH_BLOB: Final = blobs.update().where(
    blobs.c.id == sa.bindparam("blob"), blobs.c.size_bytes == 0
)
_COUNT_IN_BLOB: Final = sa.select(sa.func.count()).where(contents.c.blob_id == sa.bindparam("blob"))


class Pack:
    """A blob that is being written."""

    def __init__(self, writer: BlobWriter, leases: Leases, lease: Lease) -> None:
        self.size_bytes = 0
        self.rows: dict[bytes, dict[str, Any]] = {}
        self.sent_bytes: int | None = None
        """What the saver sent, if that is not the pieces themselves."""
        self._writer = writer
        self._leases = leases
        self._lease = lease
        self._buffer = bytearray()

    def add(self, chunks: Iterable[View], expected_bytes: int = 0) -> tuple[bytes, int]:
        """Append a piece, and return its digest and size."""
        offset = aligned(self.size_bytes)
        self._buffer += bytes(offset - self.size_bytes)
        block_bytes = block_bytes_for(expected_bytes)
        hasher = PieceHasher(block_bytes)
        for chunk in chunks:
            hasher.update(chunk)
            self._write(chunk)
        self.size_bytes = offset + hasher.size_bytes
        digest = hasher.digest()
        if hasher.size_bytes:
            self.rows[digest] = {
                "digest": digest,
                "size_bytes": hasher.size_bytes,
                "blob_offset": offset,
                "block_bytes": block_bytes,
                "checksums": hasher.checksums(),
            }
        return digest, hasher.size_bytes

    def flush(self) -> None:
        if self._buffer:
            self._writer.write(bytes(self._buffer))
            self._buffer.clear()

    def _write(self, chunk: View) -> None:
        self._leases.keep_alive(self._lease)
        if len(self._buffer) + len(chunk) > _BUFFER_BYTES:
            self.flush()
        if len(chunk) > _BUFFER_BYTES:
            self._writer.write(chunk)
        else:
            self._buffer += chunk


class Packs:
    """Writes new packs, and records their contents once they are durable."""

    def __init__(self, runtime: Runtime, leases: Leases, room: Room) -> None:
        self.room = room
        self._blobs = runtime.blobs
        self._leases = leases

    @contextmanager
    def writing(
        self, lease: Lease, expected_bytes: int, replacing: int | None = None
    ) -> Iterator[Pack]:
        """Yield a new pack. When the block ends, its pieces are durable and held by `lease`.

        A piece that the workspace has already stays where it is, unless that copy is damaged, is
        unverified, or is in the blob `replacing`.
        """
        blob_id, key = self.add_blob(lease, expected_bytes)
        with self._leases.while_writing(lease), self._blobs.create(key, expected_bytes) as writer:
            pack = Pack(writer, self._leases, lease)
            yield pack
            pack.flush()
        self.record(
            lease, blob_id, pack.size_bytes, pack.rows, replacing, sent_bytes=pack.sent_bytes
        )

    def add_blob(self, lease: Lease, expected_bytes: int) -> tuple[int, str]:
        """Add the row of a blob that is about to be written, and return its id and key."""
        assert lease.workspace_id is not None
        if lease.purpose == "upload":
            self.room.require(lease.workspace_id, expected_bytes)
        else:
            self.room.check(expected_bytes, use_reserve=lease.purpose == "collecting")
        name = secrets.token_hex(16)
        key = f"{BLOB_FOLDER}/{name[0]}/{name}"
        with self._leases.transaction() as connection:
            self._leases.renew(connection, lease)
            row = {"workspace_id": lease.workspace_id, "key": key, "size_bytes": 0}
            blob_id = connection.execute(_ADD_BLOB, row).scalar_one()
            self._leases.pin(connection, lease, [blob_id])
        if lease.purpose == "upload":
            self.room.expect(lease.workspace_id, blob_id, expected_bytes)
        return blob_id, key

    def record(
        self,
        lease: Lease,
        blob_id: int,
        size_bytes: int,
        pieces: Mapping[bytes, dict[str, Any]],
        replacing: int | None = None,
        *,
        sent_bytes: int | None = None,
        vouched_by: str | None = None,
    ) -> None:
        """Record the contents of a durable blob, once.

        If the server has not hashed them, `vouched_by` is the user who has. They then replace none.
        """
        assert lease.workspace_id is not None
        self.room.arrived(blob_id)
        digests = sorted(pieces)  # One order of locking, so that two uploads cannot deadlock.
        place = {"workspace_id": lease.workspace_id, "blob_id": blob_id, "damaged": False}
        columns = bulk.columns_of([pieces[digest] for digest in digests])
        if sent_bytes is None:
            sent_bytes = sum(columns.get("size_bytes", ()))
        columns |= {name: [value] * len(digests) for name, value in place.items()}
        with self._leases.transaction() as connection:
            finished = {"blob": blob_id, "size_bytes": size_bytes}
            is_first = connection.execute(_FINISH_BLOB, finished).rowcount
            self._leases.renew(connection, lease, sent_bytes if is_first else 0)
            if not (is_first and digests):
                return
            if vouched_by is not None:
                unverified = {"blob_id": blob_id, "username": vouched_by}
                connection.execute(unverified_blobs.insert(), unverified)
            on_conflict = _moving_here(replacing) if vouched_by is None else "DO NOTHING"
            bulk.insert(connection, contents, columns, on_conflict)
            if connection.scalar(_COUNT_IN_BLOB, {"blob": blob_id}) != len(digests):
                # Another upload got there first.
                query = sa.select(contents.c.blob_id).distinct()
                holders = select_by_digest(connection, query, lease.workspace_id, digests)
                self._leases.pin(connection, lease, {row.blob_id for row in holders})


def _moving_here(replacing: int | None) -> str:
    """Return the SQL that moves a content whose copy is damaged, unverified or being replaced."""
    return (
        f"(workspace_id, digest) DO UPDATE SET {_MOVED} WHERE contents.damaged "
        f"OR contents.blob_id = {replacing or 0:d} "
        f"OR contents.blob_id IN (SELECT blob_id FROM {unverified_blobs.name})"
    )


def check_piece_list(digests: Sequence[bytes], sizes: Sequence[int]) -> None:
    """Raise `InvalidInput` unless a caller's list of pieces can be one pack's."""
    if not 0 < len(digests) == len(sizes) <= DIGESTS_PER_CALL or not all(sizes):
        raise InvalidInput(
            f"an upload has from 1 to {DIGESTS_PER_CALL:,} pieces, each with a digest and a "
            f"size above 0; this one has {len(digests):,} digests and {len(sizes):,} sizes"
        )
    TENSOR_BYTES.check(sum(sizes), "the upload")
