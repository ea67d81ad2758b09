"""For each stored tensor: which bytes a load needs, and what it makes of them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._values.manifests.sources import Box
from tensorloft._values.tensors.dtensors import distributed_like, is_distributed, local_shard
from tensorloft._values.tensors.dtypes import DType, dtype_named
from tensorloft._values.tensors.frameworks import (
    TORCH_FLOAT4,
    Conversion,
    conversion,
    import_framework,
    values_shape,
)
from tensorloft._values.tensors.host import framework_of, is_prng_key
from tensorloft._values.tensors.memory import Bytes
from tensorloft._values.tensors.shards import Shard, box_of_slices, grid_box
from tensorloft.proto.v1.manifest_pb2 import (
    TORCH_CLASS_FROZEN_PARAMETER,
    TORCH_CLASS_PARAMETER,
    Tensor,
)

_PARAMETER_CLASSES: Final = (TORCH_CLASS_PARAMETER, TORCH_CLASS_FROZEN_PARAMETER)


class TensorSpec(NamedTuple):
    """A `Tensor` message without its pieces."""

    dtype_name: str
    shape: tuple[int, ...]
    numpy_scalar: bool
    weak_type: bool
    prng_impl: str
    torch_class: int

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        shape = tuple(tensor.shape[:])
        flags = tensor.numpy_scalar, tensor.weak_type, tensor.prng_impl, tensor.torch_class
        return cls(tensor.dtype, shape, *flags)

    @property
    def dtype(self) -> DType:
        return dtype_named(self.dtype_name)


class ReadPlan(NamedTuple):
    """The boxes of a tensor to read, and the function that makes a value of their bytes."""

    make: Callable[..., Any]
    """Takes the bytes of each box."""
    boxes: Sequence[Box | None] = (None,)


def template_framework(example: object) -> str | None:
    """Return the framework that a leaf of `like=` asks for, or None if it is a placeholder."""
    if framework := framework_of(example):
        return framework
    if isinstance(example, Shard):
        return template_framework(example.array)
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(example, jax.ShapeDtypeStruct | jax.sharding.Sharding):
        return "jax"
    return None


def example_cache_key(example: Any) -> object:
    """Return a key that is equal for leaves of `like=` that `plan_read_like` treats alike."""
    kind = type(example)
    if kind is np.ndarray:
        return example.dtype, example.shape
    match framework_of(example):
        case "torch" if not is_distributed(example):
            needs_grad = example.requires_grad and example.is_leaf
            return kind, example.dtype, example.shape, example.device, needs_grad
        case "jax":
            return kind, example.dtype, example.shape, example.sharding, example.committed
    return id(example)


def plan_read(stored: TensorSpec, framework: str, dequantize: bool) -> ReadPlan:
    """Read a whole tensor. A NumPy scalar stays one in every framework, as Python's do."""
    stored.dtype.checked_size_bytes(stored.shape, "the tensor")
    if stored.numpy_scalar:
        convert = conversion(stored.dtype, stored.shape, "numpy").convert
        return ReadPlan(lambda data: convert(data)[()])
    convert = _conversion(stored, framework, dequantize).convert
    if framework == "torch" and stored.torch_class in _PARAMETER_CLASSES:
        # With no gradient, so that `.numpy()` and writing in place work as on any loaded tensor.
        return ReadPlan(lambda data: sys.modules["torch"].nn.Parameter(convert(data), False))
    return ReadPlan(convert)


def plan_read_like(stored: TensorSpec, example: Any, framework: str, dequantize: bool) -> ReadPlan:
    """Read a tensor as `example` is, but in `framework`. Raise `InvalidInput` if they differ."""
    stored.dtype.checked_size_bytes(stored.shape, "the tensor")
    if isinstance(example, Shard):
        return _plan_shard_read(stored, example, framework, dequantize)
    own = template_framework(example)
    if framework == "torch" and is_distributed(example):
        part = _plan_shard_read(stored, local_shard(example), framework, dequantize)
        return ReadPlan(
            lambda *data: _with_grad_like(
                distributed_like(part.make(*data).array, example), example
            ),
            part.boxes,
        )
    if hasattr(example, "dtype"):
        if own != "jax" or not is_prng_key(example):
            stored = stored._replace(prng_impl="")
        _check_dtype_and_shape(stored, example, own or framework, dequantize)
    result = _conversion(stored, framework, dequantize)
    if framework != own:
        return ReadPlan(result.convert)
    if framework == "torch":
        return ReadPlan(lambda data: _to_torch_device(result.convert(data), example))
    if framework == "jax":
        return _plan_jax_read(stored, example, result)
    if isinstance(example, np.generic):
        return ReadPlan(lambda data: result.convert(data)[()])
    return ReadPlan(result.convert)


