"""Hyperparameters on the wire, for both sides."""

from collections.abc import Mapping

from tensorloft._core.errors import InvalidInput
from tensorloft.proto.v1 import runs_pb2 as pb


def encode_hparams(values: Mapping[str, bool | float | str]) -> dict[str, pb.HparamValue]:
    return {name: _encode(value) for name, value in values.items()}


def decode_hparams(messages: Mapping[str, pb.HparamValue]) -> dict[str, bool | float | str]:
    values = {}
    for name, message in sorted(messages.items()):
        if not (form := message.WhichOneof("value")):
            raise InvalidInput(f"hyperparameter {name[:80]!r} has no value; give one")
        values[name] = getattr(message, form)
    return values


def _encode(value: bool | float | str) -> pb.HparamValue:
    if isinstance(value, bool):
        return pb.HparamValue(flag=value)
    return pb.HparamValue(text=value) if isinstance(value, str) else pb.HparamValue(number=value)
