import itertools
import math

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorloft
from tensorloft._values.manifests.sources import Box
from tensorloft_server.trees import slicing
from tests.support.relay import Relay
from tests.support.trees import MIB, noise, same

DTYPES = ["uint8", "float16", "float32", "complex128", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)


def indices(shape):
    return arrays.basic_indices(shape, allow_newaxis=True, allow_ellipsis=True)


@given(shape=SHAPES, dtype=st.sampled_from(DTYPES), data=st.data())
@settings(max_examples=40)
def test_any_basic_index_gives_what_numpy_gives(loft, shape, dtype, data):
    raw = np.random.default_rng(0).bytes(math.prod(shape) * np.dtype(dtype).itemsize)
    array = np.frombuffer(raw, dtype).reshape(shape)
    tensor = loft.tensor(loft.save("t", {"w": array}), "w")
    assert (tensor.shape, tensor.dtype) == (array.shape, array.dtype)
    for index in data.draw(st.lists(indices(shape), min_size=3, max_size=3)):
        part = tensor[index]
        assert same(part, np.asarray(array[index]))
        assert part.flags.writeable


def test_indices_that_cross_blocks_and_messages_give_what_numpy_gives(one_lane):
    array = noise(0, 12 * MIB).reshape(6, 1024, 512)
    tensor = one_lane.tensor(one_lane.save("t", array))

    @given(indices(array.shape))
    def check(index):
        assert same(tensor[index], np.asarray(array[index]))

    check()


@given(shape=arrays.array_shapes(max_dims=3, max_side=9), data=st.data())
@settings(max_examples=300)
def test_any_cut_of_any_tiling_reads_only_the_blocks_that_it_needs(shape, data):
    array = np.arange(math.prod(shape), dtype=np.uint16).reshape(shape)
    edges = [sorted({0, n} | data.draw(st.sets(st.integers(0, n), max_size=2))) for n in shape]
    selection = tuple(range(n)[data.draw(st.slices(n))] for n in shape)
    selection = tuple(axis if axis.step > 0 else axis[::-1] for axis in selection)
    expected = array[np.ix_(*selection)]

    def piece(spans):
        stored = array[tuple(slice(*span) for span in spans)]

        def read(start, end):
            for at in range(start, end, 8):
                block = stored.tobytes()[at : at + 8]
                assert np.isin(np.frombuffer(block, np.uint16), expected).any()
                yield block

        return slicing.StoredPiece(Box(tuple(low for low, _ in spans), stored.shape), 8, read)

    pieces = list(map(piece, itertools.product(*map(itertools.pairwise, edges))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slicing, "MESSAGE_BYTES", 16)
        patch.setattr(slicing, "_WINDOW_BYTES", 32)
        assert b"".join(slicing.cut(pieces, 2, selection)) == expected.tobytes()


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (3, "outside axis 0"),
        ((0, -5), "outside axis 1"),
        ((0, 0, 0), "too many"),
        ((..., ...), "only one"),
        ([0, 1], "cannot index"),
        (True, "cannot index"),
        (slice(None, None, 0), "cannot index"),
    ],
)
def test_a_bad_index_is_refused_as_numpy_refuses_one(one_lane, index, cause):
    tensor = one_lane.tensor(one_lane.save("t", np.zeros((3, 4))))
    with pytest.raises(IndexError, match=cause) as raised:
        tensor[index]
    assert isinstance(raised.value, tensorloft.InvalidInput)


def test_a_lazy_tensor_stays_with_its_version_and_is_an_array_to_others(loft):
    loft.save("t", noise(0))
    tensor = loft.tensor("t")
    loft.save("t", noise(1))
    assert same(np.from_dlpack(tensor), noise(0))
    assert same(np.asarray(tensor), noise(0))
    loft.delete("t@1")
    with pytest.raises(tensorloft.NotFound):
        tensor[:2]


@pytest.mark.parametrize("side", [4096, pytest.param(16384, marks=pytest.mark.soak)])
def test_a_row_a_column_or_a_leaf_moves_little_more_than_itself(
    start_server, side, record_property
):
    matrix = np.arange(side * side, dtype=np.int32).reshape(side, side)
    server = start_server()
    with server.connect() as loft:
        loft.save("t", {"matrix": matrix, "bias": noise(0)})
    process = psutil.Process(server.process.pid)
    with Relay(server) as relay, relay.connect() as loft:
        tensor = loft.tensor("t", "matrix")
        for name, read, expected in (
            ("4 KiB", lambda: tensor[77, 100:1124], matrix[77, 100:1124]),
            ("leaf", lambda: loft.load("t", "bias"), noise(0)),
            ("column", lambda: tensor[:, 1234], matrix[:, 1234]),
        ):
            relay.moved_bytes, before = 0, process.io_counters().read_chars
            assert same(read(), expected)
            record_property(name, relay.moved_bytes)
            assert relay.moved_bytes < expected.nbytes + 4096
            if name != "column":  # Which has a value in every block.
                assert process.io_counters().read_chars - before < MIB
