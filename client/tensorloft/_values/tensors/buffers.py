"""Host memory for the copies that background saves hold, reused from one save to the next.

Filling fresh memory takes several times as long as filling memory that has been used, and pinning
it for CUDA longer still.
"""

import mmap
import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any, Final

import numpy as np

from tensorloft._values.tensors.memory import Bytes

_MADV_WIPEONFORK: Final = 18  # Linux has it, and Python's mmap module does not name it.
_RECENT_SAVES: Final = 8
_CUDA_HOST_REGISTER_PORTABLE: Final = 1


class Buffer:
    """Page-aligned memory whose contents belong to the process that made it.

    A forked child sees zeros in its place. Otherwise each page would be copied when the parent next
    wrote to it, and every DataLoader worker would keep an old checkpoint in memory.
    """

    def __init__(self, size_bytes: int) -> None:
        mapping = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            for advice in mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK:
                with suppress(OSError):
                    mapping.madvise(advice)
        self.data: Bytes = np.frombuffer(mapping, np.uint8)
        self.pid = os.getpid()
        self._pin_tried = False

    def pin(self, device: Any) -> None:
        """Lock the pages, so that CUDA can fill them while the caller queues further copies.

        PyTorch's own pinned allocator rounds sizes up to a power of two, and keeps what is freed.
        """
        if self._pin_tried:
            return
        self._pin_tried = True
        torch = sys.modules["torch"]
        with torch.cuda.device(device):
            failure = torch.cuda.cudart().cudaHostRegister(
                self.data.ctypes.data, self.data.size, _CUDA_HOST_REGISTER_PORTABLE
            )
        if int(failure):
            # Copies still work, one at a time. CUDA repeats the error at the next kernel launch,
            # which must not be one of the caller's.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
            return
        weakref.finalize(self, _unpin, torch, device, self.data, self.pid).atexit = False


def _unpin(torch: Any, device: Any, data: Bytes, pid: int) -> None:
    if pid == os.getpid():  # A forked child cannot use CUDA.
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(data.ctypes.data)


class BufferPool:
    """Keeps the buffers of finished saves for later ones. It is safe in threads and after a fork.

    A buffer is freed once eight saves in a row have not used it, or when a save outgrows it.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # A signal handler may save while its thread holds this.
        self._idle: dict[Buffer, int] = {}
        """Each with the number of saves that had begun when it was given back."""
        self._save_count = 0
        self._pid = os.getpid()

    def _locked(self) -> threading.RLock:
        if self._pid != os.getpid():  # The lock may be held by a thread that was not forked.
            self._reset()
        return self._lock

    @property
    def idle_bytes(self) -> int:
        """The size of the buffers that no save is using."""
        with self._locked():
            return sum(buffer.data.size for buffer in list(self._idle))

    def take(self, size_bytes: int) -> Buffer:
        """Return a buffer of at least `size_bytes`, which is the caller's until `give_back`."""
        with self._locked():
            self._save_count += 1
            for buffer, last_used in list(self._idle.items()):
                if self._save_count - last_used > _RECENT_SAVES:
                    self._idle.pop(buffer, None)
            for buffer in sorted(self._idle, key=lambda buffer: buffer.data.size):
                fits = size_bytes <= buffer.data.size <= 2 * size_bytes
                if fits and self._idle.pop(buffer, None) is not None:
                    return buffer
            for buffer in list(self._idle):
                if size_bytes // 2 < buffer.data.size < size_bytes:
                    self._idle.pop(buffer, None)
        return Buffer(size_bytes + size_bytes // 64)  # Room for a tree that grows slowly.

    def give_back(self, buffer: Buffer) -> None:
        """Let a later save overwrite `buffer`."""
        with self._locked():
            if buffer.pid == self._pid:
                self._idle[buffer] = self._save_count

    def clear(self) -> None:
        """Free the buffers that no save is using."""
        with self._locked():
            self._idle.clear()
