"""Publishing: a version's tensors and another's config become a model folder, with no copy."""

import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from tensorloft._api.loading import open_version
from tensorloft._api.saving import Save
from tensorloft._api.session import Session
from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.names import whole_number
from tensorloft._formats.detect import has_weights_suffix
from tensorloft._formats.disk import as_local_path
from tensorloft._formats.folders import read_files
from tensorloft._formats.listing import Listing, Notice, list_folder
from tensorloft._values.manifests.pieces import box_of
from tensorloft._values.manifests.sources import ByteSource, EncodedTree, StoredSource
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import as_path, format_keys
from tensorloft._values.structure.prefixes import without_wrappers
from tensorloft._values.table import table_of
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.versions import Version, describe_version
from tensorloft._values.weights import models
from tensorloft._values.weights.export import tensor_names
from tensorloft._values.weights.layouts import split_by_size
from tensorloft.proto.v1.manifest_pb2 import FileOrigin, Folder, Leaf
from tensorloft.proto.v1.trees_pb2 import GetVersionRequest

log = logging.getLogger("tensorloft")

Files = str | os.PathLike[str] | Version | None

_OTHER_WEIGHTS: Final = re.compile(r"\.(h5|msgpack|onnx(_data)?|ot|tflite|distcp|index\.json)\Z")
_NAMED_ADAPTER: Final = re.compile(r"\.lora_\w+\.[^.]+\.weight\Z")


def publish(
    session: Session,
    ref: str | Version,
    name: str,
    path: object,
    files: Files,
    shard_bytes: int | None,
    metadata: Mapping[str, Any] | None,
    notice: Callable[[str], object] | None,
) -> Version:
    notice = notice or (lambda text: log.warning("%s", text))
    shard_bytes = models.SHARD_BYTES if shard_bytes is None else shard_bytes
    shard_bytes = whole_number(shard_bytes, "the size of a shard", range(1, 2**63))
    opened = open_version(session, ref)
    source, prefix = opened.version, ".".join(map(str, as_path(path)))
    names = _chosen_tensors(opened.outline, source.ref, prefix, notice)
    manifest = models.weights_manifest(opened.outline, names)
    if manifest.origin.format != "gguf":
        origin = FileOrigin(format="safetensors", safetensors_metadata_json='{"format": "pt"}')
        manifest.origin.CopyFrom(origin)
        shards = split_by_size(table_of(Outline(manifest)).tensors, shard_bytes)
        manifest.origin.part_tensor_counts.extend(map(len, shards))
    sources = list(_stored(manifest.leaves, source.ref))

    inputs, lender = [source.ref], source.ref
    if isinstance(found := _folder_or_ref(session, files), Path):
        lender = os.path.basename(os.path.abspath(found)) + "/"
        sources += _add_local_files(manifest.folder, found, notice)
    else:
        other = opened if found is None else open_version(session, found)
        inputs.append(lender := other.version.ref)
        stored = {file.path: file for file in other.manifest.folder.files}
        if found is not None or any(each in stored for each in models.CONFIGS):
            manifest.folder.files.extend(stored[each] for each in _side_files(stored, notice))
        sources += _stored((file.data for file in manifest.folder.files), lender)
    manifest.folder.adds_weights = True

    paths = {file.path for file in manifest.folder.files}
    if files is not None and not paths:
        raise InvalidInput(
            f"{lender} has no config or tokenizer files; pass a model's folder as `files`"
        )
    if models.ADAPTER_CONFIG in paths and any(map(_NAMED_ADAPTER.search, names)):
        raise InvalidInput(
            f"the keys of {source.ref} contain the adapter's name, so PEFT would not load them; "
            "save the result of `peft.get_peft_model_state_dict(model)` instead"
        )
    if paths.isdisjoint(models.CONFIGS) and manifest.origin.format != "gguf":
        notice(
            f"{name} has no config.json, which from_pretrained needs; pass a model's folder or ref "
            "as `files`"
        )
    models.published_weights(Outline(manifest), source.ref)  # It raises for what no file can hold.

    described = {"published": {"from": source.ref, "path": prefix, "files": lender}}
    new = describe_version(name, source.step, {**source.metadata, **described, **(metadata or {})})
    new.inputs.extend(dict.fromkeys(inputs))
    new.metrics.update(source.metrics)
    return Save(session, new).now(EncodedTree(manifest, sources))


