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
    """Innermost first, as GGUF lists them."""
    dtype: str

    @property
    def type_id(self) -> int | None:
        """GGUF's number for `dtype`, if it has one."""
        return dtype_named(self.dtype).gguf_id

    @property
    def shape(self) -> tuple[int, ...]:
        """Outermost first, as NumPy lists them."""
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
    """How many blocks one step runs. Drafting blocks come after these and are not counted."""
    tensors: tuple[TensorRow, ...]
    """In table order: as the file listed them, or as the tree's leaves lie."""

    def read_order(self) -> list[int]:
        """Return each index of `tensors` once, in the order that a step first needs them.

        That is the embeddings, each of the step's blocks as `BLOCK_READS` lists it, the output
        norm and the head. What the step does not read follows, in table order.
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
