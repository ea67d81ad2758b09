"""Values such as paths, dates and dtypes, each stored as the name of its type and a plain form.

The types are a fixed table, and nothing is imported by a stored name. Only `restore` makes real
objects of them, and the server never calls it.
"""

import array
import datetime as dt
import functools
import io
import os
import re
import sys
import zoneinfo
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, Final
from uuid import UUID

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._values.tensors.dtypes import DTYPES

UNHASHABLE_TYPES: Final = frozenset({"array", "bytearray", "bytes_io", "memoryview", "slice"})
_TORCH_CONSTANTS: Final = ("dtype", "layout", "qscheme", "memory_format")
_DTYPE_CODE: Final = re.compile(r"[<>|][biufcSUVOmM]\d{0,9}(\[\w{1,12}\])?")


@dataclass(frozen=True, order=True, slots=True)
class TypedValue:
    """A stored value that has not been made a real one, such as a `torch.dtype` without PyTorch.

    Saving it stores the original again.
    """

    type_name: str
    plain: Any

    def __repr__(self) -> str:
        arguments = self.plain if isinstance(self.plain, tuple) else (self.plain,)
        return f"{self.type_name}({', '.join(map(repr, arguments))})"


def as_typed(value: object) -> TypedValue | None:
    """Return the stored form of `value`, or None if it is of no type in the table."""
    match value:
        case TypedValue():
            return value
        case bytearray():
            return TypedValue("bytearray", bytes(value))
        case io.BytesIO() if not value.closed:
            return TypedValue("bytes_io", value.getvalue())
        case memoryview() if (value.format, value.ndim) == ("B", 1):
            return TypedValue("memoryview", value.tobytes())
        case array.array():  # Not as bytes, since the size of an item depends on the system.
            return TypedValue("array", (value.typecode, tuple(value)))
        case PurePath():
            return _typed_path(value)
        case dt.datetime() | dt.time():
            zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
            name = "datetime" if isinstance(value, dt.datetime) else "time"
            is_simple = zone is None and not value.fold
            text = value.isoformat()
            return TypedValue(name, text if is_simple else (text, zone, value.fold))
        case dt.date():
            return TypedValue("date", value.isoformat())
        case dt.timedelta():
            return TypedValue("timedelta", (value.days, value.seconds, value.microseconds))
        case dt.timezone():
            return TypedValue("timezone", value.utcoffset(None).total_seconds())
        case zoneinfo.ZoneInfo() if value.key:
            return TypedValue("zone", value.key)
        case Decimal():
            return TypedValue("decimal", str(value))
        case Fraction():
            return TypedValue("fraction", (value.numerator, value.denominator))
        case UUID():
            return TypedValue("uuid", str(value))
        case range() | slice():
            return TypedValue(type(value).__name__, (value.start, value.stop, value.step))
        case np.dtype() if value.name in DTYPES and value.isnative:
            return TypedValue("numpy.dtype", value.name)
        case np.dtype() if _DTYPE_CODE.fullmatch(value.str) and np.dtype(value.str) == value:
            return TypedValue("numpy.dtype", value.str)
        case type():
            return _typed_scalar_class(value)
    return _typed_torch_value(value)


def _typed_path(path: PurePath) -> TypedValue:
    pure = "windows_path" if isinstance(path, PureWindowsPath) else "posix_path"
    text = path.as_posix()
    is_unicode = not re.search("[\ud800-\udfff]", text)
    try:
        plain = text if is_unicode else os.fsencode(text)
    except UnicodeError:
        raise InvalidInput(f"the path {text!r:.200} is not a name that a file can have") from None
    return TypedValue("path" if isinstance(path, Path) else pure, plain)


def _typed_scalar_class(value: Any) -> TypedValue | None:
    jnp = sys.modules.get("jax.numpy")
    if jnp is not None and type(value) is type(jnp.float32):
        return TypedValue("jax.type", value.dtype.name)
    if issubclass(value, np.generic) and value.__name__ in DTYPES:
        return TypedValue("numpy.type", value.__name__)
    return None


def _typed_torch_value(value: object) -> TypedValue | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if isinstance(value, torch.device):
        return TypedValue("torch.device", str(value))
    if isinstance(value, torch.torch_version.TorchVersion):
        return TypedValue("torch.version", "".join(value))
    for name in _TORCH_CONSTANTS:
        if isinstance(value, getattr(torch, name)):
            return TypedValue(f"torch.{name}", str(value).removeprefix("torch."))
    return None


