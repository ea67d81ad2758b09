"""Between stored blocks and one value to an element: packed sub-byte types and GGUF's."""

import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import numpy.typing as npt

from tensorloft._core.errors import InvalidInput
from tensorloft._values.tensors.dtypes import DTYPES, DType, dtype_of
from tensorloft._values.tensors.memory import Bytes, aligned_empty

# Dequantising makes several temporaries as large as its output, so it goes a slab at a time.
_SLAB_VALUES: Final = 1 << 20


def unpack(data: Bytes, dtype: DType, shape: Sequence[int]) -> npt.NDArray[Any]:
    """Return a packed tensor as a new array of the same type padded to bytes, `dtype.numpy`."""
    count = math.prod(shape)
    values = aligned_empty(count)
    for place in range(dtype.block_values):
        byte, shift = divmod(place * dtype.bits, 8)
        column = values[place :: dtype.block_values]
        np.right_shift(data[byte :: dtype.block_bytes][: column.size], shift, out=column)
        if shift + dtype.bits > 8:
            column |= data[byte + 1 :: dtype.block_bytes][: column.size] << (8 - shift)
    values &= (1 << dtype.bits) - 1
    return values.view(dtype.numpy).reshape(shape)


def pack(array: npt.NDArray[Any]) -> Bytes:
    """Return the bytes of an array of a sub-byte dtype as its "_packed" type stores them."""
    dtype = DTYPES[f"{dtype_of(array.dtype).name}_packed"]
    values = array.reshape(-1).view(np.uint8) & ((1 << dtype.bits) - 1)
    data = aligned_empty(dtype.size_bytes(array.shape))
    data.fill(0)
    for place in range(dtype.block_values):
        byte, shift = divmod(place * dtype.bits, 8)
        column = values[place :: dtype.block_values]
        data[byte :: dtype.block_bytes][: column.size] |= column << shift
        if shift + dtype.bits > 8:
            data[byte + 1 :: dtype.block_bytes][: column.size] |= column >> (8 - shift)
    return data


def to_floats(data: Bytes, dtype: DType, shape: Sequence[int]) -> npt.NDArray[np.float32]:
    """Return whole quantised blocks as a new float32 array, as the `gguf` package reads them."""
    try:
        import gguf
    except ImportError:
        raise InvalidInput(
            f"reading {dtype.name} as floats needs the gguf package; install `tensorloft[gguf]`"
        ) from None
    blocks = data.reshape(-1, dtype.block_bytes)
    floats = aligned_empty(math.prod(shape) * 4).view(np.float32).reshape(-1, dtype.block_values)
    step = _SLAB_VALUES // dtype.block_values
    try:
        scheme = gguf.GGMLQuantizationType(dtype.gguf_id)
        for start in range(0, len(blocks), step):
            with np.errstate(all="ignore"):  # An infinite scale in the file gives infinities.
                floats[start : start + step] = gguf.dequantize(blocks[start : start + step], scheme)
    except (NotImplementedError, ValueError):
        raise InvalidInput(
            f"the gguf package cannot read {dtype.name} as floats; load its raw blocks instead"
        ) from None
    return floats.reshape(shape)
