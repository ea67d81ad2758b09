"""Pieces that arrive as patches. Each is applied to its base, checked, and stored plain."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Final

from tensorloft._core.errors import CorruptData, InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._values.blocks import View, block_bytes_for
from tensorloft._values.chunks import ChunkReader
from tensorloft._values.codecs import MAX_OVERHEAD_BYTES, decode_blocks
from tensorloft._values.tensors.memory import aligned, aligned_empty
from tensorloft_server.contents import pieces
from tensorloft_server.contents.leases import Lease
from tensorloft_server.contents.packs import Packs, check_piece_list
from tensorloft_server.contents.patch_cache import LARGEST_SENT_BYTES, PatchCache, PatchId
from tensorloft_server.runtime.context import Runtime

_LENGTH_BYTES: Final = 4
_STEP_BYTES: Final = 2 * MIB
"""This much is decoded in one batch, and hashed while it is in the processor's cache."""


class _Patch:
    """One piece's encoded blocks, as they come from a stream."""

    def __init__(self, reader: ChunkReader, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.block_bytes = block_bytes_for(size_bytes)
        self.received_bytes = 0
        self.kept: list[bytes] | None = []
        self.blocks = self._read(reader)

    def applied_to(self, base: Iterable[View]) -> Iterator[memoryview]:
        """Yield the piece's bytes through one buffer. It stops where it cannot go on."""
        reader, step = ChunkReader(base), max(self.block_bytes, _STEP_BYTES)
        buffer = aligned_empty(min(step, self.size_bytes)).data
        with suppress(pieces.Unreadable, CorruptData):
            for start in range(0, self.size_bytes, step):
                chunk = buffer[: self.size_bytes - start]
                starts = range(0, len(chunk), self.block_bytes)
                blocks = [chunk[at : at + self.block_bytes] for at in starts]
                decode_blocks((next(self.blocks), each, reader.read(len(each))) for each in blocks)
                yield chunk

    def _read(self, reader: ChunkReader) -> Iterator[bytes]:
        for _ in range(0, self.size_bytes, self.block_bytes):
            length = int.from_bytes(reader.read(_LENGTH_BYTES), "little")
            is_possible = 0 < length <= self.block_bytes + MAX_OVERHEAD_BYTES
            if not is_possible or len(block := bytes(reader.read(length))) < length:
                raise InvalidInput(
                    "a patch is truncated, or has a block with an invalid length; nothing from "
                    "this upload was stored, so send the upload again"
                )
            self.received_bytes += _LENGTH_BYTES + length
            if self.kept is not None and self.received_bytes <= LARGEST_SENT_BYTES:
                self.kept.append(block)
            else:
                self.kept = None
            yield block


class Patching:
    """Turns patches into packs. Access is checked above."""

    def __init__(self, runtime: Runtime, packs: Packs, cache: PatchCache) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._packs = packs
        self._cache = cache

    def store(
        self,
        lease: Lease,
        digests: Sequence[bytes],
        sizes: Sequence[int],
        base_digests: Sequence[bytes],
        chunks: Iterable[View],
    ) -> list[int]:
        """Store the pieces whose patches `chunks` has, and return the positions of the refused."""
        workspace_id = lease.workspace_id
        assert workspace_id is not None
        check_piece_list(digests, sizes)
        if len(base_digests) != len(digests):
            raise InvalidInput(f"pass one base digest for each of the {len(digests):,} digests")
        with self._catalog.read() as connection:
            bases = pieces.locate(connection, workspace_id, base_digests)
        reader, refused, sent_bytes = ChunkReader(chunks), [], 0
        with self._packs.writing(lease, sum(map(aligned, sizes))) as pack:
            for number, (digest, size_bytes) in enumerate(zip(digests, sizes, strict=True)):
                patch = _Patch(reader, size_bytes)
                base, found = bases.get(base_digests[number]), None
                if base and base.size_bytes == size_bytes:
                    plain = pieces.read_blocks(self._blobs, base, 0, size_bytes)
                    found = pack.add(patch.applied_to(plain), size_bytes)
                for _ in patch.blocks:
                    pass
                sent_bytes += patch.received_bytes
                if found != (digest, size_bytes):
                    refused.append(number)
                elif patch.kept:
                    which = PatchId(workspace_id, base_digests[number], digest, patch.block_bytes)
                    self._cache.put(which, patch.kept)
            if not reader.at_end():
                raise InvalidInput("the upload has extra bytes after the last piece's patch")
            pack.sent_bytes = sent_bytes
        return refused