def _chosen_tensors(outline: Outline, ref: str, prefix: str, notice: Notice) -> dict[str, int]:
    """Return the leaf number of each tensor under `prefix`, by its name in the model."""
    every, start = tensor_names(outline), f"{prefix}." if prefix else ""
    names = {name[len(start) :]: n for name, n in every.items() if name.startswith(start)}
    if not names:
        has = f"its names begin with {_first_keys(every)}" if every else "it has no tensors at all"
        raise NotFound(f"{ref} has no tensors under {prefix or 'its root'!r}; {has}")
    if state := next(filter(models.is_state_tensor, names), None):
        raise InvalidInput(
            f"{ref} has training state at {start + state!r:.200}; pass the path of the model "
            f"alone, which is under one of {_first_keys(names, start)}"
        )
    # A prefix may cut through a state dict, as "model" does through a language model's.
    chosen = set(names.values())
    parents = {outline.paths[number][:-1] for number in chosen}
    beside = [
        name
        for name, number in every.items()
        if number not in chosen and not models.is_state_tensor(name)
        if outline.paths[number][:-1] in parents
    ]
    if beside:
        notice(
            f"left out tensors that are in the same dict but not under {prefix!r}: "
            f"{format_keys(beside)}"
        )
    plain = without_wrappers(names)
    if len(set(plain)) < len(plain):
        raise InvalidInput(
            f"two tensors of {ref} have the same name once the prefixes of wrappers such as DDP "
            "are removed; pass the path of one model"
        )
    return dict(zip(plain, names.values(), strict=True))


def _first_keys(names: Iterable[str], start: str = "") -> str:
    return format_keys(dict.fromkeys(start + name.partition(".")[0] for name in names))


def _folder_or_ref(session: Session, files: Files) -> Path | str | Version | None:
    if files is None or isinstance(files, Version):
        return files
    local = as_local_path(files)
    if not isinstance(files, str) or files.startswith(("/", "./", "../", "~")):
        return local
    has_tree = False
    with suppress(NotFound, InvalidInput):
        has_tree = bool(session.trees.GetVersion(GetVersionRequest(ref=files)).version.number)
    if has_tree and local.is_dir():
        raise InvalidInput(
            f"{files!r} is both a folder and a tree; write './{files}' for the folder, or name a "
            "version of the tree, as in NAME@1"
        )
    return local if local.is_dir() else files


def _side_files(paths: Iterable[str], notice: Notice) -> list[str]:
    """Leave out the weights, which are another model's, and each subfolder that has some."""
    kept = [each for each in paths if not models.is_state_file(each)]
    weights = {e for e in kept if has_weights_suffix(Path(e)) or _OTHER_WEIGHTS.search(e)}
    folders = sorted({each.rpartition("/")[0] + "/" for each in weights if "/" in each})
    for folder in folders:
        notice(f"skipped {folder}: it has other weights")
    return [each for each in kept if each not in weights and not each.startswith(tuple(folders))]


def _add_local_files(into: Folder, folder: Path, notice: Notice) -> list[ByteSource]:
    found = list_folder(folder, (), lambda skipped: None).files
    stored, sources = read_files(Listing({e: found[e] for e in _side_files(found, notice)}), {})
    into.CopyFrom(stored)
    return sources


def _stored(leaves: Iterable[Leaf], ref: str) -> Iterator[ByteSource]:
    for leaf in leaves:
        dtype = dtype_named(leaf.tensor.dtype)
        grid = dtype.grid(leaf.tensor.shape)
        for piece in leaf.tensor.pieces:
            size_bytes = math.prod(box_of(piece, grid).shape) * dtype.cell_bytes
            yield StoredSource(piece.digest, size_bytes, ref)
