"""Finding pieces in a backup by their digests, and reading their plain bytes."""

import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from blake3 import blake3

from tensorloft._core.backup_folder import BackupFolder
from tensorloft._core.errors import CorruptData
from tensorloft._values.blocks import block_offsets
from tensorloft._values.codecs import decode_block

_COPY: Final = """
    SELECT blobs.key, blob_offset, contents.size_bytes, block_bytes, {encoding}
    FROM contents JOIN blobs ON blobs.id = contents.blob_id {join} WHERE
"""
_ENCODED_COPY: Final = _COPY.format(
    encoding="block_sizes, base_id",
    join="LEFT JOIN encodings ON content_id = contents.id AND encodings.blob_id = blobs.id",
)
_PLAIN_COPY: Final = _COPY.format(encoding="NULL, NULL", join="")
"""For storage format 1, which has no encodings."""
_HAS_DIGEST: Final = "contents.workspace_id IN (SELECT id FROM workspaces) AND digest = ?"


@dataclass(frozen=True)
class Copy:
    """Where a backup has one piece, and how it is encoded there."""

    path: Path
    offset: int
    size_bytes: int
    block_bytes: int
    block_sizes: bytes | None
    base: "Copy | None"

    def blocks(self) -> Iterator[memoryview]:
        """Yield the plain bytes, unverified. Raises `OSError` or `CorruptData`."""
        offsets = block_offsets(self.block_sizes or b"")
        below = self.base.blocks() if self.base else iter(())
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for number, start in enumerate(range(0, self.size_bytes, self.block_bytes)):
                size_bytes = min(self.block_bytes, self.size_bytes - start)
                if self.block_sizes is None:
                    yield memoryview(file.read(size_bytes))
                    continue
                block = memoryview(bytearray(size_bytes))
                encoded = file.read(offsets[number + 1] - offsets[number])
                decode_block(encoded, block, next(below, None))
                yield block


class BackupPieces:
    """Looks pieces up in one backup's catalog, which it leaves untouched."""

    def __init__(self, backup: BackupFolder) -> None:
        assert backup.catalog
        self._backup = backup
        self._path = backup.path / backup.catalog.name
        if not backup.has(backup.catalog):
            raise self._damaged()
        self._catalog = sqlite3.connect(f"{self._path.absolute().as_uri()}?immutable=1", uri=True)
        has_encodings = self._rows("SELECT 1 FROM sqlite_master WHERE name = ?", "encodings")
        self._query = _ENCODED_COPY if has_encodings else _PLAIN_COPY

    def sound_copy(self, digest: bytes) -> Copy | None:
        """Return a copy, of any workspace, that reads back with that digest."""
        for copy in self._copies(_HAS_DIGEST, digest):
            hasher = blake3()
            with suppress(OSError, CorruptData):
                for block in copy.blocks():
                    hasher.update(block)
            if hasher.digest() == digest:
                return copy
        return None

    def close(self) -> None:
        self._catalog.close()

    def _copies(self, condition: str, value: object) -> Iterator[Copy]:
        for key, *place, block_sizes, base_id in self._rows(self._query + condition, value):
            if file := self._backup.blobs.get(key):
                base = next(self._copies("contents.id = ?", base_id), None) if base_id else None
                offset, size_bytes, block_bytes = place
                path = self._backup.path / file.name
                yield Copy(path, offset, size_bytes, block_bytes, block_sizes, base)

    def _rows(self, query: str, value: object) -> list[tuple[Any, ...]]:
        try:
            return self._catalog.execute(query, [value]).fetchall()
        except sqlite3.DatabaseError:
            raise self._damaged() from None

    def _damaged(self) -> CorruptData:
        return CorruptData(f"{self._path} is missing or damaged; use another backup")
