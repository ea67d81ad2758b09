"""Writing a `PyTreeDefProto` exactly as JAX does."""

from collections.abc import Sequence
from typing import Final, TypeAlias

from tensorloft.proto.jax import pytree_pb2

LEAF: Final = pytree_pb2.PY_TREE_KIND_LEAF
LIST: Final = pytree_pb2.PY_TREE_KIND_LIST
NONE: Final = pytree_pb2.PY_TREE_KIND_NONE
TUPLE: Final = pytree_pb2.PY_TREE_KIND_TUPLE
DICT: Final = pytree_pb2.PY_TREE_KIND_DICT
_ONE_LEAF: Final = pytree_pb2.PyTreeDefProto(
    nodes=[pytree_pb2.PyTreeNodeDefProto(type=LEAF)]
).SerializeToString()

NodeType: TypeAlias = pytree_pb2.PyTreeNodeType.ValueType


class TreeDefWriter:
    """Builds a treedef from nodes given children first, and interns keys in JAX's order."""

    def __init__(self) -> None:
        # Serialised messages merge by concatenation, and most nodes of a real tree repeat, so
        # this is several times faster than making a message for each.
        self._nodes: list[bytes] = []
        self._known: dict[tuple[NodeType, int, tuple[str, ...]], bytes] = {}
        self._string_ids: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def add_leaf(self) -> None:
        self._nodes.append(_ONE_LEAF)

    def add(self, node_type: NodeType, arity: int = 0, dict_keys: tuple[str, ...] = ()) -> None:
        """Add a node. The keys of a `DICT` must be sorted."""
        encoded = self._known.get((node_type, arity, dict_keys))
        if encoded is None:
            alone = pytree_pb2.PyTreeDefProto()
            node = alone.nodes.add(arity=arity, type=node_type)
            if dict_keys:
                ids = self._string_ids
                node.dict_keys.str_id.extend([ids.setdefault(key, len(ids)) for key in dict_keys])
            encoded = self._known[node_type, arity, dict_keys] = alone.SerializeToString()
        self._nodes.append(encoded)

    def write(self, treedef: pytree_pb2.PyTreeDefProto) -> None:
        treedef.ParseFromString(b"".join(self._nodes))
        treedef.interned_strings.extend(self._string_ids)


def is_strictly_sorted(keys: Sequence[str]) -> bool:
    return all(map(str.__lt__, keys, keys[1:]))