def _conversion(stored: TensorSpec, framework: str, dequantize: bool) -> Conversion:
    plain = conversion(stored.dtype, stored.shape, framework, dequantize)
    if framework != "jax" or not (stored.prng_impl or stored.weak_type):
        return plain
    jax = import_framework("jax")
    dtype_name, shape = plain.dtype_name, plain.shape
    if stored.prng_impl:
        try:
            raw = jax.ShapeDtypeStruct(shape, stored.dtype.numpy)
            keys = jax.eval_shape(lambda array: _restore_jax_type(jax, stored, array), raw)
        except (TypeError, ValueError) as error:
            raise InvalidInput(
                f"JAX cannot make {stored.prng_impl[:80]!r} keys of this tensor ({error}); use "
                "framework='numpy' for their data"
            ) from None
        dtype_name, shape = str(keys.dtype), keys.shape
    return Conversion(
        dtype_name, shape, lambda data: _restore_jax_type(jax, stored, plain.convert(data))
    )


def _restore_jax_type(jax: Any, stored: TensorSpec, array: Any) -> Any:
    """Give a JAX array back what its bytes do not say."""
    if stored.prng_impl:
        return jax.random.wrap_key_data(array, impl=stored.prng_impl)
    if stored.weak_type:
        return jax.lax.convert_element_type_p.bind(
            array, new_dtype=array.dtype, weak_type=True, sharding=None
        )
    return array


def _check_dtype_and_shape(
    stored: TensorSpec, example: Any, framework: str, dequantize: bool
) -> None:
    dtype = example.dtype
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    # NumPy holds everything, so a difference is reported before a framework's limits are.
    compared_in = framework if stored.prng_impl or name == TORCH_FLOAT4 else "numpy"
    result = _conversion(stored, compared_in, dequantize)
    if (result.dtype_name, result.shape) != (name, tuple(example.shape)):
        raise InvalidInput(
            f"the tree has {result.dtype_name} of shape {result.shape} where `like` has {name} of "
            f"shape {tuple(example.shape)}; nothing is cast or reshaped, so correct `like`"
        )


def _to_torch_device(tensor: Any, example: Any) -> Any:
    return _with_grad_like(tensor if example.is_meta else tensor.to(example.device), example)


def _with_grad_like(tensor: Any, example: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(example, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, example.requires_grad)
    return tensor.requires_grad_(example.requires_grad and example.is_leaf)


def _plan_jax_read(stored: TensorSpec, example: Any, whole: Conversion) -> ReadPlan:
    jax = sys.modules["jax"]
    sharding = example if isinstance(example, jax.sharding.Sharding) else example.sharding
    # An array that JAX placed by default must stay free to move, or it could not meet sharded ones.
    if sharding is None or not getattr(example, "committed", True):
        return ReadPlan(whole.convert)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # `jax.eval_shape` names the axes but not the devices, which are the current mesh's.
        mesh = jax.sharding.get_mesh()
        if mesh.empty:
            return ReadPlan(whole.convert)
        sharding = jax.sharding.NamedSharding(mesh, sharding.spec)
    try:
        sharding.shard_shape(whole.shape)
    except (IndexError, ValueError) as error:
        raise InvalidInput(
            f"the sharding in `like` cannot divide a tensor of shape {whole.shape}: {error}"
        ) from None
    if stored.dtype.kind != "plain":
        return ReadPlan(lambda data: jax.device_put(whole.convert(data), sharding))
    indices = sharding.addressable_devices_indices_map(stored.shape)
    boxes = sorted({Box(*box_of_slices(index, stored.shape)) for index in indices.values()})

    def make(*data: Bytes) -> Any:
        parts = {
            box: np.ndarray(box.shape, stored.dtype.numpy, part)
            for box, part in zip(boxes, data, strict=True)
        }
        array = jax.make_array_from_callback(
            stored.shape,
            sharding,
            lambda index: parts[Box(*box_of_slices(index, stored.shape))],
            dtype=stored.dtype.numpy,
        )
        return _restore_jax_type(jax, stored, array)

    return ReadPlan(make, [None if box.shape == stored.shape else box for box in boxes])


def _plan_shard_read(
    stored: TensorSpec, shard: Shard, framework: str, dequantize: bool
) -> ReadPlan:
    if isinstance(shard.array, Shard) or not hasattr(shard.array, "dtype"):
        raise InvalidInput(f"a shard must hold an array, not a {type(shard.array).__name__}")
    if tuple(shard.shape) != stored.shape:
        raise InvalidInput(
            f"the tree has shape {stored.shape} where `like` has a shard of a tensor of shape "
            f"{tuple(shard.shape)}; correct `like`"
        )
    extent = values_shape(shard.array)
    box = Box(*grid_box(stored.dtype, shard.start, extent, stored.shape))
    part = plan_read_like(stored._replace(shape=extent), shard.array, framework, dequantize)
    boxes = [
        box if inner is None else Box(tuple(map(int.__add__, box.start, inner.start)), inner.shape)
        for inner in part.boxes
    ]
    return ReadPlan(lambda *data: Shard(part.make(*data), shard.start, shard.shape), boxes)
