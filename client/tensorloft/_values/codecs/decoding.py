"""Decodes blocks that may be damaged or hostile, in memory bounded by the plain block's size."""

from typing import Final

import numpy as np

from tensorloft._values.codecs import planes, sparse
from tensorloft._values.codecs.sparse import Changes
from tensorloft._values.codecs.wire import (
    WORDS,
    Buffer,
    Method,
    Words,
    bytes_of,
    damaged,
    method_of,
    unseal,
    word_count,
)

_PATCHES: Final = frozenset({Method.UNCHANGED, Method.SPARSE, Method.DENSE})


def needs_base(encoded: Buffer) -> bool:
    """Tell from its first byte whether a block is a patch. Raises `CorruptData`."""
    return method_of(encoded) in _PATCHES


def changes_of(encoded: Buffer, size_bytes: int) -> Changes | None:
    """Return the changes of a sparse or unchanged block of `size_bytes` plain bytes.

    Any other block gives None, and needs `decode_block`. Raises `CorruptData`.
    """
    method, body = unseal(encoded, size_bytes)
    return _changes(method, body, size_bytes)


def decode_block(encoded: Buffer, into: Buffer, base: Buffer | None = None) -> None:
    """Fill `into`, which is writable and exactly as long as the plain block.

    `base` holds the plain bytes that a patch was made against, and may be `into` itself. That
    they are the right ones is for the caller to check, by the content's checksums.

    Raises:
        CorruptData: The block is damaged, is of another size, or lacks its base. Nothing has
            been written.
    """
    target = bytes_of(into)
    method, body = unseal(encoded, len(target))
    if method is Method.RAW:
        if len(body) != len(target):
            raise damaged("its plain bytes have the wrong size")
        _copy(body, target)
    elif method not in _PATCHES:
        rows = _word_planes(body, len(target))
        join = _join_floats if method is Method.FLOATS else planes.join
        join(rows, np.frombuffer(target, WORDS[len(rows)]))
    elif base is None or len(source := bytes_of(base)) != len(target):
        raise damaged(f"it is a patch, and has no base of {len(target)} bytes")
    elif changes := _changes(method, body, len(target)):
        if base is not into:
            _copy(source, target)
        changes.apply(target)
    else:
        differences = planes.join_differences(_word_planes(body, len(target)))
        word = differences.dtype
        np.add(np.frombuffer(source, word), differences, out=np.frombuffer(target, word))


def _copy(source: memoryview, target: memoryview) -> None:
    """Copy without the GIL. NumPy skips a copy onto itself."""
    np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


def _word_planes(body: memoryview, size_bytes: int) -> Words:
    width = body[0] if body else 0
    count = word_count(width, size_bytes)
    return planes.decompress(body[1:], size_bytes, size_bytes).reshape(width, count)


def _join_floats(rows: Words, into: Words) -> Words:
    if len(rows) not in (2, 4):
        raise damaged(f"it has floats of {len(rows)} bytes")
    # Widening a signed byte copies its sign to the top bit, where a float has it.
    np.copyto(into, rows[-2].view(np.int8), casting="unsafe")
    into &= 0x807F
    exponents = rows[-1].astype(into.dtype)
    exponents *= 0x80
    into |= exponents
    return planes.shift_in(rows[:-2], into)


def _changes(method: Method, body: memoryview, size_bytes: int) -> Changes | None:
    if method is Method.UNCHANGED:
        if body:
            raise damaged("it is unchanged, yet has a body")
        return Changes(np.empty(0, np.intp), np.empty(0, np.uint8))
    return sparse.decode(body, size_bytes) if method is Method.SPARSE else None
