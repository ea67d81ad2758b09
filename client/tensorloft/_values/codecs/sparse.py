"""The body of a sparse patch: where words changed, and by how much."""

import struct
from typing import Final, NamedTuple

import numpy as np

from tensorloft._values.codecs import planes
from tensorloft._values.codecs.wire import WORDS, Buffer, Words, damaged, word_count

HEADER: Final = struct.Struct("<BI")
_SKIP: Final = 127
_NIBBLES: Final = np.array([*range(8), *range(-8, 0)])
_PAIRS: Final = {
    width: np.stack([np.tile(_NIBBLES, 16), np.repeat(_NIBBLES, 16)], axis=1).astype(word)
    for width, word in WORDS.items()
}
"""For each width, the two differences that each byte stands for."""


class Changes(NamedTuple):
    """The words that a sparse patch changes in its base."""

    positions: Words
    """Strictly rising indices, in words from the block's start."""
    differences: Words
    """What to add to each, wrapping around. Their unsigned dtype is that of a word."""

    def apply(self, block: Buffer) -> None:
        """Turn `block`, which holds the base, into the patched block."""
        words = np.frombuffer(block, self.differences.dtype)
        if not words.flags.writeable:  # `add.at` does not check.
            raise ValueError("a read-only block cannot be patched")
        np.add.at(words, self.positions, self.differences)


def encode(new: Words, old: Words, positions: Words) -> bytes:
    """Return the body for words that differ at `positions`, which are under half of them."""
    gaps = positions.copy()
    gaps[1:] -= positions[:-1] + 1
    skips = gaps // _SKIP
    ends = np.add.accumulate(skips + 1)
    steps = np.full(ends[-1], _SKIP, np.uint8)
    steps[ends - 1] = (gaps - skips * _SKIP).astype(np.uint8)

    differences = new.take(positions) - old.take(positions)
    large = differences + 8 > 15
    nibbles = np.zeros(len(positions) + len(positions) % 2, np.uint8)
    nibbles[: len(positions)] = (differences & 15) * ~large
    rows = [steps, nibbles[::2] + nibbles[1::2] * 16, *planes.split_differences(differences[large])]
    return HEADER.pack(new.itemsize, len(steps)) + planes.compress(rows, noisy=True)


def decode(body: memoryview, size_bytes: int) -> Changes:
    """Return the changes to a block of `size_bytes`, or raise `CorruptData`."""
    if len(body) < HEADER.size:
        raise damaged("it is cut short")
    width, step_count = HEADER.unpack_from(body)
    words = word_count(width, size_bytes)
    if step_count > words // 2:
        raise damaged(f"it has {step_count} steps among {words} words")
    content = planes.decompress(body[HEADER.size :], step_count, 2 * size_bytes)

    steps = content[:step_count]
    changing = steps < _SKIP
    reached = (steps + changing.view(np.uint8)).astype(np.intp)
    positions = np.add.accumulate(reached, out=reached)[changing]
    positions -= 1
    count = len(positions)
    if not count or positions[-1] >= words:
        raise damaged("it changes no word, or one past its end")

    nibbles_end = step_count + (count + 1) // 2
    differences = _PAIRS[width].take(content[step_count:nibbles_end], axis=0).ravel()[:count]
    large = (differences == 0).nonzero()[0]
    if len(content) != nibbles_end + width * len(large):
        raise damaged("its differences do not match its steps")
    differences[large] = planes.join_differences(content[nibbles_end:].reshape(width, -1))
    return Changes(positions, differences)
