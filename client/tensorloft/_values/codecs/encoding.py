"""Chooses a block's method, and encodes it."""

from collections.abc import Iterable
from itertools import groupby
from typing import Final, NamedTuple

import numpy as np

from tensorloft._values.codecs import planes, sparse
from tensorloft._values.codecs.sparse import Changes
from tensorloft._values.codecs.wire import (
    WORDS,
    Buffer,
    Method,
    Words,
    bytes_of,
    seal,
)
from tensorloft._values.tensors.dtypes import DTYPES

_SPARSE_SHARE: Final = 0.4
"""With more of the words changed than this, their positions cost more than they save."""
_GOOD_PATCH_SHARE: Final = 0.5
"""A patch that is a larger share of the plain bytes must beat the block compressed alone."""


class Layout(NamedTuple):
    """What a block's bytes hold. A wrong layout costs space, never exactness."""

    width_bytes: int
    exponent_bits: int = 0
    """Zero for all but floats."""


_BYTES: Final = Layout(1)
_FLOATS: Final = {
    **dict.fromkeys(("bfloat16", "bcomplex32"), Layout(2, 8)),
    **dict.fromkeys(("float16", "complex32"), Layout(2, 5)),
    **dict.fromkeys(("float32", "complex64"), Layout(4, 8)),
    **dict.fromkeys(("float64", "complex128"), Layout(8, 11)),
}


def layout_of(dtype_name: str) -> Layout:
    """Return the layout of a dtype. Packed, quantised and unknown ones are taken as bytes."""
    if dtype_name not in DTYPES:
        return _BYTES
    return _FLOATS.get(dtype_name) or Layout(min(DTYPES[dtype_name].cell_bytes, 8))


def compress_block(plain: Buffer, layout: Layout) -> bytes:
    """Encode `plain` so that it decodes with no base."""
    plain = bytes_of(plain)
    if not plain:
        return seal(Method.RAW, plain, 0)
    words = _words(plain, layout)
    method, rows = Method.PLANES, planes.split(words)
    if layout.exponent_bits == 8 and words.itemsize in (2, 4):
        low, high = rows[-2:]
        method = Method.FLOATS
        rows[-2:] = (high & 0x80) | (low & 0x7F), (high + high) | (low > 0x7F)
    body = bytes([words.itemsize]) + planes.compress(rows, noisy=layout.exponent_bits > 0)
    if len(body) >= len(plain):
        return seal(Method.RAW, plain, len(plain))
    return seal(method, body, len(plain))


def patch_block(plain: Buffer, base: Buffer, layout: Layout) -> bytes:
    """Encode `plain` against `base`, the plain bytes of an earlier block.

    Where the base does not help or has another size, this is `compress_block`; `needs_base`
    tells which it was.
    """
    return patch_blocks([(plain, base)], layout)[0]


def patch_blocks(blocks: Iterable[tuple[Buffer, Buffer]], layout: Layout) -> list[bytes]:
    """Return `patch_block` of each (plain, base), faster than one by one."""
    pairs = [(bytes_of(plain), bytes_of(base)) for plain, base in blocks]
    found = [_compare(plain, base, layout) for plain, base in pairs]
    changes = (each for each in found if isinstance(each, Changes))
    runs = groupby(changes, lambda each: each.differences.itemsize)
    bodies = (body for _, run in runs for body in sparse.encode(list(run)))
    return [
        _sealed(Method.SPARSE, next(bodies), plain, layout) if isinstance(each, Changes) else each
        for (plain, _), each in zip(pairs, found, strict=True)
    ]


def _compare(plain: memoryview, base: memoryview, layout: Layout) -> Changes | bytes:
    """Return the changes if they are few, and otherwise the encoded block."""
    if len(plain) != len(base):
        return compress_block(plain, layout)
    new, old = _words(plain, layout), _words(base, layout)
    positions = (new != old).nonzero()[0]
    if not len(positions):
        return seal(Method.UNCHANGED, b"", len(plain))
    if len(positions) <= _SPARSE_SHARE * len(new):
        return Changes(positions, new.take(positions) - old.take(positions))
    frame = planes.compress(planes.split_differences(new - old), noisy=True)
    return _sealed(Method.DENSE, bytes([new.itemsize]) + frame, plain, layout)


def _sealed(method: Method, body: bytes, plain: memoryview, layout: Layout) -> bytes:
    patch = seal(method, body, len(plain))
    if len(body) <= _GOOD_PATCH_SHARE * len(plain):
        return patch
    return min(compress_block(plain, layout), patch, key=len)


def _words(block: memoryview, layout: Layout) -> Words:
    whole = len(block) % layout.width_bytes == 0
    return np.frombuffer(block, WORDS[layout.width_bytes if whole else 1])
