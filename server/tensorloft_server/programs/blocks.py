"""A tensor's bytes, as they come from the store, turned into blocks of values."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Final, TypeAlias

import numpy as np
import numpy.typing as npt

from tensorloft._values.tensors.dtypes import DType, dtype_named
from tensorloft._values.tensors.frameworks import to_framework
from tensorloft.proto.v1.manifest_pb2 import Tensor

Chunks: TypeAlias = Iterable[bytes | memoryview]
Values: TypeAlias = npt.NDArray[Any]

# Whole blocks of every packed and quantised type, and few enough to stay in cache as float64.
BLOCK_VALUES: Final = 1 << 16


def blocks_of(tensor: Tensor, chunks: Chunks) -> Iterator[Values]:
    """Yield flat arrays of the dtype that it loads as, cut alike for every tensor of its size."""
    dtype, left = dtype_named(tensor.dtype), math.prod(tensor.shape)
    for data in _recut(chunks, dtype.size_bytes([BLOCK_VALUES])):
        count = min(left, BLOCK_VALUES)
        left -= count
        yield to_framework(np.frombuffer(data, np.uint8), dtype, [count], "numpy", dequantize=True)


def widened(values: Values) -> Values:
    """Return the values as float64, or as complex128 if they are complex."""
    is_complex = "complex" in values.dtype.type.__name__ or values.dtype.kind == "c"
    return values.astype(np.complex128 if is_complex else np.float64, copy=False)


def is_floating(dtype: DType) -> bool:
    return dtype.kind == "quantised" or "float" in dtype.name or "complex" in dtype.name


def _recut(chunks: Chunks, size_bytes: int) -> Iterator[bytearray | memoryview]:
    pending = bytearray()
    for chunk in chunks:
        rest = memoryview(chunk)
        if pending:
            wanted = size_bytes - len(pending)
            pending += rest[:wanted]
            rest = rest[wanted:]
            if len(pending) < size_bytes:
                continue
            yield pending
        while len(rest) >= size_bytes:
            yield rest[:size_bytes]
            rest = rest[size_bytes:]
        pending = bytearray(rest)
    if pending:
        yield pending
