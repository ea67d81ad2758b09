"""Lightning's checkpoint dict as a tree, and back."""

import copy
import dataclasses
import io
import random
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import date, time, timedelta, timezone
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, Final
from uuid import UUID

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn

from tensorloft import InvalidInput
from tensorloft.integrations.lightning._configs import (
    PickledAsConfig,
    as_config,
    as_plain,
    is_config,
)

OURS: Final = "tensorloft"
"""The key of what a checkpoint holds beyond Lightning's own."""

_ARRAY: Final = "numpy.ndarray"
_HPARAMS: Final = {
    "hyper_parameters": "hparams_type",
    "datamodule_hyper_parameters": "datamodule_hparams_type",
}
_PLAIN: Final = (
    *(
        type(None),
        Number,
        str,
        bytes,
        bytearray,
        memoryview,
        io.BytesIO,
        range,
        slice,
        PurePath,
        UUID,
    ),
    *(date, time, timedelta, timezone, np.bool_, np.dtype),
    *(torch.Tensor, torch.dtype, torch.device),
)


def as_tree(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return what to store. A hyperparameter that is not data is left out, with a warning."""
    tree, left_out = dict(checkpoint), []
    configs: dict[str, list[Any] | None] = {}  # The names of those that are; None for the whole.
    for key, type_key in _HPARAMS.items():
        if key in tree:
            given = tree[key]
            hparams = {name: as_plain(each) for name, each in as_plain(given).items()}
            tree[key] = {name: each for name, each in hparams.items() if _is_data(each)}
            left_out += [str(name) for name in hparams if name not in tree[key]]
            configs[key] = (
                None if is_config(given) else [n for n in tree[key] if is_config(given[n])]
            )
        if type_key in tree:
            tree[type_key] = "AttributeDict"  # Lightning makes one for any text here.
    _warn_of(left_out)
    # Modules read these to tell an old layout of their state from the present one.
    versions = getattr(tree["state_dict"], "_metadata", {})
    tree[OURS] = {**tree.get(OURS, {}), "left_out": left_out, "module_versions": versions}
    tree[OURS]["configs"] = configs
    marked: dict[str, Any] = _mapped(tree, _mark_array)
    return marked


def as_checkpoint(tree: Any, ref: str) -> dict[str, Any]:
    """Return the checkpoint in a tree that was loaded for PyTorch."""
    if not (isinstance(tree, dict) and {"state_dict", "pytorch-lightning_version"} <= set(tree)):
        raise InvalidInput(f"{ref} is not a Lightning checkpoint; read it with `loft.load`")
    checkpoint: dict[str, Any] = _mapped(tree, _restored)
    ours = checkpoint.get(OURS, {})
    _warn_of(ours.get("left_out"))
    state: Any = OrderedDict(checkpoint["state_dict"])
    state._metadata = ours.get("module_versions")
    return {**checkpoint, "state_dict": state}


def with_configs(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint to pickle, whose hyperparameters load as the OmegaConf that they were."""
    checkpoint = dict(checkpoint)
    for key, names in checkpoint.get(OURS, {}).get("configs", {}).items():
        if names is None:
            checkpoint[_HPARAMS[key]] = as_config
        else:
            own = {name: PickledAsConfig(checkpoint[key][name]) for name in names}
            checkpoint[key] = checkpoint[key] | own
    return checkpoint


def random_state(device: Any) -> dict[str, Any]:
    """Return this process's generators, in types that `weights_only` admits."""
    version, words, gauss = random.getstate()
    legacy: Any = np.random.get_state()
    return {
        "python": (version, torch.tensor(words), gauss),
        "numpy": (legacy[0], torch.tensor(legacy[1].tolist()), *legacy[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_random_state(state: dict[str, Any], device: Any) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    name, words, *rest = state["numpy"]
    np.random.set_state((name, words.tolist(), *rest))
    torch.set_rng_state(state["torch"].clone())
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


def _warn_of(left_out: list[str] | None) -> None:
    if left_out:
        rank_zero_warn(
            f"the hyperparameters {left_out} are not plain data, so they are left out of "
            "Tensorloft's checkpoints; pass them to `load_from_checkpoint`, and list them in "
            "`save_hyperparameters(ignore=)`"
        )


def _is_data(value: Any, levels: int = 32) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    if isinstance(value, _PLAIN):
        return True
    if isinstance(value, Enum):
        return isinstance(value.value, int | float | str)
    if is_config(value):
        value = as_plain(value)
    elif isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif _is_dataclass(value):
        value = _fields(value)
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if not (levels and isinstance(value, Sequence | Set)):
        return False
    return all(_is_data(each, levels - 1) for each in value)


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to everything in nested dicts, lists and tuples, from the inside out."""
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, each in value.items():
            value[key] = _mapped(each, convert)
    elif type(value) in (list, tuple):
        value = type(value)(_mapped(each, convert) for each in value)
    return convert(value)


def _mark_array(value: Any) -> Any:
    """Tell NumPy's arrays from tensors, which are stored alike."""
    if is_config(value):
        return _mapped(as_plain(value), _mark_array)
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return _mapped(dict(value), _mark_array)
    return {_ARRAY: value} if isinstance(value, np.ndarray) else value


def _restored(value: Any) -> Any:
    """Undo `_mark_array`, and replace the library's stand-in classes, which have no pickle."""
    if isinstance(value, dict) and list(value) == [_ARRAY]:
        return value[_ARRAY].numpy()
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**_mapped(vars(value), _restored))
    if _is_dataclass(value):
        return SimpleNamespace(**_mapped(_fields(value), _restored))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _mapped(tuple(value), _restored)
    return value


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
