"""Reading a blob from end to end, in one request however many plain pieces it has."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Final

import sqlalchemy as sa

from tensorloft._values.blocks import PieceHasher
from tensorloft._values.chunks import ChunkReader
from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft_server.contents import pieces, tables
from tensorloft_server.contents.pieces import Content
from tensorloft_server.storage.blobs import BlobStore, MissingBlob
from tensorloft_server.storage.catalog import Catalog

USED_BLOBS: Final = sa.select(tables.blobs).where(
    sa.exists().where(tables.contents.c.blob_id == tables.blobs.c.id)
)


class BlobListing:
    """The blobs that a catalog needs, to be copied and checked in one pass."""

    def __init__(self, catalog: Catalog, store: BlobStore, held: Collection[str] = ()) -> None:
        self._catalog = catalog
        self._store = store
        with catalog.read() as connection:
            rows = connection.execute(USED_BLOBS).all()
        self._rows = [row for row in rows if row.key not in held]
        self.held_keys = [row.key for row in rows if row.key in held]
        self.size_bytes = sum(row.size_bytes for row in self._rows)
        self.problems: dict[Content, str] = {}

    def __iter__(self) -> Iterator[tuple[str, int, Iterator[memoryview]]]:
        """Yield the key, size and bytes of each blob that is not held, and fill `problems`."""
        for row in self._rows:
            with self._catalog.read() as connection:
                found = pieces.in_blob(connection, row.id)
            yield row.key, row.size_bytes, scan(self._store, found, row.size_bytes, self.problems)


def read_in_order(
    store: BlobStore, in_order: Sequence[Content]
) -> Iterator[tuple[Content, Iterator[memoryview]]]:
    """Yield each content of one blob with its unverified, stored bytes, to be read in turn."""
    reader, at = _reader(store, in_order), 0
    for content in in_order:
        for _ in reader.take(content.blob_offset - at):
            pass
        yield content, reader.take(content.stored_bytes)
        at = content.blob_offset + content.stored_bytes


def scan(
    store: BlobStore, in_order: Sequence[Content], size_bytes: int, problems: dict[Content, str]
) -> Iterator[memoryview]:
    """Yield all of a blob's bytes, and add to `problems` each of its contents that is not right."""
    reader, at = _reader(store, in_order, size_bytes), 0
    is_missing = reader.at_end()
    for content in in_order:
        yield from reader.take(content.blob_offset - at)
        at = content.blob_offset + content.stored_bytes
        if content.encoding:
            yield from reader.take(content.stored_bytes)
            if problem := pieces.problem_of(store, content):
                problems[content] = problem
            continue
        hasher = PieceHasher(content.block_bytes)
        for chunk in reader.take(content.size_bytes):
            hasher.update(chunk)
            yield chunk
        if hasher.size_bytes < content.size_bytes:
            problems[content] = pieces.MISSING if is_missing else pieces.SHORT
        elif (hasher.digest(), hasher.checksums()) != (content.digest, content.checksums):
            problems[content] = pieces.CHANGED
    yield from reader.take(size_bytes - at)


def _reader(store: BlobStore, in_order: Sequence[Content], size_bytes: int = 0) -> ChunkReader:
    def chunks() -> Iterator[bytes]:
        for last in in_order[-1:]:
            end = max(size_bytes, last.blob_offset + last.stored_bytes)
            with suppress(MissingBlob):
                yield from store.read(last.blob_key, 0, end, MESSAGE_BYTES)

    return ChunkReader(chunks())
