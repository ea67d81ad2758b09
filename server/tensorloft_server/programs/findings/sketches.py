"""Sketches: 64 numbers for a tensor, from which its distance to any other can be estimated.

Each value is added, with a fixed random sign, to one of 64 fixed random buckets (a count sketch).
That is linear, so the difference of two sketches is the sketch of the tensors' difference, and has
about its norm: the standard error is 9%. A checkpoint can therefore be compared with one that has
been deleted. Sketches are stored, so the buckets and the signs must never change.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Final

import numpy as np
from blake3 import blake3

from tensorloft_server.programs.blocks import BLOCK_VALUES, Values, widened

BUCKETS: Final = 64


class Sketch:
    """The sketch of one tensor, to which its blocks are added in order."""

    def __init__(self) -> None:
        self.sums = np.zeros(BUCKETS)
        self._count = 0

    def adding(self, blocks: Iterable[Values]) -> Iterator[Values]:
        """Pass the blocks on, and add each."""
        for block in blocks:
            values = widened(block)
            for part in (values.real, values.imag) if values.dtype.kind == "c" else (values,):
                self._add(part)
            yield block

    def _add(self, values: Values) -> None:
        both = np.bincount(_places()[: len(values)], values, 2 * BUCKETS)
        sums = both[:BUCKETS] - both[BUCKETS:]
        if self._count:  # Other buckets and signs, or equal blocks would add up in step.
            noise = blake3(self._count.to_bytes(8, "little")).digest(BUCKETS)
            sums = np.roll(sums, self._count) * np.where(np.frombuffer(noise, np.uint8) & 1, -1, 1)
        self.sums += sums
        self._count += 1


@cache
def _places() -> Values:
    """Return each position's bucket, plus `BUCKETS` if its sign is negative.

    Each run of 64 positions fills every bucket once, so a tensor that small is measured exactly.
    """
    noise = np.frombuffer(blake3(b"sketch").digest(4 * BLOCK_VALUES), "<u4").reshape(-1, BUCKETS)
    places: Values = noise.argsort(axis=1, kind="stable") + BUCKETS * (noise & 1).astype(np.intp)
    return places.ravel()
