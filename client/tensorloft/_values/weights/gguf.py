"""Encoding a GGUF model, whole or split: a header, and the tensors' bytes with padding."""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any, Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import HEADER_BYTES
from tensorloft._values.table import TensorRow
from tensorloft._values.tensors.dtypes import DType
from tensorloft._values.weights import gguf_metadata as types
from tensorloft._values.weights.export import Export, origin_metadata
from tensorloft._values.weights.gguf_metadata import GgufMetadata, encode_string
from tensorloft._values.weights.layouts import FileLayout, Shards, round_up, shard_name

MAGIC: Final = b"GGUF"
VERSIONS: Final = (2, 3)
ALIGNMENT_KEY: Final = "general.alignment"
DEFAULT_ALIGNMENT: Final = 32
SPLIT_KEYS: Final = ("split.no", "split.count", "split.tensors.count")

_MAX_NAME_BYTES: Final = 63  # GGML_MAX_NAME, less the final NUL.
_MAX_AXES: Final = 4  # GGML_MAX_DIMS.
_SPLIT_TYPES: Final = (types.UINT16, types.UINT16, types.INT32)


def supports_dtype(dtype: DType) -> bool:
    return dtype.gguf_id is not None


def alignment_of(metadata: Mapping[str, Any], subject: str) -> int:
    alignment = metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment < 1 << 32 or alignment & (alignment - 1):
        raise InvalidInput(
            f"{subject} is damaged: {ALIGNMENT_KEY} is {alignment!r:.40}, which is not a 32-bit "
            "power of two"
        )
    return alignment


def lay_out_gguf(export: Export, parts: Shards, name: str) -> dict[str, FileLayout]:
    """Return the file `name`, or splits that are named after it."""
    if export.origin.format != "gguf":  # A pushed file goes back as it came, whoever reads it.
        for row in export.rows:
            _check_ggml_reads(row, export.ref)
    metadata = _metadata(export)
    if len(parts) == 1:
        return {name: _lay_out_file(export, parts[0], metadata)}
    if len(parts) >= 1 << 16:
        raise InvalidInput(f"GGUF cannot number {len(parts):,} splits; make them larger")
    stem, _, suffix = name.rpartition(".")
    metadata = metadata.without(SPLIT_KEYS)
    # Only the first split describes the model, but each must say how it is laid out.
    bare = metadata.without(set(metadata) - {ALIGNMENT_KEY})
    files = {}
    for number, rows in enumerate(parts):
        values = (number, len(parts), len(export.rows))
        place = zip(SPLIT_KEYS, _SPLIT_TYPES, values, strict=True)
        own = (bare if number else metadata).with_values(place)
        split = shard_name(stem, number + 1, len(parts), f".{suffix}")
        files[split] = _lay_out_file(export, rows, own)
    return files


def _check_ggml_reads(row: TensorRow, ref: str) -> None:
    subject = f"the tensor {row.name[:200]!r} of {ref}"
    if (size_bytes := len(row.name.encode())) > _MAX_NAME_BYTES or "\0" in row.name:
        raise InvalidInput(
            f"{subject} has a name of {size_bytes} bytes, and ggml reads at most "
            f"{_MAX_NAME_BYTES}, with no NUL; shorten it, pass the path of a part, or use "
            ".safetensors"
        )
    if len(row.dims) > _MAX_AXES:
        raise InvalidInput(
            f"{subject} has {len(row.dims)} axes, and ggml reads at most {_MAX_AXES}; reshape it, "
            "or use .safetensors"
        )


def _metadata(export: Export) -> GgufMetadata:
    metadata = origin_metadata(export.origin, export.ref)
    if isinstance(metadata, GgufMetadata):
        # It names the main type of the tensors, so it no longer holds.
        return metadata.without({"general.file_type"}) if export.dequantized else metadata
    # These would change how the file itself is read.
    reserved = {ALIGNMENT_KEY, *SPLIT_KEYS}
    pairs = export.file_metadata().items()
    return GgufMetadata().with_values((k, *_typed(v)) for k, v in pairs if k not in reserved)


def _typed(value: Any) -> tuple[int, Any]:
    match value:
        case str():
            return types.STRING, value
        case bool():
            return types.BOOL, value
        case int() if 0 <= value < 2**32:  # What llama.cpp expects of a count.
            return types.UINT32, value
        case int() if -(2**63) <= value < 2**63:
            return types.INT64, value
        case float():
            return types.FLOAT64, value
    return types.STRING, json.dumps(value)


def _lay_out_file(export: Export, rows: Sequence[TensorRow], metadata: GgufMetadata) -> FileLayout:
    alignment = alignment_of(metadata, f"the GGUF metadata of {export.ref}")
    version = export.origin.gguf_version if export.origin.gguf_version in VERSIONS else VERSIONS[-1]
    header = [MAGIC, struct.pack("<IQQ", version, len(rows), len(metadata)), metadata.encode()]
    offset = 0
    for row in rows:
        rank = len(row.dims)
        header.append(encode_string(row.name))
        header.append(struct.pack(f"<I{rank}QIQ", rank, *row.dims, row.type_id, offset))
        offset += round_up(row.size_bytes, alignment)
    HEADER_BYTES.check(sum(map(len, header)), f"the GGUF header of {export.ref}")
    return FileLayout(b"".join(header), export.numbered(rows), alignment)
