"""Stored trees as a sandbox sees them: their own containers, with unread tensors at the leaves."""

import json
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any

from tensorloft._values.structure.flatten import build_tree
from tensorloft._values.structure.literals import decode_literal
from tensorloft._values.structure.outline import Outline
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.tensors.frameworks import to_framework
from tensorloft._values.tensors.memory import aligned_empty
from tensorloft.programs._values import Ref
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest
from tensorloft_server.programs.machine.lazy import Array, Lazy, TensorCache
from tensorloft_server.programs.machine.link import OUTLINES_KEPT, Kind, Link


class StoredTensor:
    """An `Origin` that asks the server. Quantised blocks arrive as floats."""

    def __init__(self, link: Link, version_id: int, leaf_number: int, leaf: Leaf) -> None:
        self._link = link
        self._place = version_id, leaf_number
        self._stored = stored = dtype_named(leaf.tensor.dtype)
        self.leaf = leaf
        self.key: Hashable = self._place
        self.dtype = dtype_named("float32").numpy if stored.kind == "quantised" else stored.numpy
        self.shape = tuple(leaf.tensor.shape[:])
        self.is_scalar = leaf.tensor.numpy_scalar
        self.has_rows = stored.kind == "plain" or (
            len(self.shape) > 1 and self.shape[-1] % stored.block_values == 0
        )

    def read(self, rows: range | None = None) -> Array:
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        data = aligned_empty(self._stored.size_bytes(shape))
        span = None if rows is None else (rows.start, len(rows))
        self._link.send(Kind.READ, json.dumps([*self._place, span]).encode())
        self._link.read_into(data.data)
        array: Array = to_framework(data, self._stored, shape, "numpy", dequantize=True)
        return array


class Inputs:
    """Turns a program's arguments into values whose tensors are read on demand."""

    def __init__(self, link: Link, version_ids: Mapping[str, int], memory_bytes: int) -> None:
        self._link = link
        self._version_ids = version_ids
        self._cache = TensorCache(memory_bytes)
        self.outline: Callable[[Ref], Outline] = lru_cache(OUTLINES_KEPT)(self._fetch_outline)

    def tree(self, ref: Ref) -> Any:
        outline = self.outline(ref)
        numbers = range(len(outline.leaf_nodes))
        return build_tree(outline, (self.leaf(ref, outline, number) for number in numbers))

    def leaf(self, ref: Ref, outline: Outline, number: int) -> Any:
        """Return a tensor unread, a plain value as itself, and a callback as its inert message."""
        leaf = outline.manifest.leaves[number]
        if leaf.HasField("tensor"):
            origin = StoredTensor(self._link, self._version_ids[ref.text], number, leaf)
            return Lazy(self._cache, origin)
        return decode_literal(leaf.literal) if leaf.HasField("literal") else leaf

    def _fetch_outline(self, ref: Ref) -> Outline:
        self._link.send(Kind.OUTLINE, json.dumps(self._version_ids[ref.text]).encode())
        return Outline(Manifest.FromString(self._link.receive()[1]))
