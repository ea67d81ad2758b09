"""A program's constants and inputs as `ProgramValue` messages."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Final

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import REQUEST_BYTES
from tensorloft._core.names import utf8
from tensorloft._values.structure.literals import decode_literal, encode_literal
from tensorloft._values.tensors.dtypes import DTYPES
from tensorloft.programs._primitives import ABSTRACT_DTYPES, PLAIN_DTYPES
from tensorloft.proto.v1.programs_pb2 import InlineArray, ProgramValue, ProgramValues

_MAX_DEPTH: Final = 16
_TOO_DEEP: Final = f"a value is nested more than {_MAX_DEPTH} deep"


@dataclass(frozen=True)
class Ref:
    """A stored tree, where a string would be only text."""

    text: str


def refs_in(value: object) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from refs_in(item)


def substitute(value: Any, replacement: Callable[[Ref], Any]) -> Any:
    """Return a decoded value with something else in place of each ref."""
    if isinstance(value, list | tuple):
        return type(value)(substitute(item, replacement) for item in value)
    if isinstance(value, dict):
        return {key: substitute(item, replacement) for key, item in value.items()}
    return replacement(value) if isinstance(value, Ref) else value


def encode_value(value: object, depth: int = 0) -> ProgramValue:
    """Encode `value`, or raise `InvalidInput` if a program cannot hold it."""
    if depth > _MAX_DEPTH:
        raise InvalidInput(_TOO_DEEP)
    match value:
        case Ref():
            return ProgramValue(ref=utf8(value.text, "the ref").decode())
        case np.ndarray() | np.number() | np.bool_():
            return ProgramValue(array=_encode_array(value))
        case np.generic() if value.dtype.name in PLAIN_DTYPES:
            return ProgramValue(array=_encode_array(value))
        case np.dtype() | type():
            return ProgramValue(dtype=_dtype_name(value))
        case tuple():
            return ProgramValue(tuple=_encode_each(value, depth))
        case list() | range():
            REQUEST_BYTES.check(len(value), "the list")
            return ProgramValue(list=_encode_each(value, depth))
        case dict():
            return ProgramValue(dict=_encode_each(chain(*value.items()), depth))
        case None | int() | float() | complex() | str() | bytes() | set() | frozenset():
            return ProgramValue(literal=encode_literal(value))
    if value is ...:
        return ProgramValue(ellipsis=True)
    raise InvalidInput(
        f"a program cannot hold a {type(value).__name__}; use numbers, strings, NumPy arrays and "
        "dtypes, or lists, tuples and dicts of those"
    )


def _encode_each(values: Iterable[object], depth: int) -> ProgramValues:
    return ProgramValues(items=[encode_value(value, depth + 1) for value in values])


def _encode_array(value: "np.ndarray[Any, Any] | np.generic") -> InlineArray:
    REQUEST_BYTES.check(value.nbytes, "an array in a program (save it, and pass its ref)")
    name = _dtype_name(value.dtype)
    return InlineArray(
        dtype=name,
        shape=value.shape,
        data=np.asarray(value, PLAIN_DTYPES[name]).tobytes(),
        numpy_scalar=isinstance(value, np.generic),
    )


def _dtype_name(kind: "np.dtype[Any] | type") -> str:
    if isinstance(kind, type) and ABSTRACT_DTYPES.get(kind.__name__) is kind:
        return kind.__name__
    try:
        name = np.dtype(kind).name
    except TypeError:
        name = ""
    if name not in PLAIN_DTYPES:
        raise InvalidInput(f"{kind} is not a numeric dtype, so a program cannot use it")
    return name


def decode_value(message: ProgramValue, refs_allowed: bool = False, depth: int = 0) -> Any:
    """Return the value of an untrusted message, or raise `InvalidInput`."""
    if depth > _MAX_DEPTH:
        raise InvalidInput(_TOO_DEEP)
    match field := message.WhichOneof("value"):
        case "literal":
            return decode_literal(message.literal)
        case "ref" if refs_allowed:
            return Ref(message.ref)
        case "ref":
            raise InvalidInput("a constant cannot be a ref; pass the tree as an input")
        case "array":
            return _decode_array(message.array)
        case "dtype":
            return ABSTRACT_DTYPES.get(message.dtype) or _plain_dtype(message.dtype)
        case "ellipsis":
            return ...
        case None:
            raise InvalidInput("a value is empty; for None, set `literal` to an empty Literal")
    items = [decode_value(item, refs_allowed, depth + 1) for item in getattr(message, field).items]
    if field != "dict":
        return items if field == "list" else tuple(items)
    try:
        return dict(zip(items[::2], items[1::2], strict=True))
    except (TypeError, ValueError):
        raise InvalidInput("the items of a value do not make a dict") from None


def _plain_dtype(name: str) -> "np.dtype[Any]":
    if name not in PLAIN_DTYPES:
        raise InvalidInput(f"unknown dtype {name[:80]!r}; use a NumPy or ml_dtypes name")
    return PLAIN_DTYPES[name]


def _decode_array(message: InlineArray) -> Any:
    dtype, shape = _plain_dtype(message.dtype), message.shape[:]
    size_bytes = DTYPES[message.dtype].checked_size_bytes(shape, "an array in the program")
    if size_bytes != len(message.data):
        raise InvalidInput(
            f"a {message.dtype} array of shape {tuple(shape)} takes {size_bytes} bytes, but "
            f"{len(message.data)} were given"
        )
    array = np.frombuffer(message.data, dtype).reshape(shape)
    return array[()] if message.numpy_scalar else array
