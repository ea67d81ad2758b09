"""Owning a tensor of any library through DLPack.

No deleter here is written in Python: one that fires while an exception propagates can crash the
process. Outgoing capsules are NumPy's, for an array that keeps the owner alive, with their
description overwritten.
"""

import ctypes
import math
import sys
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np
import numpy.typing as npt

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import TENSOR_RANK
from tensorloft._values.tensors import dlpack_abi as abi
from tensorloft._values.tensors.dtypes import DType, dtype_of
from tensorloft._values.tensors.memory import aligned_copy

_NO_SYNCHRONISATION: Final = -1
_NUMPY_VERSION: Final = abi.Version(1, 1)
"""The first release that has a code for each of ml_dtypes' floats."""


@dataclass(frozen=True)
class _OwnedTensor:
    """A description of memory, and the object whose end frees it."""

    owner: object
    version: abi.Version | None
    flags: int
    data_ptr: int
    byte_offset: int
    device: abi.Device
    dtype: abi.DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    producer: Any = None
    """Kept for a tensor on an accelerator, which only its own library can copy or wait for."""


class _DeleterCall:
    """Calls a producer's deleter when the last reference to this goes."""

    def __init__(self, managed: abi.DLManagedTensor | abi.DLManagedTensorVersioned) -> None:
        self._address = ctypes.addressof(managed)
        self._deleter = abi.Deleter(managed.deleter) if managed.deleter else None

    def __del__(self) -> None:
        if self._deleter is not None:
            self._deleter(self._address)


class _Memory:
    """Shows NumPy bytes at an address. Arrays made from it keep `owner` alive."""

    def __init__(
        self,
        owner: object,
        address: int,
        shape: tuple[int, ...] = (),
        strides: tuple[int, ...] | None = None,
        item_bytes: int = 1,
    ) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": "|u1" if item_bytes == 1 else f"|V{item_bytes}",
            "shape": shape,
            "strides": strides,
        }


