"""The table of a stored tree's tensors: their names, sizes and types, and the order of use."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorloft._values import read_order
from tensorloft._values.structure.outline import Outline
from tensorloft._values.tensors.dtypes import dtype_named


@dataclass(frozen=True, slots=True)
class TensorRow:
    """One tensor of a `TensorTable`. It unpacks as `(name, dims, type_id)`."""

    name: str
    dims: tuple[int, ...]
    """The dimensions, innermost first, as GGUF lists them."""
    dtype: str

    @property
    def type_id(self) -> int | None:
        """GGUF's type number for `dtype`, or None if GGUF has no such type."""
        return dtype_named(self.dtype).gguf_id

    @property
    def shape(self) -> tuple[int, ...]:
        """The dimensions, outermost first, as NumPy lists them."""
        return self.dims[::-1]

    @property
    def size_bytes(self) -> int:
        """The size of the tensor's data."""
        return dtype_named(self.dtype).size_bytes(self.shape)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.name, self.dims, self.type_id))


@dataclass(frozen=True)
class Table:
    """The rows of a model's tensors, and the order in which it reads them."""

    blocks: int
    """How many blocks one inference step runs. Drafting blocks come after these and are not
    counted.
    """
    tensors: tuple[TensorRow, ...]
    """The rows, in table order: the order of the pushed file, or else of the tree's leaves."""

    def read_order(self) -> list[int]:
        """Return the indices of `tensors`, in the order that an inference step first needs them.

        The order is the embeddings, then each block's tensors as `BLOCK_READS` lists them, then the
        output norm and the head. Tensors that the step does not read come last, in table order.
        """
        return read_order.read_order([row.name for row in self.tensors], self.blocks)


def table_leaves(outline: Outline) -> list[int]:
    """Return the leaf number of each row of `table_of(outline)`."""
    manifest = outline.manifest
    tensors = [number for number, leaf in enumerate(manifest.leaves) if leaf.HasField("tensor")]
    listed = list(manifest.origin.table_order)
    # Any client may have written the origin, and a wrong order must not hide a tensor.
    return listed if sorted(listed) == tensors else tensors


def table_of(outline: Outline) -> Table:
    """Return the table of a stored tree. Unlike a GGUF model's, it may hold any tensor."""
    manifest, names = outline.manifest, outline.flat_names()
    rows = []
    for number in table_leaves(outline):
        tensor = manifest.leaves[number].tensor
        rows.append(TensorRow(names[number], tuple(reversed(tensor.shape)), tensor.dtype))
    if manifest.origin.HasField("step_blocks"):
        return Table(manifest.origin.step_blocks, tuple(rows))
    return Table(read_order.count_blocks([row.name for row in rows]), tuple(rows))
