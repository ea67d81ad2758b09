"""Dtypes and memory layouts, in NumPy and JAX."""

import tracemalloc

import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorloft import InvalidInput
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.tensors.dtypes import DTYPES, dtype_of
from tensorloft._values.tensors.frameworks import to_framework
from tensorloft._values.tensors.memory import aligned_copy
from tensorloft._values.tensors.packing import pack, unpack
from tests.client.values.trees import (
    LAYOUTS,
    PLAIN_DTYPES,
    Encoded,
    exactly,
    random_array,
    round_trip,
)

PACKED = [row for row in DTYPES.values() if row.kind == "packed"]
JAX_DTYPES = [
    dtype for dtype in PLAIN_DTYPES if hasattr(jnp, dtype.name) and "float6_" not in dtype.name
]


def test_every_numeric_type_of_numpy_and_ml_dtypes_is_known():
    kinds = [*"?", *np.typecodes["AllInteger"], *np.typecodes["AllFloat"]]
    kinds += [
        kind
        for kind in vars(ml_dtypes).values()
        if isinstance(kind, type) and issubclass(kind, np.generic)
    ]

    assert {dtype_of(np.dtype(kind)).numpy for kind in kinds} == set(PLAIN_DTYPES)


@pytest.mark.parametrize("dtype", PLAIN_DTYPES, ids=str)
def test_every_dtype_comes_back_bit_for_bit_from_every_layout(dtype):
    tree = [
        layout(random_array(dtype, shape))
        for shape in [(), (0, 3), (5,), (4, 3, 6)]
        for layout in LAYOUTS.values()
    ]

    restored = round_trip(tree)

    assert exactly(restored) == exactly(tree)
    assert all(array.flags.writeable and array.flags.c_contiguous for array in restored)


@pytest.mark.parametrize("dtype", ["i2", "u8", "f4", "c16", ml_dtypes.bfloat16])
def test_a_big_endian_array_keeps_its_values(dtype):
    native = np.arange(6).reshape(2, 3).astype(dtype)
    swapped = native.byteswap().view(native.dtype.newbyteorder())

    assert exactly(round_trip([swapped, swapped.T])) == exactly([native, native.T])


def test_an_array_at_an_odd_address_or_in_a_file_or_of_a_subclass_is_an_array(tmp_path):
    odd = np.frombuffer(bytes(range(17)), np.float32, offset=1)
    np.save(tmp_path / "a.npy", odd)
    field = np.array([(1, 2.5), (2, 3.5)], "i1,f4")["f1"]
    tree = [odd, np.load(tmp_path / "a.npy", mmap_mode="r"), odd.view(np.recarray), field]

    assert exactly(round_trip(tree)) == exactly([odd, odd, odd, field])


def test_a_view_stores_only_its_own_elements_and_is_not_copied():
    flat = np.arange(1000.0)

    head, gapped = encode_tree([flat[10:14], flat[::100]]).sources

    assert (head.size_bytes, gapped.size_bytes) == (32, 80)
    assert np.shares_memory(next(head.chunks()), flat)


@pytest.mark.parametrize("shape", [(40, 1 << 18), (2, 5 << 20), (10 << 20,)], ids=str)
def test_a_large_array_in_another_layout_is_put_in_order_a_little_at_a_time(shape):
    array = np.arange(10 << 20, dtype=np.float32).reshape(shape)[..., ::-1]
    expected = memoryview(array.tobytes())
    tracemalloc.start()
    try:
        for chunk in encode_tree(array).sources[0].chunks():
            assert np.array_equal(chunk, expected[: len(chunk)])
            expected = expected[len(chunk) :]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert not expected
    assert peak_bytes < array.nbytes / 3


def test_captured_values_are_those_at_the_call():
    tree = {"plain": np.ones(3), "large and transposed": np.ones((1024, 1024)).T, "list": [1]}
    before = exactly(tree)

    stored = Encoded(tree, capture=True)
    for value in tree.values():
        value[0] = 2

    assert exactly(stored.load()) == before


