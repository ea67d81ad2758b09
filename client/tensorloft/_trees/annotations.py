"""What a container is beyond its treedef node, and the rules that such a description obeys."""

import keyword
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from tensorloft._errors import InvalidInput
from tensorloft._limits import NAME_BYTES
from tensorloft._trees import treedefs
from tensorloft._trees.literals import decode_literal, encode_literal
from tensorloft._trees.paths import Key, as_key
from tensorloft.proto.v1 import manifest_pb2

Kind = manifest_pb2.NodeKind.ValueType

DICT: Final = manifest_pb2.NODE_KIND_DICT
DEFAULT_DICT: Final = manifest_pb2.NODE_KIND_DEFAULT_DICT
COUNTER: Final = manifest_pb2.NODE_KIND_COUNTER
ORDERED_DICT: Final = manifest_pb2.NODE_KIND_ORDERED_DICT
NAMED_TUPLE: Final = manifest_pb2.NODE_KIND_NAMED_TUPLE
RECORD: Final = manifest_pb2.NODE_KIND_RECORD
NAMESPACE: Final = manifest_pb2.NODE_KIND_NAMESPACE
DEQUE: Final = manifest_pb2.NODE_KIND_DEQUE

SORTED_KINDS: Final = frozenset({DICT, DEFAULT_DICT, COUNTER})
_KINDS: Final = frozenset(manifest_pb2.NodeKind.values()) - {manifest_pb2.NODE_KIND_UNSPECIFIED}


@dataclass(frozen=True, slots=True)
class Annotation:
    """A checked `NodeAnnotation`."""

    kind: Kind
    type_name: str = ""
    keys: tuple[Key, ...] = ()
    order: Sequence[int] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)


def is_field_name(name: object) -> bool:
    """Whether a generated class can take this name, for itself or a field, as it is."""
    return (
        isinstance(name, str)
        and name.isidentifier()
        and not keyword.iskeyword(name)
        and not name.startswith("__")
        and unicodedata.is_normalized("NFKC", name)
    )


def append_annotation(manifest: manifest_pb2.Manifest, node: int, annotation: Annotation) -> None:
    message = manifest.annotations.add(
        node=node, kind=annotation.kind, type_name=annotation.type_name, order=annotation.order
    )
    if annotation.keys:
        message.keys.extend(map(encode_literal, annotation.keys))
    for name, value in annotation.attributes.items():
        message.attributes.add(name=name, value=encode_literal(value))


def decode_annotation(
    message: manifest_pb2.NodeAnnotation, node_type: treedefs.NodeType, arity: int
) -> Annotation:
    """Check an untrusted annotation against its node, or raise `InvalidInput`."""
    kind, type_name = message.kind, message.type_name
    if kind not in _KINDS:
        raise InvalidInput(f"its kind {kind} is unknown; a newer Tensorloft may have written it")
    if node_type != treedefs.TUPLE and not (node_type == treedefs.DICT and kind in SORTED_KINDS):
        raise InvalidInput(f"{manifest_pb2.NodeKind.Name(kind)} does not fit that type of node")
    NAME_BYTES.check(len(type_name.encode()), "its type name")

    key_count = 0 if node_type == treedefs.DICT or kind == DEQUE else arity
    if len(message.keys) != key_count:
        raise InvalidInput(f"it has {len(message.keys)} keys where {key_count} are due")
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
