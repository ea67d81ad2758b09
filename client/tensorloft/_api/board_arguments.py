"""What callers write, as the fields of requests."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Final

from tensorloft._core.errors import InvalidInput
from tensorloft.proto.determined.task.v1 import task_pb2
from tensorloft.proto.v1.tensorboards_pb2 import ListTensorboardsRequest

LIVE_STATES: Final = ("queued", "pulling", "starting", "running")
_STATES: Final = {
    name.removeprefix("STATE_").lower(): number for name, number in task_pb2.State.items() if number
}
_SORT_KEYS: Final = {
    name.removeprefix("SORT_BY_").lower(): number
    for name, number in ListTensorboardsRequest.SortBy.items()
    if number
}


@contextmanager
def checked(subject: str) -> Iterator[None]:
    """Turn protobuf's refusal of a value, in the block, into `InvalidInput`."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"{subject} has a value of the wrong type or size ({error})") from None


def as_list(values: Any) -> list[Any]:
    """Return the values of an argument that may also be given as one value, or as None."""
    if values is None:
        return []
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def ids(values: Any, noun: str) -> list[int]:
    try:
        return [operator.index(value) for value in as_list(values)]
    except TypeError:
        raise InvalidInput(f"{noun} ids are integers; pass each {noun}'s `.id`") from None


def state_name(state: int) -> str:
    return next((name for name, number in _STATES.items() if number == state), str(state))


def states(values: Any) -> list[task_pb2.State.ValueType]:
    """Each is a number, a name such as "running" or "STATE_RUNNING", or "live"."""
    names: list[str] = []
    for value in as_list(values):
        name = state_name(value) if isinstance(value, int) else str(value).strip().lower()
        names += LIVE_STATES if name == "live" else [name.removeprefix("state_")]
    if unknown := [name for name in names if name not in _STATES]:
        raise InvalidInput(f"{unknown[0]!r} is not a state; choose live, {', '.join(_STATES)}")
    return [_STATES[name] for name in names]


def sort_key(name: str) -> ListTensorboardsRequest.SortBy.ValueType:
    key = _SORT_KEYS.get(str(name).strip().lower().replace("-", "_"))
    if key is None:
        raise InvalidInput(f"boards cannot be sorted by {name!r}; choose {', '.join(_SORT_KEYS)}")
    return key
