"""Integers as byte planes, and planes as a Zstandard frame."""

import threading
from collections.abc import Sequence

import numpy as np
import zstandard

from tensorloft._values.codecs.wire import WORDS, Words, damaged


class _Contexts(threading.local):
    """Zstandard's working memory, which threads cannot share."""

    def __init__(self) -> None:
        # Chance matches in noise cost more than they save, so this one finds only long runs.
        entropy_only = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
        self.for_noise = zstandard.ZstdCompressor(compression_params=entropy_only)
        self.for_repeats = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def split(words: Words) -> list[Words]:
    """Return the planes of `words`, lowest first."""
    shifts = range(0, 8 * words.itemsize, 8)
    return [(words >> shift if shift else words).astype(np.uint8) for shift in shifts]


def join(planes: Words, into: Words) -> Words:
    """Fill `into` from its planes, which are the rows of `planes`, and return it."""
    into[:] = planes[-1]
    return shift_in(planes[:-1], into)


def shift_in(planes: Words, into: Words) -> Words:
    """Put `planes` below the bytes that `into` holds, and return it."""
    for row in reversed(range(len(planes))):
        into <<= 8
        into |= planes[row]
    return into


def split_differences(differences: Words) -> list[Words]:
    signed = differences.view(f"i{differences.itemsize}")
    return split((signed + signed) ^ (signed >> (8 * signed.itemsize - 1)))


def join_differences(planes: Words) -> Words:
    zigzag = join(planes, np.empty(planes.shape[1], WORDS[len(planes)]))
    differences: Words = (zigzag >> 1) ^ -(zigzag & 1)
    return differences


def compress(planes: Sequence[Words], *, noisy: bool) -> bytes:
    """Return one frame in which each plane has its own code table."""
    compressor = _contexts.for_noise if noisy else _contexts.for_repeats
    stream = compressor.compressobj(size=sum(map(len, planes)))
    parts: list[bytes] = []
    for plane in planes[:-1]:
        parts += stream.compress(plane.data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return b"".join([*parts, stream.compress(planes[-1].data), stream.flush()])


def decompress(frame: memoryview, least_bytes: int, most_bytes: int) -> Words:
    """Return a frame's bytes, or raise `CorruptData` if they are none, too few or too many."""
    try:
        # Checked first, because the library allocates whatever the frame states.
        if not max(least_bytes, 1) <= zstandard.frame_content_size(frame) <= most_bytes:
            raise damaged("its planes have the wrong size")
        content = _contexts.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise damaged(str(error)) from None
    return np.frombuffer(content, np.uint8)
