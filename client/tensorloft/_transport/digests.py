"""Hashing the pieces of a save."""

import secrets
from collections.abc import Sequence
from typing import Final

from blake3 import blake3
from xxhash import xxh3_128_digest

from tensorloft._core.limits import KIB, MIB
from tensorloft._core.parallel import CORES, run_in_parallel
from tensorloft._values.manifests.sources import ByteSource, MemorySource

_THREADS: Final = min(CORES, 8)
_SMALL_BYTES: Final = 64 * KIB  # Hashing less than this keeps the GIL, so threads would not help.
_LARGE_BYTES: Final = 128 * MIB
_MOST_REMEMBERED: Final = 50_000


class Digests:
    """Gives pieces their BLAKE3 digests. Threads may share it.

    Frozen weights are saved again and again. So a large array is first given a fingerprint, four
    times as fast, and one that has been seen keeps its digest. Every byte is still read. The
    fingerprint has 128 bits and a secret seed, and never leaves this process.
    """

    def __init__(self) -> None:
        self._seed = secrets.randbits(64)
        self._known: dict[tuple[int, bytes], bytes] = {}

    def of(self, sources: Sequence[ByteSource]) -> list[bytes]:
        """A weights file and its tensors share their sources, and each is hashed once."""
        distinct = {id(source): source for source in sources}
        digests = dict(zip(distinct, self._of_distinct(list(distinct.values())), strict=True))
        return [digests[id(source)] for source in sources]

    def _of_distinct(self, sources: Sequence[ByteSource]) -> list[bytes]:
        digests = [b""] * len(sources)
        if len(self._known) > _MOST_REMEMBERED:
            self._known = {}

        def digest(number: int) -> None:
            digests[number] = self._remembered(sources[number])

        large = []
        for number, source in enumerate(sources):
            if source.size_bytes < _SMALL_BYTES:
                digests[number] = _digest(source)
            else:
                large.append(number)
        large.sort(key=lambda number: -sources[number].size_bytes)
        run_in_parallel(digest, large, _THREADS)
        return digests

    def _remembered(self, source: ByteSource) -> bytes:
        if not isinstance(source, MemorySource):  # A file would be read once more.
            return _digest(source)
        key = self._fingerprint(source)
        if (digest := self._known.get(key)) is None:
            digest = _digest(source)
            # If another thread wrote to the array meanwhile, the two are not of the same bytes.
            if self._fingerprint(source) == key:
                self._known[key] = digest
        return digest

    def _fingerprint(self, source: MemorySource) -> tuple[int, bytes]:
        return source.size_bytes, xxh3_128_digest(source.data.data, self._seed)


def _digest(source: ByteSource) -> bytes:
    hasher = blake3(max_threads=_THREADS) if source.size_bytes >= _LARGE_BYTES else blake3()
    for chunk in source.chunks():
        hasher.update(chunk)
    return hasher.digest()
