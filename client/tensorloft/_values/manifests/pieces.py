"""The pieces of a manifest's tensors: their boxes, their sizes, and whether they fit."""

import math
import secrets
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from tensorloft._core.errors import InvalidInput
from tensorloft._values.blocks import DIGEST_BYTES
from tensorloft._values.manifests.sources import Box
from tensorloft._values.structure.folders import all_leaves, file_sizes
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import with_path
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.v1.manifest_pb2 import Piece, Tensor

_PRIME: Final = 2**127 - 1


def whole(grid: tuple[int, ...]) -> Box:
    return Box((0,) * len(grid), grid)


def box_of(piece: Piece, grid: tuple[int, ...]) -> Box:
    return Box(tuple(piece.start), tuple(piece.shape)) if piece.shape else whole(grid)


class _WholeTensors:
    """Serialised leaves of one piece that have been checked. Most others differ only by digest."""

    def __init__(self) -> None:
        self._digest_at: dict[int, int] = {}
        """By a leaf's length."""
        self._sizes: dict[tuple[bytes, bytes], int] = {}
        """By what comes before and after the digest."""

    def add(self, leaf: bytes, digest: bytes, size_bytes: int) -> None:
        if (at := leaf.find(digest)) == leaf.rfind(digest):  # Or another field has those bytes too.
            self._digest_at[len(leaf)] = at
            self._sizes[leaf[:at], leaf[at + DIGEST_BYTES :]] = size_bytes

    def piece_of(self, leaf: bytes) -> tuple[bytes, int] | None:
        """Return the digest and size of a leaf's piece, if one like it has been added."""
        at = self._digest_at.get(len(leaf), 0)
        size_bytes = self._sizes.get((leaf[:at], leaf[at + DIGEST_BYTES :]))
        return (leaf[at : at + DIGEST_BYTES], size_bytes) if size_bytes else None


def checked_pieces(outline: Outline, *, complete: bool = True) -> tuple[dict[bytes, int], int]:
    """Return the size of each distinct piece by its digest, and that of all tensors and files.

    Raises `InvalidInput`, with the path, for a bad dtype, shape or piece. One rank's share of a
    version is not `complete`: its pieces need not cover its tensors.
    """
    sizes: dict[bytes, int] = {}
    total_bytes = 0
    known: dict[tuple[object, ...], int] = {}
    alike = _WholeTensors()
    for number, leaf in enumerate(all_leaves(outline.manifest)):
        if not leaf.HasField("tensor"):
            continue
        data = leaf.SerializeToString()
        try:
            if found := alike.piece_of(data):
                pieces, size_bytes = [found], found[1]
            else:
                tensor = leaf.tensor
                kind = (tensor.dtype, *tensor.shape[:])
                if kind not in known:
                    dtype = dtype_named(tensor.dtype)
                    known[kind] = dtype.checked_size_bytes(tensor.shape, "the tensor")
                pieces = _piece_sizes(tensor, size_bytes := known[kind], complete)
                if any(len(digest) != DIGEST_BYTES for digest, _ in pieces):
                    raise InvalidInput(f"a piece's digest is not {DIGEST_BYTES} bytes of BLAKE3")
                if len(pieces) == 1 and pieces[0][1] == size_bytes:
                    alike.add(data, *pieces[0])
            total_bytes += size_bytes
            for digest, piece_bytes in pieces:
                if sizes.setdefault(digest, piece_bytes) != piece_bytes:
                    raise InvalidInput("two pieces have the same digest but different sizes")
        except InvalidInput as error:
            raise with_path(error, outline.paths[number]) from None
    if files := outline.manifest.folder.files:  # A tensor that lies in a file is counted there.
        in_files = {piece.digest for file in files for piece in file.data.tensor.pieces}
        digests = (piece.digest for leaf in outline.manifest.leaves for piece in leaf.tensor.pieces)
        total_bytes = sum(file_sizes(outline.manifest.folder).values())
        total_bytes += sum(sizes[digest] for digest in digests if digest not in in_files)
    return sizes, total_bytes


def _piece_sizes(tensor: Tensor, size_bytes: int, complete: bool) -> list[tuple[bytes, int]]:
    pieces = tensor.pieces[:]
    if not size_bytes:
        if pieces:
            raise InvalidInput("a tensor with no values cannot have pieces")
        return []
    if len(pieces) == 1 and not (pieces[0].shape or pieces[0].start):
        return [(pieces[0].digest, size_bytes)]
    dtype = dtype_named(tensor.dtype)
    grid = dtype.grid(tensor.shape)
    boxes = [_checked_box(piece, grid) for piece in pieces]
    if complete and not _covers_exactly(boxes, grid):
        covered = sum(math.prod(box.shape) for box in boxes)
        raise InvalidInput(
            f"the pieces overlap or leave a gap: {len(boxes):,} of them have {covered:,} cells, "
            f"and the shape {grid} has {math.prod(grid):,}. If other processes hold shards of it, "
            "save with `rank`, `world_size` and `save_id`"
        )
    return [
        (piece.digest, math.prod(box.shape) * dtype.cell_bytes)
        for piece, box in zip(pieces, boxes, strict=True)
    ]


def _checked_box(piece: Piece, grid: tuple[int, ...]) -> Box:
    box = box_of(piece, grid)
    if (
        len(piece.start) != len(piece.shape)
        or len(box.shape) != len(grid)
        or not all(0 < n <= full - at for at, n, full in zip(*box, grid, strict=True))
    ):
        raise InvalidInput(
            f"a piece of shape {tuple(piece.shape[:40])} at {tuple(piece.start[:40])} is empty or "
            f"not inside the shape {grid}"
        )
    return box


def _covers_exactly(boxes: Sequence[Box], grid: tuple[int, ...]) -> bool:
    """Say whether the boxes cover the grid exactly once, in linear time.

    Each axis's cuts are moved to random places. Only an exact cover keeps the sum of the boxes'
    volumes equal to the grid's however that is done; any other passes with a chance of 2**-122.
    """
    places: dict[tuple[int, int], int] = defaultdict(lambda: secrets.randbelow(_PRIME))

    def volume(box: Box) -> int:
        product = 1
        for axis, (at, extent) in enumerate(zip(*box, strict=True)):
            product = product * (places[axis, at + extent] - places[axis, at]) % _PRIME
        return product

    return sum(map(volume, boxes)) % _PRIME == volume(whole(grid))
