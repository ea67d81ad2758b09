"""Loading with `like=`."""

import argparse
import dataclasses
import enum
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, nnx
from flax.training.train_state import TrainState
from hypothesis import given

from tensorloft import InvalidInput, Shard
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.manifests.sources import Box, LeafSelection
from tests.client.values.trees import Encoded, Pair, Point, exactly, round_trip, trees


@given(trees)
def test_any_tree_is_its_own_template(tree):
    assert exactly(round_trip(tree, like=tree)) == exactly(tree)


class Phase(enum.IntEnum):
    WARM = 1
    COOL = 2


class Config(dict):
    def __init__(self, label, **items):
        super().__init__(items)
        self.label = label


@dataclasses.dataclass(frozen=True, slots=True)
class Doubling:
    value: int

    def __post_init__(self):
        object.__setattr__(self, "value", 2 * self.value)


def of_own_classes(n, phase):
    namespace = argparse.Namespace(lr=n)
    return [Point(n, n), Pair(n, n), Config("c", a=n), Doubling(n), namespace, {Phase.WARM: phase}]


def test_the_callers_classes_come_back_and_the_template_is_untouched():
    saved, like = of_own_classes(3, Phase.COOL), of_own_classes(0, Phase.WARM)

    restored = round_trip(saved, like=like)

    assert restored == saved
    assert list(map(type, restored)) == list(map(type, saved))
    assert restored[2].label == "c"
    assert repr(restored[5]) == repr({Phase.WARM: Phase.COOL})
    assert like == of_own_classes(0, Phase.WARM)


def test_children_are_matched_by_key_and_never_by_position():
    stored = Encoded(OrderedDict(y=1, x=2))

    assert list(stored.load(like={"x": 0, "y": 0}).items()) == [("x", 2), ("y", 1)]
    assert stored.load(like=core.freeze({"x": 0, "y": 0})) == core.freeze({"x": 2, "y": 1})
    assert round_trip({"first": 1, "second": 2}, like=Pair(0, 0)) == Pair(second=2, first=1)


def test_a_new_train_state_is_a_template_though_its_step_is_still_an_int():
    fresh = TrainState.create(apply_fn=jnp.dot, params={"w": jnp.ones(2)}, tx=optax.adam(0.1))
    trained = jax.jit(lambda state: state.apply_gradients(grads=state.params))(fresh)

    for like in fresh, jax.eval_shape(lambda: fresh):
        restored = round_trip(trained, like=like)

        assert jax.tree.structure(restored) == jax.tree.structure(trained)
        assert jax.tree.map(jax.typeof, restored) == jax.tree.map(jax.typeof, trained)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(restored))
        assert jax.tree.all(jax.tree.map(jnp.array_equal, restored, trained))
    assert round_trip(fresh, like=trained).step == 0


