"""Any library's array as the boxes that this process holds, ready to be stored."""

import sys
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tensorloft._core.errors import InvalidInput
from tensorloft._values.tensors.devices import DeviceCells, HostCopy, TorchCells, jax_cells
from tensorloft._values.tensors.dlpack import detached, host_cells
from tensorloft._values.tensors.dlpack_abi import is_capsule
from tensorloft._values.tensors.dtensors import is_distributed, is_first_replica, local_shard
from tensorloft._values.tensors.dtypes import DType, dtype_named, dtype_of
from tensorloft._values.tensors.frameworks import TORCH_FLOAT4, values_shape
from tensorloft._values.tensors.shards import Shard, Shards, box_of_slices, grid_box
from tensorloft.proto.v1 import manifest_pb2 as pb

Cells: TypeAlias = npt.NDArray[Any] | DeviceCells


class Part(NamedTuple):
    """One box of a tensor that this process holds."""

    cells: Cells
    """A box of the tensor's grid, in any layout and byte order."""
    start: tuple[int, ...] = ()
    """Its first corner, or empty if it is the whole."""


class HostTensor(NamedTuple):
    """A tensor of any library, described as it will be stored."""

    dtype: DType
    shape: tuple[int, ...]
    parts: tuple[Part, ...]
    """What this process has of it."""
    numpy_scalar: bool = False
    weak_type: bool = False
    prng_impl: str = ""
    torch_class: pb.TorchClass.ValueType = pb.TORCH_CLASS_UNSPECIFIED


def framework_of(value: object) -> str | None:
    """Return the framework whose array `value` is, importing none."""
    if isinstance(value, (np.ndarray, np.generic)):
        return "numpy"
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(value, torch.Tensor):
        return "torch"
    if jax is not None and isinstance(value, jax.Array):
        return "jax"
    return None


def is_prng_key(value: Any) -> bool:
    """Whether a JAX array, or a description of one, has typed keys."""
    dtypes = sys.modules["jax"].dtypes
    return not isinstance(value.dtype, np.dtype) and dtypes.issubdtype(value.dtype, dtypes.prng_key)


def to_host(value: Any) -> HostTensor | None:
    """Return None if `value` is no tensor. What is in host memory is not copied."""
    match framework_of(value):
        case "numpy":
            return _from_numpy(value)
        case "torch":
            return _from_torch(sys.modules["torch"], value)
        case "jax":
            return _from_jax(sys.modules["jax"], value)
    if isinstance(value, Shards):
        return _from_shards(value)
    if isinstance(value, Shard):
        return _from_shard(value)
    if hasattr(value, "__dlpack__") or is_capsule(value):
        dtype, shape, cells, is_copy = host_cells(value)
        return HostTensor(dtype, shape, (Part(HostCopy(cells, cells.shape) if is_copy else cells),))
    return None


def _from_numpy(value: npt.NDArray[Any] | np.generic) -> HostTensor:
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise InvalidInput("a masked array would lose its mask; save `.data` and `.mask` instead")
    array = np.asarray(value)
    is_scalar = isinstance(value, np.generic)
    return HostTensor(dtype_of(array.dtype), array.shape, (Part(array),), numpy_scalar=is_scalar)


def _from_torch(torch: Any, tensor: Any) -> HostTensor:
    if is_distributed(tensor):
        local = _from_shard(local_shard(tensor))
        return local if is_first_replica(tensor) else local._replace(parts=())
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InvalidInput(
            "an MKL-DNN tensor, or a shard of a sparse, nested or quantised tensor, cannot be "
            "stored; save a dense tensor"
        )
    if tensor.is_meta:
        raise InvalidInput("a tensor on the meta device has no values to save")
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = dtype_named("float4_e2m1fn_packed" if name == TORCH_FLOAT4 else name)
    try:
        cells = _torch_cells(torch, tensor, dtype)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"the {type(tensor).__name__} cannot be read as a plain tensor: {error}"
        ) from error
    torch_class = pb.TORCH_CLASS_TENSOR
    if isinstance(tensor, torch.nn.Parameter):
        is_frozen = not tensor.requires_grad
        torch_class = pb.TORCH_CLASS_FROZEN_PARAMETER if is_frozen else pb.TORCH_CLASS_PARAMETER
    return HostTensor(dtype, values_shape(tensor), (Part(cells),), torch_class=torch_class)


def _torch_cells(torch: Any, tensor: Any, dtype: DType) -> Cells:
    tensor = detached(tensor)
    is_builtin = dtype.kind == "plain" and dtype.numpy.isbuiltin == 1
    if dtype.numpy.isbuiltin != 1:
        tensor = tensor.view(getattr(torch, f"int{8 * dtype.cell_bytes}"))
    if type(tensor) is not torch.Tensor:
        cells = np.asarray(tensor.numpy(force=True))  # This refuses a subclass with no memory.
    elif tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError("its storage has been freed")
    elif not _is_on_cpu(tensor):
        return TorchCells(tensor, tuple(tensor.shape) or (() if dtype.kind == "plain" else (1,)))
    else:  # Not `numpy()`, after which the caller's tensor could never be resized again.
        cells = np.from_dlpack(tensor)
    if is_builtin:
        return cells
    return cells.view(dtype.numpy) if dtype.kind == "plain" else np.atleast_1d(cells)


def _is_on_cpu(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def _from_jax(jax: Any, array: Any) -> HostTensor:
    if isinstance(array, jax.core.Tracer):
        raise InvalidInput("a traced JAX value has no data; save outside jit, grad and vmap")
    if array.is_deleted():
        raise InvalidInput("the JAX array was deleted or donated; save the array that replaced it")
    if is_prng_key(array):
        impl = jax.random.key_impl(array)
        if not isinstance(impl, str):
            raise InvalidInput("keys of a custom generator cannot be stored; save their key_data")
        return _from_jax(jax, jax.random.key_data(array))._replace(prng_impl=impl)
    if array.is_fully_addressable and array.is_fully_replicated:
        parts: tuple[Part, ...] = (Part(jax_cells(array)),)
    else:
        owned = [shard for shard in array.addressable_shards if shard.replica_id == 0]
        boxes = {box_of_slices(shard.index, array.shape)[0]: shard.data for shard in owned}
        parts = tuple(Part(jax_cells(boxes[start]), start) for start in sorted(boxes))
    return HostTensor(dtype_of(array.dtype), array.shape, parts, weak_type=array.weak_type)


def _from_shards(shards: Shards) -> HostTensor:
    tensors = [_from_shard(part) for part in shards.parts]
    if len({(each.dtype.name, each.shape) for each in tensors}) != 1:
        raise InvalidInput(
            "`Shards` needs one or more shards, all with the same dtype and the same full shape"
        )
    return tensors[0]._replace(parts=tuple(part for each in tensors for part in each.parts))


def _from_shard(shard: Shard) -> HostTensor:
    local = None if isinstance(shard.array, Shard) else to_host(shard.array)
    if local is None:
        raise InvalidInput(f"a shard must hold an array, not a {type(shard.array).__name__}")
    key_axes = local.shape[-1:] if local.prng_impl else ()
    shape = (*shard.shape, *key_axes)
    corner, _ = grid_box(local.dtype, (*shard.start, *[0] * len(key_axes)), local.shape, shape)
    parts = tuple(
        Part(part.cells, tuple(map(int.__add__, corner, part.start)) if part.start else corner)
        for part in local.parts
    )
    return local._replace(shape=shape, parts=parts)
