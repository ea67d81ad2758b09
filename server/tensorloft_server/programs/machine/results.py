"""Handing a result to the server a tensor at a time, so that the whole never has to fit."""

from typing import Any, cast

import numpy as np

from tensorloft._core.limits import MANIFEST_BYTES, MIB
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.structure.flatten import build_tree, flatten_tree
from tensorloft._values.structure.outline import Outline
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest
from tensorloft_server.programs.machine.inputs import StoredTensor
from tensorloft_server.programs.machine.lazy import Lazy
from tensorloft_server.programs.machine.link import Kind, Link


class Results:
    """Sends a program's result to the server, a tensor at a time."""

    def __init__(self, link: Link, saving: bool) -> None:
        self._link = link
        self._saving = saving

    def spill(self, value: Any) -> Any:
        """Send the tensors of `value`, and return it with a `Leaf` message at each leaf."""
        if isinstance(value, Lazy | np.ndarray | np.generic | int | float):
            return self._leaf(value)
        manifest, leaves = flatten_tree(value, self._leaf)
        manifest.leaves.extend(leaves)
        return build_tree(Outline(manifest), leaves)

    def manifest(self, spilled: Any) -> Manifest:
        """Describe a tree of what `spill` returned, whose parts were spilled in leaf order."""
        manifest, leaves = flatten_tree(spilled)
        manifest.leaves.extend(leaves)
        MANIFEST_BYTES.check(manifest.ByteSize(), "the result")
        return manifest

    def _leaf(self, value: Any) -> Leaf:
        if isinstance(value, Leaf):
            return value
        if isinstance(value, Lazy):
            if self._saving:  # Unchanged, so the new version can share its pieces unread.
                return cast(StoredTensor, value.origin).leaf
            value = value.load()
        elif isinstance(value, np.dtype):
            value = value.name
        encoded = encode_tree(value)
        for source in encoded.sources:
            for chunk in source.chunks():
                for start in range(0, len(chunk), MIB):
                    self._link.send(Kind.DATA, chunk[start : start + MIB])
            self._link.send(Kind.END_OF_TENSOR)
        leaf = encoded.manifest.leaves[0]
        if leaf.HasField("tensor") and not self._saving:
            leaf.tensor.ClearField("pieces")
        return leaf
