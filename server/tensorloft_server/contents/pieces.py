"""Contents, the distinct pieces of a workspace: where each lies, and reading it verified."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft._values.blocks import blocks_match
from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft_server.contents.tables import blobs, contents
from tensorloft_server.storage.blobs import BlobStore, MissingBlob
from tensorloft_server.storage.catalog import AnyRow, AnySelect, Catalog, batches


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


class Unreadable(Exception):
    """A content's bytes are not right where its row says. It may only have been moved."""

    def __init__(self, content: Content, problem: str) -> None:
        super().__init__(problem)
        self.content = content


MISSING: Final = "its blob is missing or cannot be read"
SHORT: Final = "its blob is cut short"
CHANGED: Final = "its bytes fail their checksum"

_CONTENTS: Final = sa.select(
    *(blobs.c.key if name == "blob_key" else contents.c[name] for name in Content._fields)
).join_from(contents, blobs)


def select_by_digest(
    connection: sa.Connection, query: AnySelect, workspace_id: int, digests: Sequence[bytes]
) -> Iterator[AnyRow]:
    """Run a query of `contents` for those of `digests` that the workspace has."""
    query = query.where(
        contents.c.workspace_id == workspace_id, contents.c.digest.in_(sa.bindparam("digests"))
    )
    for batch in batches(digests):
        yield from connection.execute(query, {"digests": batch}).all()


def locate(
    connection: sa.Connection, workspace_id: int, digests: Sequence[bytes]
) -> dict[bytes, Content]:
    rows = select_by_digest(connection, _CONTENTS, workspace_id, digests)
    return {row[1]: Content._make(row) for row in rows}


def in_blob(connection: sa.Connection, blob_id: int) -> list[Content]:
    query = _CONTENTS.where(contents.c.blob_id == blob_id).order_by(contents.c.blob_offset)
    return [Content._make(row) for row in connection.execute(query)]


def mark(catalog: Catalog, found: Collection[Content], *, damaged: bool) -> None:
    """Record whether contents are damaged, unless they have moved since they were read."""
    update = contents.update().values(damaged=damaged)
    update = update.where(
        contents.c.id == sa.bindparam("content"), contents.c.blob_id == sa.bindparam("blob")
    )
    if found:
        with catalog.write() as connection:
            catalog.lock(connection, "contents")
            connection.execute(update, [{"content": c.id, "blob": c.blob_id} for c in found])


def read_blocks(store: BlobStore, content: Content, start: int, end: int) -> Iterator[bytes]:
    """Yield the whole blocks from the one that begins at `start`, as far as `end` needs.

    Raises `Unreadable` in place of a chunk that is not right.
    """
    block_bytes = content.block_bytes
    end = min(-(-end // block_bytes) * block_bytes, content.size_bytes)
    chunk_bytes = max(block_bytes, MESSAGE_BYTES)
    chunks: Iterable[bytes] = store.read(
        content.blob_key, content.blob_offset + start, end - start, chunk_bytes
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
    if start < end:
        raise Unreadable(content, SHORT)