class DLPackTensor:
    """Wraps a tensor from any DLPack producer or raw capsule, and exports it through DLPack.

    The producer's deleter runs once, when this object and everything exported from it are gone.
    NumPy arrays of ml_dtypes' types are accepted, though NumPy itself will not export them.
    Raises `InvalidInput` if `source` cannot be exported, is malformed, or is a used capsule.
    """

    __slots__ = ("__weakref__", "_held")

    def __init__(self, source: object) -> None:
        self._held: _OwnedTensor | None
        if isinstance(source, np.ndarray):
            self._held = _hold_array(source)
        elif isinstance(source, DLPackTensor):
            self._held = source._tensor
        elif abi.is_capsule(source):
            self._held = _consume(source)
        else:
            source = detached(source)
            held = _consume(_export(source))
            self._held = held if held.device.is_host else replace(held, producer=source)

    @property
    def _tensor(self) -> _OwnedTensor:
        if self._held is None:
            raise InvalidInput(
                "this DLPackTensor no longer holds a tensor, because `into_capsule()` gave it away"
            )
        return self._held

    @property
    def version(self) -> abi.Version | None:
        """The producer's DLPack version as (major, minor), or None for a legacy producer."""
        return self._tensor.version

    @property
    def device(self) -> abi.Device:
        """The device as (device_type, device_id), which is (1, 0) on the CPU."""
        return self._tensor.device

    @property
    def dtype(self) -> abi.DataType:
        """The element type as (code, bits, lanes). It also has a `name`."""
        return self._tensor.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._tensor.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis, outermost first."""
        return self._tensor.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides, in elements. If the producer gave none, they are those of C order."""
        return self._tensor.strides

    @property
    def byte_offset(self) -> int:
        """The number of bytes from `data_ptr` to the first element."""
        return self._tensor.byte_offset

    @property
    def data_ptr(self) -> int:
        """The base address. The first element is `byte_offset` bytes past it."""
        return self._tensor.data_ptr

    @property
    def flags(self) -> int:
        """DLPack's bit mask, as the producer set it. It is 0 for a legacy producer."""
        return self._tensor.flags

    @property
    def is_read_only(self) -> bool:
        """Whether the producer forbids writing to the memory."""
        return bool(self.flags & abi.READ_ONLY)

    @property
    def is_copied(self) -> bool:
        """Whether the producer made a copy to export."""
        return bool(self.flags & abi.IS_COPIED)

    @property
    def is_subbyte_type_padded(self) -> bool:
        """Whether each value of a sub-byte type has a whole byte."""
        return bool(self.flags & abi.IS_SUBBYTE_TYPE_PADDED)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.device_type, self.device.device_id

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Return a capsule that shares the memory.

        The capsule holds a copy only if sharing is unsafe: negative strides abort PyTorch, and a
        legacy capsule has no read-only flag. A request that cannot be met raises `BufferError`.

        On an accelerator, `stream` is made to wait for the producer's pending work. None is the
        legacy default stream, and -1 asks for no wait.
        """
        held = self._tensor
        versioned = max_version is not None and max_version[0] >= 1
        moved = dl_device is not None and tuple(dl_device) != held.device
        if held.producer is not None and (moved or copy or stream != _NO_SYNCHRONISATION):
            options = {"max_version": max_version, "dl_device": dl_device, "copy": copy}
            given = {name: value for name, value in options.items() if value is not None}
            return held.producer.__dlpack__(stream=stream, **given)
        if moved:
            raise BufferError(f"the tensor is on device {tuple(held.device)} and cannot be moved")
        if self.is_subbyte_type_padded and not versioned:
            raise BufferError(f"a legacy capsule cannot describe padded {held.dtype} values")
        if copy or min(held.strides, default=0) < 0 or (self.is_read_only and not versioned):
            if copy is False:
                raise BufferError("the tensor is reversed or read-only, so it has to be copied")
            return _capsule(_copied(held), versioned)
        # This object still sees the memory, so the consumer is not its only user.
        return _capsule(replace(held, flags=held.flags & ~abi.IS_COPIED), versioned)

    def into_capsule(self, *, versioned: bool | None = None) -> Any:
        """Move the tensor into a capsule. Any later use of this object raises `InvalidInput`.

        `versioned` chooses the kind of capsule, by default the kind that the tensor came in.
        Raises `BufferError` if that kind cannot describe the tensor.
        """
        if versioned is None:
            versioned = self.version is not None
        capsule = self.__dlpack__(max_version=abi.MAX_VERSION if versioned else None)
        self._held = None
        return capsule

    def __reduce__(self) -> Any:
        raise TypeError("a DLPackTensor holds an address, so it cannot be pickled or copied")

    def __repr__(self) -> str:
        if self._held is None:
            return "DLPackTensor(given away)"
        return f"DLPackTensor({self.dtype}, shape={self.shape}, device={tuple(self.device)})"


def host_cells(producer: object) -> tuple[DType, tuple[int, ...], npt.NDArray[Any], bool]:
    """Return a producer's stored dtype, its shape, its grid on the host, and if that is a copy."""
    held = DLPackTensor(producer)._tensor
    is_copy = False
    if not held.device.is_host:
        held = _consume(_export(producer, dl_device=abi.CPU))
        is_copy = bool(held.flags & abi.IS_COPIED)  # Unified memory may be shared instead.
    dtype = abi.stored_dtype(held.dtype, padded=bool(held.flags & abi.IS_SUBBYTE_TYPE_PADDED))
    lanes, shape = held.dtype.lanes, held.shape
    if lanes > 1:  # Packed lanes lengthen the last axis, as PyTorch's 4-bit pairs do.
        packed = dtype.kind == "packed" and shape
        shape = (*shape[:-1], shape[-1] * lanes) if packed else (*shape, lanes)
    dtype.checked_size_bytes(shape, "the DLPack tensor")
    try:
        elements = _elements(held)
    except BufferError as error:
        raise InvalidInput(f"{error}; make it a contiguous tensor on the CPU") from None
    cell = dtype.numpy if dtype.kind == "plain" else np.uint8
    return dtype, shape, elements[..., None].view(cell).reshape(dtype.grid(shape)), is_copy


def torch_bytes(value: Any) -> npt.NDArray[np.uint8] | None:
    """Return a flat view of a PyTorch tensor that lies in host memory just as it is stored.

    Anything else gives None. This takes a fraction of the time of a DLPack export.
    """
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    try:
        if not value.is_cpu or not value.is_contiguous() or value.is_conj() or value.is_neg():
            return None
        storage, size_bytes = value.untyped_storage(), value.nbytes
        end = value.storage_offset() * value.element_size() + size_bytes
        if not size_bytes or end > storage.nbytes() or not (address := value.data_ptr()):
            return None
    except RuntimeError:  # It has no memory of its own.
        return None
    return np.asarray(_Memory(storage, address, (size_bytes,)))


