"""Blocks come back to the bit, are small, and are refused whole when damaged."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import zstandard

from tensorloft._core.errors import CorruptData
from tensorloft._values import codecs
from tensorloft._values.codecs.sparse import HEADER as SPARSE_HEADER
from tensorloft._values.codecs.wire import Method, seal
from tensorloft._values.tensors.dtypes import DTYPES

BLOCK_BYTES = 256 * 1024
BF16 = codecs.layout_of("bfloat16")


def stepped(rate, dtype=ml_dtypes.bfloat16, size_bytes=BLOCK_BYTES, seed=0):
    """Return a block of weights after a step, and before it."""
    random = np.random.default_rng(seed)
    before = random.normal(0, 0.15, size_bytes // np.dtype(dtype).itemsize)
    after = before + random.normal(0, rate, len(before))
    return after.astype(dtype).tobytes(), before.astype(dtype).tobytes()


def check_decodes(encoded, plain, base):
    assert len(encoded) <= len(plain) + codecs.MAX_OVERHEAD_BYTES
    apart = memoryview(bytearray(len(plain) + 1))[1:]  # Not aligned.
    codecs.decode_block(encoded, apart, base if codecs.needs_base(encoded) else None)
    assert apart == plain
    codecs.decode_block(encoded, in_place := bytearray(base), in_place)
    assert in_place == plain
    codecs.decode_block(encoded, memoryview(viewed := bytearray(base)), memoryview(viewed))
    assert viewed == plain
    if changes := codecs.changes_of(encoded, len(plain)):
        changes.apply(followed := bytearray(base))
        assert followed == plain


@pytest.mark.parametrize("layout", sorted({codecs.layout_of(name) for name in DTYPES}), ids=str)
def test_any_bytes_of_any_dtype_come_back_exactly(layout):
    random = np.random.default_rng(0)
    methods = set()
    for size_bytes in 0, 1, 7, 8, 1001, 4096, 2 * BLOCK_BYTES:
        for values in np.arange(256), [0, 0x7F, 0x80, 0xFF]:
            base = random.choice(values, size_bytes).astype(np.uint8)
            last = base.copy()
            last[-1:] ^= 0x80
            edits = [base ^ (random.random(size_bytes) < share) for share in (0, 0.01, 0.3, 1)]
            for plain in *edits, last, random.permutation(base), np.zeros_like(base):
                patch = codecs.patch_block(plain, base, layout)
                for encoded in patch, codecs.compress_block(plain, layout):
                    check_decodes(encoded, plain.tobytes(), base.tobytes())
                    methods.add(encoded[0])
    assert methods >= set(Method) - {Method.PLANES, Method.FLOATS}


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "float64"])
def test_nan_payloads_and_negative_zero_survive(name):
    layout = codecs.layout_of(name)
    sign = 1 << (8 * layout.width_bytes - 1)
    base = np.zeros(4096, f"<u{layout.width_bytes}")
    base[4:6] = sign - 1, sign
    plain = base.copy()
    plain[:6] = np.array([sign, sign - 1, 2 * sign - 1, sign - 2, sign - 3, 0], base.dtype)
    for encoded in codecs.patch_block(plain, base, layout), codecs.compress_block(plain, layout):
        check_decodes(encoded, plain.tobytes(), base.tobytes())


def test_a_step_costs_little_more_than_a_byte_for_each_changed_value():
    plain, base = stepped(4e-6)
    changed = np.flatnonzero(np.frombuffer(plain, "<u2") != np.frombuffer(base, "<u2"))
    encoded = codecs.patch_block(plain, base, BF16)
    assert 0.01 < len(changed) / (BLOCK_BYTES / 2) < 0.03
    assert len(encoded) < 1.25 * len(changed)
    assert np.array_equal(codecs.changes_of(encoded, BLOCK_BYTES).positions, changed)


def test_each_kind_of_block_gets_the_method_that_suits_it():
    weights, unrelated = stepped(0)[0], stepped(0, seed=1)[0]
    noise = np.random.default_rng(0).bytes(BLOCK_BYTES)
    counting, fp32 = np.arange(BLOCK_BYTES // 8).tobytes(), stepped(1e-6, np.float32)
    for encoded, method, share in [
        (codecs.patch_block(weights, weights, BF16), Method.UNCHANGED, 0.0001),
        (codecs.patch_block(*fp32, codecs.layout_of("float32")), Method.DENSE, 0.4),
        (codecs.patch_block(weights, unrelated, BF16), Method.FLOATS, 0.68),
        (codecs.patch_block(weights, weights[:-2], BF16), Method.FLOATS, 0.68),
        (codecs.compress_block(counting, codecs.layout_of("int64")), Method.PLANES, 0.02),
        (codecs.compress_block(noise, codecs.layout_of("Q4_K")), Method.RAW, 1.0001),
    ]:
        assert encoded[0] == method
        assert len(encoded) < share * BLOCK_BYTES


def test_a_batch_decodes_chains_of_mixed_blocks_in_order():
    random = np.random.default_rng(0)
    jobs, expected = [], []
    for name in ["bfloat16"] * 3 + ["uint8", "float32", "int64"] * 5:
        layout = codecs.layout_of(name)
        plain = random.integers(0, 9, 8 * random.integers(1, 9000), np.uint8)
        jobs.append((codecs.compress_block(plain, layout), into := bytearray(len(plain)), None))
        for share in 0.02, 0.0001, 0, 0.9, 0.04:
            noise = random.integers(0, 256, len(plain), np.uint8)
            base, plain = plain, plain + noise * (random.random(len(plain)) < share)
            jobs.append((codecs.patch_block(plain, base, layout), into, into))
        expected.append((into, plain.tobytes()))
    codecs.decode_blocks(jobs)
    assert all(into == plain for into, plain in expected)
    sized = [(encoded, len(into)) for encoded, into, _ in jobs]
    alone = [codecs.changes_of(*block) for block in sized]
    np.testing.assert_equal(codecs.changes_of_blocks(sized), alone)


@pytest.mark.parametrize("name", ["uint8", "bfloat16", "float32", "int64"])
def test_a_batch_is_encoded_as_its_blocks_are_alone(name):
    random, layout, pairs = np.random.default_rng(0), codecs.layout_of(name), []
    for share in [0.02, 0.0001, 0.001, 0, 0.9, 0.04, 0.01] * 4:
        base = random.integers(0, 9, 4 * random.integers(1, 9000), np.uint8)
        noise = random.integers(1, random.choice([3, 256]), len(base), np.uint8)
        pairs.append((base + noise * (random.random(len(base)) < share), base))
    pairs.append((base[:-1], base))

    batch = codecs.patch_blocks(pairs, layout)
    assert batch == [codecs.patch_block(*pair, layout) for pair in pairs]
    assert sum(encoded[0] == Method.SPARSE for encoded in batch) > 12
    for encoded, (plain, base) in zip(batch[:-1], pairs, strict=False):
        check_decodes(encoded, plain.tobytes(), base.tobytes())


def frame(*planes):
    return zstandard.compress(bytes.fromhex("".join(planes)))


@pytest.mark.parametrize(
    ("method", "body", "plain"),
    [
        (0, b"\1\2\3\4\5\6\7\0", "0102 0304 0506 0700"),
        (1, b"\2" + frame("01020304", "05060708"), "0105 0206 0307 0408"),
        (2, b"\2" + frame("00800140", "7f7f00ff"), "803f 80bf 0100 c07f"),
        (2, b"\4" + frame("0102", "0304", "0080", "7f7f"), "0103803f 020480bf"),
        (3, b"", "0100 0100 0100 0100"),
        (4, b"\2\2\0\0\0" + frame("0101", "0e", "00", "02"), "0100 ffff 0100 0101"),
        (5, b"\2" + frame("00010203", "00000000"), "0100 0000 0200 ffff"),
    ],
    ids=["raw", "planes", "bf16", "fp32", "unchanged", "sparse", "dense"],
)
def test_the_stored_format_does_not_change(method, body, plain):
    codecs.decode_block(seal(method, body, 8), block := bytearray(b"\1\0" * 4), block)
    assert block == bytes.fromhex(plain)
    assert seal(3, b"", 8).hex() == "03a337243d"


def test_any_damage_is_refused_before_a_byte_is_written():
    plain, base = stepped(4e-6, size_bytes=1024)
    patches = [codecs.patch_block(new, base, BF16) for new in (plain, base)]
    block = bytearray(base)
    for encoded in *patches, codecs.compress_block(plain, BF16):
        for at in range(len(encoded)):
            flipped = encoded[:at] + bytes([encoded[at] ^ 1 << at % 8]) + encoded[at + 1 :]
            for broken in flipped, encoded[:at], encoded + bytes(at + 1):
                with pytest.raises(CorruptData):
                    codecs.decode_block(broken, block, block)
        with pytest.raises(CorruptData, match="1022 bytes"):
            codecs.decode_block(encoded, memoryview(block)[2:], base[2:])
    for missing in None, base[2:]:
        with pytest.raises(CorruptData, match="no base"):
            codecs.decode_block(patches[0], block, missing)
    assert block == base


def test_a_read_only_block_is_not_patched():
    plain, base = stepped(4e-6)
    with pytest.raises(ValueError, match="read-only"):
        codecs.decode_block(codecs.patch_block(plain, base, BF16), base, base)
    assert base == stepped(4e-6)[1]


def test_a_hostile_block_cannot_make_the_decoder_allocate_much():
    bomb, half = zstandard.compress(bytes(100 * BLOCK_BYTES)), BLOCK_BYTES // 2
    unsized = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(100 * BLOCK_BYTES))
    hostile = [
        (Method.PLANES, b"\1" + bomb),
        (Method.DENSE, b"\1" + unsized),
        (Method.SPARSE, SPARSE_HEADER.pack(1, 50 * BLOCK_BYTES) + bomb),
        (Method.SPARSE, SPARSE_HEADER.pack(1, half) + zstandard.compress(b"\x7e" * 4 * half)),
    ]
    block = bytearray(BLOCK_BYTES)
    tracemalloc.start()
    try:
        for method, body in hostile:
            with pytest.raises(CorruptData):
                codecs.decode_block(seal(method, body, BLOCK_BYTES), block, block)
        assert tracemalloc.get_traced_memory()[1] < 16 * BLOCK_BYTES
    finally:
        tracemalloc.stop()


def test_threads_encode_and_decode_side_by_side():
    def round_trip(seed):
        plain, base = stepped(10.0 ** -(seed % 7), seed=seed)
        check_decodes(codecs.patch_block(plain, base, BF16), plain, base)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(round_trip, range(28)))
