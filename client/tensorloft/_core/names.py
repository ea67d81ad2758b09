"""Checking names and whole numbers, as callers give them."""

import heapq
import operator
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from typing import Any, Final, SupportsInt

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import NAME_BYTES

_INT64: Final = range(-(2**63), 2**63)
_NAMES_SHOWN: Final = 8


def utf8(text: str, subject: str) -> bytes:
    """Encode `text`, or raise `InvalidInput` if it is no string or has a lone surrogate."""
    if not isinstance(text, str):
        raise InvalidInput(f"{subject} must be a string, not {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{subject} {text[:80]!a} is not valid Unicode; rename it") from None


def check_name(name: str, noun: str) -> str:
    """Return `name` if it can name a `noun` ("tree", "trial"), or raise `InvalidInput`."""
    NAME_BYTES.check(len(utf8(name, f"the {noun} name")), f"the {noun} name {name[:40]!r}...")
    if not name.strip():
        raise InvalidInput(f"the {noun} name is empty; pass a name")
    if any(unicodedata.category(character) == "Cc" for character in name):
        raise InvalidInput(f"the {noun} name {name!r} has a control character; remove it")
    return name


def names_near(unknown: str, known: Iterable[str]) -> str:
    """List the known names for an error. Of many, it lists those most like the unknown one."""
    wanted, names = unknown.casefold(), list(known)

    def likeness(name: str) -> float:
        name = name.casefold()
        ends = _shared_start(wanted, name) + _shared_start(wanted[::-1], name[::-1])
        return min(ends, len(wanted), len(name)) / max(len(wanted), len(name), 1)

    has_more = len(names) > _NAMES_SHOWN
    shown = heapq.nlargest(_NAMES_SHOWN, names, likeness) if has_more else names
    return (", ".join(repr(each[:80]) for each in shown) or "none yet") + " and more" * has_more


def _shared_start(one: str, other: str) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def whole_number(value: Any, subject: str, allowed: range = _INT64) -> int:
    """Return a whole number of any numeric type or framework as an int, or raise `InvalidInput`."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        plain = value.item() if hasattr(value, "item") else value
        is_number = isinstance(plain, SupportsInt) and not isinstance(plain, bool)
        if is_number and (number := int(plain)) == plain and number in allowed:
            return number
    bounds = (
        "that fits in 64 bits" if allowed is _INT64 else f"from {allowed[0]} to {allowed[-1]:,}"
    )
    raise InvalidInput(f"{subject} must be a whole number {bounds}, not {value!r:.80}")
