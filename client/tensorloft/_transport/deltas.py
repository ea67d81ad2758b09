"""The copy that a client keeps of its last delta save, and patches against it."""

import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from tensorloft._core.errors import TensorloftError
from tensorloft._core.limits import KIB, MIB
from tensorloft._core.parallel import run_in_parallel
from tensorloft._transport.digests import HASHING_THREADS, Piece
from tensorloft._transport.forks import importing
from tensorloft._values.blocks import block_bytes_for
from tensorloft._values.framing import copy_bytes
from tensorloft._values.structure.folders import all_leaves
from tensorloft._values.structure.outline import Outline
from tensorloft._values.tensors.buffers import Buffer
from tensorloft._values.tensors.memory import aligned
from tensorloft.proto.v1.manifest_pb2 import Manifest

_SMALLEST_BYTES: Final = 4 * KIB
_WORTHWHILE_SHARE: Final = 0.6
"""A patch that is a larger share of its piece saves too little for the work at both ends."""
_BATCH_BYTES: Final = 2 * MIB
_MOST_COPIES: Final = 16
_LENGTH_BYTES: Final = 4

_Place = tuple[Hashable, str, int]
"""Where in a tree a piece lies, with its dtype and size."""


@dataclass(eq=False)
class _Base:
    """One piece of a copy."""

    data: memoryview
    digest: bytes = b""


class _Copy:
    """The pieces of one save, in memory that a forked child does not share."""

    def __init__(self, places: Sequence[_Place]) -> None:
        buffer, start = Buffer(sum(aligned(size) for *_, size in places)), 0
        self.pid = buffer.pid
        self.bases: dict[_Place, _Base] = {}
        for place in places:
            self.bases[place] = _Base(buffer.data[start : start + place[2]].data)
            start += aligned(place[2])


class Copies:
    """A client's copies, one for each of the last few trees and ranks that it saved as deltas.

    It takes no lock. Saves that overlap can leave a base that is not its digest's, but the server
    checks what each patch gives, so that costs only sending the piece whole.
    """

    def __init__(self) -> None:
        self._copies: dict[Hashable, _Copy] = {}

    def get(self, key: Hashable) -> _Copy | None:
        copy = self._copies.get(key)
        return copy if copy and copy.pid == os.getpid() else None

    def put(self, key: Hashable, copy: _Copy | None) -> None:
        self._copies.pop(key, None)
        if copy:
            self._copies[key] = copy
        for oldest in list(self._copies)[:-_MOST_COPIES]:
            self._copies.pop(oldest, None)

    def clear(self) -> None:
        self._copies.clear()


class Delta:
    """One save's pieces, beside those at the same places in the save before."""

    def __init__(
        self, copies: Copies, key: Hashable, manifest: Manifest, pieces: Sequence[Piece]
    ) -> None:
        self._copies = copies
        self._key = key
        places = zip(_places(manifest), pieces, strict=True)
        self._pieces: dict[_Place, Piece] = {
            (where, dtype, piece.size_bytes): piece
            for (where, dtype), piece in places
            if piece.size_bytes >= _SMALLEST_BYTES
        }
        bases = copy.bases if (copy := copies.get(key)) else {}
        self._bases = {
            piece: (base, place[1])
            for place, piece in self._pieces.items()
            if (base := bases.get(place))
        }
        self.base_digests = {piece: base.digest for piece, (base, _) in self._bases.items()}

    def patch(self, piece: Piece) -> list[bytes] | None:
        """Return the piece's patch, as `UploadPatches` takes it, unless that would not pay."""
        with importing():  # Late, so that other saves do not wait for it.
            from tensorloft._values.codecs import layout_of, patch_blocks

        base, dtype = self._bases[piece]
        layout, room, patch = layout_of(dtype), _WORTHWHILE_SHARE * piece.size_bytes, []
        block_bytes = block_bytes_for(piece.size_bytes)
        for start, span in piece.spans(max(block_bytes, _BATCH_BYTES)):
            old = base.data[start : start + len(span)]
            blocks = [slice(at, at + block_bytes) for at in range(0, len(span), block_bytes)]
            for encoded in patch_blocks([(span[each], old[each]) for each in blocks], layout):
                patch += [len(encoded).to_bytes(_LENGTH_BYTES, "little"), encoded]
                room -= _LENGTH_BYTES + len(encoded)
            if room < 0:
                return None
        return patch

    def keep(self) -> None:
        """Make this save, which the server has, the base of the next. It raises no error."""
        copy = self._copies.get(self._key)
        self._copies.put(self._key, None)
        self._bases = {}
        with suppress(MemoryError, OSError, TensorloftError):
            if not copy or copy.bases.keys() != self._pieces.keys():
                copy = None  # Its memory goes first.
                copy = _Copy(list(self._pieces)) if self._pieces else None
            if copy:
                pairs = [(copy.bases[place], piece) for place, piece in self._pieces.items()]
                changed = [(base, piece) for base, piece in pairs if base.digest != piece.digest]
                threads = 1 + sum(piece.size_bytes for _, piece in changed) // (16 * MIB)
                run_in_parallel(_overwrite, changed, min(threads, HASHING_THREADS))
            self._copies.put(self._key, copy)


def _places(manifest: Manifest) -> Iterator[tuple[Hashable, str]]:
    paths = Outline(manifest).paths
    for number, leaf in enumerate(all_leaves(manifest)):
        for piece in leaf.tensor.pieces:
            yield (paths[number], *piece.start, *piece.shape), leaf.tensor.dtype


def _overwrite(pair: tuple[_Base, Piece]) -> None:
    (base, piece), done = pair, 0
    for chunk in piece.source.chunks():
        copy_bytes(base.data[done : done + len(chunk)], chunk)
        done += len(chunk)
    base.digest = piece.digest
