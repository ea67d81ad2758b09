"""A nested tree that a checkpoint folder lists leaf by leaf, and whose tensors are read later."""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import TREE_DEPTH, TREE_NODES
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.manifests.sources import ByteSource, EncodedTree
from tensorloft._values.structure.flatten import flatten_tree
from tensorloft.proto.v1.manifest_pb2 import Leaf, Tensor


class UnreadTensor:
    """A leaf whose bytes are still on disk, with a source for each piece of its description."""

    def __init__(self, description: Tensor, sources: Sequence[ByteSource]) -> None:
        self.description = description
        self.sources = sources


def nest(leaves: Iterable[tuple[Sequence[str | int], Any]]) -> Any:
    """Return the tree with each leaf at its path, in which an int is an index of a list."""
    root: list[Any] = [None]
    slots = 0
    for path, leaf in leaves:
        TREE_DEPTH.check(len(path), "the checkpoint")
        parent: Any = root
        place: str | int = 0
        for key in path:
            kind: Any = list if isinstance(key, int) else dict
            if parent[place] is None:
                parent[place] = kind()
            parent, place = parent[place], key
            if not isinstance(parent, kind) or (isinstance(key, int) and key < 0):
                raise InvalidInput(f"the checkpoint's keys clash at {tuple(path)}; save it again")
            if isinstance(key, int):
                slots += (added := max(0, key + 1 - len(parent)))
                TREE_NODES.check(slots, "the checkpoint")
                parent += [None] * added
            else:
                parent.setdefault(key)
        if parent[place] is not None:
            raise InvalidInput(f"the checkpoint's keys clash at {tuple(path)}; save it again")
        parent[place] = leaf
    return {} if root[0] is None else root[0]


def encode_nested(tree: Any, format_name: str) -> EncodedTree:
    sources: list[ByteSource] = []

    def encode(value: Any) -> Leaf:
        if isinstance(value, UnreadTensor):
            sources.extend(value.sources)
            return Leaf(tensor=value.description)
        encoded = encode_tree(value)
        sources.extend(encoded.sources)
        return encoded.manifest.leaves[0]

    manifest, leaves = flatten_tree(tree, encode)
    manifest.leaves.extend(leaves)
    manifest.origin.format = format_name
    return EncodedTree(manifest, sources)
