"""DLPack's C structures, its dtype codes, and the capsules that carry them."""

import ctypes
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from tensorloft._core.errors import InvalidInput
from tensorloft._values.tensors.dtypes import DTYPES, DType

READ_ONLY: Final = 1
IS_COPIED: Final = 2
IS_SUBBYTE_TYPE_PADDED: Final = 4

MAX_VERSION: Final = (1, 3)

# A capsule keeps a pointer to its name, so these must live as long as the process.
LEGACY: Final = b"dltensor"
VERSIONED: Final = b"dltensor_versioned"
USED: Final = {LEGACY: b"used_dltensor", VERSIONED: b"used_dltensor_versioned"}


class DLTensor(ctypes.Structure):
    """The C struct that describes a tensor's memory."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensor(ctypes.Structure):
    """The C struct in a legacy capsule: a tensor and its deleter."""

    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class DLManagedTensorVersioned(ctypes.Structure):
    """The C struct in a versioned capsule, which adds a version and flags."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


Deleter: Final = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    # Made afresh, as other libraries set their own argument types on `ctypes.pythonapi`'s.
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


capsule_name: Final = _python_function("PyCapsule_GetName", ctypes.c_char_p)
capsule_pointer: Final = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
rename_capsule: Final = _python_function("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule" and type(value).__module__ == "builtins"


def managed_tensor(capsule: object) -> DLManagedTensor | DLManagedTensorVersioned:
    """Return a view of the structure in an unused capsule, without taking it."""
    name = capsule_name(capsule) if is_capsule(capsule) else None
    if name in USED.values():
        raise InvalidInput("this DLPack capsule has been consumed; ask its producer for another")
    if name not in USED:
        raise InvalidInput(f"{capsule!r:.80} is not a DLPack capsule")
    layout = DLManagedTensorVersioned if name == VERSIONED else DLManagedTensor
    return layout.from_address(capsule_pointer(capsule, name))


class Version(NamedTuple):
    """A version of the DLPack ABI."""

    major: int
    minor: int


class Device(NamedTuple):
    """The device that a tensor's memory is on."""

    device_type: int
    """1 for the CPU, 2 for CUDA, and so on."""
    device_id: int

    @property
    def is_host(self) -> bool:
        """Whether it is the CPU, or CUDA's or ROCm's pinned memory."""
        return self.device_type in (1, 3, 11)


CPU: Final = Device(1, 0)


class DataType(NamedTuple):
    """An element type, as DLPack describes it."""

    code: int
    bits: int
    lanes: int

    @property
    def name(self) -> str:
        """Such as "bfloat16", or "float4_e2m1fn_x2" for two lanes."""
        name = _NAMES.get((self.code, self.bits), f"code{self.code}_bits{self.bits}")
        return name if self.lanes == 1 else f"{name}_x{self.lanes}"

    def __str__(self) -> str:
        return self.name


_FLOAT8_NAMES: Final = (
    *("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"),
)
_NAMES: Final[Mapping[tuple[int, int], str]] = {
    **{(0, bits): f"int{bits}" for bits in (1, 2, 4, 8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (1, 2, 4, 8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(5, bits): f"complex{bits}" for bits in (32, 64, 128)},
    (6, 8): "bool",
    **{(code, 8): f"float8_{name}" for code, name in enumerate(_FLOAT8_NAMES, start=7)},
    (15, 6): "float6_e2m3fn",
    (16, 6): "float6_e3m2fn",
    (17, 4): "float4_e2m1fn",
}
_DATA_TYPES: Final = {name: DataType(*key, lanes=1) for key, name in _NAMES.items()}


def data_type_of(dtype: DType) -> DataType:
    try:
        return _DATA_TYPES[dtype.name]
    except KeyError:
        raise InvalidInput(f"DLPack has no code for {dtype.name}; convert the array") from None


def stored_dtype(data_type: DataType, padded: bool) -> DType:
    """Return the type of one lane's values."""
    name = _NAMES.get((data_type.code, data_type.bits))
    if name is None:
        raise InvalidInput(
            f"unknown DLPack dtype (code {data_type.code}, {data_type.bits} bits); convert the "
            "tensor to a standard one"
        )
    return DTYPES[f"{name}_packed" if data_type.bits < 8 and not padded else name]
