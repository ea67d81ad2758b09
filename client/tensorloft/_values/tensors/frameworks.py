"""Loaded bytes as arrays of NumPy, PyTorch or JAX, without a copy where the dtype allows it."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Final

import numpy as np
import numpy.typing as npt

from tensorloft._core.errors import InvalidInput
from tensorloft._values.tensors.dtypes import DTYPES, DType
from tensorloft._values.tensors.memory import Bytes
from tensorloft._values.tensors.packing import pack, to_floats, unpack

FRAMEWORKS: Final = ("numpy", "torch", "jax")

TORCH_FLOAT4: Final = "float4_e2m1fn_x2"
"""PyTorch's only 4-bit float. Each element is a packed pair."""


@dataclass(frozen=True, slots=True)
class Conversion:
    """How a stored tensor becomes an array, and what that array will be."""

    dtype_name: str
    shape: tuple[int, ...]
    convert: Callable[[Bytes], Any]


def values_shape(tensor: Any) -> tuple[int, ...]:
    """Return any framework's shape counted in values, as it is stored."""
    shape = tuple(tensor.shape)
    if str(tensor.dtype) != f"torch.{TORCH_FLOAT4}":
        return shape
    return (*shape[:-1], 2 * shape[-1]) if shape else (2,)


def import_framework(framework: str) -> Any:
    if framework not in FRAMEWORKS:
        raise InvalidInput(f"unknown framework {framework!r}; use 'numpy', 'torch' or 'jax'")
    try:
        return importlib.import_module(framework)
    except ImportError as error:
        raise InvalidInput(
            f"{framework} cannot be imported ({error}); install it or use framework='numpy'"
        ) from None


def to_framework(
    data: Bytes, dtype: DType, shape: Sequence[int], framework: str, dequantize: bool = False
) -> Any:
    """Return the tensor whose stored bytes are `data`. The result takes over that memory."""
    return conversion(dtype, tuple(shape), framework, dequantize).convert(data)


def conversion(
    dtype: DType, shape: tuple[int, ...], framework: str, dequantize: bool = False
) -> Conversion:
    """Raise `InvalidInput`, before any bytes are read, if `framework` cannot hold the tensor."""
    module = import_framework(framework)
    host = _to_numpy(dtype, shape, dequantize)
    if framework == "numpy":
        return host
    if framework == "jax":
        _check_jax_supports(module, host.dtype_name)
        return Conversion(
            host.dtype_name, host.shape, lambda data: module.device_put(host.convert(data))
        )
    if host.dtype_name == "float4_e2m1fn" and shape and shape[-1] % 2 == 0:
        pairs = _to_torch(module, TORCH_FLOAT4, np.dtype(np.uint8), (*shape[:-1], shape[-1] // 2))
        if dtype.kind == "packed":
            return pairs
        return Conversion(
            TORCH_FLOAT4, pairs.shape, lambda data: pairs.convert(pack(host.convert(data)))
        )
    tensor = _to_torch(module, host.dtype_name, DTYPES[host.dtype_name].numpy, host.shape)
    if dtype.kind == "plain":
        return tensor
    return Conversion(
        host.dtype_name, host.shape, lambda data: tensor.convert(_flat(host.convert(data)))
    )


def _to_numpy(dtype: DType, shape: tuple[int, ...], dequantize: bool) -> Conversion:
    if dtype.kind == "plain":
        return Conversion(dtype.name, shape, lambda data: np.ndarray(shape, dtype.numpy, data))
    if dtype.kind == "packed":
        return Conversion(dtype.numpy.name, shape, partial(unpack, dtype=dtype, shape=shape))
    if dequantize:
        return Conversion("float32", shape, partial(to_floats, dtype=dtype, shape=shape))
    return _to_numpy(DTYPES["uint8"], dtype.grid(shape), dequantize)


def _flat(array: npt.NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)


def _to_torch(torch: Any, name: str, numpy: np.dtype[Any], shape: tuple[int, ...]) -> Conversion:
    torch_dtype = getattr(torch, name, None)
    if not isinstance(torch_dtype, torch.dtype):
        raise InvalidInput(f"PyTorch cannot hold this {name} tensor; use framework='numpy'")
    if numpy.isbuiltin == 1 and numpy.name == name:
        return Conversion(
            name, shape, lambda data: torch.from_numpy(np.ndarray(shape, numpy, data))
        )
    carrier = np.dtype(f"i{numpy.itemsize}")
    return Conversion(
        name,
        shape,
        lambda data: torch.from_numpy(np.ndarray(shape, carrier, data)).view(torch_dtype),
    )


@cache
def _jax_supports(jax: Any, name: str) -> bool:
    try:  # JAX names some dtypes that its devices refuse.
        jax.device_put(np.zeros(1, DTYPES[name].numpy))
    except (RuntimeError, TypeError):
        return False
    return True


def _check_jax_supports(jax: Any, name: str) -> None:
    if not _jax_supports(jax, name):
        raise InvalidInput(f"JAX cannot hold this {name} tensor; use framework='numpy'")
    held = jax.dtypes.canonicalize_dtype(DTYPES[name].numpy)
    if held.name != name:
        raise InvalidInput(
            f"JAX would narrow this {name} tensor to {held.name}; call "
            "jax.config.update('jax_enable_x64', True) first, or use framework='numpy'"
        )
