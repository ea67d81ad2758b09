"""Patches for followers, from the pieces that they hold to those of another version."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Final, NamedTuple

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._core.parallel import CORES
from tensorloft._values.blocks import CHECKSUM_BYTES
from tensorloft._values.codecs import Layout, layout_of, patch_block
from tensorloft_server.access.caller import Caller
from tensorloft_server.contents.patch_cache import PatchCache, PatchId
from tensorloft_server.contents.pieces import Content, Unreadable, locate, read_blocks
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.trees.service import Trees

_PAYING_SHARE: Final = 0.6
"""A patch that is a larger share of the plain bytes saves too little for its work."""
_DENSE_BYTES: Final = 4 * MIB
"""A piece may begin densely, as the embeddings of common tokens do, for about this long."""


class Run(NamedTuple):
    """Consecutive blocks of one piece; see `PatchRun`."""

    piece_number: int
    offset: int
    block_bytes: int
    blocks: Sequence[bytes]
    checksums: bytes


class Patches:
    """Sends the patches that a saver sent, or else makes them, once for all followers."""

    def __init__(self, runtime: Runtime, cache: PatchCache, trees: Trees) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._trees = trees
        self._cache = cache
        self._cores = threading.Semaphore(2 * CORES)

    def read(
        self, caller: Caller, ref: str, digests: Sequence[bytes], base_digests: Sequence[bytes]
    ) -> Iterator[Run]:
        """Yield the patches that can be made and that pay; see `ReadPatches`."""
        version = self._trees.resolve(caller, ref)
        tensors = (leaf.tensor for leaf in self._trees.outline(version).manifest.leaves)
        dtypes = {piece.digest: tensor.dtype for tensor in tensors for piece in tensor.pieces}
        if len(digests) != len(base_digests) or not all(each in dtypes for each in digests):
            raise InvalidInput(
                f"each digest must belong to a piece of {version.ref}, and must have exactly one "
                "base digest"
            )
        with self._catalog.read() as connection:
            found = locate(connection, version.workspace_id, [*digests, *base_digests])
        for number, (digest, base_digest) in enumerate(zip(digests, base_digests, strict=True)):
            if content := found.get(digest):
                base, layout = found.get(base_digest), layout_of(dtypes[digest])
                patch = PatchId(version.workspace_id, base_digest, digest, content.block_bytes)
                yield from _runs_that_pay(number, content, self._runs(patch, content, base, layout))

    def _runs(
        self, patch: PatchId, content: Content, base: Content | None, layout: Layout
    ) -> Iterator[Sequence[bytes]]:
        for offset in range(0, content.size_bytes, patch.run_bytes):
            make = partial(self._encode, content, base, layout, offset, offset + patch.run_bytes)
            yield self._cache.run(patch, offset, make)

    def _encode(
        self, content: Content, base: Content | None, layout: Layout, start: int, end: int
    ) -> list[bytes]:
        """Return the encoded blocks of one run, or none if the base cannot serve."""
        step = content.block_bytes
        if base is None or (base.size_bytes, base.block_bytes) != (content.size_bytes, step):
            return []
        with self._cores:
            try:
                new, old = (
                    [
                        memoryview(chunk)[at : at + step]
                        for chunk in read_blocks(self._blobs, each, start, end)
                        for at in range(0, len(chunk), step)
                    ]
                    for each in (content, base)
                )
            except Unreadable:  # A load follows what has moved, and reports what is damaged.
                return []
            return [patch_block(*pair, layout) for pair in zip(new, old, strict=True)]


def _runs_that_pay(
    piece_number: int, content: Content, patch: Iterable[Sequence[bytes]]
) -> Iterator[Run]:
    first, patch_bytes, step = 0, 0, content.block_bytes
    for blocks in patch:
        patch_bytes += sum(map(len, blocks))
        judged_bytes = min(content.size_bytes, first * step + _DENSE_BYTES)
        if not blocks or patch_bytes > _PAYING_SHARE * judged_bytes:
            return
        end = first + len(blocks)
        checksums = content.checksums[first * CHECKSUM_BYTES : end * CHECKSUM_BYTES]
        yield Run(piece_number, first * step, step, blocks, checksums)
        first = end
