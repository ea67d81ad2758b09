import dataclasses
from collections import OrderedDict, namedtuple

import grpc
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tensorloft
from tensorloft import Batch, InvalidInput, NotFound, ProgramError, programs
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft.proto.v1.programs_pb2_grpc import ProgramServiceStub
from tests.client.programs import test_compiler
from tests.server.programs.oracle import assert_same, in_python


def checkpoint(seed):
    random = np.random.default_rng(seed)
    layers = [{"w": random.normal(size=(48, 32)).astype(np.float32)} for _ in range(3)]
    return {"layers": layers, "head": random.normal(size=32), "step": seed}


def save_checkpoints(loft, count):
    return [loft.save("m", checkpoint(seed)).ref for seed in range(count)]


def spectral_norm(tree):
    v = np.ones(tree["layers"][1]["w"].shape[1])
    sigma, change = 0.0, 1.0
    while change > 1e-10:
        u = tree["layers"][1]["w"] @ v
        v = tree["layers"][1]["w"].T @ (u / np.linalg.norm(u))
        change = abs(np.linalg.norm(v) - sigma)
        sigma = np.linalg.norm(v)
    return sigma


def test_power_iteration_over_twenty_checkpoints_reads_twenty_tensors_once(loft):
    refs = save_checkpoints(loft, 20)

    result = loft.compute(spectral_norm, {"tree": Batch(refs)})

    assert (result.tensors_read, result.bytes_read) == (20, 20 * 48 * 32 * 4)
    trees = [loft.load(ref) for ref in refs]
    assert result.value == pytest.approx([spectral_norm(tree) for tree in trees], 1e-9)
    exact = [np.linalg.norm(tree["layers"][1]["w"], 2) for tree in trees]
    assert result.value == pytest.approx(exact, 1e-5)


def test_a_branch_not_taken_reads_nothing(loft):
    def f(t):
        unused, shape = t["layers"][0]["w"], t["layers"][2]["w"].shape
        if t["step"] == 1:
            return t["head"].sum()
        return unused.sum() + t["absent"] if t["step"] > 9 else shape

    result = loft.compute(f, {"t": Batch(save_checkpoints(loft, 3))})
    assert result.value == [(48, 32), checkpoint(1)["head"].sum(), (48, 32)]
    assert (result.tensors_read, result.bytes_read) == (1, 32 * 8)


def test_the_whole_language_gives_what_python_gives_on_loaded_trees(loft):
    refs = [loft.save("t", test_compiler.tree(seed)) for seed in range(5)]
    trees = [loft.load(ref) for ref in refs]
    for function in test_compiler.FUNCTIONS:
        found = loft.compute(function, {"t": Batch(refs)}).value
        assert_same(found, [in_python(function, tree) for tree in trees])


@dataclasses.dataclass
class State:
    params: dict
    moments: tuple


def test_trees_of_any_kind_are_walked_and_returned_as_load_gives_them(loft):
    moments = namedtuple("Moments", "mu count")(np.ones(2, ml_dtypes.float8_e5m2), np.int32(4))
    loft.save("s", State(OrderedDict({"z": np.zeros((0, 2)), 3: np.array(1.5)}), moments))
    loaded = loft.load("s")

    found = loft.compute(lambda s: (s.params, s.moments.count + 1, s.params[3].dtype), {"s": "s"})
    assert_same(found.value, (loaded.params, np.int32(5), "float64"))
    assert_same(tuple(loft.compute("s", {"s": "s"}).value.moments), tuple(loaded.moments))


def test_inputs_are_trees_lists_batches_and_plain_values(loft):
    refs = save_checkpoints(loft, 3)

    def f(all, one, scale, shift=100):
        return [len(all), all[-1]["step"], one["step"] * scale + shift]

    inputs = {"all": refs, "one": Batch(loft.versions("m")[1:]), "scale": Batch([10, 0.5])}
    assert loft.compute(f, inputs).value == [[3, 2, 110], [3, 2, 101.0]]
    assert loft.compute("len(x)", {"x": Batch([refs, refs[:1]])}).value == [3, 1]
    assert loft.compute("x", {"x": Batch([])}).value == []
    assert loft.compute("m['head'] @ v", {"m": "m", "v": np.ones(32)}).value == pytest.approx(
        checkpoint(2)["head"].sum()
    )


