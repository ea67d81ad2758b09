"""A stored tree as the writers of files see it: named tensors, plain values and metadata."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

import numpy as np

from tensorloft._core.errors import CorruptData, InvalidInput
from tensorloft._values.structure.annotations import TORCH_OBJECT
from tensorloft._values.structure.literals import decode_literal
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.torch_objects import SIZE
from tensorloft._values.structure.typed_values import TypedValue, restore
from tensorloft._values.table import TensorRow, table_leaves, table_of
from tensorloft._values.tensors.dtypes import DType, dtype_named
from tensorloft._values.tensors.packing import to_floats
from tensorloft._values.weights.gguf_metadata import ARRAY, Cursor, GgufMetadata
from tensorloft._values.weights.json_text import json_object
from tensorloft.proto.v1.manifest_pb2 import FileOrigin

Fetch = Callable[[Sequence[int]], Iterator[memoryview]]
"""Given leaf numbers, yields those tensors' bytes in turn. No chunk spans two tensors."""

_UNNAMED_LEAF: Final = "arr_0"  # NumPy's name for an array that was given none.
_BLOCKS_PER_BATCH: Final = 4096


def origin_metadata(origin: FileOrigin, ref: str) -> Mapping[str, Any]:
    """Return the metadata that the pushed file had."""
    subject = f"the file metadata of {ref}"
    if origin.format == "gguf":
        cursor = Cursor.over(origin.gguf_metadata, subject)
        return GgufMetadata.read(cursor, origin.gguf_metadata_count)
    return json_object(origin.safetensors_metadata_json or "{}", subject)


def tensor_names(outline: Outline) -> dict[str, int]:
    """Return the leaf number of each tensor, by the name that it has in a file."""
    leaves = outline.manifest.leaves
    return {name: n for n, name in enumerate(_names(outline)) if leaves[n].HasField("tensor")}


def _names(outline: Outline) -> list[str]:
    return [_UNNAMED_LEAF] if outline.root in outline.leaf_nodes[:1] else outline.flat_names()


class Export:
    """A version to be written as files, checked as far as it can be before a byte is fetched."""

    def __init__(
        self,
        ref: str,
        outline: Outline,
        fetch: Fetch,
        *,
        metadata: Mapping[str, Any] | None = None,
        dequantize: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self.ref = ref
        self.origin = outline.manifest.origin
        self._fetch = fetch
        self._metadata = metadata or {}
        self._progress = progress
        names = _names(outline)
        self._stored = {
            names[number]: (number, replace(row, name=names[number]))
            for number, row in zip(table_leaves(outline), table_of(outline).tensors, strict=True)
        }
        stored = [row for _, row in self._stored.values()]
        self.rows = [_as_floats(row) for row in stored] if dequantize else stored
        """The tensors as they will be written, in table order."""
        self.dequantized = self.rows != stored
        self.values: dict[str, Any] = {}
        """The leaves that are no tensors."""
        for name, leaf in zip(names, outline.manifest.leaves, strict=True):
            if leaf.HasField("literal"):
                self.values[name] = _without_type(decode_literal(leaf.literal))
            elif not leaf.HasField("tensor"):
                raise InvalidInput(
                    f"{name!r} of {ref} is a host callback, which no weights file can hold; pass "
                    "the path of the part to export"
                )
        self.values |= self._torch_object_descriptions(outline)
        self.is_from_torch = self.origin.format == "torch" or _looks_like_torch(outline, names)
        self._done_bytes, self._total_bytes = 0, sum(row.size_bytes for row in stored)

    def _torch_object_descriptions(self, outline: Outline) -> dict[str, str]:
        """What the parts of a sparse or quantised tensor do not say, as JSON under its name."""
        descriptions = {}
        for node, annotation in outline.annotations.items():
            if annotation.kind != TORCH_OBJECT or annotation.type_name == SIZE:
                continue
            name = ".".join(map(str, outline.path_of(node))) or _UNNAMED_LEAF
            if name in self._stored or name in self.values:
                raise InvalidInput(f"two parts of {self.ref} would both be named {name[:200]!r}")
            state = {"type": annotation.type_name, **annotation.attributes}
            try:
                descriptions[name] = json.dumps(state)
            except (TypeError, ValueError):
                raise InvalidInput(f"{name[:200]!r} of {self.ref} is malformed") from None
        return descriptions

    def file_metadata(self) -> dict[str, Any]:
        """What belongs in the metadata of a file, as values that JSON can write."""
        pushed = origin_metadata(self.origin, self.ref)
        if isinstance(pushed, GgufMetadata):
            pairs = {key: pushed[key] for key in pushed if pushed.type_of(key) != ARRAY}
        elif self.origin.format == "safetensors":
            pairs = dict(pushed)
        else:
            pairs = dict(self._metadata)
        for name, value in self.values.items():
            try:
                json.dumps(value)
            except (TypeError, ValueError):
                raise InvalidInput(
                    f"the {type(value).__name__} at {name!r} of {self.ref} cannot be written in a "
                    "file's metadata; pass the path of the part to export"
                ) from None
        return pairs | self.values

    def numbered(self, rows: Sequence[TensorRow]) -> list[tuple[int, TensorRow]]:
        """Return each of `rows` after its leaf number."""
        return [(self._stored[row.name][0], row) for row in rows]

    def data(self, rows: Sequence[TensorRow]) -> Iterator[tuple[TensorRow, Iterator[memoryview]]]:
        """Yield each of `rows` with its bytes, which must be used up before the next."""
        stream = self._fetch([self._stored[row.name][0] for row in rows])
        for row in rows:
            stored = self._stored[row.name][1]
            chunks = self._take(stream, stored)
            yield row, chunks if row == stored else _floats(chunks, dtype_named(stored.dtype))
        if any(stream):  # Running it to its end also lets it finish its checks.
            raise CorruptData(f"more bytes arrived than the tensors of {self.ref} hold")

    def _take(self, stream: Iterator[memoryview], row: TensorRow) -> Iterator[memoryview]:
        left = row.size_bytes
        while left:
            chunk = next(stream, None)
            if chunk is None or chunk.nbytes > left:
                raise CorruptData(f"the tensor {row.name!r} of {self.ref} came with a wrong size")
            left -= chunk.nbytes
            yield chunk
            self._done_bytes += chunk.nbytes
            if self._progress:
                self._progress(self._done_bytes, self._total_bytes)


def _without_type(value: Any) -> Any:
    """Files have no paths, dates or dtypes, so those are written as their text."""
    if not isinstance(value, TypedValue):
        return value
    return value.plain if isinstance(value.plain, str | bytes) else str(restore(value))


def _looks_like_torch(outline: Outline, names: Sequence[str]) -> bool:
    """Names decide for weights that passed through NumPy or a program on their way."""
    if any(leaf.tensor.torch_class for leaf in outline.manifest.leaves):
        return True
    is_saved = not outline.manifest.origin.format
    return is_saved and any(name.rpartition(".")[2] == "weight" for name in names)


def _as_floats(row: TensorRow) -> TensorRow:
    return replace(row, dtype="float32") if dtype_named(row.dtype).kind == "quantised" else row


def _floats(chunks: Iterator[memoryview], dtype: DType) -> Iterator[memoryview]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while blocks := min(len(pending) // dtype.block_bytes, _BLOCKS_PER_BATCH):
            raw = np.frombuffer(pending[: blocks * dtype.block_bytes], np.uint8)
            del pending[: raw.size]
            yield to_floats(raw, dtype, (blocks * dtype.block_values,)).view(np.uint8).data
