"""Trees that several ranks save as one: merged keys, `PerRank` and `first_rank_wins`."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given

from tensorloft import InvalidInput, Shard
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.manifests.joining import join
from tensorloft._values.manifests.per_rank import PerRank
from tensorloft._values.structure.outline import Outline
from tests.client.values.trees import Pair, Point, exactly, round_trip, trees


def manifest_of(tree, contents):
    encoded = encode_tree(tree)
    pieces = [piece for leaf in encoded.manifest.leaves for piece in leaf.tensor.pieces]
    for piece, source in zip(pieces, encoded.sources, strict=True):
        data = b"".join(source.chunks())
        piece.digest = blake3(data).digest()
        contents[piece.digest] = data
    return encoded.manifest


def joined(*trees, like=None, **options):
    contents = {}
    manifest = join((manifest_of(tree, contents) for tree in trees), **options)

    def fetch(wanted):
        tensors = [manifest.leaves[number].tensor for number, _ in wanted]
        data = [bytearray().join(contents[p.digest] for p in each.pieces) for each in tensors]
        return [np.frombuffer(each, np.uint8) for each in data]

    return decode_tree(manifest, fetch, like=like)


@given(trees)
def test_ranks_that_hold_the_same_tree_store_what_one_process_would(tree):
    assert join([manifest_of(tree, {}), manifest_of(tree, {})]) == manifest_of(tree, {})


def test_pipeline_stages_with_different_keys_are_merged_with_their_module_versions():
    stages = [
        OrderedDict({name: np.ones(2) * n, "tied": np.ones(1)}) for n, name in enumerate("ba")
    ]
    for stage, name in zip(stages, "ba", strict=True):
        stage._metadata = {"": {"version": 1}, name: {"version": 2}}

    tree = joined({"model": stages[0], "step": 3}, {"model": stages[1], "step": 3, 0: "last"})

    model = OrderedDict(b=np.zeros(2), tied=np.ones(1), a=np.ones(2))
    assert exactly(tree) == exactly({"model": model, "step": 3, 0: "last"})
    assert list(tree["model"]._metadata) == ["", "b", "a"]


def test_a_per_rank_value_of_any_structure_loads_as_a_list_by_rank():
    own = [{"seen": np.arange(2)}, Point(1, [np.ones(3)]), 7]

    tree = joined(*({"own": PerRank(value), "shared": 1} for value in own))

    assert exactly(tree) == exactly({"own": own, "shared": 1})
    assert joined({}, {"own": PerRank("b")}, {}) == {"own": [None, "b", None]}
    assert joined(PerRank(1)) == round_trip(PerRank(1)) == [1]


def test_per_rank_in_like_restores_each_item_as_far_as_it_matches():
    trees = [PerRank(Pair(np.arange(rank + 1), "x" if rank else {"a": 1})) for rank in range(2)]

    first, second = joined(*trees, like=trees[0])

    assert (type(first), type(second)) == (Pair, Pair)
    assert exactly([first, second]) == exactly([tree.value for tree in trees])
    with pytest.raises(InvalidInput, match=r"has a container where `like` has .* PerRank"):
        round_trip({"a": 1}, like=PerRank(1))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (np.zeros(2), np.ones(2), "disagree"),
        (np.zeros(2), np.zeros(3), "disagree"),
        (1, 1.0, "disagree"),
        ([1], [1, 2], "different structures"),
        ({"a": 1}, 1, "different structures"),
        (None, [], "different structures"),
        (Point(1, 2), (1, 2), "different structures"),
        ([1], PerRank(1), "different structures"),
    ],
)
def test_ranks_that_differ_are_refused_unless_the_first_is_to_win(first, second, cause):
    with pytest.raises(InvalidInput, match=f"{cause} at x.*PerRank.*first_rank_wins"):
        joined({"x": first}, {"x": second})

    assert exactly(joined({"x": first}, {"x": second}, first_rank_wins=True)) == exactly(
        {"x": first}
    )


def test_the_first_rank_winning_keeps_the_shards_keys_and_own_values_of_the_others():
    trees = [
        {"w": Shard(np.full(1, n), [n], [2]), "own": PerRank(n), "mean": n, f"only{n}": n}
        for n in range(2)
    ]

    tree = joined(*trees, first_rank_wins=True)

    assert tree.pop("w").tolist() == [0, 1]
    assert tree == {"own": [0, 1], "mean": 0, "only0": 0, "only1": 1}


def test_a_shard_inside_a_per_rank_value_is_refused_with_the_remedy():
    with pytest.raises(InvalidInput, match=r"at \[0\]: .*outside any `PerRank`"):
        joined(*(PerRank(Shard(np.ones(1), [rank], [2])) for rank in range(2)))


@pytest.mark.parametrize("node", [0, 2, 3])
def test_only_a_list_of_one_item_can_be_marked_as_per_rank(node):
    manifest = encode_tree([1, 2]).manifest
    manifest.per_rank_nodes.append(node)
    with pytest.raises(InvalidInput, match="not a list of one item"):
        Outline(manifest)


def test_stages_and_their_own_values_are_saved_through_the_server(loft):
    def save(rank):
        tree = {"model": {f"layer{rank}": np.full(2, rank)}, "seed": PerRank(np.arange(rank + 1))}
        return loft.save("stages", tree, rank=rank, world_size=2, save_id="first")

    with ThreadPoolExecutor(2) as threads:
        version, _ = threads.map(save, range(2))

    assert list(loft.load(version)["model"]) == ["layer0", "layer1"]
    assert loft.load(version, path=("seed", 1)).tolist() == [0, 1]
