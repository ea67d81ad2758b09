import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tensorloft._values.tensors.dtypes import DTYPES
from tensorloft.proto.v1.manifest_pb2 import Tensor
from tensorloft_server.programs.grouping import MOST_GROUPS, group_names
from tensorloft_server.programs.summaries import Summary, merge, summarise


def summary_of(array, chunk_bytes=1 << 20):
    data = array.tobytes()
    chunks = [data[start : start + chunk_bytes] for start in range(0, len(data), chunk_bytes)]
    summary = summarise(Tensor(dtype=array.dtype.name, shape=array.shape), chunks)
    return Summary.decode(summary.encode())


@pytest.mark.parametrize(
    "name", [name for name, row in DTYPES.items() if row.kind == "plain" and row.block_bytes <= 4]
)
@pytest.mark.parametrize("size", [300, 140_001])
def test_any_bits_of_any_dtype_give_what_numpy_gives_in_float64(name, size):
    dtype = DTYPES[name].numpy
    most = 2 if name == "bool" else 2 ** DTYPES.get(f"{name}_packed", DTYPES["uint8"]).bits
    array = np.random.default_rng(0).integers(0, most, size * dtype.itemsize, np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        wide = array.astype(np.complex128 if "complex" in name else np.float64)
    finite = wide[np.isfinite(wide)]
    finite = np.abs(finite) if "complex" in name else finite

    found = summary_of(array, chunk_bytes=100_003)

    assert (found.count, found.nan_count) == (len(finite), np.isnan(wide).sum())
    assert found.count + found.nan_count + found.inf_count == size
    assert (found.min, found.max) == (finite.min(), finite.max())
    assert found.mean == pytest.approx(finite.mean(), abs=1e-12 * np.abs(finite).max())
    assert (found.std, found.norm) == pytest.approx((finite.std(), np.linalg.norm(finite)), 1e-11)
    assert found.bins.sum() == found.count


@given(st.lists(arrays(np.float64, st.integers(0, 6)), min_size=1, max_size=4))
def test_merged_parts_are_right_at_the_ends_of_the_range_of_float64(parts):
    found = merge(map(summary_of, parts))
    finite = [Fraction(value) for value in np.concatenate(parts) if math.isfinite(value)]
    assert found.count == len(finite)
    if finite:
        peak, mean = max(map(abs, finite)) or 1, sum(finite) / len(finite)
        std = math.sqrt(sum((each - mean) ** 2 for each in finite) / len(finite) / peak**2)
        slack = float(peak) * 1e-12 + 1e-322
        assert found.mean == pytest.approx(float(mean), abs=slack)
        assert found.std == pytest.approx(std * float(peak), abs=slack)
        assert found.norm == pytest.approx(math.hypot(*finite), abs=slack)
        edges, counts = found.histogram(30)
        assert (edges[0], edges[-1], counts.sum()) == (min(finite), max(finite), len(finite))
        assert (counts >= 0).all()


def test_a_large_offset_does_not_cost_the_spread_its_digits():
    array = 1e9 + np.random.default_rng(0).normal(size=200_000)
    assert summary_of(array).std == pytest.approx(array.std(), 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_histogram_of_merged_tensors_is_near_numpys(dtype):
    random = np.random.default_rng(0)
    parts = [random.normal(mean, 0.02, 150_000).astype(dtype) for mean in (0, 0.05)]
    edges, counts = merge(map(summary_of, parts)).histogram(30)
    expected, _ = np.histogram(np.concatenate(parts).astype(np.float64), edges)
    assert np.abs(counts - expected).max() < 0.05 * expected.max()


def test_few_tensors_are_each_a_group():
    paths = [("layers", 0, "w"), ("layers", 1, "w"), ("a/b",)]
    assert group_names(paths) == ["layers.0.w", "layers.1.w", "a.b"]
    assert group_names([()]) == [""]


def test_the_same_weight_of_every_layer_is_one_group():
    paths = [(f"h.{n}.{kind}.weight",) for n in range(100) for kind in ("ln_f", "fc1", "fc2")]
    assert set(group_names(paths)) == {"h.*.ln_f.weight", "h.*.fc1.weight", "h.*.fc2.weight"}


@given(st.lists(st.lists(st.text("ab./1\0", max_size=5) | st.integers(0, 30)), max_size=60))
def test_there_are_never_more_groups_than_can_be_read(paths):
    assert len(set(group_names(paths))) <= MOST_GROUPS
