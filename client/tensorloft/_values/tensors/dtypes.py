"""The one table of element types, and the size of a tensor of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Final, Literal

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import TENSOR_BYTES, TENSOR_RANK


@dataclass(frozen=True)
class DType:
    """How values are stored: `block_values` of them in every `block_bytes`.

    A "plain" type has one value to a block, sub-byte types padded to a byte among them. A "packed"
    type holds sub-byte values with no gaps, low bits first. A "quantised" type is one of GGUF's.
    """

    name: str
    kind: Literal["plain", "packed", "quantised"]
    block_values: int
    block_bytes: int
    numpy_name: str
    gguf_id: int | None = None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """What it loads as: a packed type padded to bytes, and raw bytes for a quantised one."""
        if self.numpy_name not in _ML_BYTES and self.numpy_name not in _SUB_BYTE_BITS:
            return np.dtype(self.numpy_name)
        import ml_dtypes  # Which can take a second, so only those who use its types wait.

        numpy: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.numpy_name))
        return numpy

    @property
    def cell_bytes(self) -> int:
        """The size of one cell of `grid`."""
        return self.block_bytes if self.kind == "plain" else 1

    @property
    def bits(self) -> int:
        """The width of one value of a plain or packed type, padding included."""
        return self.block_bytes * 8 // self.block_values

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the stored bytes, in cells, which pieces and slices refer to."""
        if self.kind == "plain":
            return tuple(shape)
        if shape and shape[-1] % self.block_values == 0:
            return (*shape[:-1], shape[-1] // self.block_values * self.block_bytes)
        if self.kind == "packed":  # Its rows do not end on a byte, so it is one run.
            return (-(-math.prod(shape) * self.block_bytes // self.block_values),)
        raise InvalidInput(
            f"a {self.name} tensor needs rows of whole {self.block_values}-value blocks, but its "
            f"shape is {tuple(shape)}"
        )

    def size_bytes(self, shape: Sequence[int]) -> int:
        return math.prod(self.grid(shape)) * self.cell_bytes

    def checked_size_bytes(self, shape: Sequence[int], subject: str) -> int:
        """Return `size_bytes` of an untrusted shape, or raise `InvalidInput` naming `subject`."""
        TENSOR_RANK.check(len(shape), subject)
        if any(extent < 0 for extent in shape):
            raise InvalidInput(f"{subject} has a negative extent in its shape {tuple(shape)}")
        # An empty tensor counts as if its zeros were ones: NumPy overflows on such shapes too.
        self.grid(shape)
        filled = math.prod(extent or 1 for extent in shape)
        TENSOR_BYTES.check(filled * self.block_bytes // self.block_values, subject)
        return self.size_bytes(shape)


_NUMPY_NAMES: Final = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_FLOAT8_KINDS: Final = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e5m3fnu e8m0fnu"
_ML_BYTES: Final = {
    "bfloat16": 2,
    **{f"float8_{kind}": 1 for kind in _FLOAT8_KINDS.split()},
    "complex32": 4,
    "bcomplex32": 4,
}
_SUB_BYTE_BITS: Final = {
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float4_e2m1fn": 4,
    "int4": 4,
    "uint4": 4,
    "int2": 2,
    "uint2": 2,
    "int1": 1,
    "uint1": 1,
}
_PLAIN_GGUF_IDS: Final = {
    "float32": 0,
    "float16": 1,
    "int8": 24,
    "int16": 25,
    "int32": 26,
    "int64": 27,
    "float64": 28,
    "bfloat16": 30,
    "float8_e4m3fn": 43,
}
# Name: GGUF id, values in a block, bytes in a block.
_QUANTISED: Final = {
    "Q4_0": (2, 32, 18),
    "Q4_1": (3, 32, 20),
    "Q5_0": (6, 32, 22),
    "Q5_1": (7, 32, 24),
    "Q8_0": (8, 32, 34),
    "Q8_1": (9, 32, 36),
    "Q2_K": (10, 256, 84),
    "Q3_K": (11, 256, 110),
    "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176),
    "Q6_K": (14, 256, 210),
    "Q8_K": (15, 256, 292),
    "IQ2_XXS": (16, 256, 66),
    "IQ2_XS": (17, 256, 74),
    "IQ3_XXS": (18, 256, 98),
    "IQ1_S": (19, 256, 50),
    "IQ4_NL": (20, 32, 18),
    "IQ3_S": (21, 256, 110),
    "IQ2_S": (22, 256, 82),
    "IQ4_XS": (23, 256, 136),
    "IQ1_M": (29, 256, 56),
    "TQ1_0": (34, 256, 54),
    "TQ2_0": (35, 256, 66),
    "MXFP4": (39, 32, 17),
    "NVFP4": (40, 64, 36),
    "Q1_0": (41, 128, 18),
    "Q2_0": (42, 64, 18),
}


def _table() -> dict[str, DType]:
    rows = []
    sizes = {name: np.dtype(name).itemsize for name in _NUMPY_NAMES}
    for name, size in (sizes | _ML_BYTES | dict.fromkeys(_SUB_BYTE_BITS, 1)).items():
        rows.append(DType(name, "plain", 1, size, name, _PLAIN_GGUF_IDS.get(name)))
        if bits := _SUB_BYTE_BITS.get(name):
            block_bits = math.lcm(bits, 8)
            rows.append(
                DType(f"{name}_packed", "packed", block_bits // bits, block_bits // 8, name)
            )
    # These names mean x86's extended precision. Other machines can only carry the bytes.
    extended = np.finfo(np.longdouble).nmant == 63 and np.dtype(np.longdouble).itemsize == 16
    for name, size in ("float128", 16), ("complex256", 32):
        rows.append(DType(name, "plain", 1, size, name if extended else f"V{size}"))
    for name, (gguf_id, values, size) in _QUANTISED.items():
        rows.append(DType(name, "quantised", values, size, "uint8", gguf_id))
    return {row.name: row for row in rows}


DTYPES: Final[Mapping[str, DType]] = _table()
BY_GGUF_ID: Final[Mapping[int, DType]] = {
    row.gguf_id: row for row in DTYPES.values() if row.gguf_id is not None
}


@cache
def dtype_of(numpy: np.dtype[Any]) -> DType:
    """Return the plain type that holds a NumPy dtype of either byte order."""
    row = DTYPES.get(numpy.name)
    if row is None or numpy not in (row.numpy, row.numpy.newbyteorder()):
        raise InvalidInput(
            f"an array of dtype {str(numpy)[:80]} cannot be stored; convert it to a numeric dtype "
            "or to a list"
        )
    return row


def dtype_named(name: str) -> DType:
    try:
        return DTYPES[name]
    except KeyError:
        raise InvalidInput(
            f"unknown dtype {name[:80]!r}; use a NumPy, ml_dtypes or GGUF name such as 'float32'"
        ) from None
