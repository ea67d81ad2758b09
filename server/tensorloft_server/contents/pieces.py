"""Contents, the distinct pieces of a workspace: where each lies, and reading it verified."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Final, NamedTuple

import sqlalchemy as sa
from blake3 import blake3

from tensorloft._core.errors import CorruptData
from tensorloft._values.blocks import DIGEST_BYTES, block_offsets, blocks_match
from tensorloft._values.chunks import ChunkReader
from tensorloft._values.codecs import decode_blocks
from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft_server.contents.tables import (
    ENCODING_HOLDS,
    WITH_ENCODINGS,
    blobs,
    contents,
    encodings,
)
from tensorloft_server.storage.blobs import BlobStore, MissingBlob
from tensorloft_server.storage.catalog import AnyRow, AnySelect, Catalog, batches

MAX_CHAIN: Final = 1
"""The most patches that a read applies, one over another. Each costs about a plain load."""


class Encoding(NamedTuple):
    """How a content that is not plain is stored."""

    stored_bytes: int
    block_sizes: bytes
    base: "Content | None"


class Content(NamedTuple):
    """Where a workspace's one copy of a piece lies, and its checksums."""

    id: int
    digest: bytes
    size_bytes: int
    blob_id: int
    blob_key: str
    blob_offset: int
    block_bytes: int
    checksums: bytes
    damaged: bool
    encoding: Encoding | None = None

    @property
    def stored_bytes(self) -> int:
        return self.encoding.stored_bytes if self.encoding else self.size_bytes

    @property
    def chain(self) -> list["Content"]:
        """What a read decodes: the content that needs no base first, and this one last."""
        base = self.encoding.base if self.encoding else None
        return [*base.chain, self] if base else [self]


class Unreadable(Exception):
    """A content's bytes are not right where its row says. It may only have been moved."""

    def __init__(self, content: Content, problem: str) -> None:
        super().__init__(problem)
        self.content = content


MISSING: Final = "its blob is missing or cannot be read"
SHORT: Final = "its blob is cut short"
CHANGED: Final = "its bytes fail their checksum"
BASE: Final = "it is stored as a patch against a piece that is damaged"

_CONTENTS: Final = sa.select(
    *(blobs.c.key if name == "blob_key" else contents.c[name] for name in Content._fields[:-1]),
    encodings.c.stored_bytes,
    encodings.c.block_sizes,
    encodings.c.base_id,
).select_from(WITH_ENCODINGS.join(blobs, blobs.c.id == contents.c.blob_id))

# The digests are one parameter, since thousands of them cost more to bind than to look up.
_AMONG_LISTED: Final = sa.text(
    "contents.workspace_id = :workspace AND contents.digest = ANY(:digests)"
)
_AMONG_JOINED: Final = sa.text(
    f"""contents.id IN (
        WITH RECURSIVE starts (at) AS (
            SELECT 1 UNION ALL SELECT at + {DIGEST_BYTES} FROM starts
            WHERE at + {DIGEST_BYTES} < length(:digests)
        )
        SELECT found.id FROM starts CROSS JOIN contents AS found
        ON found.workspace_id = :workspace AND found.digest = substr(:digests, at, {DIGEST_BYTES})
    )"""
)


def select_by_digest(
    connection: sa.Connection, query: AnySelect, workspace_id: int, digests: Sequence[bytes]
) -> Iterator[AnyRow]:
    """Run a query of `contents` for those of `digests` that the workspace has."""
    is_sqlite = connection.dialect.name == "sqlite"
    query = query.where(_AMONG_JOINED if is_sqlite else _AMONG_LISTED)
    for batch in batches([digest for digest in digests if len(digest) == DIGEST_BYTES]):
        given = {"workspace": workspace_id, "digests": b"".join(batch) if is_sqlite else batch}
        yield from connection.execute(query, given).all()


def locate(
    connection: sa.Connection, workspace_id: int, digests: Sequence[bytes]
) -> dict[bytes, Content]:
    rows = list(select_by_digest(connection, _CONTENTS, workspace_id, digests))
    return {each.digest: each for each in _with_bases(connection, rows)}


def by_id(connection: sa.Connection, ids: Collection[int], depth: int = 0) -> dict[int, Content]:
    """Return those of the contents that exist. `depth` counts the patches that led to them."""
    if not ids:
        return {}
    if depth > MAX_CHAIN:
        raise CorruptData("the database has a chain of patches that is too long; restore a backup")
    queries = (_CONTENTS.where(contents.c.id.in_(batch)) for batch in batches(list(ids)))
    rows = [row for query in queries for row in connection.execute(query)]
    return {each.id: each for each in _with_bases(connection, rows, depth)}


def in_blob(connection: sa.Connection, blob_id: int) -> list[Content]:
    query = _CONTENTS.where(contents.c.blob_id == blob_id).order_by(contents.c.blob_offset)
    return _with_bases(connection, connection.execute(query).all())