def test_a_tensor_that_every_member_shares_is_read_once(loft):
    refs = save_checkpoints(loft, 4)
    result = loft.compute("norm(b['head'] - a['head'])", {"a": refs[0], "b": Batch(refs)})
    assert (result.value[0], result.tensors_read, result.bytes_read) == (0, 4, 4 * 32 * 8)


@pytest.mark.parametrize(
    ("index", "rows"),
    [("3", 1), ("-1, ::2", 1), ("10:14, [1, 5]", 4), ("np.int64(2), 7", 1), ("::2", 600)],
)
def test_indexing_a_tensor_reads_only_its_rows(loft, index, rows):
    w = np.random.default_rng(0).normal(size=(600, 100))
    loft.save("m", {"w": w})
    result = loft.compute(f"m['w'][{index}]", {"m": "m"})
    assert_same(result.value, eval(f"w[{index}]"))
    assert (result.tensors_read, result.bytes_read) == (1, rows * 800)


def test_a_result_larger_than_a_message_arrives_whole_and_writable(loft):
    whole, turned = loft.compute("[np.arange(1e6), np.arange(1e6).reshape(1000, -1).T]", {}).value
    np.testing.assert_array_equal(turned.T.ravel(), whole)
    assert whole[-1] == 999_999
    assert whole.flags.writeable


def test_averaging_checkpoints_is_one_call(loft):
    refs = save_checkpoints(loft, 5)

    result = loft.compute("sum(m) / len(m)", {"m": refs}, save_as="mean", map_leaves=True)

    assert (result.value, result.version.ref, result.tensors_read) == (None, "mean@1", 20)
    expected = jax.tree.map(lambda *each: sum(each) / 5, *map(checkpoint, range(5)))
    mean = loft.load("mean")
    assert_same([mean["layers"], mean["head"]], [expected["layers"], expected["head"]])
    assert mean["step"] == 0


def test_a_cast_keeps_what_is_no_weight_and_shares_what_it_leaves_alone(loft):
    rest = {"ids": np.arange(3), "key": jax.random.key(1), "schedule": tensorloft.HostCallback(abs)}
    loft.save("m", {"w": np.float32([1.5, 1e-3]), "none": None, **rest})

    def cast(x):
        return x.astype(ml_dtypes.bfloat16) if x.dtype == np.float32 else x

    assert loft.compute(cast, {"x": "m"}, save_as="half", map_leaves=True).tensors_read == 1
    assert list(loft.diff("m", "half")) == [("w",)]
    assert_same(loft.load("half", "w"), np.float32([1.5, 1e-3]).astype(ml_dtypes.bfloat16))


def test_a_mapped_file_pulls_with_its_metadata(loft, tmp_path):
    safetensors.numpy.save_file({"w": np.ones(3)}, tmp_path / "in.safetensors", {"format": "pt"})
    loft.push(tmp_path / "in.safetensors", "m")
    loft.compute("2 * x", {"x": "m"}, save_as="twice", map_leaves=True)
    loft.pull("twice", tmp_path / "out.safetensors")
    with safetensors.safe_open(tmp_path / "out.safetensors", "numpy") as file:
        assert (file.metadata(), file.get_tensor("w").tolist()) == ({"format": "pt"}, [2, 2, 2])


def test_mapping_matches_leaves_by_path_and_may_give_a_subtree_for_each(loft):
    loft.save("a", {"y": np.array([1, 5]), "x": np.array([2, 3]), "k": jax.random.key(0)})
    loft.save("b", OrderedDict(y=np.array(10), k=0, x=np.array(100)))
    loft.save("c", {"x": np.array(1), "k": 0})
    inputs = {"a": "a", "b": Batch(["b", "b"])}

    found = loft.compute("{'top': (a * b).max(), 'all': a}", inputs, map_leaves=True).value

    assert [(each["x"]["top"], each["y"]["top"]) for each in found] == [(300, 50)] * 2
    assert (found[1]["y"]["all"].tolist(), found[1]["k"].tolist()) == ([1, 5], [0, 0])
    assert loft.compute(np.sum, {"a": "a"}, map_leaves=True).value["y"] == 6
    with pytest.raises(ProgramError, match="a has y and c does not"):
        loft.compute("a + c", {"a": "a", "c": "c"}, map_leaves=True)


