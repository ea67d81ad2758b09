"""Hashing the pieces of a save."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from blake3 import blake3
from xxhash import xxh3_64_digest, xxh3_128_digest

from tensorloft._core.limits import KIB, MIB
from tensorloft._core.parallel import CORES, run_in_parallel
from tensorloft._values.blocks import block_bytes_for
from tensorloft._values.chunks import ChunkReader, other_digest
from tensorloft._values.manifests.sources import ByteSource, MemorySource

HASHING_THREADS: Final = min(CORES, 8)
_SMALL_BYTES: Final = 64 * KIB  # Hashing less than this keeps the GIL, so threads would not help.
_LARGE_BYTES: Final = 128 * MIB
_LARGE_STEP_BYTES: Final = 16 * MIB
_MOST_REMEMBERED: Final = 50_000


@dataclass(eq=False, slots=True)
class Piece:
    """A piece that is being saved, and what is known of its bytes so far."""

    source: ByteSource
    size_bytes: int
    digest: bytes = b""
    checksums: bytes = b""
    """Of its blocks, from before the digest. Bytes that still match them have not changed."""

    def spans(self, step_bytes: int) -> Iterable[tuple[int, memoryview]]:
        """Return each `step_bytes` of the piece, after their offset."""
        if type(self.source) is MemorySource and self.size_bytes <= step_bytes:
            return [(0, self.source.data.data)]  # Most pieces, and several times as fast.
        return self._read_spans(step_bytes)

    def _read_spans(self, step_bytes: int) -> Iterator[tuple[int, memoryview]]:
        reader = ChunkReader(self.source.chunks())
        for start in range(0, self.size_bytes, step_bytes):
            yield start, reader.read(min(step_bytes, self.size_bytes - start))
        reader.at_end()  # A source may check itself once it has been read.


class Digests:
    """Gives pieces their BLAKE3 digests and their checksums. Threads may share it.

    Frozen weights are saved again and again. So a large array is first given a fingerprint, four
    times as fast, and one that has been seen keeps its digest. Every byte is still read. The
    fingerprint has 128 bits and a secret seed, and never leaves this process.
    """

    def __init__(self) -> None:
        self._seed = secrets.randbits(64)
        self._known: dict[tuple[int, bytes], tuple[bytes, bytes]] = {}

    def fill_all(self, pieces: Sequence[Piece]) -> None:
        """Hash those that have no digest, on every core."""
        large = []
        for piece in dict.fromkeys(each for each in pieces if not each.digest):
            if piece.size_bytes < _SMALL_BYTES:
                self.fill(piece)
            else:
                large.append(piece)
        large.sort(key=lambda piece: -piece.size_bytes)
        run_in_parallel(self.fill, large, HASHING_THREADS)

    def fill(self, piece: Piece) -> None:
        """Give the piece its digest and checksums. Raises `InvalidInput` if it had another."""
        digest, checksums = self._remembered(piece)
        if piece.digest and piece.digest != digest:
            raise other_digest(piece.digest)
        piece.digest, piece.checksums = digest, checksums

    def _remembered(self, piece: Piece) -> tuple[bytes, bytes]:
        source = piece.source
        if piece.size_bytes < _SMALL_BYTES:
            data = (
                source.data.tobytes() if type(source) is MemorySource else b"".join(source.chunks())
            )
            return blake3(data).digest(), xxh3_64_digest(data)
        if not isinstance(source, MemorySource):  # A file would be read once more.
            return _hashed(piece)
        key = self._fingerprint(source)
        if (hashes := self._known.get(key)) is None:
            hashes = _hashed(piece)
            if len(self._known) > _MOST_REMEMBERED:
                self._known = {}
            # If another thread wrote to the array meanwhile, the two are not of the same bytes.
            if self._fingerprint(source) == key:
                self._known[key] = hashes
        return hashes

    def _fingerprint(self, source: MemorySource) -> tuple[int, bytes]:
        return source.size_bytes, xxh3_128_digest(source.data.data, self._seed)


DIGESTS: Final = Digests()


def digest_of(source: ByteSource) -> bytes:
    """Return the digest alone, of a piece that has probably changed and that the server checks."""
    hasher = _hasher(source.size_bytes)
    for chunk in source.chunks():
        hasher.update(chunk)
    return hasher.digest()


def _hasher(size_bytes: int) -> blake3:
    return blake3(max_threads=HASHING_THREADS) if size_bytes >= _LARGE_BYTES else blake3()


def _hashed(piece: Piece) -> tuple[bytes, bytes]:
    hasher, block_bytes = _hasher(piece.size_bytes), block_bytes_for(piece.size_bytes)
    checksums = []
    for _, span in piece.spans(_LARGE_STEP_BYTES if piece.size_bytes >= _LARGE_BYTES else MIB):
        starts = range(0, len(span), block_bytes)
        checksums += [xxh3_64_digest(span[at : at + block_bytes]) for at in starts]
        hasher.update(span)
    return hasher.digest(), b"".join(checksums)
