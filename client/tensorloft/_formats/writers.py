"""From the name that `pull` was given to the files that it writes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Final, NamedTuple

from tensorloft._core.errors import InvalidInput
from tensorloft._core.names import whole_number
from tensorloft._formats import npy
from tensorloft._formats.disk import NumberedName, PathName, as_local_path
from tensorloft._formats.staging import Staging, staged
from tensorloft._values.tensors.dtypes import DType, dtype_named
from tensorloft._values.weights import gguf, safetensors
from tensorloft._values.weights.export import Export
from tensorloft._values.weights.layouts import FileLayout, Shards, split_as_pushed, split_by_size
from tensorloft._values.weights.safetensors import INDEX


class _Writer(NamedTuple):
    """A file format: which dtypes it supports, and how it is written."""

    supports_dtype: Callable[[DType], bool]
    write: Callable[[Export, Shards, Staging, str], None]


def write_layout(export: Export, layout: FileLayout, file: IO[bytes]) -> None:
    file.write(layout.head)
    # Padding is skipped over, not written: an alignment may be gigabytes.
    file.seek(-len(layout.head) % layout.alignment, os.SEEK_CUR)
    for row, chunks in export.data([row for _, row in layout.tensors]):
        file.writelines(chunks)
        if padding := -row.size_bytes % layout.alignment:
            file.seek(padding, os.SEEK_CUR)
    file.truncate()


def _write_layouts(export: Export, layouts: Mapping[str, FileLayout], staging: Staging) -> None:
    for name, layout in layouts.items():
        with staging.create(name) as file:
            write_layout(export, layout, file)


def _write_safetensors(export: Export, parts: Shards, staging: Staging, name: str) -> None:
    _write_layouts(export, safetensors.lay_out_safetensors(export, parts, name), staging)


def _write_gguf(export: Export, parts: Shards, staging: Staging, name: str) -> None:
    if len(parts) > 1 and (numbered := NumberedName.parse(name)):
        name = numbered.stem + numbered.suffix
    _write_layouts(export, gguf.lay_out_gguf(export, parts, name), staging)


_WRITERS: Final = {
    ".safetensors": _Writer(safetensors.supports_dtype, _write_safetensors),
    ".gguf": _Writer(gguf.supports_dtype, _write_gguf),
    ".npz": _Writer(npy.supports_dtype, npy.write_npz),
    ".npy": _Writer(npy.supports_dtype, npy.write_npy),
}


def write_weights(export: Export, file: PathName, shard_bytes: int | None = None) -> list[Path]:
    """Write the format that the name of `file` asks for, and return the files written."""
    target = as_local_path(file)
    if shard_bytes is not None:
        shard_bytes = whole_number(shard_bytes, "the size of a shard", range(1, 2**63))
    if is_folder := _is_folder_name(file, target):
        target /= "model.gguf" if export.origin.format == "gguf" else "model.safetensors"
    has_index = target.name.lower().endswith(f".safetensors{INDEX}")
    suffix = ".safetensors" if has_index else target.suffix.lower()
    _check_format(export, target, suffix)
    if shard_bytes and suffix not in (".safetensors", ".gguf"):
        raise InvalidInput(f"{suffix} files have no shards; use .safetensors or .gguf")

    parts: Shards = [export.rows]
    if shard_bytes:
        parts = split_by_size(export.rows, shard_bytes)
    elif is_folder or has_index or _is_split_name(export, target):
        parts = split_as_pushed(export)
    name = target.name
    if suffix == ".safetensors" and len(parts) > 1 and not has_index:
        if target.exists():
            raise InvalidInput(
                f"model loaders would read the existing {target} instead of the shards; remove it"
            )
        name += INDEX
    elif suffix == ".safetensors" and (index := target.with_name(name + INDEX)).exists():
        raise InvalidInput(
            f"model loaders would read the existing shards of {index} instead of the new file; "
            "remove them"
        )
    with staged(target.parent) as staging:
        _WRITERS[suffix].write(export, parts, staging, name)
    return staging.paths


def may_name_folder(file: PathName) -> bool:
    """Whether `file` asks for a folder, or at least for no format."""
    target = as_local_path(file)
    has_format = target.name.lower().endswith((*_WRITERS, INDEX))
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
