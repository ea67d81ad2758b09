"""The patches that savers have just sent, kept so that followers can be sent the same ones."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Final, NamedTuple

from tensorloft._core.limits import MIB

_MOST_BYTES: Final = 96 * MIB
_LIFETIME_S: Final = 300
_OVERHEAD_BYTES: Final = 256
"""About what Python takes for an entry, or at most for a block."""


class _Entry(NamedTuple):
    """One content's patch."""

    blocks: Sequence[bytes]
    size_bytes: int
    expires: float


class RecentPatches:
    """A cache in one replica's memory, which drops its oldest first. Threads may share it."""

    largest_bytes: Final = _MOST_BYTES // 4
    """A larger patch is not kept."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[int, bytes, bytes], _Entry] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def get(self, workspace_id: int, base_digest: bytes, digest: bytes) -> Sequence[bytes] | None:
        """Return an encoded block for each `block_bytes_for(size)` of the content, if known."""
        with self._lock:
            self._trim()
            entry = self._entries.get((workspace_id, base_digest, digest))
        return entry.blocks if entry else None

    def put(
        self, workspace_id: int, base_digest: bytes, digest: bytes, blocks: Sequence[bytes]
    ) -> None:
        """Keep blocks that are known to turn the base into the content with `digest`."""
        key = workspace_id, base_digest, digest
        size_bytes = sum(map(len, blocks)) + _OVERHEAD_BYTES * (len(blocks) + 1)
        with self._lock:
            if size_bytes <= self.largest_bytes and key not in self._entries:
                self._entries[key] = _Entry(blocks, size_bytes, time.monotonic() + _LIFETIME_S)
                self._size_bytes += size_bytes
            self._trim()

    def _trim(self) -> None:
        while self._entries and (
            self._size_bytes > _MOST_BYTES
            or next(iter(self._entries.values())).expires < time.monotonic()
        ):
            self._size_bytes -= self._entries.popitem(last=False)[1].size_bytes
