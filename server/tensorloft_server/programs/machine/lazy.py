"""Stored tensors that are read when an op first needs their values."""

import math
from collections.abc import Hashable
from typing import Any, Final, Protocol, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

_RECENT_COUNT: Final = 256
_SMALL_BYTES: Final = 1 << 16
_MOST_PARTIAL_READS: Final = 16


class TensorCache:
    """The tensors that a run has in memory.

    A tensor stays while a variable holds it. The few that were read last stay a little longer, for
    a loop that finds the same one by a computed key each time round.
    """

    def __init__(self, memory_bytes: int) -> None:
        self._room_bytes = memory_bytes // 3  # The rest is for what ops make of them.
        recent_bytes = memory_bytes // 16
        self._held: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
        self._recent = LRUCache[Hashable, Array](
            recent_bytes, getsizeof=lambda array: max(array.nbytes, recent_bytes // _RECENT_COUNT)
        )

    def load(self, tensor: "Lazy") -> Array:
        array = self._held.get(tensor.origin.key)
        if array is None:
            array = self._held[tensor.origin.key] = tensor.origin.read()
            if array.nbytes <= self._recent.maxsize:
                self._recent[tensor.origin.key] = array
        return array

    def holds(self, tensor: "Lazy") -> bool:
        return tensor.origin.key in self._held

    def has_room(self, tensors: "list[Lazy]") -> bool:
        unread = {each.origin.key: each.nbytes for each in tensors if not self.holds(each)}
        if not unread:
            return True
        held_bytes = sum(array.nbytes for array in self._held.values())
        return held_bytes + sum(unread.values()) <= self._room_bytes


class Origin(Protocol):
    """Where a tensor is stored."""

    key: Hashable
    dtype: "np.dtype[Any]"
    shape: tuple[int, ...]
    is_scalar: bool
    has_rows: bool

    def read(self, rows: range | None = None) -> Array:
        """Fetch the whole tensor or, if it `has_rows`, a run of them."""
        ...


class Lazy:
    """A tensor of a tree. The one inside the tree keeps nothing; see `held`."""

    __slots__ = ("_partial_reads", "array", "cache", "dtype", "keeps", "origin", "shape")

    def __init__(self, cache: TensorCache, origin: Origin, keeps: bool = False) -> None:
        self.cache = cache
        self.origin = origin
        self.keeps = keeps
        self.dtype = origin.dtype
        self.shape = origin.shape
        self.array: Array | None = None
        self._partial_reads = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def load(self) -> Any:
        array = self.cache.load(self) if self.array is None else self.array
        if self.keeps:
            self.array = array
        return array[()] if self.origin.is_scalar else array

    def index(self, index: Any) -> Any:
        """Return `self.load()[index]`, reading only the rows that it names where that pays."""
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if not (isinstance(first, slice | int | np.integer) and self._worth_reading_in_part()):
            return self.load()[index]
        if isinstance(first, slice):
            rows = range(len(self))[first]
            if rows.step != 1 or not rows:
                return self.load()[index]
            local: slice | int = slice(None)
        elif isinstance(first, bool) or not -len(self) <= first < len(self):
            return self.load()[index]
        else:
            row = range(len(self))[int(first)]
            rows, local = range(row, row + 1), 0
        self._partial_reads += 1
        return self.origin.read(rows)[(local, *rest)]

    def _worth_reading_in_part(self) -> bool:
        if not self.origin.has_rows or self.nbytes <= _SMALL_BYTES or self.cache.holds(self):
            return False
        return self._partial_reads < _MOST_PARTIAL_READS or not self.cache.has_room([self])


def held(value: Any) -> Any:
    """Return `value` for a variable. A tensor that it loads is then kept as long as it is."""
    if type(value) is Lazy and not value.keeps:
        return Lazy(value.cache, value.origin, keeps=True)
    return value


def loaded(value: Any) -> Any:
    """Return `value` with arrays for its tensors, all read-only, so that no op can change one."""
    if type(value) is Lazy:
        value = value.load()
    if isinstance(value, np.ndarray):
        value.setflags(write=False)
    elif isinstance(value, tuple):
        return tuple(map(loaded, value))
    elif isinstance(value, list):
        return list(map(loaded, value))
    elif isinstance(value, dict):
        return {key: loaded(item) for key, item in value.items()}
    return value
