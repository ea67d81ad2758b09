"""For each stored tensor: which bytes a load needs, and what it makes of them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from tensorloft.proto.v1.manifest_pb2 import Tensor


class Stored(NamedTuple):
    """A `Tensor` message without its pieces."""

    dtype_name: str
    shape: tuple[int, ...]
    numpy_scalar: bool
    weak_type: bool
    prng_impl: str

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        shape = tuple(tensor.shape[:])
        return cls(tensor.dtype, shape, tensor.numpy_scalar, tensor.weak_type, tensor.prng_impl)

    @property
    def dtype(self) -> DType:
        return dtype_named(self.dtype_name)


class Reading(NamedTuple):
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


def signature(example: Any) -> object:
    """Return a key that is equal for leaves of `like=` that `reading_like` treats alike."""
    kind = type(example)
    if kind is np.ndarray:
        return example.dtype, example.shape
    match framework_of(example):
        case "torch" if not is_distributed(example):
            tracked = example.requires_grad and example.is_leaf
            return kind, example.dtype, example.shape, example.device, tracked
        case "jax":
            return kind, example.dtype, example.shape, example.sharding, example.committed
    return id(example)


def plain_reading(stored: Stored, framework: str, dequantize: bool) -> Reading:
    """Read a whole tensor. A NumPy scalar stays one in every framework, as Python's do."""
    stored.dtype.checked_size_bytes(stored.shape, "the tensor")
    if stored.numpy_scalar:
        convert = conversion(stored.dtype, stored.shape, "numpy").convert
        return Reading(lambda data: convert(data)[()])
    return Reading(_conversion(stored, framework, dequantize).convert)


def reading_like(stored: Stored, example: Any, framework: str, dequantize: bool) -> Reading:
    """Read a tensor as `example` is, but in `framework`. Raise `InvalidInput` if they differ."""
    stored.dtype.checked_size_bytes(stored.shape, "the tensor")
    if isinstance(example, Shard):
        return _shard_reading(stored, example, framework, dequantize)
    own = template_framework(example)
    if framework == "torch" and is_distributed(example):
        part = _shard_reading(stored, local_shard(example), framework, dequantize)
        return Reading(
            lambda *data: _tracked_like(distributed_like(part.make(*data).array, example), example),
            part.boxes,
        )
    if hasattr(example, "dtype"):
        if own != "jax" or not is_prng_key(example):
            stored = stored._replace(prng_impl="")
        _check_alike(stored, example, own or framework, dequantize)
    result = _conversion(stored, framework, dequantize)
    if framework != own:
        return Reading(result.convert)
    if framework == "torch":
        return Reading(lambda data: _placed_in_torch(result.convert(data), example))
    if framework == "jax":
        return _jax_reading(stored, example, result)
    if isinstance(example, np.generic):
        return Reading(lambda data: result.convert(data)[()])
    return Reading(result.convert)


def _conversion(stored: Stored, framework: str, dequantize: bool) -> Conversion:
    plain = conversion(stored.dtype, stored.shape, framework, dequantize)
    if framework != "jax" or not (stored.prng_impl or stored.weak_type):
        return plain
    jax = import_framework("jax")
    dtype_name, shape = plain.dtype_name, plain.shape
    if stored.prng_impl:
        try:
            raw = jax.ShapeDtypeStruct(shape, stored.dtype.numpy)
            keys = jax.eval_shape(lambda array: _as_saved(jax, stored, array), raw)
        except (TypeError, ValueError) as error:
            raise InvalidInput(
                f"JAX cannot make {stored.prng_impl[:80]!r} keys of this tensor ({error}); use "
                "framework='numpy' for their data"
            ) from None
        dtype_name, shape = str(keys.dtype), keys.shape
    return Conversion(dtype_name, shape, lambda data: _as_saved(jax, stored, plain.convert(data)))


def _as_saved(jax: Any, stored: Stored, array: Any) -> Any:
    """Give a JAX array back what its bytes do not say."""
    if stored.prng_impl:
        return jax.random.wrap_key_data(array, impl=stored.prng_impl)
    if stored.weak_type:
        return jax.lax.convert_element_type_p.bind(
            array, new_dtype=array.dtype, weak_type=True, sharding=None
        )
    return array


def _check_alike(stored: Stored, example: Any, framework: str, dequantize: bool) -> None:
    dtype = example.dtype
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    # NumPy holds everything, so a difference is reported before a framework's limits are.
    judge = framework if stored.prng_impl or name == TORCH_FLOAT4 else "numpy"
    result = _conversion(stored, judge, dequantize)
    if (result.dtype_name, result.shape) != (name, tuple(example.shape)):
        raise InvalidInput(
            f"the tree has {result.dtype_name} of shape {result.shape} where `like` has {name} of "
            f"shape {tuple(example.shape)}; nothing is cast or reshaped, so correct `like`"
        )


def _placed_in_torch(tensor: Any, example: Any) -> Any:
    return _tracked_like(tensor if example.is_meta else tensor.to(example.device), example)


def _tracked_like(tensor: Any, example: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(example, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, example.requires_grad)
    return tensor.requires_grad_(example.requires_grad and example.is_leaf)


def _jax_reading(stored: Stored, example: Any, whole: Conversion) -> Reading:
    jax = sys.modules["jax"]
    sharding = example if isinstance(example, jax.sharding.Sharding) else example.sharding
    # An array that JAX placed by default must stay free to move, or it could not meet sharded ones.
    if sharding is None or not getattr(example, "committed", True):
        return Reading(whole.convert)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # `jax.eval_shape` names the axes but not the devices, which are the current mesh's.
        mesh = jax.sharding.get_mesh()
        if mesh.empty:
            return Reading(whole.convert)
        sharding = jax.sharding.NamedSharding(mesh, sharding.spec)
    try:
        sharding.shard_shape(whole.shape)
    except (IndexError, ValueError) as error:
        raise InvalidInput(
            f"the sharding in `like` cannot divide a tensor of shape {whole.shape}: {error}"
        ) from None
    if stored.dtype.kind != "plain":
        return Reading(lambda data: jax.device_put(whole.convert(data), sharding))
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
        return _as_saved(jax, stored, array)

    return Reading(make, [None if box.shape == stored.shape else box for box in boxes])


def _shard_reading(stored: Stored, shard: Shard, framework: str, dequantize: bool) -> Reading:
    if isinstance(shard.array, Shard) or not hasattr(shard.array, "dtype"):
        raise InvalidInput(f"a shard must hold an array, not a {type(shard.array).__name__}")
    if tuple(shard.shape) != stored.shape:
        raise InvalidInput(
            f"the tree has shape {stored.shape} where `like` has a shard of a tensor of shape "
            f"{tuple(shard.shape)}; correct `like`"
        )
    extent = values_shape(shard.array)
    box = Box(*grid_box(stored.dtype, shard.start, extent, stored.shape))
    part = reading_like(stored._replace(shape=extent), shard.array, framework, dequantize)
    boxes = [
        box if inner is None else Box(tuple(map(int.__add__, box.start, inner.start)), inner.shape)
        for inner in part.boxes
    ]
    return Reading(lambda *data: Shard(part.make(*data), shard.start, shard.shape), boxes)
