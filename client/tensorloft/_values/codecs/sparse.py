"""The body of a sparse patch: where words changed, and by how much."""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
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


def encode(patches: Sequence[Changes]) -> list[bytes]:
    """Return the bodies of patches of one width, each of which changes under half of its words.

    They share each NumPy call, as in `decode`.
    """
    width = patches[0].differences.itemsize
    return [
        HEADER.pack(width, len(steps)) + planes.compress([steps, *rest], noisy=True)
        for steps, rest in zip(_steps(patches), _nibbles_and_planes(patches), strict=True)
    ]


def _steps(patches: Sequence[Changes]) -> list[Words]:
    positions = np.concatenate([patch.positions for patch in patches])
    starts = np.array([0, *accumulate(len(patch.positions) for patch in patches)])
    gaps = positions.copy()
    gaps[1:] -= positions[:-1] + 1
    gaps[starts[:-1]] = positions[starts[:-1]]
    skips = gaps // _SKIP
    ends = np.add.accumulate(skips + 1)
    steps = np.full(ends[-1], _SKIP, np.uint8)
    steps[ends - 1] = (gaps - skips * _SKIP).astype(np.uint8)
    return [steps[start:end] for start, end in pairwise([0, *ends[starts[1:] - 1].tolist()])]


def _nibbles_and_planes(patches: Sequence[Changes]) -> list[list[Words]]:
    # Each patch's nibbles fill whole bytes. No word changes by 0, so the padding is not large.
    padding = np.zeros(1, patches[0].differences.dtype)
    owns = [patch.differences for patch in patches]
    differences = np.concatenate([each for own in owns for each in (own, padding[: len(own) % 2])])
    starts = [0, *accumulate(len(own) + len(own) % 2 for own in owns)]
    large = (differences + 8 > 15).nonzero()[0]
    nibbles = differences.astype(np.uint8) & 15
    nibbles[large] = 0
    pairs = nibbles[::2] + nibbles[1::2] * 16
    rows = planes.split_differences(differences.take(large))
    bounds = zip(pairwise(starts), pairwise(large.searchsorted(starts).tolist()), strict=True)
    return [
        [pairs[start // 2 : end // 2], *(row[first:last] for row in rows)]
        for (start, end), (first, last) in bounds
    ]


class Unpacked(NamedTuple):
    """A body whose frame has been decompressed."""

    width: int
    word_count: int
    steps: Words
    rest: Words


def unpack(body: memoryview, size_bytes: int) -> Unpacked:
    """Decompress the patch of a block of `size_bytes`, or raise `CorruptData`."""
    if len(body) < HEADER.size:
        raise damaged("it is cut short")
    width, step_count = HEADER.unpack_from(body)
    words = word_count(width, size_bytes)
    if not 0 < step_count <= words // 2:
        raise damaged(f"it has {step_count} steps among {words} words")
    content = planes.decompress(body[HEADER.size :], step_count, 2 * size_bytes)
    return Unpacked(width, words, content[:step_count], content[step_count:])


def decode(patches: Sequence[Unpacked]) -> list[Changes]:
    """Return the changes of patches of one width, or raise `CorruptData`.

    They share each NumPy call, since one patch is too little work to release the GIL for.
    """
    positions = _positions(patches)
    return list(map(Changes, positions, _differences(patches, list(map(len, positions)))))


def _positions(patches: Sequence[Unpacked]) -> list[Words]:
    steps = np.concatenate([patch.steps for patch in patches])
    starts = np.array([0, *accumulate(len(patch.steps) for patch in patches)])
    changing = steps < _SKIP
    reached = (steps + changing.view(np.uint8)).astype(np.intp)
    # These make the running sum start again from -1 at each patch.
    reached[starts[1:-1]] -= np.add.reduceat(reached, starts[:-1])[:-1]
    reached[0] -= 1
    changing_steps = changing.nonzero()[0]
    positions = np.add.accumulate(reached, out=reached).take(changing_steps)
    bounds = changing_steps.searchsorted(starts).tolist()
    found = [positions[start:end] for start, end in pairwise(bounds)]
    for patch, own in zip(patches, found, strict=True):
        if not len(own) or own[-1] >= patch.word_count:
            raise damaged("it changes no word, or one past its end")
    return found


def _differences(patches: Sequence[Unpacked], counts: list[int]) -> list[Words]:
    width = patches[0].width
    nibbles, rests = [], []
    for patch, count in zip(patches, counts, strict=True):
        nibble_bytes = (count + 1) // 2
        if len(patch.rest) < nibble_bytes or (len(patch.rest) - nibble_bytes) % width:
            raise damaged("its differences do not match its steps")
        nibbles.append(patch.rest[:nibble_bytes])
        rests.append(patch.rest[nibble_bytes:].reshape(width, -1))
    differences = _PAIRS[width].take(np.concatenate(nibbles), axis=0).ravel()
    starts = [0, *accumulate(2 * len(own) for own in nibbles)]
    spans = list(zip(starts, counts, strict=False))
    is_large = differences == 0
    is_large[[start + count for start, count in spans if count % 2]] = False  # Padding.
    large = is_large.nonzero()[0]
    if large.searchsorted(starts[1:]).tolist() != [*accumulate(rest.shape[1] for rest in rests)]:
        raise damaged("its large differences do not match its nibbles")
    differences[large] = planes.join_differences(np.concatenate(rests, axis=1))
    return [differences[start : start + count] for start, count in spans]
