"""Byte strings that the server itself keeps as contents, such as images and large leaves."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Final

import sqlalchemy as sa
from blake3 import blake3

from tensorloft._core.errors import Conflict, NotFound, TensorloftError
from tensorloft._values.blocks import View, blocks_match
from tensorloft._values.chunks import ChunkReader
from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft._values.tensors.memory import aligned
from tensorloft_server.contents import pieces
from tensorloft_server.contents.leases import Lease, Leases
from tensorloft_server.contents.packs import Packs
from tensorloft_server.contents.pieces import Content, Unreadable
from tensorloft_server.contents.tables import blobs, contents
from tensorloft_server.contents.trust import unverified_blobs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.blobs import BlobStore, MissingBlob
from tensorloft_server.storage.catalog import batches

_GAP_BYTES: Final = 64 * 1024
"""Reading past so much costs less than another request."""


class Values:
    """Stores byte strings that are in memory, and reads contents back verified.

    Each method opens transactions of its own and touches blobs, so call none inside a transaction.
    """

    def __init__(self, runtime: Runtime, leases: Leases, packs: Packs) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._leases = leases
        self._packs = packs

    def store(self, lease: Lease, values: Sequence[View]) -> list[int]:
        """Make each of `values`, none of them empty, a content, and return their ids in order.

        They are durable, and held until `lease` ends, so refer to them before that. What the
        workspace has already, verified and undamaged, is not written again; the rest goes into
        one pack. Raises as `Room.require` does, and `Conflict` if the lease is gone.
        """
        assert lease.workspace_id is not None
        assert all(values)
        digests = [blake3(value).digest() for value in values]
        ids = self._hold(lease, digests)
        missing = {d: value for d, value in zip(digests, values, strict=True) if d not in ids}
        if missing:
            size_bytes = sum(aligned(len(value)) for value in missing.values())
            with self._packs.writing(lease, size_bytes) as pack:
                pack.sent_bytes = 0
                for value in missing.values():
                    pack.add(in_chunks(value), len(value))
            query = sa.select(contents.c.digest, contents.c.id)
            with self._catalog.read() as connection:
                rows = pieces.select_by_digest(connection, query, lease.workspace_id, [*missing])
                ids |= {row.digest: row.id for row in rows}
            if not missing.keys() <= ids.keys():
                raise Conflict("the upload has expired; start the upload again")
        return [ids[digest] for digest in digests]

    @contextmanager
    def holding(self, workspace_id: int, values: Sequence[View]) -> Iterator[list[int]]:
        """Store a user's values, if there are any, under a lease that lasts for the block."""
        if not values:
            yield []
            return
        with self._leases.held(workspace_id, "upload") as lease:
            yield self.store(lease, values)

    def read(self, ids: Sequence[int]) -> list[bytes]:
        """Return the bytes of contents, in order, with one request for neighbours in a blob.

        Raises as `stream` does.
        """
        found = self._find(set(ids))
        read: dict[int, bytes] = {}
        for run in _neighbours(each for each in found.values() if not each.encoding):
            with suppress(MissingBlob):
                read.update(_read_together(self._blobs, run))
        for content in found.values():
            if content.id not in read:  # It is encoded, or has moved, or is damaged.
                read[content.id] = b"".join(self.stream(content))
        return [read[content_id] for content_id in ids]

    def stream(self, content: Content, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield what `pieces.read_blocks` does, following the content if it or its base moves.

        Raises `NotFound` if it has been collected. If it is damaged, marks it, and raises
        `Unreadable` with this content and the problem.
        """
        end = content.size_bytes if end is None else end
        while True:
            try:
                for chunk in pieces.read_blocks(self._blobs, content, start, end):
                    yield chunk
                    start += len(chunk)
                return
            except Unreadable as error:
                tried, content = content, self._find([content.id])[content.id]
                if [c.blob_id for c in content.chain] != [c.blob_id for c in tried.chain]:
                    continue
                with suppress(TensorloftError):  # The damage is the news, even on a full disk.
                    pieces.mark(self._catalog, [error.content], damaged=True)
                problem = str(error) if error.content.id == content.id else pieces.BASE
                raise Unreadable(content, problem) from None

    def sound(self, connection: sa.Connection, found: Iterable[Content]) -> list[Content]:
        """Leave out the damaged, and mark those that need a file that is gone or short.

        Nothing new must rest on those, and a look at a file costs next to nothing. Unlike the
        other methods, this runs in the caller's write transaction.
        """
        unmarked = [each for each in found if not each.damaged]
        lost: set[int] = set()
        for batch in batches(list({layer.blob_id for each in unmarked for layer in each.chain})):
            for blob in connection.execute(sa.select(blobs).where(blobs.c.id.in_(batch))).all():
                path = self._blobs.local_path(blob.key)
                if path and not (path.is_file() and path.stat().st_size >= blob.size_bytes):
                    lost.add(blob.id)
                    in_blob = sa.select(contents.c.id).where(contents.c.blob_id == blob.id)
                    pieces.mark_damaged(connection, connection.scalars(in_blob).all())
        return [each for each in unmarked if lost.isdisjoint(layer.blob_id for layer in each.chain)]

    def _hold(self, lease: Lease, digests: Sequence[bytes]) -> dict[bytes, int]:
        """Pin those of the contents that anybody may rest on, and return their ids."""
        assert lease.workspace_id is not None
        is_verified = contents.c.blob_id.not_in(sa.select(unverified_blobs.c.blob_id))
        query = sa.select(contents.c.id).where(is_verified, ~contents.c.damaged)
        with self._catalog.read() as connection:  # With nothing to pin, it need not write.
            if not any(pieces.select_by_digest(connection, query, lease.workspace_id, digests)):
                return {}
        with self._leases.transaction() as connection:
            self._leases.renew(connection, lease)
            rows = pieces.select_by_digest(connection, query, lease.workspace_id, digests)
            found = pieces.by_id(connection, {row.id for row in rows})
            stored = self.sound(connection, found.values())
            self._leases.pin(connection, lease, {each.blob_id for each in stored})
        return {each.digest: each.id for each in stored}

    def _find(self, ids: Collection[int]) -> dict[int, Content]:
        with self._catalog.read() as connection:
            found = pieces.by_id(connection, ids)
        if len(found) < len(ids):
            raise NotFound("the data was deleted while it was being read")
        return found


def in_chunks(value: View) -> Iterator[memoryview]:
    """Yield views of `value`, a message's worth each, so that nothing copies it whole."""
    view = memoryview(value)
    return (view[at : at + MESSAGE_BYTES] for at in range(0, len(view), MESSAGE_BYTES))


def _neighbours(plain: Iterable[Content]) -> Iterator[list[Content]]:
    by_blob = defaultdict(list)
    for content in sorted(plain, key=lambda each: each.blob_offset):
        by_blob[content.blob_id].append(content)
    for first, *others in by_blob.values():
        run = [first]
        for content in others:
            if content.blob_offset - run[-1].blob_offset - run[-1].size_bytes > _GAP_BYTES:
                yield run
                run = []
            run.append(content)
        yield run


def _read_together(store: BlobStore, run: Sequence[Content]) -> Iterator[tuple[int, bytes]]:
    """Yield the id and the bytes of each of these neighbours that passes its checksums."""
    at, end = run[0].blob_offset, run[-1].blob_offset + run[-1].size_bytes
    reader = ChunkReader(store.read(run[0].blob_key, at, end - at, MESSAGE_BYTES))
    for content in run:
        reader.skip(content.blob_offset - at)
        data = b"".join(reader.take(content.size_bytes))
        at = content.blob_offset + content.size_bytes
        if len(data) == content.size_bytes and blocks_match(
            memoryview(data), content.block_bytes, content.checksums
        ):
            yield content.id, data
