"""Paths into a tree: what a key may be, and how a path is written and sent."""

import math
from collections.abc import Iterable
from enum import Enum
from typing import Any, Final, TypeAlias

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import KEY_BYTES, TREE_DEPTH
from tensorloft._core.names import utf8
from tensorloft._values.structure.literals import decode_literal, encode_literal
from tensorloft._values.structure.typed_values import UNHASHABLE_TYPES, TypedValue, as_typed
from tensorloft.proto.v1.manifest_pb2 import PathKey

Key: TypeAlias = str | int | float | bytes | tuple[Any, ...] | TypedValue | None
"""A field name, a position or a dict key."""

Path: TypeAlias = tuple[Key, ...]

_SHOWN_CHARACTERS: Final = 200
_SHOWN_KEYS: Final = 8
_NAN_KEY: Final = "NaN cannot be a key, because it is not equal to itself; use a string"


def as_key(value: object) -> Key:
    """Return `value` as a key of a built-in type or a `TypedValue`, or raise `InvalidInput`."""
    if type(value) is str:
        if len(value) > KEY_BYTES.maximum or not value.isascii():
            KEY_BYTES.check(len(utf8(value, "the key")), f"the key {value[:40]!r}...")
        return value
    if type(value) is int and value.bit_length() < 64:
        return value
    if isinstance(value, str | int | float | bytes | tuple | Enum | np.generic | None) or as_typed(
        value
    ):
        key: Key = decode_literal(encode_literal(value))
        KEY_BYTES.check(_size_bytes(key), f"a key of type {type(key).__name__}")
        return key
    raise _not_a_key(value)


def _size_bytes(key: object) -> int:
    match key:
        case str():
            return len(key.encode())
        case bytes():
            return len(key)
        case int():
            return key.bit_length() // 3 + 1  # No fewer than its digits, which Python caps.
        case float() if math.isnan(key):
            raise InvalidInput(_NAN_KEY)
        case TypedValue("decimal", str(text)) if "NaN" in text:
            raise InvalidInput(_NAN_KEY)
        case TypedValue() if key.type_name not in UNHASHABLE_TYPES:
            return len(key.type_name) + _size_bytes(key.plain)
        case float() | None:
            return 8
        case tuple():
            return 1 + sum(map(_size_bytes, key))
    raise _not_a_key(key)


def _not_a_key(value: object) -> InvalidInput:
    name = value.type_name[:80] if isinstance(value, TypedValue) else type(value).__name__
    return InvalidInput(
        f"a value of type {name} cannot be a key; use a string, a number, bytes, "
        "None or a tuple of those"
    )


def as_path(value: object) -> Path:
    """Return a caller's path as a tuple. Anything but a tuple or a list is a single key."""
    keys = value if isinstance(value, tuple | list) else (value,)
    TREE_DEPTH.check(len(keys), "the path")
    return tuple(map(as_key, keys))


def format_path(path: Iterable[Key]) -> str:
    """Write a path for people, as in `layers[0].w`. Only very long keys are cut short."""
    steps = [
        f".{key}"
        if isinstance(key, str) and key.isidentifier() and len(key) <= _SHOWN_CHARACTERS
        else f"[{_format_key(key)}]"
        for key in path
    ]
    return "".join(steps).removeprefix(".") or "(root)"


def dotted(path: Path) -> str:
    """Write a path as PyTorch names a tensor, as in `layers.0.w`."""
    return ".".join(map(str, path)) or "(root)"


def format_keys(keys: Iterable[Key]) -> str:
    """List the first few keys, for an error."""
    keys = list(keys)
    shown = ", ".join(map(_format_key, keys[:_SHOWN_KEYS]))
    hidden = len(keys) - _SHOWN_KEYS
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown or "nothing"


def _format_key(key: Key) -> str:
    text = repr(key)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def with_path(error: InvalidInput, path: Iterable[Key]) -> InvalidInput:
    """Return an error of the same class that also says where in the tree it arose."""
    return type(error)(f"at {format_path(path)}: {error}")


def encode_path(path: Path) -> list[PathKey]:
    return [_encode_key(key) for key in path]


def _encode_key(key: Key) -> PathKey:
    if isinstance(key, str):
        return PathKey(name=key)
    if type(key) is int and key.bit_length() < 64:
        return PathKey(index=key)
    return PathKey(other=encode_literal(key))


def decode_path(keys: Iterable[PathKey]) -> Path:
    return as_path([_decode_key(key) for key in keys])


def _decode_key(key: PathKey) -> object:
    field = key.WhichOneof("key")
    if field is None:
        raise InvalidInput("a key of the path is empty; set its `name` or its `index`")
    return decode_literal(key.other) if field == "other" else getattr(key, field)
