"""Hyperparameters on the wire, for both sides."""

import json
from collections.abc import Mapping
from typing import Any, Final, TypeAlias

from tensorloft._core.errors import InvalidInput
from tensorloft.proto.v1 import runs_pb2 as pb

Hparam: TypeAlias = bool | int | float | str | list[Any] | dict[str, Any] | None
"""Anything that JSON can hold, with NaN and the infinities."""

_EXACT_IN_FLOAT: Final = 2**53
_DEEPEST: Final = 32


def encode_hparams(values: Mapping[str, Hparam]) -> dict[str, pb.HparamValue]:
    """Return messages from which `decode_hparams` gives the same values, of the same types."""
    return {name: _encode(value) for name, value in values.items()}


def decode_hparams(messages: Mapping[str, pb.HparamValue]) -> dict[str, Hparam]:
    """Return the values, sorted by name, or raise `InvalidInput` for one that is unreadable."""
    return {name: _decode(name, message) for name, message in sorted(messages.items())}


def nearest_form(value: Hparam) -> bool | float | str:
    """Return the value as TensorBoard can hold it."""
    if isinstance(value, bool | float | str):
        return value
    if isinstance(value, int) and value.bit_length() < 1024:
        return float(value)
    return json.dumps(value)


def from_nearest_form(value: bool | float | str) -> Hparam:
    """Return a whole number as an int: TensorBoard has only floats, and `range` takes none."""
    is_whole = type(value) is float and value % 1 == 0 and abs(value) < _EXACT_IN_FLOAT
    return int(value) if is_whole else value


def _encode(value: Hparam) -> pb.HparamValue:
    nearest = nearest_form(value)
    exact = "" if type(from_nearest_form(nearest)) is type(value) else json.dumps(value)
    if isinstance(nearest, bool):
        return pb.HparamValue(flag=nearest)
    if isinstance(nearest, str):
        return pb.HparamValue(text=nearest, json=exact)
    return pb.HparamValue(number=nearest, json=exact)


def _decode(name: str, message: pb.HparamValue) -> Hparam:
    if message.json:
        try:
            value: Hparam = json.loads(message.json)
            json.dumps(value, ensure_ascii=False).encode()  # Refuses a lone surrogate.
            if not is_deeper(value, _DEEPEST):
                return value
        except (ValueError, RecursionError):
            pass
        raise InvalidInput(
            f"hyperparameter {name[:80]!r} is not valid JSON of at most {_DEEPEST} levels; use a "
            "simpler value"
        )
    if not (form := message.WhichOneof("value")):
        raise InvalidInput(f"hyperparameter {name[:80]!r} has no value; set a value")
    return from_nearest_form(getattr(message, form))


def is_deeper(value: Hparam, levels: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_deeper(each, levels - 1) for each in inner)