def _with_bases(connection: sa.Connection, rows: Sequence[AnyRow], depth: int = 0) -> list[Content]:
    bases = by_id(connection, {row[-1] for row in rows} - {None}, depth + 1)
    return [
        Content._make((*plain, size and Encoding(size, block_sizes, bases.get(base_id))))
        for *plain, size, block_sizes, base_id in rows
    ]


def patches_of(connection: sa.Connection, base_ids: Collection[int]) -> dict[int, int]:
    """Return the id of each content that is a patch against one of these, with its base's."""
    query = sa.select(contents.c.id, encodings.c.base_id).join(encodings, ENCODING_HOLDS)
    queries = (query.where(encodings.c.base_id.in_(batch)) for batch in batches(list(base_ids)))
    return {row.id: row.base_id for each in queries for row in connection.execute(each)}


def mark(catalog: Catalog, found: Collection[Content], *, damaged: bool) -> None:
    """Record whether contents are damaged, unless they have moved since they were read."""
    if not found:
        return
    with catalog.write() as connection:
        catalog.lock(connection, "contents")
        now = by_id(connection, [each.id for each in found])
        ids = [each.id for each in found if each.id in now and now[each.id].blob_id == each.blob_id]
        (mark_damaged if damaged else _mark_sound)(connection, ids)


def mark_damaged(connection: sa.Connection, ids: Sequence[int]) -> None:
    """Mark contents and the patches that rest on them, so that no save relies on either."""
    for _ in range(MAX_CHAIN + 1):
        for batch in batches(ids):
            connection.execute(
                contents.update().values(damaged=True).where(contents.c.id.in_(batch))
            )
        ids = list(patches_of(connection, ids))


def _mark_sound(connection: sa.Connection, ids: Sequence[int]) -> None:
    for batch in batches(ids):
        connection.execute(contents.update().values(damaged=False).where(contents.c.id.in_(batch)))


def read_blocks(store: BlobStore, content: Content, start: int, end: int) -> Iterator[bytes]:
    """Yield the whole plain blocks from the one that begins at `start`, as far as `end` needs.

    Raises `Unreadable`, for the content or for a base of it, in place of a chunk that is not right.
    """
    block_bytes = content.block_bytes
    end = min(-(-end // block_bytes) * block_bytes, content.size_bytes)
    chunk_bytes = max(block_bytes, MESSAGE_BYTES)
    chunks: Iterable[bytes] = (
        _decoded(store, content, content.encoding, range(start, end, chunk_bytes))
        if content.encoding
        else store.read(content.blob_key, content.blob_offset + start, end - start, chunk_bytes)
    )
    try:
        for chunk in chunks:
            if len(chunk) < min(chunk_bytes, end - start):
                break
            if not blocks_match(memoryview(chunk), block_bytes, content.checksums, start):
                raise Unreadable(content, CHANGED)
            yield chunk
            start += len(chunk)
    except MissingBlob:
        raise Unreadable(content, MISSING) from None
    except CorruptData:
        raise Unreadable(content, CHANGED) from None
    if start < end:
        raise Unreadable(content, SHORT)


def _decoded(
    store: BlobStore, content: Content, encoding: Encoding, starts: range
) -> Iterator[bytes]:
    """Yield the unverified chunks that begin at `starts`, and stop early where the blob does."""
    block_bytes = content.block_bytes
    offsets = block_offsets(encoding.block_sizes)
    first, last = offsets[starts.start // block_bytes], offsets[-(-starts.stop // block_bytes)]
    own = ChunkReader(
        store.read(content.blob_key, content.blob_offset + first, last - first, MESSAGE_BYTES)
    )
    base = encoding.base
    below = ChunkReader(read_blocks(store, base, starts.start, starts.stop) if base else ())
    for start in starts:
        size_bytes = min(starts.step, starts.stop - start)
        chunk = bytearray().join(below.take(size_bytes)) if base else bytearray(size_bytes)
        blocks = []
        for at in range(0, size_bytes, block_bytes):
            number = (start + at) // block_bytes
            encoded_bytes = offsets[number + 1] - offsets[number]
            encoded = b"".join(own.take(encoded_bytes))
            if len(encoded) < encoded_bytes:
                return
            block = memoryview(chunk)[at : at + block_bytes]
            blocks.append((encoded, block, block if base else None))
        decode_blocks(blocks)
        yield bytes(chunk)


def read_whole(store: BlobStore, content: Content) -> Iterator[bytes]:
    """Yield all the plain bytes, and raise `Unreadable` at their end if the digest is wrong."""
    hasher = blake3()
    for chunk in read_blocks(store, content, 0, content.size_bytes):
        hasher.update(chunk)
        yield chunk
    if hasher.digest() != content.digest:
        raise Unreadable(content, CHANGED)


def problem_of(store: BlobStore, content: Content) -> str | None:
    """Read all of a content, and say what is wrong with it, if anything."""
    try:
        deque(read_whole(store, content), 0)
    except Unreadable as error:
        return str(error) if error.content.id == content.id else BASE
    return None
