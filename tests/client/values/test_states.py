"""Containers and leaves that are not tensors, with no template."""

import argparse
import dataclasses
import enum
import ipaddress
import random
import subprocess
import sys
import types
from collections import OrderedDict, defaultdict, deque, namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, nnx, struct
from hypothesis import given, settings

from tensorloft import InvalidInput, LimitExceeded
from tensorloft._values.manifests.encode import encode_tree
from tests.client.values.trees import Empty, Encoded, Pair, Point, exactly, round_trip, trees


@settings(max_examples=200)
@given(trees)
def test_any_tree_comes_back_as_it_was(tree):
    assert exactly(round_trip(tree)) == exactly(tree)


@pytest.mark.parametrize(
    "tree",
    [
        {"a/b": 1, "/a": 2, "a.b": 3, "a": {"b": 4}, "../x": 5, "": 6, "\0": 7},
        {0: "int", "0": "str", b"0": "bytes", (0,): "tuple", 0.5: "float", None: "none"},
        [{1: 0}, {True: 0}, {1.0: 0}, {0.0: 0}, {-0.0: 0}, deque([0], 1), deque([0], 2)],
        {"empty": [Empty(), [], (), {}, None], "rows": [{"a": 1}, {"a": 2}, {}]},
        [True, 1, 1.0, -0.0, float("inf"), float("nan"), 1j, 2**127, -(2**63) - 1, "é", b"\xff"],
        [np.float64(0.5), np.array(0.5), 0.5, np.bool(True), True],
        np.random.default_rng(1).bit_generator.state,
        np.random.RandomState(1).get_state(),
        random.Random(1).getstate(),
        None,
        "a string alone",
    ],
)
def test_keys_scalars_and_empty_containers_keep_their_types(tree):
    assert exactly(round_trip(tree)) == exactly(tree)


def test_a_stand_in_is_not_the_class_but_has_its_name_and_fields():
    point, pair = round_trip([Point(1, 2), Pair(3, 4)])

    assert (type(point).__name__, point.y, point.x) == ("Point", 1, 2)
    assert (type(pair).__name__, dataclasses.asdict(pair)) == ("Pair", {"second": 3, "first": 4})
    assert not isinstance(point, Point)
    assert not isinstance(pair, Pair)


@struct.dataclass
class Layer:
    weight: object
    name: str = struct.field(pytree_node=False)
    activation: object = struct.field(pytree_node=False)


@jax.tree_util.register_pytree_node_class
class Unnamed:
    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


def jax_nodes():
    return {
        "frozen": core.freeze({"b": 1, "a": {"c": 2}}),
        "layer": Layer(3, "first", jnp.tanh),
        "state": nnx.State({"layers": {10: nnx.Param(5), 2: nnx.Param(4)}}),
        "unnamed": Unnamed(6, None, [7]),
    }


def test_jax_nodes_come_back_plain_with_their_leaves_in_jaxs_order():
    tree = round_trip(jax_nodes())

    assert exactly(tree["frozen"]) == exactly({"a": {"c": 2}, "b": 1})
    assert vars(tree["layer"]) == {"weight": 3, "name": "first"}
    assert tree["state"]["layers"][10].value == 5
    assert tree["unnamed"] == (6, None, [7])
    assert jax.tree.leaves(tree) == jax.tree.leaves(jax_nodes()) == [2, 1, 3, 4, 5, 6, 7]


def test_stand_ins_save_as_their_originals_did():
    tree = [jax_nodes(), Point(1, 2), Pair(3, 4), argparse.Namespace(lr=0.1)]

    assert encode_tree(round_trip(tree)).manifest == encode_tree(tree).manifest


def test_an_optax_state_works_with_no_template():
    optimizer = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0, 9)))
    params = {"w": jnp.arange(3.0)}
    _, state = optimizer.update(params, optimizer.init(params), params)

    restored = round_trip(state, framework="jax")

    expected = jax.tree.leaves(optimizer.update(params, state, params))
    actual = jax.tree.leaves(optimizer.update(params, restored, params))
    assert exactly(jax.device_get(actual)) == exactly(jax.device_get(expected))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("shape", [(), (3,), (0,)])
