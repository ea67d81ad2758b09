"""A version as a model folder: which files it has, and what is training state instead."""

import re
from collections.abc import Mapping
from typing import Final

from tensorloft._core.errors import InvalidInput
from tensorloft._values.manifests.encode import flat_manifest
from tensorloft._values.structure.folders import file_sizes
from tensorloft._values.structure.outline import Outline
from tensorloft._values.table import TensorRow
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.weights import gguf, safetensors
from tensorloft._values.weights.export import Export, tensor_names
from tensorloft._values.weights.layouts import FileLayout, split_as_pushed, split_by_size
from tensorloft.proto.v1.manifest_pb2 import Manifest

SHARD_BYTES: Final = 5 * 10**9
ADAPTER_CONFIG: Final = "adapter_config.json"
CONFIGS: Final = ("config.json", ADAPTER_CONFIG)
_LARGEST_SHARD_BYTES: Final = 49 * 10**9  # huggingface_hub refuses a file of over 50 GB.

# What the Trainer, Accelerate, DeepSpeed and FSDP write beside a model, at any depth.
_STATE_FILE: Final = re.compile(
    r"""(^|/)(
        (rank\d+-of-\d+-)?(optimizer|scheduler)([_-]\d+)?\.(pt|pth|bin|safetensors)[\d_]*
      | scaler\.pt | rng_state(_\d+)?\.pth | random_states_\d+\.pkl | trainer_state\.json
      | training_args\.bin | (sampler|dl_state_dict)(_\d+)?\.bin | custom_checkpoint_\d+\.pkl
      | latest | zero_to_fp32\.py | pytorch_model_fsdp(_\d+)?\.bin
      | [^/]*\.distcp | \.metadata | events\.out\.tfevents\.[^/]*
      | (global_step\d+|optimizer_\d+)/.*
    )\Z""",
    re.VERBOSE | re.DOTALL,
)
# One of the first two keys. Bare "scaler" and "scheduler" are also the names of models' modules.
_STATE_TENSOR: Final = re.compile(
    r"([^.]*\.)??(optim(izers?)?(_states?)?|opt_state|lr_schedulers?|rng(_states?)?)(_dict)?(\.|\Z)"
)
_PICKLED_MODEL: Final = re.compile(r"(pytorch|adapter)_model\.bin(\.index\.json)?|[^/]*\.distcp")


def is_state_file(path: str) -> bool:
    return bool(_STATE_FILE.search(path))


def is_state_tensor(name: str) -> bool:
    return bool(_STATE_TENSOR.match(name))


def version_files(outline: Outline, ref: str) -> dict[str, FileLayout]:
    """Return the files of a pushed or published folder, by path."""
    return dict(sorted((_stored_files(outline) | published_weights(outline, ref)).items()))


def published_weights(outline: Outline, ref: str) -> dict[str, FileLayout]:
    """Return the files of a published folder that are made from its tree."""
    if not outline.manifest.folder.adds_weights:
        return {}
    return _weights_files(outline, ref, tensor_names(outline))


def repo_files(outline: Outline, ref: str) -> dict[str, FileLayout]:
    """Return the files that the Hub's clients see: the model, without the state of training.

    They depend on the manifest alone. Raises `InvalidInput` if no file can hold the tensors.
    """
    every = version_files(outline, ref)
    files = {path: file for path, file in every.items() if not is_state_file(path)}
    has_weights = any(path.lower().endswith((".safetensors", ".gguf")) for path in files)
    if has_weights or (every and not any(map(_PICKLED_MODEL.fullmatch, every))):
        return files
    names = {name: n for name, n in tensor_names(outline).items() if not is_state_tensor(name)}
    try:
        return dict(sorted((files | _weights_files(outline, ref, names)).items()))
    except InvalidInput:
        if not any(path.endswith(".bin") for path in files):
            raise
        return files


def weights_manifest(outline: Outline, names: Mapping[str, int]) -> Manifest:
    """Return a flat dict of the tensors with these leaf numbers, under these names."""
    whole = outline.manifest
    manifest = flat_manifest({name: whole.leaves[number].tensor for name, number in names.items()})
    if len(names) == len(whole.leaves) and manifest.treedef == outline.canonical_treedef():
        manifest.origin.CopyFrom(whole.origin)
    return manifest


def _stored_files(outline: Outline) -> dict[str, FileLayout]:
    sizes = enumerate(file_sizes(outline.manifest.folder).items(), len(outline.leaf_nodes))
    return {
        path: FileLayout(b"", [(number, TensorRow(path, (size_bytes,), "uint8"))])
        for number, (path, size_bytes) in sizes
    }


def _weights_files(outline: Outline, ref: str, names: Mapping[str, int]) -> dict[str, FileLayout]:
    if not names:
        return {}
    export = Export(ref, Outline(weights_manifest(outline, names)), lambda numbers: iter(()))
    is_gguf, shards = export.origin.format == "gguf", split_as_pushed(export)
    for row in export.rows:
        if not (gguf if is_gguf else safetensors).supports_dtype(dtype_named(row.dtype)):
            raise InvalidInput(
                f"the tensor {row.name[:200]!r} of {ref} is {row.dtype}, which "
                f"{'GGUF' if is_gguf else 'safetensors'} cannot hold; publish a part without it"
            )
    if is_gguf:
        files = gguf.lay_out_gguf(export, shards, "model.gguf")
    elif any(file.path == ADAPTER_CONFIG for file in outline.manifest.folder.files):
        files = safetensors.lay_out_safetensors(export, [export.rows], "adapter_model.safetensors")
    else:
        if any(sum(row.size_bytes for row in rows) > _LARGEST_SHARD_BYTES for rows in shards):
            shards = split_by_size(export.rows, SHARD_BYTES)
        name = "model.safetensors" + safetensors.INDEX * (len(shards) > 1)
        files = safetensors.lay_out_safetensors(export, shards, name)
    return {
        path: FileLayout(file.head, [(names[r.name], r) for _, r in file.tensors], file.alignment)
        for path, file in files.items()
    }
