"""GGUF models, whole or split. Every type is stored as the file has it."""

import json
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import HEADER_BYTES
from tensorloft._formats.contents import FileTensor, flat_tree
from tensorloft._formats.disk import FileRange, NumberedName, SourceFile
from tensorloft._formats.gguf_header import (
    ALIGNMENT_KEY,
    MAGIC,
    SPLIT_KEYS,
    VERSIONS,
    alignment_of,
    read_parts,
    round_up,
)
from tensorloft._formats.staging import Staging
from tensorloft._formats.table import step_blocks
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.table import TensorRow
from tensorloft._values.tensors.dtypes import BY_GGUF_ID, DType
from tensorloft._values.weights import gguf_metadata as types
from tensorloft._values.weights.export import Export, origin_metadata
from tensorloft._values.weights.gguf_metadata import GgufMetadata, encode_string
from tensorloft.proto.v1.manifest_pb2 import FileOrigin

_MAX_NAME_BYTES: Final = 63  # GGML_MAX_NAME, less the final NUL.
_MAX_AXES: Final = 4  # GGML_MAX_DIMS.
_SPLIT_TYPES: Final = (types.UINT16, types.UINT16, types.INT32)


def supports_dtype(dtype: DType) -> bool:
    return dtype.gguf_id is not None


def read_gguf(file: SourceFile) -> EncodedTree:
    """Return the model that `file` is, or is a split of."""
    parts = read_parts(file)
    first = parts[0].header
    metadata = first.metadata.without(SPLIT_KEYS) if len(parts) > 1 else first.metadata
    origin = FileOrigin(
        format="gguf",
        gguf_metadata=metadata.encode(),
        gguf_metadata_count=len(metadata),
        gguf_version=first.version,
        part_tensor_counts=[len(part.header.tensors) for part in parts] if len(parts) > 1 else [],
    )
    with suppress(InvalidInput):  # An adapter or a vision tower has no block count.
        origin.step_blocks = min(step_blocks(metadata, str(file.path)), 2**32 - 1)
    tensors = {
        tensor.name: FileTensor(
            BY_GGUF_ID[tensor.type_id],
            tensor.dims[::-1],
            FileRange(part, header.data_offset + tensor.offset, tensor.size_bytes),
        )
        for part, header in parts
        for tensor in header.tensors
    }
    return flat_tree(tensors, origin)


def write_gguf(
    export: Export, parts: Sequence[Sequence[TensorRow]], staging: Staging, name: str
) -> None:
    """Write the file `name`, or splits that are named after it."""
    if export.origin.format != "gguf":  # A pushed file goes back as it came, whoever reads it.
        for row in export.rows:
            _check_ggml_reads(row, export.ref)
    metadata = _metadata(export)
    if len(parts) == 1:
        with staging.create(name) as file:
            _write_file(file, export, parts[0], metadata)
        return
    if len(parts) >= 1 << 16:
        raise InvalidInput(f"GGUF cannot number {len(parts):,} splits; make them larger")
    stem, _, suffix = name.rpartition(".")
    given = NumberedName.parse(name)
    numbered = NumberedName(given.stem if given else stem, 1, len(parts), f".{suffix}")
    metadata = metadata.without(SPLIT_KEYS)
    # Only the first split describes the model, but each must say how it is laid out.
    bare = metadata.without(set(metadata) - {ALIGNMENT_KEY})
    for number, rows in enumerate(parts):
        values = (number, len(parts), len(export.rows))
        place = zip(SPLIT_KEYS, _SPLIT_TYPES, values, strict=True)
        own = (bare if number else metadata).with_values(place)
        with staging.create(numbered.with_number(number + 1)) as file:
            _write_file(file, export, rows, own)


def _check_ggml_reads(row: TensorRow, ref: str) -> None:
    subject = f"the tensor {row.name[:200]!r} of {ref}"
    if (size_bytes := len(row.name.encode())) > _MAX_NAME_BYTES or "\0" in row.name:
        raise InvalidInput(
            f"{subject} has a name of {size_bytes} bytes, and ggml reads at most "
            f"{_MAX_NAME_BYTES}, with no NUL; shorten it, give the path of a part, or use "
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


def _write_file(
    file: IO[bytes], export: Export, rows: Sequence[TensorRow], metadata: GgufMetadata
) -> None:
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
    file.writelines(header)
    # Padding is skipped over, not written: an alignment may be gigabytes.
    file.seek(-file.tell() % alignment, os.SEEK_CUR)
    for row, chunks in export.data(rows):
        file.writelines(chunks)
        if padding := -row.size_bytes % alignment:
            file.seek(padding, os.SEEK_CUR)
    file.truncate()
