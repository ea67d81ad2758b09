"""The caller's arrays as places to write to, whatever their library, device and layout."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._values.tensors.dtensors import is_distributed, local_shard
from tensorloft._values.tensors.host import framework_of
from tensorloft._values.tensors.memory import Bytes
from tensorloft._values.tensors.shards import Shard


class TargetArray(ABC):
    """An array that can be written, and the shard that it is of a larger tensor, if any."""

    framework: ClassVar[str]

    def __init__(self, array: Any, shard: Shard | None = None) -> None:
        self.array = array
        self.shard = shard

    @property
    def dtype_name(self) -> str:
        return str(getattr(self.array.dtype, "name", self.array.dtype)).removeprefix("torch.")

    @property
    @abstractmethod
    def identity(self) -> object:
        """Equal for tied arrays, which are the same view of the same memory."""

    def view(self, index: Sequence[slice]) -> "TargetArray":
        return type(self)(self.array[(*index, ...)])

    @abstractmethod
    def memory(self) -> Bytes | None:
        """Return its own bytes, if they lie in host memory as they would be stored."""

    @abstractmethod
    def converted(self, values: Any) -> Any:
        """Return host `values` of its library in its dtype, or raise `InvalidInput`."""

    @abstractmethod
    def equals(self, values: Any) -> bool:
        """Whether it has the very bits of `values`, which come from `converted`."""

    @abstractmethod
    def write(self, values: Any) -> None:
        """Copy in `values`, which come from `converted`."""

    @abstractmethod
    def mark_written(self) -> None:
        """Tell its library that `memory` has been written."""


class _NumpyArray(TargetArray):
    """An array of NumPy."""

    framework = "numpy"

    @property
    def identity(self) -> object:
        array = self.array
        address = array.ctypes.data if array.size else id(self)
        return address, array.dtype, array.shape, array.strides

    def memory(self) -> Bytes | None:
        is_as_stored = self.array.flags.c_contiguous and self.array.dtype.isnative
        return self.array.reshape(-1).view(np.uint8) if is_as_stored else None

    def converted(self, values: Any) -> Any:
        try:
            return values.astype(self.array.dtype, copy=False)
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"NumPy cannot cast it: {error}") from None

    def equals(self, values: Any) -> bool:
        return bool(self.array.tobytes() == values.tobytes())

    def write(self, values: Any) -> None:
        np.copyto(self.array, values)

    def mark_written(self) -> None:
        pass


class _TorchArray(TargetArray):
    """A detached tensor of PyTorch, on any device."""

    framework = "torch"

    @property
    def identity(self) -> object:
        array = self.array
        address = array.data_ptr() if array.numel() else id(self)
        return array.device, address, array.dtype, array.shape, array.stride()

    def memory(self) -> Bytes | None:
        array = self.array
        if not array.is_cpu or not array.is_contiguous() or array.is_conj() or array.is_neg():
            return None
        # Not `numpy()`, after which the caller's tensor could never be resized again.
        memory = np.from_dlpack(_bytes_of(array)).view(np.uint8)
        return memory if memory.flags.writeable else None

    def converted(self, values: Any) -> Any:
        try:
            return values.to(self.array.dtype)
        except RuntimeError as error:
            raise InvalidInput(f"PyTorch cannot cast it: {error}") from None

    def equals(self, values: Any) -> bool:
        own = self.array.resolve_conj().resolve_neg().contiguous().cpu()
        return bool(_bytes_of(own).equal(_bytes_of(values)))

    def write(self, values: Any) -> None:
        with sys.modules["torch"].inference_mode():  # In which any tensor may be written.
            self.array.copy_(values)

    def mark_written(self) -> None:
        if not self.array.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(self.array)


def _bytes_of(tensor: Any) -> Any:
    """A contiguous tensor's bytes. `view(-1)` would keep the stride of one with a single value."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(sys.modules["torch"].uint8)


def target_array(value: Any, shard: Shard | None = None) -> TargetArray | None:
    """Return None for what is no array. Raise `InvalidInput` for one that cannot be written."""
    if is_distributed(value):
        value = local_shard(value)
    if isinstance(value, Shard):
        if shard or not (array := target_array(value.array, value)):
            raise InvalidInput(f"a shard must hold an array, not a {type(value.array).__name__}")
        return array
    match framework_of(value):
        case "jax":
            raise InvalidInput(
                "a JAX array cannot be changed in place; load new arrays with `loft.load(version, "
                "like=tree)`, for each version of `loft.watch(name)`"
            )
        case "numpy" if isinstance(value, np.ndarray):
            if not value.flags.writeable:
                raise InvalidInput("the array is read-only; pass a copy of it")
            _check_distinct(value.shape, value.strides)
            return _NumpyArray(np.asarray(value), shard)
        case "torch":
            return _TorchArray(_checked_tensor(value), shard)
    return None


def _checked_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise InvalidInput(
            "the tensor has no memory yet; allocate it first, as `module.to_empty(device=...)` does"
        )
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidInput(
            "only a plain dense tensor can be filled in place; use `loft.load(ref, like=...)`"
        )
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise InvalidInput("the tensor's storage has been freed; gather or reallocate it first")
    _check_distinct(tensor.shape, tensor.stride())
    return tensor.detach()


def _check_distinct(shape: Sequence[int], strides: Sequence[int]) -> None:
    if all(shape) and any(n > 1 and not step for n, step in zip(shape, strides, strict=True)):
        raise InvalidInput("the array is broadcast, so its values share memory; pass a copy of it")