def test_typed_keys_are_keys_in_jax_and_their_data_elsewhere(impl, shape):
    keys = jax.random.split(jax.random.key(7, impl=impl), shape)
    data = np.asarray(jax.random.key_data(keys))

    restored = round_trip(keys, framework="jax")

    assert (restored.dtype, restored.shape) == (keys.dtype, shape)
    assert exactly(np.asarray(jax.random.key_data(restored))) == exactly(data)
    assert exactly(round_trip(keys)) == exactly(data)


def test_keys_of_an_unknown_generator_are_refused_by_name():
    stored = Encoded({"key": jax.random.key(0)})
    stored.manifest.leaves[0].tensor.prng_impl = "dice"

    with pytest.raises(InvalidInput, match=r"at key: JAX cannot make 'dice' keys"):
        stored.load(framework="jax")


def test_a_weakly_typed_array_still_yields_to_a_narrower_one():
    weak, row, strong = round_trip(
        [jnp.asarray(2.0), jnp.full(3, 2.0), jnp.float32(2)], framework="jax"
    )
    half = jnp.ones(3, jnp.bfloat16)

    assert [(each * half).dtype.name for each in (weak, row, strong)] == [
        *("bfloat16", "bfloat16", "float32")
    ]


class Phase(enum.Enum):
    WARM = "warm"


def test_subclasses_come_back_as_the_built_in_kind():
    class Config(dict):
        pass

    class Row(list):
        pass

    tree = [Config(b=1, a=2), Row([1]), types.MappingProxyType({1: 2}), Phase.WARM, np.str_("s")]
    tree += [{Phase.WARM: 1, np.int64(3): 2}, defaultdict(lambda: 1, a=2)]

    assert exactly(round_trip(tree)) == exactly(
        [{"b": 1, "a": 2}, [1], {1: 2}, "warm", "s", {"warm": 1, 3: 2}, defaultdict(None, a=2)]
    )


def test_awkward_field_names_survive():
    record = dataclasses.make_dataclass("Odd", [(name, int, 0) for name in ("mro", "self", "_x")])
    renamed = namedtuple("Renamed", ["class", "ok"], rename=True)
    tree = [record(1, 2, 3), renamed(4, 5), types.SimpleNamespace(**{"a-b": 6, "self": 7})]

    assert exactly(round_trip(tree)) == exactly(tree)


@pytest.mark.parametrize(
    ("leaf", "cause"),
    [
        (object(), "type object cannot be stored; convert it"),
        (ipaddress.IPv4Address(1), "type IPv4Address cannot be stored"),
        (len, "wrap it in tensorloft.HostCallback"),
        (Pair, "type type cannot be stored"),
        (np.array([None]), "dtype object"),
        (np.array(["a"]), "dtype <U1"),
        (np.zeros(1, "i4,f4"), "cannot be stored"),
        (np.datetime64("2020"), "dtype datetime64"),
        (np.timedelta64(1, "s"), "dtype timedelta64"),
        (np.ma.array([1], mask=[True]), "would lose its mask"),
        (np.zeros((1,) * 33), "axes of a tensor"),
        (np.broadcast_to(0.0, 2**38), "bytes of a tensor"),
        ("\ud800", "not valid Unicode"),
        ({"\ud800": 1}, "not valid Unicode"),
        ({object(): 1}, "type object cannot be a key"),
        ({float("nan"): 1}, "NaN cannot be a key"),
        ({Phase.WARM: 1, "warm": 2}, "both be stored as 'warm'"),
        ({object()}, "type object"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_what_cannot_be_stored_is_refused_with_its_path(leaf, cause):
    with pytest.raises(InvalidInput, match=rf"at model\[1\]\.x: .*{cause}"):
        encode_tree({"a": [1], "model": [0, Point(0, leaf)]})


@pytest.mark.parametrize("key", ["é" * 2049, b"k" * 4097, 10**5000], ids=["str", "bytes", "int"])
def test_a_key_past_4_kib_is_refused(key):
    with pytest.raises(LimitExceeded, match="bytes of a key"):
        encode_tree(OrderedDict({key: 0}))


def test_numpy_users_import_no_framework_and_no_class_that_a_tree_names():
    script = """
import collections, sys
import numpy as np
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.manifests.encode import encode_tree
tree = collections.namedtuple("this", "a", module="this")(np.zeros(1))
decode_tree(encode_tree(tree).manifest, lambda wanted: [np.zeros(8, np.uint8)])
print(sorted({"this", "torch", "jax", "cloudpickle"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
