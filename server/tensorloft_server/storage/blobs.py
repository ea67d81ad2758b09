"""The blob store's interface: keys and bytes, written once."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Protocol

IS_PROMPT: Final = ContextVar("is_prompt", default=False)


@contextmanager
def promptly() -> Iterator[None]:
    """Within the block, a store reports a fault in a moment, and does not try to outlast it."""
    token = IS_PROMPT.set(True)
    try:
        yield
    finally:
        IS_PROMPT.reset(token)


class MissingBlob(Exception):
    """No blob has the key. Only the catalog can say whether that is a deletion or damage."""


class UnreadableBlob(MissingBlob):
    """The disk cannot give the bytes back, so they are as good as missing."""


@dataclass(frozen=True)
class BlobInfo:
    """A blob, as a listing gives it."""

    key: str
    size_bytes: int


class BlobWriter(Protocol):
    """Takes the bytes of a blob that is being created."""

    def write(self, data: bytes | memoryview) -> object:
        """Append all of `data`."""


class BlobStore(Protocol):
    """Where blobs are kept: a folder or a bucket. Safe to share between threads.

    Keys are chosen by the server, never by callers: lower-case letters, digits, `-`, `.` and `/`.
    Every method raises `StorageFull` or `Unavailable` for a fault of the storage.
    """

    takes_parts: bool
    """Whether clients can write a blob's parts themselves."""

    def create(self, key: str, size_bytes: int | None = None) -> AbstractContextManager[BlobWriter]:
        """Write a blob, in bounded memory.

        It is whole and durable when the block ends, and never appears if the block raises.
        `size_bytes` is about how much will be written; S3 needs it for more than 78 GiB.
        """

    def begin_parts(self, key: str) -> str:
        """Begin a blob that is written in parts, in any order, and return a handle for it.

        In a folder, the handle is the path under its root of the file to fill.
        """

    def part_url(
        self, key: str, handle: str, number: int, md5: bytes, lifetime_s: int
    ) -> str | None:
        """Return a URL for a part with that MD5, if this store can. It ends with the upload."""

    def finish_parts(self, key: str, handle: str, size_bytes: int, receipts: Sequence[str]) -> None:
        """Make the blob appear, durably. No part can change it afterwards.

        Raises `MissingBlob` if it is finished or deleted, or has another size.
        """

    def read(self, key: str, offset: int, size_bytes: int, chunk_bytes: int) -> Iterator[bytes]:
        """Yield a range in chunks of exactly `chunk_bytes`, but for the last.

        Stops early where the blob does. Raises `MissingBlob`.
        """

    def delete(self, key: str) -> None:
        """Remove the blob, and any unfinished write of it, if there is one."""

    def list(self, prefix: str) -> Iterator[BlobInfo]:
        """Yield the blobs in the folder `prefix`, at any depth, in no order."""

    def local_path(self, key: str) -> Path | None:
        """Return the blob's file, if this store keeps files."""

    def signed_url(self, key: str, lifetime_s: int) -> str | None:
        """Return a URL that serves ranges of the blob without the server, if this store can."""

    def free_bytes(self) -> int | None:
        """Return the room that is left, if this store has an end."""
