"""Encoding a safetensors file: a length, a JSON header, and the tensors' bytes with no gaps."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import HEADER_BYTES
from tensorloft._values.table import TensorRow
from tensorloft._values.tensors.dtypes import DTYPES, DType
from tensorloft._values.weights.export import Export
from tensorloft._values.weights.json_text import json_object
from tensorloft._values.weights.layouts import FileLayout, Shards, shard_name

DTYPE_NAMES: Final = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn_packed",
    "F6_E3M2": "float6_e3m2fn_packed",
    "F4": "float4_e2m1fn_packed",
}
_CODES: Final = {name: code for code, name in DTYPE_NAMES.items()}
METADATA: Final = "__metadata__"
LENGTH_BYTES: Final = 8
INDEX: Final = ".index.json"


def supports_dtype(dtype: DType) -> bool:
    return dtype.name in _CODES


def _metadata(export: Export) -> dict[str, str] | None:
    pairs = export.file_metadata()
    if export.is_from_torch:  # transformers and huggingface_hub refuse a file without this.
        pairs = {"format": "pt", **pairs}
    if not pairs and not export.origin.safetensors_metadata_json:
        return None
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in pairs.items()}


def lay_out_safetensors(export: Export, shards: Shards, name: str) -> dict[str, FileLayout]:
    """Return the file `name`, or shards and then their index if `name` is an index's."""
    if not name.lower().endswith(INDEX):
        return {name: _lay_out_file(export, shards[0])}
    stem, _, suffix = name[: -len(INDEX)].rpartition(".")
    named = {
        shard_name(stem, number, len(shards), f".{suffix}"): rows
        for number, rows in enumerate(shards, 1)
    }
    files = {shard: _lay_out_file(export, rows) for shard, rows in named.items()}
    return files | {name: FileLayout(_encode_index(named, export.origin.index_metadata_json))}


def encode_safetensors(
    export: Export, rows: Sequence[TensorRow]
) -> tuple[int, Iterator[bytes | memoryview]]:
    """Return a file's size and its chunks. What it cannot hold is refused before any is read."""
    file = _lay_out_file(export, rows)
    data = export.data([row for _, row in file.tensors])
    return file.size_bytes, chain([file.head], (chunk for _, chunks in data for chunk in chunks))


def _lay_out_file(export: Export, rows: Sequence[TensorRow]) -> FileLayout:
    for row in rows:
        if row.name == METADATA:
            raise InvalidInput(f"safetensors reserves the name {METADATA}; use .npz")
        if math.prod(row.dims) % DTYPES[row.dtype].block_values:
            raise InvalidInput(
                f"the tensor {row.name!r} does not end on a byte, as safetensors requires; pad it"
            )
    metadata = _metadata(export)
    # Widest first, so that each tensor is aligned and readers can map it.
    laid_out = sorted(rows, key=lambda row: -DTYPES[row.dtype].cell_bytes)
    offsets, end = {}, 0
    for row in laid_out:
        offsets[row.name] = (end, end := end + row.size_bytes)
    header: dict[str, Any] = {} if metadata is None else {METADATA: metadata}
    for row in rows:
        entry = {"dtype": _CODES[row.dtype], "shape": row.shape, "data_offsets": offsets[row.name]}
        header[row.name] = entry
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    text += b" " * (-len(text) % 8)
    HEADER_BYTES.check(len(text), f"the safetensors header of {export.ref}")
    head = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return FileLayout(head, export.numbered(laid_out))


def _encode_index(shards: Mapping[str, Sequence[TensorRow]], metadata_json: str) -> bytes:
    metadata: dict[str, Any] = json_object(metadata_json or "{}", "the stored index's metadata")
    metadata["total_size"] = sum(row.size_bytes for rows in shards.values() for row in rows)
    weight_map = {row.name: shard for shard, rows in shards.items() for row in rows}
    index = {"metadata": metadata, "weight_map": weight_map}
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
