"""Integers as byte planes, and planes as a Zstandard frame."""

import threading
from collections.abc import Sequence

import numpy as np
import zstandard

from tensorloft._values.codecs.wire import Words, damaged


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


def compress(planes: Sequence[Words], *, noisy: bool) -> bytes:
    """Return one frame in which each plane has its own code table."""
    compressor = _contexts.for_noise if noisy else _contexts.for_repeats
    stream = compressor.compressobj(size=sum(map(len, planes)))
    parts = []
    for plane in planes[:-1]:
        parts += stream.compress(plane.data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return b"".join([*parts, stream.compress(planes[-1].data), stream.flush()])


def decompress(frame: memoryview, rows: int, count: int) -> Words:
    """Return a frame's `rows` planes of `count` bytes, or raise `CorruptData`."""
    try:
        # Checked first, because the library allocates whatever the frame states.
        if not count or zstandard.frame_content_size(frame) != rows * count:
            raise damaged("its planes have the wrong size")
        planes = _contexts.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise damaged(str(error)) from None
    return np.ndarray((rows, count), np.uint8, planes)
