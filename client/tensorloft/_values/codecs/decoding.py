"""Decodes blocks that may be damaged or hostile, in memory bounded by the plain block's size."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Final, TypeAlias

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
_BATCH_BYTES: Final = 1 << 17
"""Sparse patches are decoded together until they have unpacked to this much."""
_NO_CHANGES: Final = Changes(np.empty(0, np.intp), np.empty(0, np.uint8))

_Opened: TypeAlias = tuple[Method, memoryview]


def needs_base(encoded: Buffer) -> bool:
    """Tell from its first byte whether a block is a patch. Raises `CorruptData`."""
    return method_of(encoded) in _PATCHES


def changes_of(encoded: Buffer, size_bytes: int) -> Changes | None:
    """Return the changes of a sparse or unchanged block of `size_bytes` plain bytes.

    Any other block gives None, and needs `decode_block`. Raises `CorruptData`.
    """
    return changes_of_blocks([(encoded, size_bytes)])[0]


def changes_of_blocks(blocks: Iterable[tuple[Buffer, int]]) -> list[Changes | None]:
    """Return `changes_of` each (encoded, size_bytes), faster than one by one."""
    return [changes for _, changes in _open(blocks)]


def decode_block(encoded: Buffer, into: Buffer, base: Buffer | None = None) -> None:
    """Fill `into`, which is writable and exactly as long as the plain block.

    `base` holds the plain bytes that a patch was made against, and may be `into` itself. That
    they are the right ones is for the caller to check, by the content's checksums.

    Raises:
        CorruptData: The block is damaged, is of another size, or lacks its base. Nothing has
            been written.
    """
    decode_blocks([(encoded, into, base)])


def decode_blocks(blocks: Iterable[tuple[Buffer, Buffer, Buffer | None]]) -> None:
    """Do `decode_block` for each (encoded, into, base) in order, faster than one by one.

    The blocks may be of any contents, and a later one may patch what an earlier one wrote. After
    `CorruptData`, some of those before the damaged one may have been written.
    """
    jobs = [(encoded, bytes_of(into), base, base is into) for encoded, into, base in blocks]
    opened = _open((encoded, len(target)) for encoded, target, _, _ in jobs)
    for (_, target, base, in_place), (block, changes) in zip(jobs, opened, strict=True):
        _write(*block, changes, target, target if in_place else base)


def _open(blocks: Iterable[tuple[Buffer, int]]) -> Iterator[tuple[_Opened, Changes | None]]:
    """Check each block, and yield it with its changes if it has any."""
    waiting: list[_Opened] = []
    patches: list[sparse.Unpacked] = []
    held_bytes = 0
    for encoded, size_bytes in blocks:
        method, body = unseal(encoded, size_bytes)
        waiting.append((method, body))
        if method is Method.UNCHANGED and body:
            raise damaged("it is unchanged, yet has a body")
        if method is Method.SPARSE:
            patches.append(patch := sparse.unpack(body, size_bytes))
            held_bytes += len(patch.steps) + len(patch.rest)
        if held_bytes >= _BATCH_BYTES:
            yield from _with_changes(waiting, patches)
            waiting, patches, held_bytes = [], [], 0
    yield from _with_changes(waiting, patches)


def _with_changes(
    blocks: list[_Opened], patches: list[sparse.Unpacked]
) -> Iterator[tuple[_Opened, Changes | None]]:
    runs = groupby(patches, attrgetter("width"))
    decoded = (changes for _, run in runs for changes in sparse.decode(list(run)))
    for block in blocks:
        if block[0] is Method.SPARSE:
            yield block, next(decoded)
        else:
            yield block, _NO_CHANGES if block[0] is Method.UNCHANGED else None


def _write(
    method: Method,
    body: memoryview,
    changes: Changes | None,
    target: memoryview,
    base: Buffer | None,
) -> None:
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
    elif changes:
        if base is not target:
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
