"""The `local` lane: the server's own files. A load maps them privately, so no write reaches them.

Only files on this machine's own disks are mapped. On NFS and its like, a file that another machine
deletes is gone at once, and touching its mapping then ends the process with SIGBUS.
"""

import ctypes
import errno
import json
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Final

import numpy as np

from tensorloft._core.limits import MIB
from tensorloft._core.parallel import CORES
from tensorloft._core.writeback import FileWriter
from tensorloft._transport.lanes.base import LaneFailed, PartLane, StalePlan, Watch
from tensorloft._transport.lanes.parts import Part
from tensorloft._values.tensors.memory import Bytes
from tensorloft.proto.v1.trees_pb2 import Blob
from tensorloft.proto.v1.uploads_pb2 import BeginBlobResponse

# Less is read instead: a process may have only some 65,000 mappings.
_SMALLEST_MAPPING_BYTES: Final = MIB
# The other cores are hashing, and a disk takes one file after another faster than several at once.
_WRITERS: Final = max(CORES // 2, 1)
_MADV_POPULATE_READ: Final = 22
_MAP_FAILED: Final = ctypes.c_void_p(-1).value
_OWN_FILE_SYSTEMS: Final = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0x2FC12FC1: "zfs",
    0xF2F52010: "f2fs",
    0xCA451A4E: "bcachefs",
    0x01021994: "tmpfs",
    0x794C7630: "overlay",
}
"""By `f_type` in statfs(2). Each keeps a deleted file for as long as it is mapped."""
_MACOS_DISK_MAJOR: Final = 1


class LocalLane(PartLane):
    name = "local"

    def __init__(self, blob_folder: str, store_id: str) -> None:
        if not blob_folder or os.name != "posix":
            raise LaneFailed("the server's blobs are not files that this system can map")
        self._folder = Path(blob_folder)
        self._writing = threading.Semaphore(_WRITERS)
        marker = self._folder / "store.json"
        try:
            is_ours = marker.stat().st_uid == os.geteuid()
            is_ours = is_ours and json.loads(marker.read_bytes())["id"] == store_id
        except (OSError, ValueError, LookupError, TypeError):
            is_ours = False
        if not is_ours:
            raise LaneFailed("the server runs on another machine, or as another user")

    def read(self, blob: Blob, offset: int, into: memoryview) -> None:
        with self._opened(blob, offset + len(into)) as descriptor:
            while into:
                count = os.preadv(descriptor, [into], offset)
                if not count:
                    raise StalePlan
                into, offset = into[count:], offset + count

    def map(self, blob: Blob, offset: int, size_bytes: int) -> Bytes | None:
        if size_bytes < _SMALLEST_MAPPING_BYTES:
            return None
        lead = offset % mmap.PAGESIZE
        with self._opened(blob, offset + size_bytes) as descriptor:
            if not _is_on_own_disk(descriptor):
                return None
            mapping = _map_privately(descriptor, offset - lead, lead + size_bytes)
        return None if mapping is None else mapping[lead:]

    def write(self, blob: BeginBlobResponse, part: Part, watch: Watch) -> str:
        path = self._folder / blob.path
        try:
            # It is never created here, so an upload that has been collected leaves nothing.
            with path.open("r+b", buffering=0) as file:
                file.seek(part.offset)
                writer = FileWriter(file.fileno())
                with self._writing:
                    writer.reserve(part.offset, part.size_bytes)
                    for chunk in watch(part.chunks(checked=True)):
                        writer.write(chunk)
                os.fsync(file.fileno())
        except OSError as error:
            with suppress(OSError):
                path.unlink()  # The next lane may need the room.
            raise LaneFailed(f"a blob cannot be written ({error})") from None
        return ""

    @contextmanager
    def _opened(self, blob: Blob, least_bytes: int) -> Iterator[int]:
        try:
            with (self._folder / blob.key).open("rb", buffering=0) as file:
                # Touching a mapping past the end of its file would kill the process.
                if os.fstat(file.fileno()).st_size < least_bytes:
                    raise StalePlan
                yield file.fileno()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise StalePlan from None
            raise LaneFailed(f"a blob cannot be read ({error})") from None


def _is_on_own_disk(descriptor: int) -> bool:
    if sys.platform == "linux":
        described = (ctypes.c_ulong * 32)()  # More than `struct statfs`, which `f_type` begins.
        return not _libc().fstatfs(descriptor, described) and described[0] in _OWN_FILE_SYSTEMS
    return sys.platform == "darwin" and os.major(os.fstat(descriptor).st_dev) == _MACOS_DISK_MAJOR


class _Mapping:
    """Mapped memory, as NumPy takes it. It is unmapped when the last array over it goes."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size_bytes,),
            "typestr": "|u1",
            "version": 3,
        }
        weakref.finalize(self, _libc().munmap, address, size_bytes).atexit = False


def _map_privately(descriptor: int, offset: int, size_bytes: int) -> Bytes | None:
    """Call mmap(2) itself: Python's `mmap` would hold a descriptor while any array lives."""
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, size_bytes, protection, mmap.MAP_PRIVATE, descriptor, offset)
    if address == _MAP_FAILED:
        return None
    mapping = _Mapping(address, size_bytes)
    # One call instead of a fault for every few pages. It also reports a bad disk as an error,
    # where touching the memory would be a SIGBUS. Kernels before 5.14 say EINVAL.
    failed = sys.platform == "linux" and _libc().madvise(address, size_bytes, _MADV_POPULATE_READ)
    if failed and ctypes.get_errno() != errno.EINVAL:
        return None
    return np.asarray(mapping)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = address
    libc.mmap.argtypes = address, size, number, number, number, ctypes.c_int64
    libc.munmap.argtypes = address, size
    libc.madvise.argtypes = address, size, number
    return libc
