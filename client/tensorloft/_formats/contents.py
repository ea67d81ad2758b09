"""What a reader finds in a weights file, and how that becomes a tree to save."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorloft._values.manifests.encode import flat_manifest
from tensorloft._values.manifests.sources import ByteSource, EncodedTree
from tensorloft._values.structure.literals import encode_literal
from tensorloft._values.structure.treedefs import LEAF
from tensorloft._values.tensors.dtypes import DType
from tensorloft.proto.v1.manifest_pb2 import FileOrigin, Leaf, Manifest, Piece, Tensor


class FileTensor(NamedTuple):
    """A tensor that a file lists, and where its bytes are read from."""

    dtype: DType
    shape: tuple[int, ...]
    source: ByteSource


Entry = FileTensor | str | bytes


def flat_tree(entries: Mapping[str, Entry], origin: FileOrigin) -> EncodedTree:
    """Return the flat dict of `entries`, which are in the file's order."""
    names = sorted(entries)
    manifest = flat_manifest(dict.fromkeys(names, Tensor()))
    numbers = {name: number for number, name in enumerate(names)}
    origin.table_order.extend(
        numbers[name] for name, entry in entries.items() if isinstance(entry, FileTensor)
    )
    return _with_leaves(manifest, [entries[name] for name in names], origin)


def single_leaf(entry: Entry, origin: FileOrigin) -> EncodedTree:
    manifest = Manifest(leaves=[Leaf()])
    manifest.treedef.nodes.add(type=LEAF)
    return _with_leaves(manifest, [entry], origin)


def _with_leaves(manifest: Manifest, entries: Sequence[Entry], origin: FileOrigin) -> EncodedTree:
    manifest.origin.CopyFrom(origin)
    sources = []
    for leaf, entry in zip(manifest.leaves, entries, strict=True):
        if not isinstance(entry, FileTensor):
            leaf.literal.CopyFrom(encode_literal(entry))
            continue
        leaf.tensor.CopyFrom(Tensor(dtype=entry.dtype.name, shape=entry.shape))
        if entry.source.size_bytes:
            leaf.tensor.pieces.append(Piece())
            sources.append(entry.source)
    return EncodedTree(manifest, sources)
