"""What each primitive does for one member."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Final

import numpy as np

from tensorloft._values.structure.paths import format_keys
from tensorloft.programs._primitives import FUNCTIONS, METHODS, OPERATORS, UPDATES
from tensorloft_server.programs.machine.lazy import Lazy, held, loaded

_DESCRIPTIVE: Final = frozenset({"dtype", "itemsize", "nbytes", "ndim", "shape", "size"})
_ATTRIBUTES: Final[Mapping[Any, frozenset[str]]] = {
    Lazy | np.ndarray | np.generic: _DESCRIPTIVE | {"T", "mT", "imag", "real"},
    int | float | complex: frozenset({"imag", "real"}),
    np.dtype: frozenset({"itemsize", "kind", "name"}),
    np.finfo | np.iinfo: frozenset({"bits", "eps", "max", "min", "smallest_normal", "tiny"}),
}


class Path:
    """A constant path into a value. It is followed when first wanted, and keeps what it found."""

    def __init__(self, root: Any, steps: Sequence[tuple[str, Any]]) -> None:
        self.value = root
        self.steps = steps

    def follow(self) -> Any:
        value = self.value
        for kind, key in self.steps:
            value = _attribute(value, key) if kind == "attribute" else _getitem(value, key)
        self.value, self.steps = value, ()
        return value


def _getitem(owner: Any, key: Any) -> Any:
    key = loaded(key)
    if type(owner) is Lazy:
        return owner.index(key)
    if isinstance(owner, dict) and key not in owner and not hasattr(owner, "__missing__"):
        raise LookupError(f"there is no key {key!r} among {format_keys(owner)}")
    return held(owner[key])


def _attribute(owner: Any, name: str) -> Any:
    if name not in _attributes_of(owner):
        kind = "tensor" if type(owner) is Lazy else type(owner).__name__
        raise AttributeError(f"a {kind} has no attribute {name!r} that a program may read")
    if type(owner) is Lazy and name not in _DESCRIPTIVE:
        owner = owner.load()
    return held(getattr(owner, name))


def _attributes_of(owner: Any) -> Iterable[str]:
    if isinstance(owner, tuple):
        return getattr(owner, "_fields", ())
    for kind, names in _ATTRIBUTES.items():
        if isinstance(owner, kind):
            return names
    if isinstance(owner, SimpleNamespace) or dataclasses.is_dataclass(owner):
        return [name for name in vars(owner) if not name.startswith("__")]
    return ()


def _items(iterable: Any) -> Any:
    return iterable.load() if type(iterable) is Lazy else iterable


def _sequence(iterable: Any) -> Sequence[Any]:
    return iterable if isinstance(iterable, list | tuple | range) else list(_items(iterable))


def _unpack(iterable: Any, count: int) -> Sequence[Any]:
    items = _sequence(iterable)
    if len(items) != count:
        raise ValueError(f"there are {len(items)} values to unpack, but {count} are expected")
    return items


def _unchain(chain: Any) -> list[Any]:
    items = []
    while chain is not None:
        chain, item = chain
        items.append(item)
    return items[::-1]


def _contains(container: Any, item: Any) -> bool:
    return loaded(item) in (container if isinstance(container, dict) else loaded(container))


def _sum(iterable: Any, start: Any = 0) -> Any:
    return sum(map(loaded, _items(iterable)), loaded(start))  # One tensor at a time.


def _update(apply: Callable[[Any, Any], Any], target: Any, operand: Any) -> Any:
    return apply(copy.copy(target), operand)


def _method(name: str, receiver: Any, *arguments: Any, **keywords: Any) -> Any:
    return getattr(receiver, name)(*arguments, **keywords)


LAZY: Final[Mapping[str, Callable[..., Any]]] = {
    "identity": lambda value: value,
    "make_tuple": lambda *items: items,
    "make_list": lambda *items: list(items),
    "getitem": _getitem,
    "attribute": _attribute,
    "path": Path,
    "follow": Path.follow,
    "contains": _contains,
    "is_none": lambda value: value is None,
    "sequence": _sequence,
    "unpack": _unpack,
    "unchain": _unchain,
    ".keys": lambda mapping: list(mapping.keys()),
    ".values": lambda mapping: list(mapping.values()),
    ".items": lambda mapping: list(mapping.items()),
    ".get": lambda mapping, key, default=None: held(mapping.get(loaded(key), default)),
    "dict": lambda pairs=(): dict(pairs),
    "enumerate": lambda items, start=0: list(enumerate(_items(items), loaded(start))),
    "len": len,
    "list": lambda items=(): list(_items(items)),
    "reversed": lambda items: list(reversed(_items(items))),
    "sum": _sum,
    "tuple": lambda items=(): tuple(_items(items)),
    "zip": lambda *each, strict=False: list(zip(*map(_items, each), strict=strict)),
}
"""These take tensors as they come, loaded or not."""

EAGER: Final[Mapping[str, Callable[..., Any]]] = {
    **OPERATORS,
    **FUNCTIONS,
    **{name: functools.partial(_update, apply) for name, apply in UPDATES.items()},
    **{name: functools.partial(_method, name[1:]) for name in METHODS},
}
"""These are given their operands through `loaded`."""
