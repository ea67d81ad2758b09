"""Determined's task configuration, to and from a board's own settings."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Final, TypeVar

from google.protobuf import json_format
from google.protobuf.struct_pb2 import Struct

from tensorloft._core.errors import InvalidInput
from tensorloft._core.units import duration_s
from tensorloft_server.boards.launch import Launch
from tensorloft_server.boards.records import Board

T = TypeVar("T")

_USED: Final = ("description", "idle_timeout", "resources", "tensorboard_args")
# These set up a container, which no board needs. They pass, so that old files keep working.
_IGNORED: Final = (
    "bind_mounts",
    "debug",
    "entrypoint",
    "environment",
    "notebook_idle_type",
    "pbs",
    "slurm",
    "work_dir",
)
_USED_RESOURCES: Final = ("priority", "resource_pool")
_IGNORED_RESOURCES: Final = (
    "devices",
    "is_single_node",
    "max_slots",
    "shm_size",
    "slots",
    "weight",
)


def decode_config(
    config: Struct, experiment_ids: Sequence[int], trial_ids: Sequence[int]
) -> Launch:
    try:
        settings = _check_keys(plain_values(json_format.MessageToDict(config)), _USED, _IGNORED)
        resources = _check_keys(
            _value(settings, "resources", dict) or {}, _USED_RESOURCES, _IGNORED_RESOURCES
        )
        arguments = _arguments(settings.get("tensorboard_args"))
        pool = (_value(resources, "resource_pool", str) or "").strip().lower()
        if pool in ("", "default"):  # Only a TensorBoard of one's own can take arguments.
            pool = "process" if arguments else ""
        description, idle_timeout = settings.get("description"), settings.get("idle_timeout")
        return Launch(
            experiment_ids,
            trial_ids,
            pool=pool,
            description=_text(description),
            idle_timeout_s=None if idle_timeout is None else duration_s(str(idle_timeout)),
            priority=_value(resources, "priority", int),
            arguments=arguments,
        )
    except (InvalidInput, ValueError, json_format.Error) as error:
        raise InvalidInput(f"failed to prepare launch params: {error}") from None


def encode_config(board: Board) -> Struct:
    config = Struct()
    config.update(
        {
            "description": board.description,
            "idle_timeout": _go_duration(board.idle_timeout_us) if board.idle_timeout_us else None,
            "resources": {"priority": board.priority, "resource_pool": board.pool, "slots": 0},
            "tensorboard_args": list(board.arguments),
        }
    )
    return config


def plain_values(value: Any) -> Any:
    """A `Struct` holds every number as a float; this makes the whole ones integers again."""
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_values(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_keys(
    settings: Mapping[str, Any], used: Collection[str], ignored: Collection[str]
) -> Mapping[str, Any]:
    for key in settings:
        if key not in used and key not in ignored:
            raise InvalidInput(
                f"the config key {key[:80]!r} is unknown; the supported keys are {', '.join(used)}"
            )
    return settings


def _value(settings: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    value = settings.get(key)
    if value is not None and type(value) is not kind:
        raise InvalidInput(f"{key} is {value!r:.80}, but must be a value of type {kind.__name__}")
    return value


def _text(value: object) -> str:
    """`det --config` cuts a value at its commas and reads each part as YAML; this undoes that."""
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if isinstance(value, dict):
        raise InvalidInput(
            f"{value!r:.80} is a mapping, but text is expected; put the value in quotes"
        )
    return "" if value is None else str(value)


def _arguments(value: object) -> list[str]:
    arguments: list[str] = []
    for part in map(_text, value) if isinstance(value, list) else shlex.split(_text(value)):
        if arguments and "=" in arguments[-1] and not part.strip().startswith("-"):
            arguments[-1] += f",{part}"  # The rest of `--samples_per_plugin=images=5,audio=0`.
        else:
            arguments.append(part)
    return arguments


def _go_duration(duration_us: int) -> str:
    minutes, rest_us = divmod(duration_us, 60 * 10**6)
    hours, minutes = divmod(minutes, 60)
    seconds = f"{rest_us / 1e6:f}".rstrip("0").rstrip(".")
    return f"{hours}h" * bool(hours) + f"{minutes}m" * bool(hours or minutes) + f"{seconds}s"
