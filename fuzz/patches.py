"""Encoded blocks, compressed and patched.

An input is a byte of flags, a byte that gives the plain size, and a block with no checksum. The
checksum is added here, as a hostile sender would add it, so that inputs reach the decoder.
"""

import numpy as np
import zstandard

from tensorloft._core.errors import CorruptData
from tensorloft._values import codecs
from tensorloft._values.codecs.sparse import HEADER as SPARSE_HEADER
from tensorloft._values.codecs.wire import Method, seal

_DTYPES = ("uint8", "bfloat16", "float32", "int64")
_BASE = np.random.default_rng(0).integers(0, 4, 255 * 8, np.uint8).tobytes()
_UNCOMPRESSED = 0x80
"""This flag has the planes compressed here too, so that mutations reach what they hold."""


def _header_bytes(method: int) -> int:
    return SPARSE_HEADER.size if method == Method.SPARSE else 1


def seeds() -> list[bytes]:
    base = np.frombuffer(_BASE, np.uint8)[:1024]
    sparse = base.copy()
    sparse[[3, 40, 900]] += 1
    found = []
    for flags, name in enumerate(_DTYPES):
        layout = codecs.layout_of(name)
        blocks = [codecs.patch_block(plain, base, layout) for plain in (base, sparse, base + 1)]
        for block in (*blocks, codecs.compress_block(base, layout)):
            found.append(bytes([flags, len(base) // 8]) + block[:-4])
            if frame := block[(start := 1 + _header_bytes(block[0])) : -4]:
                head = bytes([flags | _UNCOMPRESSED, len(base) // 8]) + block[:start]
                found.append(head + zstandard.decompress(frame))
    return [*found, bytes([0, 1, Method.RAW]) + b"8 bytes."]


def check(data: bytes) -> None:
    if len(data) < 3:
        return
    flags, size_bytes, method, body = data[0], data[1] * 8, data[2], data[3:]
    _check_round_trip(body[: len(_BASE)], codecs.layout_of(_DTYPES[flags % len(_DTYPES)]))
    if flags & _UNCOMPRESSED:
        start = _header_bytes(method)
        body = body[:start] + zstandard.compress(body[start:], 1)
    _check_decoding(seal(method, body, size_bytes), _BASE[:size_bytes])


def _check_round_trip(plain: bytes, layout: codecs.Layout) -> None:
    block = bytearray(_BASE[: len(plain)])
    encoded = codecs.patch_block(plain, block, layout)
    assert len(encoded) <= len(plain) + codecs.MAX_OVERHEAD_BYTES
    codecs.decode_block(encoded, block, block)
    assert block == plain


def _check_decoding(encoded: bytes, base: bytes) -> None:
    in_place, apart = bytearray(base), bytearray(len(base))
    try:
        codecs.decode_block(encoded, in_place, in_place)
    except CorruptData:
        assert in_place == base
        return
    codecs.decode_block(encoded, apart, base if codecs.needs_base(encoded) else None)
    assert apart == in_place
    if changes := codecs.changes_of(encoded, len(base)):
        assert (np.diff(changes.positions) > 0).all()
        changes.apply(followed := bytearray(base))
        assert followed == in_place
        twice = codecs.changes_of_blocks([(encoded, len(base))] * 2)
        np.testing.assert_equal(twice, [changes, changes])