def test_an_nnx_model_comes_back_whole_with_its_dropout_key():
    def model(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    graph, blank = nnx.split(model(1))
    from_state = nnx.merge(graph, round_trip(nnx.state(model(0)), like=blank))
    from_module = round_trip(model(0), like=model(1))

    expected = model(0)(jnp.ones(2)).tolist()
    assert from_state(jnp.ones(2)).tolist() == from_module(jnp.ones(2)).tolist() == expected


def test_each_array_of_the_template_picks_its_framework_unless_one_is_named():
    stored = Encoded([np.ones(2, np.float32)] * 2)
    like = [np.zeros(2, np.float32), jnp.zeros(2)]

    assert [isinstance(leaf, jax.Array) for leaf in stored.load(like=like)] == [False, True]
    assert all(isinstance(leaf, jax.Array) for leaf in stored.load(like=like, framework="jax"))


def test_an_ellipsis_takes_what_is_stored():
    saved = {"rest": [np.ones(1, np.float32), np.arange(2)], "w": np.ones(1, np.float32)}

    narrow, wide = round_trip(saved, like={"rest": ..., "w": jnp.zeros(1)})["rest"]

    assert isinstance(narrow, jax.Array)
    assert exactly(wide) == exactly(np.arange(2))


W = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("stored", "like", "cause"),
    [
        ({"w": W, "b": W}, {"w": W}, r"\.b: .*only the tree has 'b'"),
        ({"w": W}, {"w": W, "v": W}, r"\.v: .*only `like` has 'v'"),
        ({0: W}, {"0": W}, r"\[0\]: .*only the tree has 0 and only `like` has '0'"),
        ([W, W], [W], r"\[1\]: .*only the tree has 1"),
        ((W, W), Point(W, W), r"\[0\]: .*only `like` has 'y', 'x'"),
        ([W], W, ": the tree has a container where `like` has a value of type ndarray"),
        (W, [W], ": the tree has a leaf where `like` has a value of type list"),
        (W, None, ": the tree has a leaf where `like` has None"),
        (None, [], ": the tree has None where"),
        (W, W.T, r": the tree has float32 of shape \(2, 3\) where .* \(3, 2\)"),
        (W, W.astype(np.float16), ": the tree has float32 .* where `like` has float16"),
        (W.astype(np.float64), jnp.zeros((2, 3)), ": the tree has float64 .* has float32"),
        ("text", W, ": the tree has a value of type str where `like` has an array"),
        (np.zeros(2, np.uint32), jax.random.key(0), ": the tree has uint32 .* has key<fry>"),
        (jax.random.key(0, impl="rbg"), jax.random.key(0), ": the tree has key<rbg>"),
        (7, Phase.WARM, ": 7 is not a valid Phase"),
        (W, Shard(W, (0, 0), (4, 3)), r": the tree has shape \(2, 3\) where"),
        (W, Shard(W, (1, 0), (2, 3)), ": a shard .* does not lie within"),
    ],
    ids=lambda value: "",
)
def test_a_mismatch_gives_its_path_before_any_bytes_are_read(stored, like, cause):
    encoded = Encoded({"model": [stored]})

    with pytest.raises(InvalidInput, match=rf"at model\[0\]{cause}"):
        encoded.load(like={"model": [like]})
    assert not hasattr(encoded, "asked")


def test_a_class_that_cannot_be_made_from_its_items_gives_its_path():
    class Span(tuple):
        def __new__(cls, low, high):
            return super().__new__(cls, (low, high))

    with pytest.raises(InvalidInput, match="at span: its class does not accept the stored items"):
        round_trip({"span": Span(1, 2)}, like={"span": Span(0, 0)})


def test_a_shard_in_a_template_reads_its_box_alone():
    whole = np.arange(24.0).reshape(4, 6)
    stored = Encoded(whole)

    shard = stored.load(like=Shard(np.empty((2, 3)), start=(1, 2), shape=(4, 6)))

    assert exactly(shard.array) == exactly(whole[1:3, 2:5])
    assert stored.asked == [LeafSelection(0, Box((1, 2), (2, 3)))]


def test_a_shard_is_saved_as_a_piece_of_the_whole():
    tree = [Shard(W, (2, 0), (4, 3)), Shard(W[:0], (0, 0), (4, 3)), Shard(W, (0, 0), (2, 3))]

    part, nothing, whole = (leaf.tensor for leaf in encode_tree(tree).manifest.leaves)

    assert part.shape == nothing.shape == [4, 3]
    assert [(piece.start, piece.shape) for piece in part.pieces] == [([2, 0], [2, 3])]
    assert not nothing.pieces
    assert whole == encode_tree(W).manifest.leaves[0].tensor


@pytest.mark.parametrize("start", [(3, 0), (-1, 0), (0,), (0, 0, 0), (0.5, 0), 0])
def test_a_shard_that_is_not_within_its_tensor_is_refused(start):
    with pytest.raises(InvalidInput, match=r"does not lie within|sequence of integers"):
        encode_tree(Shard(W, start, (4, 3)))
