"""A tensor's next training step."""

import numpy as np


def nudged(array, seed=0):
    """Return a copy of an array of 32-bit values, with 1% of them changed by the least step."""
    words = array.view(np.uint32).copy()
    words[seed % 100 :: 100] += 1
    return words.view(array.dtype)
