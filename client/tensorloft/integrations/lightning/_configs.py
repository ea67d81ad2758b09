"""OmegaConf's configs, which Hydra gives to a module, as plain data and back."""

import re
import sys
from contextlib import suppress
from typing import Any

import torch


def is_config(value: object) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return bool(omegaconf and isinstance(value, omegaconf.DictConfig | omegaconf.ListConfig))


def as_plain(value: Any) -> Any:
    """Return a config's values, with "???" and what cannot be resolved as they were written."""
    if not is_config(value):
        return value
    omegaconf = sys.modules["omegaconf"]
    items = omegaconf.OmegaConf.to_container(value)
    for key in list(items) if isinstance(items, dict) else range(len(items or ())):
        with suppress(omegaconf.errors.OmegaConfBaseException):
            items[key] = as_plain(value[key])
    return items


def as_config(plain: Any) -> Any:
    """Return a config in which all text is literal, since an interpolation may run a resolver."""
    from omegaconf import OmegaConf  # type: ignore[import-not-found, unused-ignore]

    return plain if is_config(plain) else OmegaConf.create(_escaped(plain))


class PickledAsConfig:
    """Is unpickled as a config, even with `weights_only`."""

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __reduce__(self) -> tuple[Any, ...]:
        return as_config, (self._plain,)


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(each) for each in value]
    if isinstance(value, str):  # Backslashes before an interpolation escape each other.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


torch.serialization.add_safe_globals([as_config])
