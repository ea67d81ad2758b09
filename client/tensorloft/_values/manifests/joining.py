"""Joining the manifests that several ranks save into one."""

from collections.abc import Iterable

from tensorloft._core.errors import InvalidInput
from tensorloft._values.manifests.pieces import box_of
from tensorloft._values.manifests.sources import Box
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import format_path
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest


def join(parts: Iterable[Manifest], *, first_rank_wins: bool = False) -> Manifest:
    """Return one manifest with every rank's pieces. A box that several ranks hold counts once."""
    joined = Manifest()
    digests: dict[tuple[int, Box], bytes] = {}
    for rank, part in enumerate(parts):
        if rank == 0:
            joined.CopyFrom(part)
            for leaf in joined.leaves:
                _drop_pieces(leaf)
            blank = [leaf.SerializeToString(deterministic=True) for leaf in joined.leaves]
        if part.treedef != joined.treedef or part.annotations != joined.annotations:
            raise InvalidInput(
                f"the trees of rank 0 and rank {rank} have different structures; every rank must "
                "give the same keys"
            )
        for number, leaf in enumerate(part.leaves):
            agrees = not leaf.HasField("tensor") or _add_pieces(joined, number, leaf, digests)
            if not agrees or _drop_pieces(leaf) != blank[number]:
                raise InvalidInput(
                    f"rank {rank} and an earlier one disagree at "
                    f"{format_path(Outline(joined).paths[number])}; what several ranks hold must "
                    "be equal, so save what differs as a `Shard`"
                )
    return joined


def _add_pieces(
    joined: Manifest, number: int, leaf: Leaf, digests: dict[tuple[int, Box], bytes]
) -> bool:
    grid = dtype_named(leaf.tensor.dtype).grid(leaf.tensor.shape)
    for piece in leaf.tensor.pieces:
        place = number, box_of(piece, grid)
        if place not in digests:
            digests[place] = piece.digest
            joined.leaves[number].tensor.pieces.append(piece)
        elif digests[place] != piece.digest:
            return False
    return True


def _drop_pieces(leaf: Leaf) -> bytes:
    """Remove the leaf's pieces, and return the rest of it serialised."""
    if leaf.HasField("tensor"):
        leaf.tensor.ClearField("pieces")
    return leaf.SerializeToString(deterministic=True)
