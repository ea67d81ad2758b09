"""A process's part of a tensor that is spread over several."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft._values.tensors.dtypes import DType


@dataclass(frozen=True, eq=False)
class Shard:
    """A leaf that holds one slice of a larger tensor.

    `array` is the slice, `start` is its offset along each axis, and `shape` is the shape of the
    whole tensor.

    In a tree that you save, a `Shard` is this process's part of the tensor. In `like=`, it loads
    only that slice. Raises `InvalidInput` unless `start` and `shape` are sequences of integers.
    """

    array: Any
    start: Sequence[int]
    shape: Sequence[int]

    def __post_init__(self) -> None:
        for name in "start", "shape":
            given = getattr(self, name)
            try:
                object.__setattr__(self, name, tuple(map(operator.index, given)))
            except TypeError:
                raise InvalidInput(
                    f"a shard's {name} must be a sequence of integers, not {given!r}"
                ) from None


@dataclass(frozen=True, eq=False)
class Shards:
    """A leaf that saves several `Shard`s of the same tensor from one process."""

    parts: Sequence[Shard]


def grid_box(
    dtype: DType, start: Sequence[int], extent: Sequence[int], shape: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the start and extent, in the stored grid, of a box of a tensor's values."""
    if not len(start) == len(extent) == len(shape) or not all(
        0 <= first <= first + size <= whole
        for first, size, whole in zip(start, extent, shape, strict=True)
    ):
        raise InvalidInput(
            f"a shard of shape {tuple(extent)} at {tuple(start)} does not lie within a tensor of "
            f"shape {tuple(shape)}"
        )
    if dtype.kind != "plain" and (
        not shape or any(box[-1] % dtype.block_values for box in (start, extent, shape))
    ):
        raise InvalidInput(
            f"a shard of a {dtype.name} tensor must start and end on a multiple of "
            f"{dtype.block_values} along the last axis"
        )
    return dtype.grid(start), dtype.grid(extent)


def box_of_slices(
    index: Sequence[slice], shape: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the start and extent of the index that a JAX sharding gives a device."""
    spans = [range(whole)[part] for part, whole in zip(index, shape, strict=True)]
    return tuple(span.start for span in spans), tuple(map(len, spans))
