import math
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import gguf
import grpc
import ml_dtypes
import numpy as np
import pytest

import tensorloft
from benchmarks.harness import peak_mb
from tensorloft import CorruptData, NotFound
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft.proto.v1.programs_pb2_grpc import ProgramServiceStub


def figures(stats):
    return stats.min, stats.max, stats.mean, stats.std, stats.norm


def numpy_figures(array):
    wide = np.asarray(array, np.float64)
    return pytest.approx((wide.min(), wide.max(), wide.mean(), wide.std(), np.linalg.norm(wide)))


def quantised(tmp_path, values, kind=gguf.GGMLQuantizationType.Q4_0):
    """Write a GGUF file with the one tensor "w", and return it with the floats that it holds."""
    blocks, path = gguf.quantize(values, kind), tmp_path / f"{kind.name}.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, gguf.dequantize(blocks, kind)


def test_each_tensor_is_summarised_under_its_path(loft):
    w = np.random.default_rng(0).normal(size=(700, 500)).astype(np.float32)
    low = [w.astype(ml_dtypes.bfloat16), w.astype(ml_dtypes.float8_e4m3fn)]
    version = loft.save("m", {"w": w, "low": low, "by": {7: np.int8(3)}, "name": "text", "lr": 0.1})

    found = loft.stats(version)

    assert set(found) == {("w",), ("low", 0), ("low", 1), ("by", 7)}
    assert figures(found["w",]) == numpy_figures(w)
    assert [figures(found["low", n]) for n in (0, 1)] == [numpy_figures(each) for each in low]
    assert (found["w"].dtype, found["w"].shape) == ("float32", (700, 500))
    assert loft.stats("m", "low") == {path: found[path] for path in [("low", 0), ("low", 1)]}


def test_nan_and_infinities_are_counted_apart_from_the_finite_values(loft):
    mixed = np.array([3, np.nan, -np.inf, 4, np.inf], ml_dtypes.bfloat16)
    loft.save("m", [mixed, np.full(2, np.nan), np.zeros((0, 3))])
    mixed, lost, empty = loft.stats("m").values()
    assert (*figures(mixed), mixed.nan_count, mixed.inf_count) == (3, 4, 3.5, 0.5, 5, 1, 2)
    assert (lost.nan_count, lost.norm, math.isnan(lost.mean)) == (2, 0, True)
    assert (empty.nan_count, empty.norm, math.isnan(empty.min)) == (0, 0, True)


def test_quantised_tensors_count_as_their_floats(loft, tmp_path):
    values = np.random.default_rng(0).normal(size=(300, 256)).astype(np.float32)
    path, floats = quantised(tmp_path, values)
    loft.push(path, "q")
    loft.save("f", {"w": values})

    assert figures(loft.stats("q")["w"]) == numpy_figures(floats)
    change = loft.diff("f", "q")["w"]
    assert (change.before, change.after) == ("float32[300, 256]", "Q4_0[300, 256]")
    assert change.max_abs == pytest.approx(np.abs(floats - values).max())
    row = loft.compute("q['w'][7]", {"q": "q"})
    assert (row.value.tolist(), row.bytes_read) == (floats[7].tolist(), 256 // 32 * 18)


def test_equal_bytes_of_another_dtype_or_shape_are_another_tensor(loft):
    ones = np.ones((2, 3), np.float32)
    loft.save("m", [ones, ones.view(np.int32)])
    loft.save("m", [ones.reshape(3, 2), ones])
    assert [each.max for each in loft.stats("m@1").values()] == [1, 0x3F800000]
    reshaped, recast = loft.diff("m@1", "m@2").values()
    assert (reshaped.status, reshaped.max_abs, recast.max_abs) == ("changed", None, 0x3F800000 - 1)


def test_a_diff_has_what_was_added_removed_and_changed(loft):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 400, 500)).astype(np.float32)
    b[:100] = a[:100]
    kept = {"same": a, "nan": math.nan, "word": "x"}
    loft.save("m", {**kept, "w": a, "gone": a, "lr": 0.5, "note": "a", "n": np.int64(2**60)})
    loft.save("m", {**kept, "w": b, "new": [1], "lr": 0.25, "note": b, "n": np.int64(2**60 + 1)})

    found = loft.diff("m@1", "m@2")

    assert {path: each.status for path, each in found.items()} == {
        **{(key,): "changed" for key in ("w", "lr", "note", "n")},
        ("gone",): "removed",
        ("new", 0): "added",
    }
    gaps, w = np.abs(b.astype(np.float64) - a), found["w"]
    assert (w.max_abs, w.changed_count, w.nonfinite_count) == (gaps.max(), 150_000, 0)
    assert (w.mean_abs, w.norm, w.relative_norm) == pytest.approx(
        (gaps.mean(), np.linalg.norm(gaps), np.linalg.norm(gaps) / np.linalg.norm(a)), 1e-5
    )
    assert [found[key].max_abs for key in ("lr", "n", "note", "gone")] == [0.25, 1, None, None]
    assert loft.diff("m", "m") == {}


