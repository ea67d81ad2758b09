"""Blobs as files in a folder."""

import ctypes
import errno
import logging
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from tensorloft._core.errors import StorageFull, Unavailable
from tensorloft._core.files import sync_folder
from tensorloft_server.storage.blobs import BlobInfo, BlobWriter, MissingBlob, UnreadableBlob

log = logging.getLogger(__name__)

_UNFINISHED: Final = ".part"
_WRITEBACK_BYTES: Final = 8 << 20
_LIBC: Final = ctypes.CDLL(None)
_WHOLE: Final = ctypes.c_int64(0)
_SYNC_FILE_RANGE_WRITE: Final = 2


class FolderBlobs:
    """A `BlobStore` whose files only their owner can read."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._durable_folders: set[Path] = set()
        self._making_folder = threading.Lock()

    @contextmanager
    def create(self, key: str, size_bytes: int | None = None) -> Iterator[BlobWriter]:
        path = self._root / key
        scratch = _unfinished(path)
        with _typed_errors():
            with self._making_folder:
                self._make_folder(path.parent)
            descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            try:
                try:
                    yield _FileWriter(descriptor)
                    # Never retried: after a failure the kernel may have dropped the pages.
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
                os.replace(scratch, path)
                sync_folder(path.parent)
            except BaseException:
                with suppress(OSError):
                    scratch.unlink()
                raise

    def read(self, key: str, offset: int, size_bytes: int, chunk_bytes: int) -> Iterator[bytes]:
        with _typed_errors():
            try:
                descriptor = os.open(self._root / key, os.O_RDONLY)
            except FileNotFoundError:
                raise MissingBlob(key) from None
            try:
                end = offset + size_bytes
                for start in range(offset, end, chunk_bytes):
                    wanted = min(chunk_bytes, end - start)
                    chunk = os.pread(descriptor, wanted, start)
                    if chunk:
                        yield chunk
                    if len(chunk) < wanted:
                        return
            except OSError as error:
                if error.errno not in (errno.EIO, errno.EBADMSG):
                    raise
                log.warning("the blob %s cannot be read: %s", key, error)
                raise UnreadableBlob(key) from error
            finally:
                os.close(descriptor)

    def delete(self, key: str) -> None:
        with _typed_errors():
            (self._root / key).unlink(missing_ok=True)
            _unfinished(self._root / key).unlink(missing_ok=True)

    def list(self, prefix: str) -> Iterator[BlobInfo]:
        with _typed_errors():
            for path in (self._root / prefix).rglob("*"):
                with suppress(FileNotFoundError):
                    if path.is_file() and path.suffix != _UNFINISHED:
                        yield BlobInfo(path.relative_to(self._root).as_posix(), path.stat().st_size)

    def local_path(self, key: str) -> Path:
        return self._root / key

    def signed_url(self, key: str, lifetime_s: int) -> None:
        return None

    def free_bytes(self) -> int:
        with _typed_errors():
            return shutil.disk_usage(self._root).free

    def _make_folder(self, folder: Path) -> None:
        if folder in self._durable_folders and folder.is_dir():
            return
        if folder != self._root:
            self._make_folder(folder.parent)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(PermissionError):  # The root's parent need not be ours to read.
            sync_folder(folder.parent)
        self._durable_folders.add(folder)


class _FileWriter:
    """A `BlobWriter` to a file, which keeps the disk busy while it is written."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unsent_bytes = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        self._unsent_bytes += len(data)
        if self._unsent_bytes >= _WRITEBACK_BYTES and sys.platform == "linux":
            # The disk starts now and not at the fsync, which still reports any failure.
            _LIBC.sync_file_range(self._descriptor, _WHOLE, _WHOLE, _SYNC_FILE_RANGE_WRITE)
            self._unsent_bytes = 0


def _unfinished(path: Path) -> Path:
    return path.with_name(path.name + _UNFINISHED)


@contextmanager
def _typed_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("blob folder error: %s", error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageFull(
                "the server's disk is full; delete versions and run `tensorloft gc`, or add space"
            ) from error
        raise Unavailable(
            f"the server cannot use its blob folder ({error.strerror}); see its log"
        ) from error
