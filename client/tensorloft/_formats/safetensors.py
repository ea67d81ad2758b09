"""Reading a safetensors file, or the shards of a model."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import HEADER_BYTES, TREE_NODES
from tensorloft._formats.contents import FileTensor, flat_tree
from tensorloft._formats.disk import FileRange, SourceFile
from tensorloft._formats.shards import ShardIndex
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.tensors.dtypes import DTYPES, DType
from tensorloft._values.weights.json_text import json_object
from tensorloft._values.weights.safetensors import (
    DTYPE_NAMES,
    LENGTH_BYTES,
    METADATA,
)
from tensorloft.proto.v1.manifest_pb2 import FileOrigin


class _Contents(NamedTuple):
    """The tensors and the metadata of one file."""

    tensors: dict[str, FileTensor]
    metadata: dict[str, str] | None


def read_safetensors(files: Sequence[SourceFile], index: ShardIndex | None = None) -> EncodedTree:
    """Return the tensors of one file, or of all the shards of a model."""
    shards = [_read_file(file) for file in files]
    origin = FileOrigin(format="safetensors")
    if any(shard.metadata is not None for shard in shards):
        merged: dict[str, str] = {}
        for shard in shards:
            merged |= {k: v for k, v in (shard.metadata or {}).items() if k not in merged}
        origin.safetensors_metadata_json = json.dumps(merged)
    if index is None:
        return flat_tree(shards[0].tensors, origin)
    kept = index.select([shard.tensors for shard in shards])
    origin.part_tensor_counts.extend(map(len, kept))
    origin.index_metadata_json = index.metadata_json
    return flat_tree({name: each for part in kept for name, each in part.items()}, origin)


def _damaged(file: SourceFile, cause: str) -> InvalidInput:
    return InvalidInput(f"{file.path} is damaged: {cause}; download or save it again")


def _truncated(file: SourceFile, what: str, end: int) -> InvalidInput:
    return InvalidInput(
        f"{file.path} is truncated: {what} ends at byte {end:,}, past the end of the file at "
        f"{file.size_bytes:,}; download or save it again"
    )


def _read_file(file: SourceFile) -> _Contents:
    if file.size_bytes < LENGTH_BYTES:
        raise _truncated(file, "the length of its header", LENGTH_BYTES)
    header_bytes = int.from_bytes(file.head[:LENGTH_BYTES], "little")
    HEADER_BYTES.check(header_bytes, f"the header of {file.path} is too large: it")
    data_offset = LENGTH_BYTES + header_bytes
    if data_offset > file.size_bytes:
        raise _truncated(file, "its header", data_offset)
    with file.open() as stream:
        stream.seek(LENGTH_BYTES)
        header = json_object(stream.read(header_bytes), f"the header of {file.path}")
    metadata = header.pop(METADATA, None)
    if metadata is not None and not _is_text_map(metadata):
        raise _damaged(file, f"its {METADATA} is not an object of strings")
    TREE_NODES.check(len(header), str(file.path))
    tensors, spans = {}, []
    for name, entry in header.items():
        dtype, shape, start, end = _read_entry(file, name, entry)
        tensors[name] = FileTensor(dtype, shape, FileRange(file, data_offset + start, end - start))
        spans.append((data_offset + start, data_offset + end, name))
    _check_spans(file, data_offset, spans)
    return _Contents(tensors, metadata)


def _is_text_map(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(each, str) for each in value.values())


def _is_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 1 << 64 for n in value)


def _read_entry(file: SourceFile, name: str, entry: Any) -> tuple[DType, tuple[int, ...], int, int]:
    tensor = f"the tensor {name[:200]!r}"
    if not isinstance(entry, dict):
        raise _damaged(file, f"the entry of {tensor} is not an object")
    code, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(code, str) or code not in DTYPE_NAMES:
        raise InvalidInput(
            f"{tensor} of {file.path} has the unknown dtype {code!r:.80}; the known ones are "
            f"{', '.join(DTYPE_NAMES)}"
        )
    if shape is None or not _is_counts(shape):
        raise _damaged(file, f"the shape of {tensor}, {shape!r:.80}, is not a list of counts")
    if not offsets or not _is_counts(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise _damaged(file, f"the data_offsets of {tensor}, {offsets!r:.80}, are not a range")
    dtype, (start, end) = DTYPES[DTYPE_NAMES[code]], offsets
    size_bytes = dtype.checked_size_bytes(shape, f"{tensor} of {file.path}")
    if math.prod(shape) % dtype.block_values:
        raise _damaged(file, f"{tensor}, {code} of shape {shape}, does not end on a byte")
    if end - start != size_bytes:
        raise _damaged(
            file,
            f"the size of {tensor} disagrees with its shape: {code} {shape} takes {size_bytes:,} "
            f"bytes, but its data_offsets span {end - start:,}",
        )
    return dtype, tuple(shape), start, end


def _check_spans(file: SourceFile, data_offset: int, spans: list[tuple[int, int, str]]) -> None:
    covered, previous, gap = data_offset, "", None
    for start, end, name in sorted(spans):
        if start == end:
            continue
        if start < covered:
            raise _damaged(file, f"the tensors {previous[:200]!r} and {name[:200]!r} overlap")
        if end > file.size_bytes:
            raise _truncated(file, f"the tensor {name[:200]!r}", end)
        if start > covered:
            gap = (
                gap or f"a gap of {start - covered:,} bytes comes before the tensor {name[:200]!r}"
            )
        covered, previous = end, name
    if gap:  # Reported last, as a tensor that overlaps another also leaves a gap where it was.
        raise _damaged(file, gap)
    if covered < file.size_bytes:
        raise _damaged(file, f"{file.size_bytes - covered:,} trailing bytes belong to no tensor")
