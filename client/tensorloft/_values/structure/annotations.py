"""What a container is beyond its treedef node, and the rules that such a description obeys."""

import keyword
import unicodedata
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Final, NamedTuple, TypeAlias

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import NAME_BYTES
from tensorloft._values.structure import treedefs
from tensorloft._values.structure.literals import decode_literal, encode_literal, has_typed_value
from tensorloft._values.structure.paths import Key, as_key
from tensorloft.proto.v1 import manifest_pb2

Kind: TypeAlias = manifest_pb2.NodeKind.ValueType

DICT: Final = manifest_pb2.NODE_KIND_DICT
DEFAULT_DICT: Final = manifest_pb2.NODE_KIND_DEFAULT_DICT
COUNTER: Final = manifest_pb2.NODE_KIND_COUNTER
ORDERED_DICT: Final = manifest_pb2.NODE_KIND_ORDERED_DICT
NAMED_TUPLE: Final = manifest_pb2.NODE_KIND_NAMED_TUPLE
RECORD: Final = manifest_pb2.NODE_KIND_RECORD
NAMESPACE: Final = manifest_pb2.NODE_KIND_NAMESPACE
DEQUE: Final = manifest_pb2.NODE_KIND_DEQUE
TYPED_VALUES: Final = manifest_pb2.NODE_KIND_TYPED_VALUES
TORCH_OBJECT: Final = manifest_pb2.NODE_KIND_TORCH_OBJECT

SORTED_KINDS: Final = frozenset({DICT, DEFAULT_DICT, COUNTER})
_KINDS: Final = frozenset(manifest_pb2.NodeKind.values()) - {manifest_pb2.NODE_KIND_UNSPECIFIED}


class Annotation(NamedTuple):
    """A checked `NodeAnnotation`."""

    kind: Kind
    type_name: str = ""
    keys: tuple[Key, ...] = ()
    order: Sequence[int] = ()
    attributes: Mapping[str, Any] = MappingProxyType({})


def is_field_name(name: object) -> bool:
    """Whether a generated class can take this name, for itself or a field, as it is."""
    return (
        isinstance(name, str)
        and name.isidentifier()
        and not keyword.iskeyword(name)
        and not name.startswith("__")
        and unicodedata.is_normalized("NFKC", name)
    )


class AnnotationWriter:
    """Writes each description once, with all the nodes that it fits: a model's layers repeat."""

    def __init__(self) -> None:
        self._groups: dict[object, tuple[Annotation, list[int]]] = {}
        self.typed_leaves: list[int] = []
        """The nodes of the leaves that hold typed values."""

    def add(
        self, node: int, node_type: treedefs.NodeType, arity: int, annotation: Annotation
    ) -> None:
        values = [
            encode_literal(value).SerializeToString() for value in annotation.attributes.values()
        ]
        # As text, because 1, 1.0 and True are equal but are not the same key.
        children = (arity, repr(annotation.keys), *annotation.order)
        group_key = (
            node_type,
            annotation.kind,
            annotation.type_name,
            children,
            *annotation.attributes,
            *values,
        )
        self._groups.setdefault(group_key, (annotation, []))[1].append(node)

    def write(self, manifest: manifest_pb2.Manifest) -> None:
        if self.typed_leaves:
            manifest.annotations.add(nodes=self.typed_leaves, kind=TYPED_VALUES)
        for annotation, nodes in self._groups.values():
            message = manifest_pb2.NodeAnnotation(
                nodes=nodes,
                kind=annotation.kind,
                type_name=annotation.type_name,
                order=annotation.order,
            )
            message.keys.extend(map(encode_literal, annotation.keys))
            for name, value in annotation.attributes.items():
                message.attributes.add(name=name, value=encode_literal(value))
            literals = [*message.keys, *(item.value for item in message.attributes)]
            if any(map(has_typed_value, literals)):  # First, to be what an old reader reports.
                manifest.annotations.add(nodes=nodes, kind=TYPED_VALUES)
            manifest.annotations.append(message)


def decode_annotation(
    message: manifest_pb2.NodeAnnotation, node_type: treedefs.NodeType, arity: int
) -> Annotation:
    """Check an untrusted annotation against a node, or raise `InvalidInput`."""
    kind, type_name = message.kind, message.type_name
    if kind not in _KINDS:
        raise InvalidInput(f"its kind {kind} is unknown; a newer Tensorloft may have written it")
    if node_type != treedefs.TUPLE and not (node_type == treedefs.DICT and kind in SORTED_KINDS):
        raise InvalidInput(f"{manifest_pb2.NodeKind.Name(kind)} does not fit that type of node")
    NAME_BYTES.check(len(type_name.encode()), "its type name")

    key_count = 0 if node_type == treedefs.DICT or kind == DEQUE else arity
    if len(message.keys) != key_count:
        raise InvalidInput(f"it has {len(message.keys)} keys where {key_count} are expected")
    keys = tuple([as_key(decode_literal(key)) for key in message.keys])
    if len(set(keys)) != key_count:
        raise InvalidInput("it repeats a key")

    order = message.order[:]
    if order and (kind not in SORTED_KINDS or sorted(order) != list(range(arity))):
        raise InvalidInput("its order must list each child of a dict once")

    attributes = {item.name: decode_literal(item.value) for item in message.attributes}
    if kind in (NAMED_TUPLE, RECORD):
        names = [*keys, *attributes]
        if not all(map(is_field_name, [type_name, *names])) or len(set(names)) != len(names):
            raise InvalidInput("its type name and fields must be distinct identifiers")
    elif kind == NAMESPACE and not all(isinstance(key, str) for key in keys):
        raise InvalidInput("the keys of a namespace must be strings")
    elif kind == DEQUE:
        bound = attributes.get("maxlen")
        if bound is not None and not (isinstance(bound, int) and arity <= bound < 2**63):
            raise InvalidInput(f"its maxlen does not allow {arity} items")
    return Annotation(kind, type_name, keys, order, attributes)
