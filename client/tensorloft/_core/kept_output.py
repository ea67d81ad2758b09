"""How much is kept of what an attempt prints, and of why it failed. Both sides cut to these."""

from typing import Final

from tensorloft._core.limits import KIB, MIB

HEAD_BYTES: Final = 256 * KIB
TAIL_BYTES: Final = MIB
UNFINISHED_BYTES: Final = 64 * KIB
SUMMARY_CHARACTERS: Final = 1000
TRACEBACK_CHARACTERS: Final = 16_000


def left_out(size_bytes: int) -> str:
    """Return the line that stands for output that was not kept."""
    return f"[{size_bytes:,} bytes of output are left out here]\n"


def shortened(text: str, most: int) -> str:
    """Return text of at most `most` characters, without its middle if need be."""
    half = (most - len(gap := " [...] ")) // 2
    return text if len(text) <= most else f"{text[:half]}{gap}{text[-half:]}"
