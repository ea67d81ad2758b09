"""Treedefs and the manifests around them. One that is accepted must be safe for all its readers."""

from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import make_dataclass
from types import SimpleNamespace

import jax.tree_util
import numpy as np
from blake3 import blake3
from google.protobuf.message import DecodeError

from tensorloft import InvalidInput
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.manifests.pieces import checked_pieces
from tensorloft._values.manifests.sources import LeafSelection
from tensorloft._values.structure.outline import Outline
from tensorloft._values.table import table_of
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.tensors.memory import Bytes, aligned_empty
from tensorloft._values.weights.export import Export
from tensorloft.proto.v1.manifest_pb2 import FileOrigin, Manifest
from tensorloft_server.trees import large_leaves
from tensorloft_server.trees import manifests as stored

_MOST_BYTES = 1 << 20


def seeds() -> list[bytes]:
    array = np.zeros((2, 3), np.float32)
    trees = [
        {"a": [array, None, (1.5,)], "b": {"a": np.int8(1), "": "text"}},
        OrderedDict(z=namedtuple("Pair", "x y")(array, 2**70), a={1: b"", (2, "k"): {3, 4}}),
        [Counter("ab"), defaultdict(list, k=1j), deque([1], 3), SimpleNamespace(v=True)],
        ["é" * large_leaves.LARGE_BYTES, large_leaves._MARK],
        make_dataclass("State", ["step", "w"])(1, array),
    ]
    manifests = [encode_tree(tree).manifest for tree in trees]
    for manifest in manifests:
        for piece in (piece for leaf in manifest.leaves for piece in leaf.tensor.pieces):
            piece.digest = bytes([len(manifest.SerializeToString()) % 256]) * 32
    manifests[0].origin.CopyFrom(FileOrigin(format="safetensors", table_order=[3, 0]))
    del (pieces := manifests[-1].leaves[1].tensor.pieces)[:]
    for row in range(2):
        pieces.add(digest=bytes(32), start=[row, 0], shape=[1, 3])
    return [manifest.SerializeToString() for manifest in manifests]


def _check_storing(data: bytes) -> None:
    """Cutting the large leaves out changes neither what is accepted nor what comes back."""
    try:
        checked_pieces(outline := Outline(Manifest.FromString(data)))
    except (DecodeError, InvalidInput):
        with suppress(InvalidInput):
            stored.check_sent(data)
            raise AssertionError("an invalid manifest is accepted") from None
        return
    outline.manifest.treedef.CopyFrom(outline.canonical_treedef())
    expected = outline.manifest.SerializeToString(deterministic=True)
    checked = stored.check_sent(data, complete=False)
    values = stored.held({blake3(value).digest(): value for value in checked.values})
    parts = large_leaves.parts(stored.Row.decode(checked.data).data)
    assert b"".join(stored.whole(parts, values)) == expected
    assert checked.digest == blake3(expected).digest()


def check(data: bytes) -> None:
    _check_storing(data)
    try:
        outline = Outline(Manifest.FromString(data))
    except (DecodeError, InvalidInput):
        return
    manifest, registry = outline.manifest, jax.tree_util.default_registry
    canonical = outline.canonical_treedef().SerializeToString()
    treedef = jax.tree_util.PyTreeDef.deserialize_using_proto(registry, canonical)
    numbers = list(range(len(manifest.leaves)))
    assert jax.tree_util.tree_leaves(treedef.unflatten(numbers)) == numbers
    assert treedef.serialize_using_proto() == canonical
    for number, path in enumerate(outline.paths):
        assert outline.leaf_number(path) == number
        Outline(outline.subtree(path[:1])[0])

    def fetch(wanted: Sequence[LeafSelection]) -> list[Bytes]:
        tensors = [manifest.leaves[each.leaf_number].tensor for each in wanted]
        return [aligned_empty(dtype_named(t.dtype).size_bytes(t.shape)) for t in tensors]

    with suppress(InvalidInput):
        if checked_pieces(outline)[1] <= _MOST_BYTES:
            decode_tree(outline, fetch)
        table_of(outline).read_order()
        Export("t@1", outline, lambda _: iter(())).file_metadata()
