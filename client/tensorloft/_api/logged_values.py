"""What `Trial` is given to log, checked and made plain, whichever framework it came from."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import KEY_BYTES
from tensorloft._core.masking import mask_secrets
from tensorloft._core.names import utf8, whole_number
from tensorloft._values.configs import plain_config
from tensorloft.proto.v1.runs_pb2 import MediaPoint

_MOST_BINS: Final = 100_000
_MOST_LEVELS: Final = 32


def as_tag(tag: str) -> str:
    KEY_BYTES.check(len(utf8(tag, "a tag")), f"the tag {tag[:40]!r}...")
    if not tag:
        raise InvalidInput("a tag is empty; pass a name")
    return str.__str__(tag)


def as_step(step: Any, noun: str = "step") -> int:
    if type(step) is int and -(2**63) <= step < 2**63:
        return step
    return whole_number(int(step) if isinstance(step, bool) else step, noun)


def number_in(value: Any) -> float | None:
    """Return a number of any framework, or an array of one, as a float. Anything else is None."""
    try:
        if hasattr(value, "mask") and np.ma.is_masked(value) and value.size == 1:
            return math.nan  # Its `item` would be 0.
        plain = value.item() if hasattr(value, "item") else value
        return None if isinstance(plain, str | bytes) else float(plain)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def as_number(value: Any, subject: str) -> float:
    if (number := number_in(value)) is None:
        raise InvalidInput(f"{subject} must be one real number, not a {type_of(value)}")
    return number


def type_of(value: Any) -> str:
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    return f"{type(value).__name__}{shape}"


def flattened(
    values: Mapping[str, Any], prefix: str = "", level: int = 0
) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings, under their keys joined by "/"."""
    if not isinstance(values, Mapping):
        raise InvalidInput(f"pass a dict of names and values, not a {type(values).__name__}")
    if level > _MOST_LEVELS:
        raise InvalidInput(f"the dict is nested more than {_MOST_LEVELS} deep; flatten it")
    for key, value in values.items():
        name = as_tag(f"{prefix}{key}" if prefix else key)
        if isinstance(value, Mapping):
            yield from flattened(value, f"{name}/", level + 1)
        else:
            yield name, value


def as_scalars(values: Mapping[str, Any]) -> list[tuple[str, float]]:
    pairs = flattened(values)
    return [(tag, as_number(value, repr(tag))) for tag, value in pairs if value is not None]


def as_hparams(config: Any) -> dict[str, Any]:
    """Return a config in any of its usual forms as flat values for JSON, with secrets masked."""
    plain = plain_config(config)
    return dict(flattened(mask_secrets(plain)))


def as_text(text: str) -> str:
    if not isinstance(text, str):
        raise InvalidInput(f"text must be a string, not {type(text).__name__}")
    return text.encode(errors="backslashreplace").decode()


def as_histogram(values: Any, bins: int) -> MediaPoint.Histogram:
    if not 1 <= as_step(bins, "bins") <= _MOST_BINS:
        raise InvalidInput(f"bins is {bins}; pass a number from 1 to {_MOST_BINS:,}")
    numbers = as_array(values, "a histogram's values").astype(np.float64).ravel()
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers):
        return MediaPoint.Histogram()
    least, greatest = numbers.min(), numbers.max()
    # Weighting the ends cannot overflow, as their difference can.
    share = np.linspace(0, 1, int(bins) + 1 if least < greatest else 2)
    edges = np.maximum.accumulate((least * (1 - share) + greatest * share).clip(least, greatest))
    counts = np.histogram(numbers, edges)[0]
    return MediaPoint.Histogram(edges=edges.tolist(), counts=counts.tolist())


def as_array(values: Any, subject: str) -> NDArray[Any]:
    if hasattr(values, "full_tensor"):  # Gathering it here would hang unless every rank logs.
        raise InvalidInput(
            f"{subject} cannot be a DTensor; pass its `.to_local()` for this rank's part, or its "
            "`.full_tensor()`, which every rank must call"
        )
    if hasattr(values, "detach"):  # From torch, whose narrow floats NumPy cannot take.
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    try:
        array = np.asarray(values)
        if np.can_cast(array.dtype, np.float64, "same_kind"):
            return array
    except (TypeError, ValueError):
        pass
    raise InvalidInput(f"{subject} must be an array of real numbers, not {values!r:.80}")
