"""Numbers as a search compares them: those that are written as text, and integers of any size."""

import math
import re
from typing import Final

_DECIMAL: Final = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_MOST_CHARACTERS: Final = 300  # An integer of that many digits still has a nearest float.
_EXACT_IN_FLOAT: Final = 2**53
_REMAINDER_BYTES: Final = 128
_BIAS: Final = 1 << (8 * _REMAINDER_BYTES - 1)

NO_REMAINDER: Final = _BIAS.to_bytes(_REMAINDER_BYTES)


def number_in(text: str) -> int | float | None:
    """Return the number that `text` spells, if any. PyYAML, for one, reads `1e-4` as text."""
    text = text.strip()
    if len(text) > _MOST_CHARACTERS or not _DECIMAL.fullmatch(text):
        return None
    number = int(text) if text.lstrip("+-").isdigit() else float(text)
    return number if math.isfinite(number) else None  # A commit such as 12e4567 is no number.


def is_exact(number: int | float) -> bool:
    """Whether a comparison of floats is all that `number` asks for."""
    return isinstance(number, float) or abs(number) < _EXACT_IN_FLOAT


def remainder_of(number: int | float) -> bytes | None:
    """Return what rounding to a float loses, as bytes that sort as it does, or None for nothing."""
    lost = 0 if is_exact(number) else int(number) - int(float(number))
    return (_BIAS + lost).to_bytes(_REMAINDER_BYTES) if lost else None
