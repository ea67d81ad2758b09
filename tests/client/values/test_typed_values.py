"""Paths, dates, dtypes and the like, as leaves, keys and static fields."""

import array
import dataclasses
import datetime as dt
import io
import json
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from uuid import UUID
from zoneinfo import ZoneInfo

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

from tensorloft import InvalidInput
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.structure import typed_values
from tensorloft._values.structure.annotations import TYPED_VALUES
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.standins import STATIC
from tensorloft._values.structure.typed_values import TypedValue
from tests.client.values.trees import Encoded, round_trip
from tests.support import needs

PARIS = ZoneInfo("Europe/Paris")
HASHABLE = [
    *(Path("runs/a b"), Path("caf\udce9"), PurePosixPath("/a"), PureWindowsPath("C:/a")),
    *(dt.datetime(2025, 1, 2, 3, 4, 5, 6), dt.datetime(2025, 1, 2, tzinfo=dt.UTC)),
    dt.datetime(2025, 10, 26, 2, 30, tzinfo=PARIS, fold=1),
    *(dt.date(2025, 1, 2), dt.time(3, 4), dt.timedelta(-1, 2, 3), dt.UTC, PARIS),
    *(Decimal("1.10"), Decimal("-Infinity"), Fraction(2**70, 3), UUID(int=7), range(1, 9, 2)),
    *(np.dtype("float32"), np.dtype(">i2"), np.dtype("U3"), np.dtype("M8[ns]")),
    *(np.dtype(ml_dtypes.bfloat16), np.float16, np.bool_, ml_dtypes.bfloat16),
]
VALUES = [*HASHABLE, bytearray(b"\0a"), slice(None, Fraction(1, 2), -1), Decimal("NaN"), {Path()}]
VALUES += [array.array("f", [0.1, -0.0]), array.array("Q", [2**64 - 1]), array.array("b")]


@dataclasses.dataclass
class Config:
    size: int
    option: object = dataclasses.field(metadata={STATIC: True})


def same(found, expected):
    return (type(found), repr(found)) == (type(expected), repr(expected))


def check_everywhere(value):
    assert same(round_trip(value), value)
    assert same(round_trip([value], like=[value])[0], value)
    assert same(round_trip(Config(1, [value])).option[0], value)


def check_as_key(value):
    tree = {value: 1, (value, 0): 2, "text": 3}
    for restored in round_trip(tree), round_trip(tree, like=tree):
        assert same(restored, tree)
    outline = Outline(encode_tree(tree).manifest)
    assert outline.manifest.leaves[outline.leaf_number([value])].literal.integer == 1


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_plain_value_comes_back_as_a_leaf_and_as_a_static_field(value):
    check_everywhere(value)


@pytest.mark.parametrize("value", HASHABLE, ids=ascii)
def test_a_plain_value_can_be_a_key(value):
    check_as_key(value)


def test_the_constants_of_torch_and_jax_come_back():
    torch, jnp = needs.module("torch"), needs.module("jax.numpy")
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    others = [torch.device("cuda:1"), torch.sparse_csr, torch.per_tensor_affine, torch.__version__]

    for value in *dtypes, *others, torch.channels_last, jnp.bfloat16, jnp.bool_, jnp.int32:
        check_everywhere(value)
        check_as_key(value)


def test_without_its_library_a_value_loads_as_a_stand_in_that_saves_the_same(monkeypatch):
    torch = needs.module("torch")
    stored = Encoded({torch.device("cpu"): torch.bfloat16})

    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        stand_in = stored.load()
        assert "torch" not in sys.modules

    assert repr(stand_in) == "{torch.device('cpu'): torch.dtype('bfloat16')}"
    assert round_trip(stand_in) == {torch.device("cpu"): torch.bfloat16}


