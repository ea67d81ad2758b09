"""A stored tensor that is read only when, and as far as, it is indexed."""

import math
import operator
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorloft._core.errors import InvalidInput
from tensorloft._transport.connection import Connection
from tensorloft._transport.download import Download
from tensorloft._transport.lanes.choice import LaneChoice
from tensorloft._transport.slices import describe_tensor, read_slice
from tensorloft._values.manifests.sources import LeafSelection
from tensorloft._values.structure.paths import Path, format_path
from tensorloft._values.tensors.dlpack import DLPackTensor
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.tensors.frameworks import to_framework
from tensorloft._values.versions import Version, decode_version, ref_text
from tensorloft.proto.v1.trees_pb2 import Slice

_Step = int | range | None
"""What an index does to one axis: picks a position, keeps some, or adds a new axis."""


class InvalidIndex(InvalidInput, IndexError):
    """Also an `IndexError`, as NumPy's would be."""


class LazyTensor:
    """A stored tensor that is downloaded only when it is indexed. Get it from `Loft.tensor`.

    NumPy's basic indexing (integers, slices, `...` and `None`) returns a NumPy array, and downloads
    only the selected values. A quantised tensor gives its raw blocks, or float32 values if you
    passed `dequantize=True`.
    """

    version: Version
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(
        self, connection: Connection, lanes: LaneChoice, ref: str, path: Path, dequantize: bool
    ) -> None:
        header = describe_tensor(connection, ref, path)
        self._connection = connection
        self._lanes = lanes
        self._stored = dtype_named(header.leaf.tensor.dtype)
        self._dequantize = dequantize and self._stored.kind == "quantised"
        self.version = decode_version(header.version)
        self.path = path
        self.shape = tuple(header.leaf.tensor.shape)
        if self._stored.kind == "quantised" and not dequantize:
            self.shape, self._stored = self._stored.grid(self.shape), dtype_named("uint8")
        self.dtype = np.dtype("float32") if self._dequantize else self._stored.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __getitem__(self, index: Any) -> npt.NDArray[Any]:
        steps = _steps(index, self.shape)
        axes = [range(s, s + 1) if isinstance(s, int) else s for s in steps if s is not None]
        values = self._read([axis if axis.step > 0 else axis[::-1] for axis in axes])
        if any(axis.step < 0 for axis in axes):
            values = np.flip(values, tuple(n for n, a in enumerate(axes) if a.step < 0)).copy()
        kept = (step for step in steps if not isinstance(step, int))
        return values.reshape([1 if step is None else len(step) for step in kept])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.asarray(self[...], dtype)

    def __dlpack__(self, **request: Any) -> Any:
        return DLPackTensor(self[...]).__dlpack__(**request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __repr__(self) -> str:
        place = f"{self.version.ref} {format_path(self.path)}"
        return f"<LazyTensor {place} {self.dtype.name}{list(self.shape)}>"

    def _read(self, axes: list[range]) -> npt.NDArray[Any]:
        shape, stored = tuple(map(len, axes)), self._stored
        if not all(shape):
            return np.empty(shape, self.dtype)
        if shape == self.shape:
            download = Download(self._connection, self._lanes, ref_text(self.version), self.path)
            return self._values(download.fetch([LeafSelection(0)])[0], shape)
        if stored.kind == "plain":
            return self._values(self._cells(axes), shape)
        if self.shape[-1] % stored.block_values:  # Its rows do not begin on bytes.
            return self[...][tuple(map(_as_slice, axes))].copy()
        *outer, last = axes
        first, end = last[0] // stored.block_values, last[-1] // stored.block_values + 1
        data = self._cells([*outer, range(first * stored.block_bytes, end * stored.block_bytes)])
        blocks = self._values(data, (*shape[:-1], (end - first) * stored.block_values))
        return blocks[..., last[0] % stored.block_values :: last.step][..., : len(last)].copy()

    def _cells(self, axes: list[range]) -> npt.NDArray[np.uint8]:
        slices = [Slice(start=s.start, stop=s.stop, step=s.step) for s in map(_as_slice, axes)]
        size_bytes = math.prod(map(len, axes)) * self._stored.cell_bytes
        return read_slice(self._connection, ref_text(self.version), self.path, slices, size_bytes)

    def _values(self, data: npt.NDArray[np.uint8], shape: tuple[int, ...]) -> npt.NDArray[Any]:
        values: npt.NDArray[Any] = to_framework(
            data, self._stored, shape, "numpy", self._dequantize
        )
        return values


def _as_slice(axis: range) -> slice:
    return slice(axis[0], axis[-1] + 1, axis.step if len(axis) > 1 else 1)


def _steps(index: Any, shape: tuple[int, ...]) -> list[_Step]:
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [n for n, part in enumerate(parts) if part is Ellipsis]
    used = sum(part is not None for part in parts) - len(ellipses)
    if len(ellipses) > 1:
        raise InvalidIndex("an index can have only one `...`")
    if used > len(shape):
        raise InvalidIndex(f"{used} indices are too many for a tensor of shape {shape}")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - used)
    extents = enumerate(shape)
    return [None if part is None else _step(part, *next(extents)) for part in parts]


def _step(part: Any, axis: int, extent: int) -> _Step:
    try:
        if isinstance(part, slice):
            kept = range(extent)[part]
            return kept if len(kept) > 1 else range(kept.start, kept.start + len(kept))
        if not isinstance(part, bool):
            return range(extent)[operator.index(part)]
    except IndexError:
        raise InvalidIndex(f"index {part} is outside axis {axis}, of size {extent}") from None
    except (TypeError, ValueError):
        pass
    raise InvalidIndex(
        f"{part!r:.80} cannot index a stored tensor; use integers, slices with a step other than "
        "0, `...` and None, then index the array that you get"
    )
