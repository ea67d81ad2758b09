"""A config, as its library holds it, made into values that JSON can hold.

Equal configs give equal values in every process, so nothing here depends on an object's address or
on the order of a set.
"""

import dataclasses
import functools
import json
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from enum import Enum
from numbers import Integral
from types import ModuleType, SimpleNamespace
from typing import Any, Final

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._values.hparams import Hparam

_MOST_LEVELS: Final = 32
_ADDRESS: Final = re.compile(r",? at 0x[0-9a-f]+", re.IGNORECASE)
# Of Hugging Face (which also hides tokens), Pydantic, jsonargparse, named tuples and Abseil.
_EXPORTS: Final = ("to_dict", "model_dump", "as_dict", "_asdict", "flag_values_dict")


def plain_config(config: Any) -> dict[str, Any]:
    """Return `config` as nested dicts, or raise `InvalidInput` if it has no named values."""
    plain = _plain(config, 0)
    if isinstance(plain, str) and (attributes := _attributes(config)):
        plain = _plain(attributes, 0)
    if not isinstance(plain, dict):
        raise InvalidInput(
            "pass the hyperparameters as a dict, a dataclass or a namespace, not a "
            f"{type(config).__name__}"
        )
    return plain


def _attributes(config: Any) -> dict[str, Any]:
    """Return the settings of a class, an instance or a module that is passed as the config.

    An object inside a config is never opened like this: it may be a client with a password.
    """
    if isinstance(config, Enum) or hasattr(config, "state_dict"):
        return {}
    owners = config.__mro__ if isinstance(config, type) else (config, *type(config).__mro__)
    ours = [each for each in owners if getattr(each, "__module__", "") != "builtins"]
    found = {k: v for owner in reversed(ours) for k, v in getattr(owner, "__dict__", {}).items()}
    return {
        name: value
        for name, value in found.items()
        if not name.startswith("_")
        and not isinstance(value, ModuleType)
        and not hasattr(type(value), "__get__")  # Functions, methods and properties.
    }


def _plain(value: Any, level: int) -> Hparam:
    if level > _MOST_LEVELS:
        raise InvalidInput(f"the config is nested more than {_MOST_LEVELS} deep; flatten it")
    if isinstance(value, Enum):
        return _plain(value.value, level + 1)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, Integral) and not isinstance(value, np.timedelta64):
        return int(value)
    contents = _contents(value)
    if isinstance(contents, Mapping):
        return {_text(key): _plain(each, level + 1) for key, each in contents.items()}
    if isinstance(contents, Set):
        return sorted((_plain(each, level + 1) for each in contents), key=_order)
    if isinstance(contents, Sequence | ValuesView) and not isinstance(
        contents, str | bytes | bytearray | range
    ):
        return [_plain(each, level + 1) for each in contents]
    return _text(value) if contents is value else _plain(contents, level + 1)


def _order(member: Hparam) -> tuple[bool, Any]:
    is_number = isinstance(member, int | float) and member == member
    return not is_number, member if is_number else json.dumps(member)


def _contents(value: Any) -> Any:
    """Return what a config, an array or the like holds, or else `value` itself."""
    if isinstance(value, type | ModuleType):
        return value
    if (resolved := _resolved(value)) is not value:
        return resolved
    if isinstance(value, Mapping):
        return value
    if isinstance(value, functools.partial):  # Under the keys that Hydra has for one.
        return {
            "_target_": value.func,
            **({"_args_": value.args} if value.args else {}),
            **value.keywords,
        }
    for method in *_EXPORTS, "tolist":
        # Another library's method of the same name may need arguments, and a meta tensor no data.
        with suppress(Exception):
            if hasattr(type(value), method):
                return getattr(value, method)()
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value)]
    elif hasattr(type(value), "__attrs_attrs__"):
        names = [each.name for each in value.__attrs_attrs__]
    elif isinstance(getattr(type(value), "__fields__", None), Mapping):  # Pydantic 1.
        names = list(value.__fields__)
    else:
        return vars(value) if isinstance(value, Namespace | SimpleNamespace) else value
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _resolved(value: Any) -> Any:
    """Read a config whose values are computed on access, and may be missing, one at a time."""
    omegaconf, collections = map(sys.modules.get, ("omegaconf", "ml_collections"))
    if omegaconf and isinstance(value, omegaconf.DictConfig | omegaconf.ListConfig):
        items = omegaconf.OmegaConf.to_container(value)  # With "???" and "${...}" as written.
        for key in list(items) if isinstance(items, dict) else range(len(items or ())):
            with suppress(omegaconf.errors.OmegaConfBaseException):
                items[key] = value[key]
        return items
    if collections and isinstance(value, collections.ConfigDict):
        items = dict.fromkeys(value)
        for key in items:
            with suppress(collections.config_dict.RequiredValueError):
                items[key] = value[key]
        return items
    if collections and isinstance(value, collections.FieldReference):
        with suppress(collections.config_dict.RequiredValueError):
            return value.get()
        return None
    return value


def _text(value: Any) -> str:
    kind: Any = type(value)
    if isinstance(value, str):
        text = str(value)
    elif isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__")):
        text = _full_name(value)
    elif kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__:
        text = _full_name(kind)
    else:
        text = _ADDRESS.sub("", str(value))
    return text.encode(errors="backslashreplace").decode()


def _full_name(named: Any) -> str:
    name, module = (
        getattr(named, "__qualname__", named.__name__),
        getattr(named, "__module__", None),
    )
    # The script itself is `__mp_main__` in a process that it has spawned.
    return (
        str(name) if module in (None, "builtins", "__main__", "__mp_main__") else f"{module}.{name}"
    )