def test_a_program_built_by_hand_runs(loft):
    done = programs.Block([programs.PopOp(["small"])], programs.halt_op())
    test = programs.Block([programs.PrimOp(["x", "limit"], "small", "lt")])
    double = programs.Block([programs.PrimOp(["x", "x"], "x", "add")], programs.GotoOp(test))
    test.terminator = programs.BranchOp("small", double, done)
    graph = programs.ControlFlowGraph([test, double, done])
    function = programs.Function(graph, ["x", "limit"], ["x", "limit"], None)
    result = loft.compute(function, {"x": Batch([1, 3]), "limit": 20})
    assert result.value == [(32, 20), (24, 20)]


def test_a_stock_stub_runs_a_program_and_a_repeated_request_saves_once(server, workspace, loft):
    loft.save("m", np.float32([3, 4]))
    op = {"prim": {"function": "np.linalg.norm", "vars_in": ["x"], "vars_out": ["y"]}}
    main = {"vars_in": ["x"], "vars_out": ["y"], "blocks": [{"instructions": [op], "halt": {}}]}
    request = {"program": {"functions": [main]}, "inputs": [{"name": "x", "value": {"ref": "m"}}]}
    metadata = [("authorization", f"Bearer {server.token}"), ("tensorloft-workspace", workspace)]
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        run = ProgramServiceStub(channel).RunProgram
        data, manifest, last = run(pb.RunProgramRequest(**request), metadata=metadata)
        saving = pb.RunProgramRequest(**request, save_as="norm", request_id="once")
        [first], [again] = (list(run(saving, metadata=metadata)) for _ in range(2))
    assert Manifest.FromString(manifest.manifest).leaves[0].tensor.dtype == "float32"
    assert (data.data, last.outcome.tensors_read) == (np.float32(5).tobytes(), 1)
    assert first.outcome.version == again.outcome.version
    assert len(loft.versions("norm")) == 1


def test_a_result_that_cannot_be_stored_is_named(loft):
    def too_deep(result):
        for _ in range(300):
            result = [result]
        return result

    with pytest.raises(ProgramError, match="cannot be returned"):
        loft.compute(too_deep, {"result": 1})


@pytest.mark.parametrize(
    ("expression", "inputs", "options", "error", "cause"),
    [
        ("m['tail']", {"m": "m"}, {}, ProgramError, "line 1 .*no key 'tail' among 'layers'"),
        ("1 // m['step']", {"m": Batch(["m@2", "m@1"])}, {}, ProgramError, "member 1 .*m@1"),
        ("x @ x", {"x": "m"}, {"map_leaves": True}, ProgramError, r"leaf layers\[0\].w"),
        ("m", {"m": "m@9"}, {}, NotFound, "no version 9"),
        ("a", {"a": Batch([1]), "b": Batch([1, 2])}, {}, InvalidInput, "1 and 2 members"),
        ("a", {"a": 1}, {"map_leaves": True}, InvalidInput, "needs a stored tree"),
        ("a", {"a": object()}, {}, InvalidInput, "input 'a' cannot be sent"),
        ("a", ["m"], {}, InvalidInput, "must be a dict"),
        ("1", {}, {"save_as": "a@1"}, InvalidInput, "@"),
        (spectral_norm, {"t": "m"}, {}, InvalidInput, "takes 'tree', but the inputs are 't'"),
    ],
)
def test_a_mistake_is_named(loft, expression, inputs, options, error, cause):
    save_checkpoints(loft, 2)
    with pytest.raises(error, match=cause):
        loft.compute(expression, inputs, **options)


def test_a_run_that_fails_part_way_saves_nothing(loft):
    loft.save("m", [np.ones(1 << 20), np.ones((2, 3))])
    with pytest.raises(ProgramError):
        loft.compute("x[0] * x @ x", {"x": "m"}, save_as="out", map_leaves=True)
    assert [each.name for each in loft.trees()] == ["m"]


def test_a_mapped_array_of_no_axes_stays_an_array_and_a_scalar_a_scalar(loft):
    version = loft.save("t", [np.array(3, np.float32), np.float32(5)])
    mean = loft.compute("sum(w) / len(w)", {"w": [version] * 2}, map_leaves=True, save_as="mean")
    assert [(type(each), each) for each in loft.load(mean.version)] == [
        (np.ndarray, 3),
        (np.float32, 5),
    ]
