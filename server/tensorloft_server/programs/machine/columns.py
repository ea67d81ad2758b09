"""A variable's values across a group of members, and applying a primitive to all of them at once.

Only the members that are at an op have a place in its columns. The others are not masked but
absent, so nothing is computed, read or raised on their behalf.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np

from tensorloft.programs._nodes import Primitive
from tensorloft.programs._primitives import UPDATES
from tensorloft_server.programs.machine.lazy import Array, Lazy, loaded
from tensorloft_server.programs.machine.primitives import EAGER, LAZY


@dataclass(slots=True)
class Same:
    """One value for every member. An op on such values alone is done once."""

    value: Any


Column: TypeAlias = "Same | list[Any] | Array"
"""Else a value for each member: in a list, or stacked along the first axis of an array."""

# These give the same bits on a stack as on each of its rows, which `exp`, `**` and `@` need not.
_ELEMENTWISE: Final = frozenset(
    """add sub mul truediv floordiv mod neg and_ or_ xor invert eq ne lt le gt ge abs np.abs
    np.ceil np.floor np.isfinite np.isinf np.isnan np.maximum np.minimum np.sign np.sqrt
    np.square""".split()  # noqa: SIM905
)
_REDUCTIONS: Final = frozenset(
    prefix + name for prefix in ("np.", ".") for name in ("all", "any", "max", "min", "sum")
)
_PLAIN_OF_UPDATE: Final = {
    name: plain for name in UPDATES for plain in (name[1:], f"{name[1:]}_") if plain in EAGER
}
_PYTHON_NUMBERS: Final = frozenset({bool, int, float})
_NUMPY_NUMBERS: Final = frozenset(np.dtype(code).type for code in "?bhilqBHILQefd")
_SCALARS: Final = _PYTHON_NUMBERS | _NUMPY_NUMBERS
# Past this many values a member, NumPy's own work outweighs the cost of calling it.
_STACKED_VALUES: Final = 4096
_STACKED_MEMBERS: Final = 4


class MemberFailed(Exception):
    """An op raised, for the member at `position` of its group."""

    def __init__(self, position: int, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.position = position


def values(column: Column, count: int) -> Iterable[Any]:
    return itertools.repeat(column.value, count) if isinstance(column, Same) else column


def value_at(column: Column, position: int) -> Any:
    return column.value if isinstance(column, Same) else column[position]


def select(column: Column, positions: Sequence[int]) -> Column:
    return column if isinstance(column, Same) else [column[position] for position in positions]


def concatenate(columns: Sequence[Column], counts: Sequence[int]) -> Column:
    first = columns[0]
    if isinstance(first, Same) and all(
        isinstance(each, Same) and each.value is first.value for each in columns
    ):
        return first
    return list(itertools.chain(*map(values, columns, counts)))


def holds_scalars(column: Column) -> bool:
    if isinstance(column, Same):
        return type(column.value) in _SCALARS
    return _SCALARS.issuperset(map(type, column)) if isinstance(column, list) else column.ndim == 1


def apply(primitive: Primitive, operands: Sequence[Column], count: int) -> Column:
    """Return the primitive's result for each of `count` members, or raise `MemberFailed`.

    `MemoryError` means that fewer members should run together, if there are several.
    """
    name = primitive.name
    if name == "constant":
        return Same(primitive.value)
    if name == "identity" and len(operands) == 1:
        return operands[0]
    if name in UPDATES and operands and holds_scalars(operands[0]):
        name = _PLAIN_OF_UPDATE[name]
    function = _with_keywords(LAZY.get(name) or EAGER[name], primitive.keywords)
    shared = [each.value for each in operands if isinstance(each, Same)]
    if len(shared) == len(operands):
        return Same(_for_each(function, [shared], name in EAGER)[0])
    must_load = name in EAGER and not all(map(holds_scalars, operands))
    if must_load:
        _check_room(operands)
    if count >= _STACKED_MEMBERS and not primitive.keywords:
        # If that fails, one member at a time will find whose failure it is.
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            if (stacked := _apply_stacked(name, operands)) is not None:
                return stacked
    rows = zip(*(values(each, count) for each in operands), strict=True)
    return _for_each(function, rows, must_load)


def _with_keywords(function: Callable[..., Any], keywords: Sequence[str]) -> Callable[..., Any]:
    if not keywords:
        return function
    split = -len(keywords)
    return lambda *row: function(*row[:split], **dict(zip(keywords, row[split:], strict=True)))


def _for_each(
    function: Callable[..., Any], rows: Iterable[Sequence[Any]], must_load: bool
) -> list[Any]:
    results: list[Any] = []
    try:
        for row in rows:
            results.append(function(*(map(loaded, row) if must_load else row)))
    except MemoryError:
        raise
    except Exception as error:
        raise MemberFailed(len(results), error) from None
    return results


def _check_room(operands: Sequence[Column]) -> None:
    """Give up on a group that is too large before reading its tensors, and not after."""
    lists = [column for column in operands if isinstance(column, list) and len(column) > 1]
    tensors = [value for column in lists for value in column if type(value) is Lazy]
    if tensors and not tensors[0].cache.has_room(tensors):
        raise MemoryError


def _apply_stacked(name: str, operands: Sequence[Column]) -> "Array | None":
    """Do an op for every member in one NumPy call, if their operands are small and alike."""
    if name in _REDUCTIONS and len(operands) == 1:
        stack = _stack(operands[0])
        reduce = getattr(np, name.rpartition(".")[2])
        return None if stack is None else reduce(stack.reshape(len(stack), -1), axis=1)
    if name not in _ELEMENTWISE:
        return None
    stacks = {}
    shared = {}
    for position, column in enumerate(operands):
        if isinstance(column, Same):
            if type(column.value) not in _SCALARS and not _is_small(column.value):
                return None
            shared[position] = column.value
        elif (stack := _stack(column)) is not None:
            stacks[position] = stack
        else:
            return None
    rank = max(*(each.ndim - 1 for each in stacks.values()), *map(np.ndim, shared.values()), 0)
    for position, stack in stacks.items():  # Members broadcast against each other's trailing axes.
        shared[position] = np.expand_dims(stack, tuple(range(1, rank + 2 - stack.ndim)))
    result: Array = EAGER[name](*(loaded(shared[position]) for position in range(len(operands))))
    return result


def _stack(column: Column) -> "Array | None":
    if not isinstance(column, list):
        return None if isinstance(column, Same) else column
    first = column[0]
    if type(first) in _NUMPY_NUMBERS:
        alike = len(set(map(type, column))) == 1
    else:
        alike = all(
            _is_small(each) and (each.shape, each.dtype) == (first.shape, first.dtype)
            for each in column
        )
    return np.array(column) if alike else None


def _is_small(value: Any) -> bool:
    # Stacking another layout would change the order of a later sum, and so its rounding.
    return (
        type(value) is np.ndarray
        and value.size <= _STACKED_VALUES
        and value.dtype.type in _NUMPY_NUMBERS
        and value.flags.c_contiguous
    )
