"""Quantities as people read them."""

import re
from typing import Final

from tensorloft._core.errors import InvalidInput

_SECONDS_IN: Final = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER: Final = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_SPAN: Final = rf"({_NUMBER}) *(ms|[smhdw]) *"
_SIZE: Final = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def human_bytes(size_bytes: int) -> str:
    size = float(size_bytes)
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size_bytes} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def duration_s(text: str) -> float:
    """Read `90s`, `1h30m` or `7d`. A bare number is seconds."""
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    if not re.fullmatch(f"(?:{_SPAN})+", plain):
        raise InvalidInput(f"{text[:80]!r} is not a duration; write one like 90s, 10m, 1h30m or 7d")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(_SPAN, plain))


def size_bytes(text: str) -> int:
    """Read `5GB` or `512MiB`. A bare number is bytes."""
    if not (match := _SIZE.fullmatch(text)):
        raise InvalidInput(f"{text[:80]!r} is not a size such as 5GB or 512MiB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    unit_bytes: int = (1024 if match[3] else 1000) ** power
    return round(float(match[1]) * unit_bytes)