@pytest.mark.parametrize("name", ["_dynamo", "onnx", "load", "../etc/passwd"])
@pytest.mark.parametrize("kind", ["torch.dtype", "jax.type", "zone"])
def test_a_stored_name_finds_nothing_but_a_value_of_its_type(kind, name):
    needs.module("torch"), needs.module("jax.numpy"), round_trip(PARIS)
    modules = set(sys.modules)

    assert round_trip(TypedValue(kind, name)) == TypedValue(kind, name)
    assert set(sys.modules) == modules


def test_a_malformed_or_unknown_value_raises_only_typed_errors():
    for kind in typed_values._MAKERS:
        for plain in "?", 7, 1e300, b"\xff", (), (1, 0, 0), ("x", 1, 2), [[]], 2**70:
            try:
                round_trip({"a": TypedValue(kind, plain)})
            except InvalidInput as error:
                assert str(error).startswith("at a: a stored value is malformed")
    with pytest.raises(InvalidInput, match=r"at a: the type 'os\.system' .* upgrade"):
        round_trip({"a": TypedValue("os.system", "true")})


def test_a_literal_of_a_later_release_is_not_read_as_none():
    manifest = encode_tree(1).manifest
    manifest.leaves[0].literal.ParseFromString(b"\xf8\x01\x01")
    with pytest.raises(InvalidInput, match="newer Tensorloft"):
        Outline(manifest)


@pytest.mark.parametrize("new", [Path(), {Path()}, {(Path(), 1): 1}, Config(1, Path())], ids=repr)
def test_only_the_part_with_a_typed_value_is_marked_for_older_clients_to_refuse(new):
    outline = Outline(encode_tree({"new": new, "old": Config(1, "text")}).manifest)

    kinds = [[each.kind for each in outline.subtree(key)[0].annotations] for key in ("new", "old")]

    assert [TYPED_VALUES in each for each in kinds] == [True, False]


def test_the_server_and_the_command_work_on_typed_values(loft, cli, tmp_path):
    torch = needs.module("torch")
    tree = {"out": Path("a"), "dtype": torch.float16, "by": {dt.date(2025, 1, 2): np.ones(2)}}
    tree |= {"mask": torch.eye(2).to_sparse(), "size": torch.Size([3])}
    first, second = loft.save("t", tree), loft.save("t", tree | {"out": Path("b")})

    (change,) = loft.diff(first, second).values()
    assert (change.before, change.after) == ("path('a')", "path('b')")
    assert len(loft.stats(first)) == 3
    assert loft.load(first, path=("by", dt.date(2025, 1, 2))).tolist() == [1, 1]

    copy = loft.compute("t", {"t": first}).value
    assert (copy["out"], copy["dtype"], list(copy["by"])) == (
        Path("a"),
        torch.float16,
        [*tree["by"]],
    )
    assert round_trip(copy, framework="torch")["mask"].to_dense().tolist() == [[1, 0], [0, 1]]
    assert loft.compute("t['mask']['values'].sum()", {"t": first}).value == 2
    doubled = loft.compute("t * 2", {"t": first}, save_as="doubled", map_leaves=True).version
    assert loft.load(doubled, path="out") == Path("a")

    assert "torch.dtype('float16')" in cli("show", "t").stdout
    assert "date('2025-01-02')" in cli("stats", "t").stdout
    for name in "t.npz", "t.gguf", "t.safetensors":
        loft.pull(first, tmp_path / name)
    with safe_open(tmp_path / name, "numpy") as file:
        assert (file.metadata()["out"], file.metadata()["dtype"]) == ("a", "float16")
        assert json.loads(file.metadata()["mask"])["shape"] == [2, 2]


def test_a_buffer_of_bytes_comes_back_whole_and_ready_to_read():
    (written := io.BytesIO()).write(b"\0state")
    buffer, view = round_trip([written, memoryview(b"abcd")[::2]])
    assert (type(buffer), buffer.read(), written.tell()) == (io.BytesIO, b"\0state", 6)
    assert (type(view), bytes(view)) == (memoryview, b"ac")
    with pytest.raises(InvalidInput, match="cannot be a key"):
        encode_tree({written: 1})
    written.close()
    with pytest.raises(InvalidInput, match="is closed"):
        encode_tree([written])