def detached(producer: Any) -> Any:
    """PyTorch will not export a gradient or a lazy conjugate, and drops a lazy negation."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(producer, torch.Tensor):
        return producer
    return producer.detach().resolve_conj().resolve_neg()


def _export(producer: Any, **request: object) -> object:
    if not hasattr(producer, "__dlpack__"):
        raise InvalidInput(
            f"a value of type {type(producer).__name__} is neither a DLPack producer nor a capsule"
        )
    try:
        try:
            # The stream is named, since PyTorch's default is not to synchronise.
            return producer.__dlpack__(stream=None, max_version=abi.MAX_VERSION, **request)
        except TypeError:
            if request:
                raise
            return producer.__dlpack__()  # It predates `max_version`.
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        action = "copy its tensor to the CPU" if request else "export its tensor"
        raise InvalidInput(f"the {type(producer).__name__} cannot {action}: {error}") from error


def _consume(capsule: object) -> _OwnedTensor:
    managed = abi.managed_tensor(capsule)
    abi.rename_capsule(capsule, abi.USED[abi.capsule_name(capsule)])
    release = _DeleterCall(managed)
    try:
        return _describe(managed, release)
    except InvalidInput as error:
        refusal = error.with_traceback(None)  # Its frames would keep the tensor alive.
    del release
    raise refusal


def _describe(
    managed: abi.DLManagedTensor | abi.DLManagedTensorVersioned, owner: object
) -> _OwnedTensor:
    version, flags = None, 0
    if isinstance(managed, abi.DLManagedTensorVersioned):
        version = abi.Version(managed.major, managed.minor)
        if version.major != abi.MAX_VERSION[0]:
            raise InvalidInput(
                f"DLPack {version.major}.{version.minor} is not supported; only 1.x can be read"
            )
        flags = managed.flags
    tensor = managed.tensor
    TENSOR_RANK.check(tensor.ndim, "the DLPack tensor")
    if tensor.ndim < 0 or (tensor.ndim and not tensor.shape):
        raise InvalidInput(f"the DLPack tensor has {tensor.ndim} axes and no shape for them")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if min(shape, default=0) < 0 or (math.prod(shape) and not tensor.data):
        raise InvalidInput(f"the DLPack tensor of shape {shape} has a negative extent or no data")
    if not tensor.bits or not tensor.lanes:
        raise InvalidInput("the DLPack tensor's elements have no bits")
    return _OwnedTensor(
        owner,
        version,
        flags,
        tensor.data or 0,
        tensor.byte_offset,
        abi.Device(tensor.device_type, tensor.device_id),
        abi.DataType(tensor.code, tensor.bits, tensor.lanes),
        shape,
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else _c_strides(shape),
    )


def _hold_array(array: npt.NDArray[Any]) -> _OwnedTensor:
    dtype = dtype_of(array.dtype)
    data_type = abi.data_type_of(dtype)
    flags = abi.IS_SUBBYTE_TYPE_PADDED if data_type.bits < 8 else 0
    if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        array = array.astype(dtype.numpy, order="C")
        flags |= abi.IS_COPIED
    if not array.flags.writeable:
        flags |= abi.READ_ONLY
    strides = tuple(stride // array.itemsize for stride in array.strides)
    address = array.ctypes.data
    return _OwnedTensor(
        array, _NUMPY_VERSION, flags, address, 0, abi.CPU, data_type, array.shape, strides
    )


def _c_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _elements(held: _OwnedTensor) -> npt.NDArray[Any]:
    """View the elements as opaque items, or as flat bytes if they are fractions of a byte."""
    if not held.device.is_host:
        raise BufferError(f"the tensor is on device {tuple(held.device)}, not in host memory")
    padded = held.flags & abi.IS_SUBBYTE_TYPE_PADDED
    bits = held.dtype.lanes * (max(held.dtype.bits, 8) if padded else held.dtype.bits)
    count, address = math.prod(held.shape), held.data_ptr + held.byte_offset
    if count == 0:  # Its address may be null.
        return np.empty(held.shape, f"V{-(-bits // 8)}")
    if bits % 8 == 0:
        strides = tuple(stride * bits // 8 for stride in held.strides)
        return np.asarray(_Memory(held.owner, address, held.shape, strides, bits // 8))
    axes = zip(held.shape, held.strides, _c_strides(held.shape), strict=True)
    if any(extent > 1 and stride != compact for extent, stride, compact in axes):
        raise BufferError(f"the tensor of packed {held.dtype} values is not in C order")
    return np.asarray(_Memory(held.owner, address, (-(-count * bits // 8),)))


def _copied(held: _OwnedTensor) -> _OwnedTensor:
    data = aligned_copy(_elements(held))
    return replace(
        held,
        owner=data,
        flags=held.flags & ~abi.READ_ONLY | abi.IS_COPIED,
        data_ptr=data.ctypes.data,
        byte_offset=0,
        strides=_c_strides(held.shape),
    )


def _capsule(held: _OwnedTensor, versioned: bool) -> object:
    ndim = len(held.shape)
    shape, strides = (ctypes.c_int64 * ndim)(*held.shape), (ctypes.c_int64 * ndim)(*held.strides)
    anchor = ctypes.c_uint8()
    keeper = np.asarray(_Memory((held.owner, shape, strides, anchor), ctypes.addressof(anchor)))
    capsule = keeper.__dlpack__(max_version=(1, 0) if versioned else None)
    managed = abi.managed_tensor(capsule)
    if isinstance(managed, abi.DLManagedTensorVersioned):
        managed.minor = max(held.version or _NUMPY_VERSION, _NUMPY_VERSION).minor
        managed.flags = held.flags
    managed.tensor = abi.DLTensor(
        held.data_ptr, *held.device, ndim, *held.dtype, shape, strides, held.byte_offset
    )
    return capsule
