"""The patches that savers have sent or the server has made, kept for a tree's followers."""

import threading
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from cachetools import TTLCache

from tensorloft._core.limits import MIB

_MOST_BYTES: Final = 160 * MIB
_LIFETIME_S: Final = 300
_RUN_BYTES: Final = 2 * MIB
# About what Python takes for a run and for a block, beside the encoded bytes.
_ENTRY_BYTES: Final = 512
_BLOCK_BYTES: Final = 64

LARGEST_SENT_BYTES: Final = 24 * MIB
"""A saver's patch that is larger is not kept, as it would push out many others."""

Blocks: TypeAlias = Sequence[bytes]


class PatchId(NamedTuple):
    """Names the patch that turns one piece into another, in blocks of one size."""

    workspace_id: int
    base_digest: bytes
    digest: bytes
    block_bytes: int

    @property
    def run_bytes(self) -> int:
        """The plain bytes that one run of blocks covers. A patch is kept and sent in runs."""
        return max(_RUN_BYTES, self.block_bytes)


_Key: TypeAlias = tuple[PatchId, int]
"""A patch, and the offset of one of its runs."""


class PatchCache:
    """The recent runs of patches, in one replica's memory. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: TTLCache[_Key, Blocks] = TTLCache(
            _MOST_BYTES, _LIFETIME_S, getsizeof=_size_bytes
        )
        self._turns: WeakValueDictionary[_Key, threading.Semaphore] = WeakValueDictionary()

    def put(self, patch: PatchId, blocks: Blocks) -> None:
        """Keep all the blocks of a patch that is known to be right."""
        count = patch.run_bytes // patch.block_bytes
        with self._lock:
            for first in range(0, len(blocks), count):
                self._runs[patch, first * patch.block_bytes] = blocks[first : first + count]

    def run(self, patch: PatchId, offset: int, make: Callable[[], Blocks]) -> Blocks:
        """Return the run at `offset`, calling `make` once however many threads lack it.

        `make` returns no blocks if it cannot make them now, and that is not kept.
        """
        key = patch, offset
        with self._lock:
            turn = self._turns.setdefault(key, threading.Semaphore())
        with turn:
            with self._lock:
                if kept := self._runs.get(key):
                    return kept
            if blocks := make():
                with self._lock:
                    self._runs[key] = blocks
            return blocks


def _size_bytes(blocks: Blocks) -> int:
    return _ENTRY_BYTES + _BLOCK_BYTES * len(blocks) + sum(map(len, blocks))
