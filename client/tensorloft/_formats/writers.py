"""From the name that `pull` was given to the files that it writes."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from tensorloft._core.errors import InvalidInput
from tensorloft._core.names import whole_number
from tensorloft._formats import gguf, npy, safetensors
from tensorloft._formats.disk import NumberedName, PathName, as_local_path
from tensorloft._formats.staging import Staging, staged
from tensorloft._values.table import TensorRow
from tensorloft._values.tensors.dtypes import DType, dtype_named
from tensorloft._values.weights.export import Export
from tensorloft._values.weights.safetensors import supports_dtype

_Parts = Sequence[Sequence[TensorRow]]


class _Writer(NamedTuple):
    """A file format: which dtypes it supports, and how it is written."""

    supports_dtype: Callable[[DType], bool]
    write: Callable[[Export, _Parts, Staging, str], None]


_WRITERS: Final = {
    ".safetensors": _Writer(supports_dtype, safetensors.write_safetensors),
    ".gguf": _Writer(gguf.supports_dtype, gguf.write_gguf),
    ".npz": _Writer(npy.supports_dtype, npy.write_npz),
    ".npy": _Writer(npy.supports_dtype, npy.write_npy),
}
_INDEX: Final = ".index.json"


def write_weights(export: Export, file: PathName, shard_bytes: int | None = None) -> list[Path]:
    """Write the format that the name of `file` asks for, and return the files written."""
    target = as_local_path(file)
    if shard_bytes is not None:
        shard_bytes = whole_number(shard_bytes, "the size of a shard", range(1, 2**63))
    if is_folder := _is_folder_name(file, target):
        target /= "model.gguf" if export.origin.format == "gguf" else "model.safetensors"
    has_index = target.name.lower().endswith(f".safetensors{_INDEX}")
    suffix = ".safetensors" if has_index else target.suffix.lower()
    _check_format(export, target, suffix)
    if shard_bytes and suffix not in (".safetensors", ".gguf"):
        raise InvalidInput(f"{suffix} files have no shards; use .safetensors or .gguf")

    parts: _Parts = [export.rows]
    if shard_bytes:
        parts = _split_by_size(export.rows, shard_bytes)
    elif is_folder or has_index or _is_split_name(export, target):
        parts = _split_as_pushed(export)
    name = target.name
    if suffix == ".safetensors" and len(parts) > 1 and not has_index:
        if target.exists():
            raise InvalidInput(f"readers would take {target} instead of the shards; remove it")
        name += _INDEX
    elif suffix == ".safetensors" and (index := target.with_name(name + _INDEX)).exists():
        raise InvalidInput(f"readers would take the shards of {index} instead; remove them")
    with staged(target.parent) as staging:
        _WRITERS[suffix].write(export, parts, staging, name)
    return staging.paths


def may_name_folder(file: PathName) -> bool:
    """Whether `file` asks for a folder, or at least for no format."""
    target = as_local_path(file)
    has_format = target.name.lower().endswith((*_WRITERS, _INDEX))
    return _is_folder_name(file, target) or not has_format


def _is_folder_name(file: PathName, target: Path) -> bool:
    if os.fsdecode(file).endswith(("/", os.sep)):
        return True
    return target.suffix.lower() not in _WRITERS and os.path.isdir(target)


def _is_split_name(export: Export, target: Path) -> bool:
    numbered = NumberedName.parse(target.name)
    if not numbered or numbered.suffix.lower() != ".gguf":
        return False
    return numbered.total == len(export.origin.part_tensor_counts)


def _check_format(export: Export, target: Path, suffix: str) -> None:
    if suffix not in _WRITERS:
        raise InvalidInput(
            f"cannot tell a format to write from the name {target.name!r}; end it in "
            f"{', '.join(_WRITERS)}, or in / for a folder"
        )
    for row in export.rows:
        if _WRITERS[suffix].supports_dtype(dtype := dtype_named(row.dtype)):
            continue
        remedies = [
            f"use {other}" for other, writer in _WRITERS.items() if writer.supports_dtype(dtype)
        ]
        if dtype.kind == "quantised":
            remedies.append("dequantize it")
        raise InvalidInput(
            f"the tensor {row.name!r} of {export.ref} is {dtype.name}, which a {suffix} file "
            f"cannot hold; {' or '.join(remedies[:2]) or 'load it with `loft.load` instead'}"
        )


def _split_by_size(rows: Sequence[TensorRow], shard_bytes: int) -> _Parts:
    parts: list[list[TensorRow]] = [[]]
    filled = 0
    for row in rows:
        if parts[-1] and filled + row.size_bytes > shard_bytes:
            parts.append([])
            filled = 0
        parts[-1].append(row)
        filled += row.size_bytes
    return parts


def _split_as_pushed(export: Export) -> _Parts:
    counts = export.origin.part_tensor_counts
    if not counts or sum(counts) != len(export.rows) or len(counts) > 99_999:
        return [export.rows]
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [export.rows[start:end] for start, end in bounds]
