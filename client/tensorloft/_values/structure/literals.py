"""Plain Python values as `Literal` messages: scalar leaves, dict keys and static fields."""

from collections.abc import Iterable
from enum import Enum
from itertools import chain
from typing import Any, Final

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._core.names import utf8
from tensorloft._values.structure.typed_values import TypedValue, as_typed
from tensorloft.proto.v1.manifest_pb2 import Complex, Literal, Literals

# Each level is two messages, and protobuf parsers stop at a hundred.
_MAX_DEPTH: Final = 16
_TOO_DEEP: Final = f"a key or a plain value is nested more than {_MAX_DEPTH} deep"
_COMMON_TYPES: Final = frozenset({str, int, float, bool, dict, tuple})
_COLLECTIONS: Final = {"tuple": tuple, "list": list, "set": set, "frozen_set": frozenset}


def encode_literal(value: object, depth: int = 0) -> Literal:
    """Encode `value` as a typed value or its nearest built-in type, or raise `InvalidInput`."""
    if depth > _MAX_DEPTH:
        raise InvalidInput(_TOO_DEEP)
    if type(value) not in _COMMON_TYPES and (typed := as_typed(value)):
        message = encode_literal(typed.plain, depth)
        message.type = typed.type_name
        return message
    match value:
        case Enum():
            return encode_literal(value.value, depth)
        case str():
            return Literal(text=utf8(value, "the string"))  # type: ignore[arg-type]
        case None:
            return Literal()
        case bool():
            return Literal(boolean=value)
        case int() if -(2**63) <= value < 2**63:
            return Literal(integer=value)
        case int():
            size_bytes = value.bit_length() // 8 + 1
            return Literal(big_integer=value.to_bytes(size_bytes, "little", signed=True))
        case float():
            return Literal(real=value)
        case complex():
            return Literal(complex=Complex(real=value.real, imaginary=value.imag))
        case bytes():
            return Literal(data=bytes(value))
        case np.generic() if value.dtype.kind in "biuf" and value.itemsize <= 8:
            return encode_literal(value.item(), depth)
        case tuple():
            return Literal(tuple=Literals(items=_encode_each(value, depth)))
        case list():
            return Literal(list=Literals(items=_encode_each(value, depth)))
        case dict():
            return Literal(dict=Literals(items=_encode_each(chain(*value.items()), depth)))
        case set() | frozenset():
            # Sorted, so that every process writes the same message for the same set.
            members = Literals(
                items=sorted(_encode_each(value, depth), key=Literal.SerializeToString)
            )
            return Literal(set=members) if isinstance(value, set) else Literal(frozen_set=members)
    raise InvalidInput(f"a value of type {type(value).__name__} is not a number, string or bytes")


def _encode_each(values: Iterable[object], depth: int) -> list[Literal]:
    return [encode_literal(value, depth + 1) for value in values]


def has_typed_value(message: Literal) -> bool:
    """Whether `message`, or anything in it, is more than a plain value."""
    field = message.WhichOneof("value")
    if field in _COLLECTIONS or field == "dict":
        return bool(message.type) or any(map(has_typed_value, getattr(message, field).items))
    return bool(message.type)


def decode_literal(message: Literal, depth: int = 0) -> Any:
    """Return the value of an untrusted message, or raise `InvalidInput`.

    Anything but a built-in value comes as a `TypedValue`, which only a client may `restore`.
    """
    plain = _decode_plain(message, depth)
    return TypedValue(message.type, plain) if message.type else plain


def _decode_plain(message: Literal, depth: int) -> Any:
    field = message.WhichOneof("value")
    if field is None:
        if message.ByteSize():
            raise InvalidInput(
                "a value is of an unknown kind; a newer Tensorloft may have saved it"
            )
        return None
    value = getattr(message, field)
    if field == "big_integer":
        return int.from_bytes(value, "little", signed=True)
    if field == "complex":
        return complex(value.real, value.imaginary)
    if not isinstance(value, Literals):
        return value
    if depth >= _MAX_DEPTH and value.items:
        raise InvalidInput(_TOO_DEEP)
    items = [decode_literal(item, depth + 1) for item in value.items]
    try:
        if field == "dict":
            return dict(zip(items[::2], items[1::2], strict=True))
        return _COLLECTIONS[field](items)
    except (TypeError, ValueError):
        raise InvalidInput(f"the items of a literal do not make a {field}") from None
