"""Noticing a read of an array that Python would have changed in place.

`x += y` makes a new array here, so a list or a tree that holds `x` still has the old values.
That matters only if the program goes on to read them, so that is when it fails.
"""

import dataclasses
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Final
from weakref import WeakValueDictionary

import numpy as np

from tensorloft_server.programs.machine.lazy import Lazy
from tensorloft_server.programs.machine.primitives import EAGER, Path

_VIEWS: Final = ("T", "mT", "imag", "real")
_ITERATING: Final = frozenset(
    {"enumerate", "getitem", "list", "reversed", "sequence", "tuple", "unpack", "zip"}
)


class Outdated:
    """The arrays that one member has updated, for as long as anything else holds them."""

    def __init__(self) -> None:
        self._by_id = WeakValueDictionary[int, Any]()

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def add(self, value: Any) -> None:
        if type(value) is Lazy and not value.origin.is_scalar:
            self._by_id[id(value.origin)] = value.origin
        elif isinstance(value, np.ndarray):
            self._by_id[id(value)] = value

    def is_read_by(self, primitive: str, operands: Iterable[Any]) -> bool:
        """Whether the primitive would read outdated values, and not only pass them along."""
        if primitive in EAGER or primitive in ("sum", "contains"):
            return any(map(self.is_in, operands))
        if primitive == "follow":
            return any(self._is_on(each) for each in operands if isinstance(each, Path))
        if primitive == "attribute":
            owner, name = (*operands, None, None)[:2]
            return isinstance(name, str) and name in _VIEWS and self._has(owner)
        return primitive in _ITERATING and any(map(self._has, operands))

    def is_in(self, value: Any) -> bool:
        if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict):
            return any(map(self.is_in, value.values()))
        return any(map(self.is_in, value)) if isinstance(value, list | tuple) else self._has(value)

    def _has(self, value: Any) -> bool:
        return id(value.origin if type(value) is Lazy else value) in self._by_id

    def _is_on(self, path: Path) -> bool:
        value = path.value
        with suppress(LookupError, AttributeError, TypeError, ValueError):  # The op reports those.
            for kind, key in path.steps:
                if isinstance(value, Lazy | np.ndarray):
                    return self._has(value) and (kind == "getitem" or key in _VIEWS)
                value = Path(value, [(kind, key)]).follow()
        return False
