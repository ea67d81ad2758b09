"""Patches for followers, from the pieces that they hold to those of another version."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._core.parallel import CORES
from tensorloft._values.blocks import CHECKSUM_BYTES, block_bytes_for
from tensorloft._values.codecs import Layout, layout_of, patch_block
from tensorloft_server.access.caller import Caller
from tensorloft_server.contents.pieces import Content, Unreadable, locate, read_blocks
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.trees.service import Trees

_RUN_BYTES: Final = 2 * MIB
_KEPT_BYTES: Final = 64 * MIB
_ENTRY_BYTES: Final = 1024
"""What keeping a run costs beside its blocks."""
_PAYING_SHARE: Final = 0.6
"""A patch that is a larger share of the plain bytes saves too little for its work."""
_DENSE_BYTES: Final = 4 * MIB
"""A piece may begin densely, as the embeddings of common tokens do, for about this long."""

_Key: TypeAlias = tuple[int, bytes, bytes, int]
"""A workspace, the digests of a base and a piece, and an offset in them."""


class Run(NamedTuple):
    """Consecutive blocks of one piece; see `PatchRun`."""

    piece_number: int
    offset: int
    block_bytes: int
    blocks: Sequence[bytes]
    checksums: bytes


class Patches:
    """Makes each patch once, however many followers ask for it, and keeps the recent ones."""

    def __init__(self, runtime: Runtime, trees: Trees) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._trees = trees
        self._lock = threading.Lock()
        self._kept: OrderedDict[_Key, list[bytes]] = OrderedDict()
        self._kept_bytes = 0
        self._turns: WeakValueDictionary[_Key, threading.Semaphore] = WeakValueDictionary()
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
                f"give digests of pieces of {version.ref}, and one base digest for each of them"
            )
        with self._catalog.read() as connection:
            found = locate(connection, version.workspace_id, [*digests, *base_digests])
        for number, (digest, base_digest) in enumerate(zip(digests, base_digests, strict=True)):
            if content := found.get(digest):
                base, layout = found.get(base_digest), layout_of(dtypes[digest])
                patch = self._patch(version.workspace_id, content, base_digest, base, layout)
                yield from _runs_that_pay(number, content, patch)

    def _patch(
        self,
        workspace_id: int,
        content: Content,
        base_digest: bytes,
        base: Content | None,
        layout: Layout,
    ) -> Iterator[Sequence[bytes]]:
        """Yield the blocks of each run: those that the saver sent, or else our own."""
        step = content.block_bytes
        sent = self._trees.saves.recent_patches.get(workspace_id, base_digest, content.digest)
        run_bytes = max(_RUN_BYTES, step)
        for offset in range(0, content.size_bytes, run_bytes):
            if sent and step == block_bytes_for(content.size_bytes):
                yield sent[offset // step : (offset + run_bytes) // step]
            else:
                key = workspace_id, base_digest, content.digest, offset
                yield self._run(key, content, base, layout)

    def _run(
        self, key: _Key, content: Content, base: Content | None, layout: Layout
    ) -> list[bytes]:
        """Return the encoded blocks of the run at the key's offset, or none at all."""
        with self._lock:
            turn = self._turns.setdefault(key, threading.Semaphore())
        with turn:
            if (blocks := self._kept.get(key)) is not None:
                return blocks
            if base is None or base.size_bytes != content.size_bytes:
                return []
            try:
                with self._cores:
                    blocks = self._encode(content, base, key[-1], layout)
            except Unreadable:  # A load follows what has moved, and reports what is damaged.
                return []
            self._keep(key, blocks)
            return blocks

    def _encode(self, content: Content, base: Content, offset: int, layout: Layout) -> list[bytes]:
        step = content.block_bytes
        if base.block_bytes != step:
            return []
        end = offset + max(_RUN_BYTES, step)
        new, old = (
            [
                memoryview(chunk)[at : at + step]
                for chunk in read_blocks(self._blobs, each, offset, end)
                for at in range(0, len(chunk), step)
            ]
            for each in (content, base)
        )
        return [patch_block(*pair, layout) for pair in zip(new, old, strict=True)]

    def _keep(self, key: _Key, blocks: list[bytes]) -> None:
        with self._lock:
            self._kept[key] = blocks
            self._kept_bytes += _ENTRY_BYTES + sum(map(len, blocks))
            while self._kept_bytes > _KEPT_BYTES:
                _, oldest = self._kept.popitem(last=False)
                self._kept_bytes -= _ENTRY_BYTES + sum(map(len, oldest))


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
