"""Packs that a client writes in parts: into the folder, to the bucket, or through the server.

The order is that of `packs`: the blob's row, its bytes and their fsync, and then its contents.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import Conflict, InvalidInput, Unauthenticated
from tensorloft._core.limits import GIB, MIB, TENSOR_BYTES
from tensorloft._values.blocks import CHECKSUM_BYTES, View, block_bytes_for
from tensorloft._values.chunks import ChunkReader, other_digest
from tensorloft._values.tensors.memory import aligned
from tensorloft_server.contents.leases import Lease, Leases
from tensorloft_server.contents.packs import Packs, check_piece_list
from tensorloft_server.contents.pieces import select_by_digest
from tensorloft_server.contents.tables import blobs, contents
from tensorloft_server.contents.trust import mismatches
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.blobs import MissingBlob
from tensorloft_server.storage.folder import FolderBlobs

PART_ROUTE: Final = "/uploads"
_TICKET: Final = "upload ticket"
_TICKET_LIFETIME_S: Final = 12 * 3600
_MD5_BYTES: Final = 16
_MOST_PARTS: Final = 10_000
_LEAST_PART_BYTES: Final = 5 * MIB
_MOST_PART_BYTES: Final = GIB
_BLOB_SIZE: Final = sa.select(blobs.c.size_bytes).where(blobs.c.id == sa.bindparam("blob"))
_DAMAGED: Final = sa.select(contents.c.id).where(contents.c.damaged)


@dataclass(frozen=True)
class StagedBlob:
    """A blob that has been begun. The caller holds this, signed, as a ticket."""

    workspace_id: int
    lease_id: str
    username: str
    id: int
    key: str
    handle: str
    size_bytes: int
    part_bytes: int
    is_direct: bool
    """Its bytes do not pass through the server."""

    @property
    def part_offsets(self) -> range:
        return range(0, self.size_bytes, self.part_bytes)

    def check_part(self, number: int) -> None:
        if not 0 <= number < len(self.part_offsets):
            raise InvalidInput(f"the blob has {len(self.part_offsets)} parts, numbered from 0")

    def lease(self) -> Lease:
        return Lease(self.lease_id, self.workspace_id)


@dataclass(frozen=True)
class WriteAccess:
    """What lets a client write one blob."""

    ticket: str
    path: str
    urls: Sequence[str]


class Staging:
    """Begins such packs, takes their parts, and finishes them. Access is checked above."""

    def __init__(self, runtime: Runtime, leases: Leases, packs: Packs) -> None:
        self._runtime = runtime
        self._blobs = runtime.blobs
        self._leases = leases
        self._packs = packs
        is_folder = isinstance(self._blobs, FolderBlobs)
        self.lanes = ["local", "http"] if is_folder else ["bucket"] * self._blobs.takes_parts
        self.renew_s = runtime.settings.upload_idle_s / 4

    def begin(
        self, lease: Lease, username: str, lane: str, size_bytes: int, part_bytes: int
    ) -> WriteAccess:
        assert lease.workspace_id is not None
        if lane not in self.lanes:
            raise InvalidInput("this store cannot be written on that lane; see GetWriteLanes")
        TENSOR_BYTES.check(size_bytes, "the upload")
        least_bytes = max(min(size_bytes, _LEAST_PART_BYTES), -(-size_bytes // _MOST_PARTS))
        if not 0 < least_bytes <= part_bytes <= _MOST_PART_BYTES:
            raise InvalidInput(
                f"a blob of {size_bytes:,} bytes cannot have parts of {part_bytes:,}; pass a size "
                f"above 0, and parts of {least_bytes:,} to {_MOST_PART_BYTES:,} bytes"
            )
        blob_id, key = self._packs.add_blob(lease, size_bytes)
        handle = self._blobs.begin_parts(key)
        is_direct = lane != "http"
        owner = lease.workspace_id, lease.id, username
        blob = StagedBlob(*owner, blob_id, key, handle, size_bytes, part_bytes, is_direct)
        ticket = self._runtime.signer.sign(_TICKET, astuple(blob), _TICKET_LIFETIME_S)
        own_url = f"{self._runtime.endpoints.public_http}{PART_ROUTE}/{ticket}"
        urls = [f"{own_url}/{n}" for n in range(0 if is_direct else len(blob.part_offsets))]
        return WriteAccess(ticket, handle if lane == "local" else "", urls)

    def blob_of(self, ticket: str) -> StagedBlob:
        """Raises `Unauthenticated` for a ticket that is forged or has expired."""
        return StagedBlob(*self._runtime.signer.verify(_TICKET, ticket))

    def sign_part(self, blob: StagedBlob, number: int, md5: bytes) -> str:
        """Return the URL at which the bucket takes that part, and no other bytes."""
        blob.check_part(number)
        if len(md5) != _MD5_BYTES:
            raise InvalidInput(f"pass the part's MD5 as {_MD5_BYTES} bytes, not {len(md5)}")
        if url := self._blobs.part_url(blob.key, blob.handle, number, md5, _TICKET_LIFETIME_S):
            return url
        raise InvalidInput("this store is not a bucket; see GetWriteLanes")

    def write_part(self, blob: StagedBlob, number: int, chunks: Iterable[View]) -> None:
        """Write one part that has come to the HTTP port."""
        if blob.is_direct or not isinstance(self._blobs, FolderBlobs):
            raise Unauthenticated(f"the {_TICKET} is for another lane; ask for a new one")
        blob.check_part(number)
        offset, lease, reader = blob.part_offsets[number], blob.lease(), ChunkReader(chunks)
        size_bytes = min(blob.part_bytes, blob.size_bytes - offset)
        self._packs.room.require_on_disk(size_bytes, blob.workspace_id)
        self._leases.check(lease)

        def exactly() -> Iterator[memoryview]:
            left_bytes = size_bytes
            for chunk in reader.take(size_bytes):
                self._leases.keep_alive(lease)
                left_bytes -= len(chunk)
                yield chunk
            if left_bytes or not reader.at_end():
                raise InvalidInput(f"part {number} must have {size_bytes:,} bytes; send it again")

        with _still_open(), self._leases.while_writing(lease):
            self._blobs.write_part(blob.key, offset, exactly())

    def finish(
        self,
        blob: StagedBlob,
        digests: Sequence[bytes],
        sizes: Sequence[int],
        checksums: bytes,
        receipts: Sequence[str],
    ) -> None:
        """Make the blob durable, and record that it holds these pieces."""
        rows, lease = _rows(blob, digests, sizes, checksums), blob.lease()
        if len(receipts) != len(blob.part_offsets):
            raise InvalidInput(f"pass a receipt for each of {len(blob.part_offsets)} parts")
        self._leases.check(lease)
        with self._runtime.catalog.read() as connection:
            if connection.scalar(_BLOB_SIZE, {"blob": blob.id}):
                return
            repairs = list(select_by_digest(connection, _DAMAGED, blob.workspace_id, digests))
        with _still_open(), self._leases.while_writing(lease):
            self._blobs.finish_parts(blob.key, blob.handle, blob.size_bytes, receipts)
        # A repair changes what other users' versions read, so nobody's word is taken for one.
        is_hashed = bool(repairs) or not blob.is_direct
        if is_hashed:
            keep_alive = partial(self._leases.keep_alive, lease)
            for row in mismatches(self._blobs, blob.key, rows.values(), keep_alive):
                raise other_digest(row["digest"])
        vouched_by = None if is_hashed else blob.username
        self._packs.record(lease, blob.id, blob.size_bytes, rows, vouched_by=vouched_by)


@contextmanager
def _still_open() -> Iterator[None]:
    try:
        yield
    except MissingBlob:
        raise Conflict(
            "the blob is already finished, was abandoned, or is missing parts; begin a new blob"
        ) from None


def _rows(
    blob: StagedBlob, digests: Sequence[bytes], sizes: Sequence[int], checksums: bytes
) -> dict[bytes, dict[str, Any]]:
    check_piece_list(digests, sizes)
    rows, end, used = {}, 0, 0
    for digest, size_bytes in zip(digests, sizes, strict=True):
        offset, block_bytes = aligned(end), block_bytes_for(size_bytes)
        length = -(-size_bytes // block_bytes) * CHECKSUM_BYTES
        rows[digest] = {
            "digest": digest,
            "size_bytes": size_bytes,
            "blob_offset": offset,
            "block_bytes": block_bytes,
            "checksums": checksums[used : used + length],
        }
        end, used = offset + size_bytes, used + length
    if (end, used) != (blob.size_bytes, len(checksums)):
        raise InvalidInput(
            f"the pieces take {end:,} bytes and {used:,} of checksums, but the blob has "
            f"{blob.size_bytes:,} and the request {len(checksums):,}"
        )
    return rows