def test_a_diff_counts_values_that_stopped_being_finite_apart(loft):
    loft.save("m", [np.array([1, 2, np.nan, np.inf, np.inf]), np.array([0.0])])
    loft.save("m", [np.array([1.5, np.nan, np.nan, np.inf, -np.inf]), np.array([-0.0])])
    lost, signed = loft.diff("m@1", "m@2").values()
    assert (lost.max_abs, lost.changed_count, lost.nonfinite_count) == (0.5, 3, 2)
    assert (signed.status, signed.max_abs) == ("changed", 0)


def test_a_diff_reads_nothing_of_equal_tensors_and_answers_are_kept_by_content(
    small_loft, without_blobs
):
    loft, (a, b, c) = small_loft, np.random.default_rng(1).normal(size=(3, 50))
    for tree in {"w": a}, {"w": b}, {"moved": a}, {"moved": b}, {"w": c}, {"w": c, "step": 1}:
        loft.save("kept", tree)
    stats, diff = loft.stats("kept@1")["w"], loft.diff("kept@1", "kept@2")["w"]

    with without_blobs():
        assert figures(loft.stats("kept@3")["moved"]) == figures(stats)
        assert loft.diff("kept@3", "kept@4")["moved"].max_abs == diff.max_abs
        assert list(loft.diff("kept@5", "kept@6")) == [("step",)]
        with pytest.raises(CorruptData, match="kept@5"):
            loft.stats("kept@5")


def test_a_workspace_gets_no_answer_from_anothers_cache(small_server, small_loft, without_blobs):
    tree = np.random.default_rng(2).normal(size=50)
    small_loft.access.add_workspace("other")
    with small_server.connect(workspace="other") as other:
        small_loft.stats(small_loft.save("private", tree))
        other.save("private", tree)
        with without_blobs(), pytest.raises(CorruptData):
            other.stats("private")


def test_saving_computes_nothing_and_deleting_drops_what_was_kept(small_server, small_loft):
    def rows():
        with sqlite3.connect(small_server.data / "catalog.sqlite") as catalog:
            return catalog.execute("SELECT count(*) FROM tensor_answers").fetchone()[0]

    before = rows()
    with small_loft.trial("sweep", "dropped") as trial:
        a, b = (trial.save(np.full(3, 77.0 + step), step=step) for step in range(2))
    assert rows() == before
    small_loft.stats(a), small_loft.stats(b), small_loft.diff(a, b)
    assert rows() == before + 3
    small_loft.delete(b, permanent=True)
    assert rows() == before + 1


def test_a_trial_names_its_last_finite_version_and_its_first_lost_one(loft):
    with loft.trial("sweep", "diverges") as trial:
        with pytest.raises(NotFound, match="no versions"):
            trial.last_finite()
        for step, value in enumerate([1, 2]):
            trial.save({"w": np.float32([value]), "best": math.inf}, step=10 * step)
        with pytest.raises(NotFound, match="only finite values"):
            trial.first_nonfinite()
        for step, value in enumerate([np.inf, 3, np.nan], 2):
            trial.save({"w": np.float32([value])}, step=10 * step)
        assert (trial.first_nonfinite().step, trial.last_finite().step) == (20, 30)


def test_shards_cut_another_way_make_no_difference(loft):
    whole = np.arange(24.0).reshape(4, 6)
    loft.save("m", whole)
    saves = [
        (tensorloft.Shard(whole[:, 3 * rank : 3 * rank + 3], (0, 3 * rank), whole.shape), rank)
        for rank in range(2)
    ]
    with ThreadPoolExecutor(2) as pool:
        ranks = {"world_size": 2, "save_id": "both"}
        list(pool.map(lambda save: loft.save("m", save[0], rank=save[1], **ranks), saves))
    assert loft.diff("m@1", "m@2") == {}
    assert figures(loft.stats("m@2")[()]) == numpy_figures(whole)


@pytest.mark.soak
def test_answers_for_fifty_thousand_leaves_fit_a_stock_clients_messages(server, workspace, loft):
    for shift in range(2):
        loft.save("wide", {f"{'k' * 60}{n}": np.float32([n + shift]) for n in range(50_000)})
    metadata = [("authorization", f"Bearer {server.token}"), ("tensorloft-workspace", workspace)]
    with grpc.insecure_channel(server.address) as channel:
        stub = ProgramServiceStub(channel)
        stats = stub.GetStats(pb.GetStatsRequest(ref="wide"), metadata=metadata)
        assert sum(len(page.tensors) for page in stats) == 50_000
        diffs = stub.Diff(pb.DiffRequest(ref_a="wide@1", ref_b="wide@2"), metadata=metadata)
        assert sum(len(page.leaves) for page in diffs) == 50_000


@pytest.mark.soak
def test_the_servers_memory_does_not_grow_with_a_tensor(start_server):
    server = start_server()
    with server.connect() as loft:
        for value in 1, 3:
            loft.save("large", np.broadcast_to(np.float32(value), (1 << 14, 1 << 13)))
        before_mb = peak_mb(server.process.pid)
        assert loft.stats("large")[()].mean == 3
        assert loft.diff("large@1", "large@2")[()].max_abs == 2
        assert peak_mb(server.process.pid) - before_mb < 50
