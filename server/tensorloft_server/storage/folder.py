"""Blobs as files in a folder."""

import errno
import fcntl
import io
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Final

from tensorloft._core.errors import StorageFull, Unavailable
from tensorloft._core.files import sync_folder
from tensorloft._core.writeback import FileWriter
from tensorloft_server.storage.blobs import BlobInfo, BlobWriter, MissingBlob, UnreadableBlob

log = logging.getLogger(__name__)

_UNFINISHED: Final = ".part"
_LOCK_WAIT_S: Final = 5


class FolderBlobs:
    """A `BlobStore` whose files only their owner can read."""

    takes_parts = True

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._durable_folders: set[Path] = set()
        self._making_folder = threading.Lock()

    @contextmanager
    def create(self, key: str, size_bytes: int | None = None) -> Iterator[BlobWriter]:
        path = self._root / key
        with _typed_errors():
            descriptor = self._create_unfinished(path)
            try:
                with _discarded_on_failure(path):
                    yield FileWriter(descriptor)
                    _publish(descriptor, path)
            finally:
                os.close(descriptor)

    def begin_parts(self, key: str) -> str:
        with _typed_errors():
            os.close(self._create_unfinished(self._root / key))
        return key + _UNFINISHED

    def write_part(self, key: str, offset: int, chunks: Iterable[memoryview]) -> None:
        """Write a part for a client. Raises `MissingBlob` once the blob is finished or deleted."""
        with _locked(self._root / key, fcntl.LOCK_SH) as descriptor:
            os.lseek(descriptor, offset, os.SEEK_SET)
            writer = FileWriter(descriptor)
            for chunk in chunks:
                writer.write(chunk)

    def part_url(self, key: str, handle: str, number: int, md5: bytes, lifetime_s: int) -> None:
        return None

    def finish_parts(self, key: str, handle: str, size_bytes: int, receipts: Sequence[str]) -> None:
        path = self._root / key
        with _locked(path, fcntl.LOCK_EX) as descriptor, _discarded_on_failure(path):
            if os.fstat(descriptor).st_size != size_bytes:
                raise MissingBlob(key)
            _publish(descriptor, path)

    def read(
        self,
        key: str,
        offset: int,
        size_bytes: int,
        chunk_bytes: int,
        prefix_for: Callable[[int], bytes] = lambda size_bytes: b"",
    ) -> Iterator[bytes]:
        """Each chunk begins with what `prefix_for` gives for its size, which costs no copy."""
        with _typed_errors():
            try:
                descriptor = os.open(self._root / key, os.O_RDONLY)
            except FileNotFoundError:
                raise MissingBlob(key) from None
            try:
                end = offset + size_bytes
                for start in range(offset, end, chunk_bytes):
                    wanted = min(chunk_bytes, end - start)
                    prefix = prefix_for(wanted)
                    chunk = _read_after(prefix, descriptor, wanted, start)
                    if (count := len(chunk) - len(prefix)) < wanted:  # The file has ended.
                        if count > 0:
                            yield prefix_for(count) + chunk[len(prefix) :]
                        return
                    yield chunk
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

    def _create_unfinished(self, path: Path) -> int:
        with self._making_folder:
            self._make_folder(path.parent)
        return os.open(_unfinished(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)

    def _make_folder(self, folder: Path) -> None:
        if folder in self._durable_folders and folder.is_dir():
            return
        if folder != self._root:
            self._make_folder(folder.parent)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(PermissionError):  # The root's parent need not be ours to read.
            sync_folder(folder.parent)
        self._durable_folders.add(folder)


def _read_after(prefix: bytes, descriptor: int, size_bytes: int, offset: int) -> bytes:
    """Return `prefix` and a range of the file, by reading a little more and writing over that."""
    if not prefix or offset < len(prefix):
        return prefix + os.pread(descriptor, size_bytes, offset)
    # BytesIO changes in place, and gives back, bytes that nothing else refers to.
    chunk = io.BytesIO(os.pread(descriptor, len(prefix) + size_bytes, offset - len(prefix)))
    chunk.write(prefix)
    return chunk.getvalue()


def _publish(descriptor: int, path: Path) -> None:
    os.fsync(descriptor)  # Never retried: after a failure the kernel may have dropped the pages.
    os.replace(_unfinished(path), path)
    sync_folder(path.parent)


@contextmanager
def _discarded_on_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(OSError):
            _unfinished(path).unlink()
        raise


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[int]:
    """Open an unfinished blob. Its parts' writers share it, and whoever finishes it is alone.

    So a part that is slow, or sent again, cannot reach the file once that has been published.
    """
    with _typed_errors(), ExitStack() as stack:
        try:
            descriptor = os.open(_unfinished(path), os.O_RDWR)
            stack.callback(os.close, descriptor)
            _lock(descriptor, kind)
            _unfinished(path).stat()  # It may have been published meanwhile.
        except (FileNotFoundError, BlockingIOError):
            raise MissingBlob(path.name) from None
        yield descriptor


def _lock(descriptor: int, kind: int) -> None:
    give_up_at = time.monotonic() + _LOCK_WAIT_S
    while time.monotonic() < give_up_at:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        time.sleep(0.01)
    raise BlockingIOError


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
                "the server's disk is full; delete versions and run "
                "`tensorloft gc --empty-trash`, or add disk space"
            ) from error
        raise Unavailable(
            f"the server cannot use its blob folder ({error.strerror}); see the server's log"
        ) from error