@given(st.sampled_from(PACKED), st.lists(st.integers(0, 9), max_size=3).map(tuple))
def test_packing_puts_the_first_value_in_the_lowest_bits(dtype, shape):
    values = random_array(dtype.numpy, shape)
    bits = np.unpackbits(values.reshape(-1, 1).view(np.uint8), axis=1, bitorder="little")
    expected = np.packbits(bits[:, : dtype.bits], bitorder="little")

    assert pack(values).tobytes() == expected.tobytes()
    assert exactly(unpack(expected, dtype, shape)) == exactly(values)


def test_packed_fp4_loads_with_its_logical_shape():
    data = aligned_copy(np.array([0x21, 0xF7], np.uint8))

    for framework in "numpy", "jax":
        values = to_framework(data, DTYPES["float4_e2m1fn_packed"], (1, 4), framework)

        assert np.asarray(values).astype(float).tolist() == [[0.5, 1, 6, -6]]


def test_an_unknown_dtype_is_named_with_its_path():
    stored = Encoded({"w": np.zeros(1)})
    stored.manifest.leaves[0].tensor.dtype = "float7"

    with pytest.raises(InvalidInput, match="at w: unknown dtype 'float7'"):
        stored.load()


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K"])
def test_quantised_blocks_load_raw_or_as_the_floats_that_gguf_gives(name):
    dtype, shape = DTYPES[name], (5, 1 << 18)
    blocks = random_array(np.uint8, dtype.grid(shape))
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])

    raw = to_framework(aligned_copy(blocks), dtype, shape, "numpy")
    floats = to_framework(aligned_copy(blocks), dtype, shape, "numpy", dequantize=True)

    assert exactly(raw) == exactly(blocks)
    np.testing.assert_array_equal(floats, expected, strict=True)


def test_blocks_that_gguf_cannot_read_as_floats_are_refused():
    with pytest.raises(InvalidInput, match="cannot read Q8_K as floats"):
        to_framework(np.zeros(292, np.uint8), DTYPES["Q8_K"], (256,), "numpy", dequantize=True)


@pytest.mark.parametrize("dtype", JAX_DTYPES, ids=str)
def test_jax_arrays_come_back_bit_for_bit_on_the_memory_that_was_read(dtype):
    values = [random_array(dtype, shape) for shape in [(4, 8), (), (0, 2)]]
    with jax.enable_x64():
        stored = Encoded(jax.device_put(values))
        restored = stored.load(framework="jax")

    assert all(isinstance(array, jax.Array) for array in restored)
    assert exactly([np.asarray(array) for array in restored]) == exactly(values)
    if f"{dtype.name}_packed" not in DTYPES:  # JAX packs those itself.
        assert restored[0].unsafe_buffer_pointer() == stored.given[0].ctypes.data


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64", "complex128"])
def test_jax_is_never_left_to_narrow_a_tensor(dtype):
    with pytest.raises(InvalidInput, match=f"at n: JAX would narrow this {dtype}.*jax_enable_x64"):
        round_trip({"n": np.array([2**40 + 1], dtype)}, framework="jax")


def test_a_dtype_that_jax_lacks_is_refused_and_scalars_stay_scalars():
    for name in "float128", "float6_e2m3fn", "complex32":
        with pytest.raises(InvalidInput, match=f"JAX cannot hold this {name}"):
            round_trip(np.zeros(1, name), framework="jax")

    scalars = [np.float64(0.1), 2**40]
    assert exactly(round_trip(scalars, framework="jax")) == exactly(scalars)


def test_a_jax_value_without_data_is_refused():
    deleted = jnp.ones(2)
    deleted.delete()

    with pytest.raises(InvalidInput, match="at w: the JAX array was deleted or donated"):
        encode_tree({"w": deleted})
    with pytest.raises(InvalidInput, match="at w: a traced JAX value"):
        jax.jit(lambda w: encode_tree({"w": w}))(1.0)


def test_an_unknown_framework_is_refused_even_for_a_tree_without_tensors():
    with pytest.raises(InvalidInput, match="unknown framework 'os'; use 'numpy'"):
        round_trip({}, framework="os")