def restore(value: Any) -> Any:
    """Return a decoded literal with real objects in place of its `TypedValue`s.

    Those of PyTorch and JAX stay as they are unless the caller has imported that library and it
    has them. Raises `InvalidInput` for an unknown type or a malformed value.
    """
    if not isinstance(value, TypedValue | tuple | list | set | frozenset | dict):
        return value
    try:
        if isinstance(value, dict):
            return {restore(key): restore(item) for key, item in value.items()}
        if not isinstance(value, TypedValue):
            return type(value)(map(restore, value))
        if value.type_name not in _MAKERS:
            raise InvalidInput(
                f"the type {value.type_name[:80]!r} of a stored value is unknown; a newer "
                "Tensorloft may have written it, so upgrade"
            )
        made = _MAKERS[value.type_name](restore(value.plain))
    except InvalidInput:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidInput(f"a stored value is malformed: {str(error)[:200]}") from None
    return value if made is None else made


@functools.cache
def _zone_names() -> set[str]:
    return zoneinfo.available_timezones()


def _zone(key: str | None) -> zoneinfo.ZoneInfo | None:
    """Only a listed name is looked up, as `ZoneInfo` opens the file or package that it names."""
    return zoneinfo.ZoneInfo(key) if key and key in _zone_names() else None


def _moment(kind: type[dt.datetime] | type[dt.time], plain: Any) -> object:
    text, key, fold = (plain, None, 0) if isinstance(plain, str) else plain
    moment = kind.fromisoformat(text)
    zoned = moment.replace(tzinfo=_zone(key) or moment.tzinfo, fold=fold)
    # Where this machine's rules for the zone differ, the instant matters more than the name.
    return zoned if zoned.utcoffset() == moment.utcoffset() else moment


def _numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(name) if _DTYPE_CODE.fullmatch(name) else DTYPES[name].numpy


def _jax_type(name: str) -> object:
    jnp = sys.modules.get("jax.numpy")
    found = jnp and vars(jnp).get(name)
    return found if jnp and type(found) is type(jnp.float32) else None


def torch_constant(kind: str, name: str) -> Any:
    """Return PyTorch's dtype, layout or the like of this name, or None if there is none."""
    torch = sys.modules.get("torch")
    found = torch and vars(torch).get(name)  # `getattr` would import a submodule of that name.
    return found if torch and isinstance(found, getattr(torch, kind)) else None


def _torch_device(name: str) -> object:
    torch = sys.modules.get("torch")
    try:
        return torch and torch.device(str(name))
    except RuntimeError:  # The device of a plug-in that is not loaded.
        return None


def _torch_version(text: str) -> object:
    torch = sys.modules.get("torch")
    return torch and torch.torch_version.TorchVersion(text)


_MAKERS: Final[Mapping[str, Callable[[Any], object]]] = {
    "array": lambda parts: array.array(*parts),
    "bytearray": lambda data: bytearray(memoryview(data)),
    "bytes_io": io.BytesIO,
    "memoryview": memoryview,
    "path": lambda name: Path(os.fsdecode(name)),
    "posix_path": lambda name: PurePosixPath(os.fsdecode(name)),
    "windows_path": lambda name: PureWindowsPath(os.fsdecode(name)),
    "datetime": functools.partial(_moment, dt.datetime),
    "time": functools.partial(_moment, dt.time),
    "date": dt.date.fromisoformat,
    "timedelta": lambda parts: dt.timedelta(*parts),
    "timezone": lambda seconds: dt.timezone(dt.timedelta(seconds=seconds)),
    "zone": _zone,
    "decimal": Decimal,
    "fraction": lambda parts: Fraction(*map(int.__index__, parts)),
    "uuid": UUID,
    "range": lambda parts: range(*parts),
    "slice": lambda parts: slice(*parts),
    "numpy.dtype": _numpy_dtype,
    "numpy.type": lambda name: DTYPES[name].numpy.type,
    "jax.type": _jax_type,
    "torch.device": _torch_device,
    "torch.version": _torch_version,
    **{f"torch.{kind}": functools.partial(torch_constant, kind) for kind in _TORCH_CONSTANTS},
}
"""Each takes the plain form, and gives None if this process cannot make the value."""
