"""A target's array cut as its stored tensor is, so that each region comes from one piece."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft._values.inplace.arrays import TargetArray
from tensorloft._values.manifests.pieces import box_of, whole
from tensorloft._values.manifests.sources import Box, LeafSelection
from tensorloft._values.structure.paths import Path, with_path
from tensorloft._values.tensors.dtypes import DType, dtype_named
from tensorloft._values.tensors.frameworks import conversion, values_shape
from tensorloft._values.tensors.memory import Bytes
from tensorloft._values.tensors.shards import grid_box
from tensorloft.proto.v1.manifest_pb2 import Tensor


@dataclass(frozen=True, eq=False)
class Region:
    """Part of one of the target's arrays, and the stored bytes that belong there."""

    path: Path
    selection: LeafSelection
    dtype: DType
    shape: tuple[int, ...]
    """In stored values."""
    digests: bytes
    """Of the pieces that its bytes come from."""
    is_piece: bool
    """Its bytes are exactly those of one piece, so a patch of that applies to them."""
    target: TargetArray
    memory: Bytes | None
    """The target's own bytes, where they are the stored ones with no conversion."""

    @property
    def place(self) -> object:
        """Equal for regions of two versions whose bytes mean the same."""
        return self.path, self.selection.box, self.dtype.name, self.shape

    def values(self, data: Bytes) -> Any:
        """Return its stored bytes as what can be written to `target`."""
        stored = conversion(self.dtype, self.shape, self.target.framework).convert(data)
        try:
            return self.target.converted(stored)
        except InvalidInput as error:
            raise with_path(error, self.path) from None


def regions_of(
    target: TargetArray, stored: Tensor, leaf_number: int, path: Path, cast: bool
) -> Iterator[Region]:
    """Yield the regions that make up `target`, or raise `InvalidInput` if it does not match."""
    dtype, shape = dtype_named(stored.dtype), tuple(stored.shape)
    grid = dtype.grid(shape)
    try:
        extent, box = _extent_and_box(target, dtype, shape)
        is_cast = _check_match(target, dtype, extent, cast)
    except InvalidInput as error:
        raise with_path(error, path) from None
    near = [(piece.digest, box_of(piece, grid)) for piece in stored.pieces]
    near = [(digest, each) for digest, each in near if _intersection(each, box)]

    def region(part: Box, size: tuple[int, ...], view: TargetArray, sources: Any) -> Region:
        is_as_stored = not is_cast and view.array.nbytes == dtype.size_bytes(size)
        return Region(
            path,
            LeafSelection(leaf_number, None if part == whole(grid) else part),
            dtype,
            size,
            b"".join(digest for digest, _ in sources),
            [each for _, each in sources] == [part],
            view,
            view.memory() if is_as_stored and dtype.kind != "packed" else None,
        )

    if len(near) == 1 or (near and dtype.kind != "plain"):
        yield region(box, extent, target, near)
        return
    for digest, piece in near:
        part = _intersection(piece, box)
        assert part
        corner = map(int.__sub__, part.start, box.start)
        view = target.view([slice(at, at + n) for at, n in zip(corner, part.shape, strict=True)])
        yield region(part, part.shape, view, [(digest, piece)])


def _extent_and_box(
    target: TargetArray, dtype: DType, shape: tuple[int, ...]
) -> tuple[tuple[int, ...], Box]:
    if target.shard is None:
        return shape, whole(dtype.grid(shape))
    if tuple(target.shard.shape) != shape:
        raise InvalidInput(
            f"the version has shape {shape} where the target has a shard of a tensor of shape "
            f"{tuple(target.shard.shape)}; correct the target"
        )
    extent = values_shape(target.array)
    return extent, Box(*grid_box(dtype, target.shard.start, extent, shape))


def _check_match(target: TargetArray, dtype: DType, extent: tuple[int, ...], cast: bool) -> bool:
    """Return whether the values must be cast."""
    stored, name = conversion(dtype, extent, target.framework), target.dtype_name
    if stored.shape != tuple(target.array.shape):
        raise InvalidInput(
            f"the version has shape {stored.shape} where the target has "
            f"{tuple(target.array.shape)}; nothing is reshaped, so correct the target"
        )
    if stored.dtype_name == name:
        return False
    difference = f"the version has {dtype.name} where the target has {name}"
    if dtype.kind == "quantised" or ("complex" in stored.dtype_name and "complex" not in name):
        raise InvalidInput(
            f"{difference}, and a cast cannot preserve those values; correct the target"
        )
    if not cast:
        raise InvalidInput(f"{difference}; correct the target, or pass cast=True")
    return True


def _intersection(one: Box, other: Box) -> Box | None:
    spans = [(max(a, b), min(a + m, b + n)) for a, m, b, n in zip(*one, *other, strict=True)]
    if any(start >= end for start, end in spans):
        return None
    return Box(tuple(start for start, _ in spans), tuple(end - start for start, end in spans))
