"""A caller's tree as a manifest, and the bytes of its tensors."""

import io
from collections.abc import Mapping
from enum import Enum
from typing import Any, Final

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MANIFEST_BYTES, TREE_NODES
from tensorloft._values.manifests.callbacks import HostCallback
from tensorloft._values.manifests.capture import make_sources
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.structure.flatten import flatten_tree
from tensorloft._values.structure.literals import encode_literal
from tensorloft._values.structure.paths import as_key
from tensorloft._values.structure.treedefs import DICT, LEAF, TreeDefWriter
from tensorloft._values.structure.typed_values import as_typed
from tensorloft._values.tensors.buffers import BufferPool
from tensorloft._values.tensors.dlpack import torch_bytes
from tensorloft._values.tensors.host import Cells, HostTensor, to_host
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest, Tensor

_LITERAL_TYPES: Final = (int, float, complex, str, bytes, set, frozenset, Enum)
_LARGE_VALUE: Final = "the value, which could be saved as a uint8 array,"


def encode_tree(tree: object, capture: bool = False, pool: BufferPool | None = None) -> EncodedTree:
    """Return `tree` as a manifest and the sources of its tensors' bytes.

    The sources are views of the caller's arrays, unless `capture` asks for a copy that the caller
    cannot change. The memory for that comes from `pool`, until the result's `release()`.

    Raises `InvalidInput`, with its path, for whatever cannot be stored.
    """
    encoder = _LeafEncoder()
    manifest, leaves = flatten_tree(tree, encoder.encode)
    leaves = [leaf if type(leaf) is bytes else _serialised(leaf) for leaf in leaves]
    MANIFEST_BYTES.check(sum(map(len, leaves)), "the tree")
    manifest.MergeFromString(b"".join(leaves))
    return EncodedTree(manifest, *make_sources(encoder.parts, capture, pool))


def flat_manifest(tensors: Mapping[str, Tensor]) -> Manifest:
    """Return the manifest of a flat dict. Its leaves are in the order of its sorted keys."""
    names = tuple(sorted(tensors))
    TREE_NODES.check(len(names) + 1, "the list of tensors")
    manifest = Manifest()
    treedef = TreeDefWriter()
    for name in names:
        as_key(name)
        treedef.add(LEAF)
        manifest.leaves.add(tensor=tensors[name])
    treedef.add(DICT, len(names), names)
    treedef.write(manifest.treedef)
    return manifest


class _LeafEncoder:
    """Makes each tensor a serialised manifest of that leaf alone, which merge when joined.

    Most tensors of a tree are described alike, so that is far faster than a message for each.
    """

    def __init__(self) -> None:
        self.parts: list[Cells] = []
        self._descriptions: dict[object, bytes | Leaf] = {}

    def encode(self, value: Any) -> bytes | Leaf:
        # The commonest leaves by far, so a repeat of a description skips the general route.
        key: object
        if type(value) is np.ndarray and value.size:
            key, cells = (value.dtype, value.shape), value
        elif (data := torch_bytes(value)) is not None:
            key, cells = (type(value), value.requires_grad, value.dtype, value.shape), data
        else:
            return self._any_leaf(value)
        description = self._descriptions.get(key)
        if description is None:
            description = self._descriptions[key] = self._any_leaf(value)
        else:
            self.parts.append(cells)
        return description

    def _any_leaf(self, value: object) -> bytes | Leaf:
        if isinstance(value, str | bytes):
            MANIFEST_BYTES.check(len(value), _LARGE_VALUE)
        if isinstance(value, _LITERAL_TYPES) and not isinstance(value, np.number):
            return Leaf(literal=encode_literal(value))
        tensor = None if isinstance(value, type) else to_host(value)
        if tensor is not None:
            return self._tensor(tensor)
        if typed := as_typed(value):
            if isinstance(typed.plain, bytes):
                MANIFEST_BYTES.check(len(typed.plain), _LARGE_VALUE)
            return Leaf(literal=encode_literal(typed))
        if isinstance(value, HostCallback):
            return _serialised(Leaf(callback=value.to_proto()))
        raise InvalidInput(
            f"a value of type {type(value).__name__} cannot be stored; {_remedy(value)}"
        )

    def _tensor(self, tensor: HostTensor) -> bytes | Leaf:
        parts = [part for part in tensor.parts if part.cells.size]
        boxes = [(part.start, part.cells.shape) for part in parts]
        key = (tensor.dtype.name, tensor.shape, *tensor[3:], *boxes)
        description = self._descriptions.get(key)
        if description is None:
            description = self._descriptions[key] = _serialised(_describe(tensor, boxes))
        self.parts += [part.cells for part in parts]
        return description


def _remedy(value: object) -> str:
    if isinstance(value, io.BytesIO):
        return "it is closed, so save it before closing it"
    if hasattr(value, "state_dict"):
        return "save its state_dict() instead"
    if callable(value):
        return "wrap it in tensorloft.HostCallback to store it as code"
    return "convert it to arrays, numbers, strings or bytes, or to a container of those"


def _serialised(leaf: Leaf) -> bytes:
    return Manifest(leaves=[leaf]).SerializeToString()


def _describe(tensor: HostTensor, boxes: list[tuple[tuple[int, ...], tuple[int, ...]]]) -> Leaf:
    tensor.dtype.checked_size_bytes(tensor.shape, "the tensor")
    message = Tensor(
        dtype=tensor.dtype.name,
        shape=tensor.shape,
        numpy_scalar=tensor.numpy_scalar,
        weak_type=tensor.weak_type,
        prng_impl=tensor.prng_impl,
        torch_class=tensor.torch_class,
    )
    for start, shape in boxes:
        if shape == tensor.dtype.grid(tensor.shape):
            message.pieces.add()
        else:
            message.pieces.add(start=start, shape=shape)
    return Leaf(tensor=message)
