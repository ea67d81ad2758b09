"""`TensorTable`, and building one from rows or from a GGUF header."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Self

from tensorloft._core.errors import InvalidInput
from tensorloft._formats.disk import PathName, SourceFile, as_local_path
from tensorloft._formats.gguf_header import GgufHeader, gguf_dtype, read_parts, stored_bytes
from tensorloft._values import read_order
from tensorloft._values.table import Table, TensorRow
from tensorloft._values.tensors.dtypes import BY_GGUF_ID

_BLOCK_KEYS: Final = ("general.architecture", ".block_count", ".nextn_predict_layers")
_TYPE_IDS: Final = {
    **{dtype.name.upper(): type_id for type_id, dtype in BY_GGUF_ID.items()},
    "F32": 0,
    "F16": 1,
    "I8": 24,
    "I16": 25,
    "I32": 26,
    "I64": 27,
    "F64": 28,
    "BF16": 30,
}


@dataclass(frozen=True, repr=False)
class TensorTable(Table):
    """Lists a model's tensors, without their data. Tables are equal if blocks and rows are."""

    BLOCK_READS: ClassVar[tuple[str, ...]] = read_order.BLOCK_READS

    @classmethod
    def from_rows(cls, blocks: int, rows: Iterable[Iterable[Any]]) -> Self:
        """Build a table from `(name, dims, type_id)` rows, with dims innermost first.

        `blocks` is the number of blocks (layers) that one inference step runs. Raises
        `InvalidInput` for an unknown type id, empty dims, a zero dim, a row that is not a whole
        number of its type's quantisation blocks, or a repeated name.
        """
        tensors: dict[str, TensorRow] = {}
        for row in map(_checked_row, rows):
            if tensors.setdefault(row.name, row) is not row:
                raise InvalidInput(f"the tensor {row.name!r} is listed twice; remove a duplicate")
        return cls(_count(blocks, "the number of blocks"), tuple(tensors.values()))

    @classmethod
    def of_gguf(cls, path: PathName) -> Self:
        """Read the table of a GGUF file. If the file is a split, all the splits are read.

        Only headers are read. Raises `InvalidInput` if the file at `path` is missing, damaged, too
        short for its tensors, or has no block count.
        """
        parts = read_parts(SourceFile.at(as_local_path(path)))
        rows = [tensor[:3] for part in parts for tensor in part.header.tensors]
        return cls.from_rows(step_blocks(parts[0].header.metadata, str(path)), rows)

    @classmethod
    def of_header(cls, header: Any) -> Self:
        """Build the table of a parsed GGUF header. No tensor data is needed.

        `header` is a `GgufHeader`, a `gguf.GGUFReader`, or a mapping with "metadata" and
        "tensors", each tensor a mapping with "name", "dims" and "type" or a row in that order.
        Raises `InvalidInput` for anything else, for a missing block count, and as `from_rows` does.
        """
        metadata, rows = _header_contents(header)
        return cls.from_rows(step_blocks(metadata, "the header"), rows)

    def __repr__(self) -> str:
        return f"<TensorTable of {len(self.tensors)} tensors, {self.blocks} blocks>"


def _count(value: Any, subject: str) -> int:
    try:
        if not isinstance(value, bool) and (count := operator.index(value)) >= 0:
            return count
    except TypeError:
        pass
    raise InvalidInput(f"{subject} must be a whole number from 0, not {value!r:.80}")


def _checked_row(row: Any) -> TensorRow:
    try:
        if isinstance(row, Mapping):
            name, dims, kind = row["name"], row["dims"], row.get("type", row.get("type_id"))
        else:
            name, dims, kind, *_ = row
        dims = list(dims)
    except (KeyError, TypeError, ValueError):
        raise InvalidInput(f"a row must be (name, dims, type id), not {row!r:.200}") from None
    if not isinstance(name, str):
        raise InvalidInput(f"a tensor's name must be a string, not {name!r:.80}")
    subject = f"the tensor {name!r}"
    extents = tuple(_count(dim, f"a dim of {subject}") for dim in dims)
    if not extents or 0 in extents:
        raise InvalidInput(f"{subject} has dims {list(extents)}; they may not be empty or zero")
    if isinstance(kind, str):
        kind = _TYPE_IDS.get(kind.upper(), kind)
    type_id = _count(kind, f"the type id of {subject}")
    stored_bytes(extents, type_id, subject)
    return TensorRow(name, extents, gguf_dtype(type_id, subject).name)


def _header_contents(header: Any) -> tuple[Mapping[str, Any], Iterable[Any]]:
    if isinstance(header, bytes | bytearray | memoryview):
        header = GgufHeader.parse(bytes(header))
    if hasattr(header, "fields") and hasattr(header, "tensors"):  # A `gguf.GGUFReader`.
        wanted = (key for key in header.fields if key.endswith(_BLOCK_KEYS))
        rows = [(each.name, each.shape, each.tensor_type) for each in header.tensors]
        return {key: header.fields[key].contents() for key in wanted}, rows
    if isinstance(header, Mapping):
        metadata, tensors = header.get("metadata"), header.get("tensors")
    else:
        metadata, tensors = getattr(header, "metadata", None), getattr(header, "tensors", None)
    if not isinstance(metadata, Mapping) or not isinstance(tensors, Sequence):
        raise InvalidInput(
            'a header is a GgufHeader, a gguf.GGUFReader or a mapping with "metadata" and '
            f'"tensors", not {header!r:.80}; for a file, use TensorTable.of_gguf'
        )
    return metadata, tensors


def step_blocks(metadata: Mapping[str, Any], subject: str) -> int:
    """Return the number of blocks less the drafting ones, from a GGUF model's metadata."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise InvalidInput(
            f"{subject} has no general.architecture, and so no block_count; pass the number of "
            "blocks to TensorTable.from_rows"
        )
    total, drafting = f"{architecture}.block_count", f"{architecture}.nextn_predict_layers"
    if total not in metadata:
        raise InvalidInput(
            f"{subject} has no block count, {total!r:.200}; pass the number of blocks to "
            "TensorTable.from_rows"
        )
    return max(0, _count(metadata[total], total) - _count(metadata.get(drafting, 0), drafting))
