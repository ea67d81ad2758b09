from collections import OrderedDict, defaultdict

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorloft import InvalidInput, LimitExceeded, NotFound
from tensorloft._values.manifests.encode import encode_tree, flat_manifest
from tensorloft._values.structure.flatten import build_tree, flatten_tree
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import as_path, decode_path, encode_path, format_path
from tensorloft._values.structure.treedefs import DICT, LEAF, LIST, NONE, TUPLE
from tensorloft.proto.jax.pytree_pb2 import PyTreeDefProto
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest, PathKey, Tensor
from tensorloft.proto.v1.trees_pb2 import CommitSaveRequest
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub
from tests.client.values.trees import (
    Encoded,
    Point,
    exactly,
    jax_writable_trees,
    keys,
    round_trip,
    trees,
)


def outline_of(tree):
    return Outline(encode_tree(tree).manifest)


def read_by_jax(treedef):
    return jax.tree_util.PyTreeDef.deserialize_using_proto(
        jax.tree_util.default_registry, treedef.SerializeToString()
    )


def manifest_of(nodes, strings=(), annotations=()):
    """Each node is (type, arity, key ids...)."""
    treedef = PyTreeDefProto(interned_strings=strings)
    for node_type, arity, *ids in nodes:
        treedef.nodes.add(type=node_type, arity=arity, dict_keys={"str_id": ids} if ids else None)
    leaves = [Leaf(literal={"integer": 0}) for node in nodes if node[0] == LEAF]
    return Manifest(treedef=treedef, leaves=leaves, annotations=annotations)


def commit(loft, manifest):
    """Send a manifest as a stock stub would, past the library's own checks."""
    data = manifest.SerializeToString()
    header = {"version": {"name": "tree"}, "manifest_size_bytes": len(data)}
    requests = [CommitSaveRequest(header=header), CommitSaveRequest(manifest=data)]
    loft._session.connection.stub(TreeServiceStub).CommitSave(iter(requests))


@settings(max_examples=200)
@given(jax_writable_trees)
def test_a_treedef_is_byte_for_byte_the_one_that_jax_writes(tree):
    written = encode_tree(tree).manifest.treedef.SerializeToString()

    assert written == jax.tree.structure(tree).serialize_using_proto()


@given(jax_writable_trees, jax_writable_trees)
def test_a_subtree_has_the_treedef_that_jax_writes_for_it_alone(before, tree):
    outline = outline_of([before, {"z": tree}])

    part, numbers = outline.subtree((1, "z"))

    assert part.treedef.SerializeToString() == jax.tree.structure(tree).serialize_using_proto()
    assert list(numbers) == list(range(len(jax.tree.leaves(before)), len(outline.paths)))


@given(trees)
def test_jax_reads_the_treedef_of_any_tree(tree):
    manifest = encode_tree(tree).manifest
    numbers = list(range(len(manifest.leaves)))

    assert jax.tree.leaves(read_by_jax(manifest.treedef).unflatten(numbers)) == numbers


def test_leaves_are_in_jaxs_order_in_containers_that_its_proto_lacks():
    tree = [Point(1, 2), OrderedDict(z=3, a=4), {10: 6, 2: 5}, defaultdict(int, b=8, a=7)]

    assert flatten_tree(tree)[1] == jax.tree.leaves(tree) == [1, 2, 3, 4, 5, 6, 7, 8]


@given(trees)
def test_each_path_leads_to_its_leaf_and_its_subtree(tree):
    outline = outline_of({"before": [0, Point(0, 0)], "tree": tree})

    paths = list(outline.paths)

    assert paths == outline.paths[:]
    assert [outline.leaf_number(path) for path in paths] == list(range(len(paths)))
    assert (
        outline.subtree("tree")[0].SerializeToString()
        == encode_tree(tree).manifest.SerializeToString()
    )


A_LEAF = (LEAF, 0)
MALFORMED_TREEDEFS = {
    "list without its child": ([(LIST, 1)], (), "only 0 subtrees"),
    "huge arity": ([A_LEAF, (TUPLE, 2**32 - 1)], (), "only 1 subtrees"),
    "dict without keys": ([A_LEAF, (DICT, 1)], (), "arity 1 with 0 keys"),
    "too few keys": ([A_LEAF, A_LEAF, (DICT, 2, 0)], "a", "arity 2 with 1 keys"),
    "extra keys": ([A_LEAF, (DICT, 1, 0, 1)], "ab", "arity 1 with 2 keys"),
    "one key twice": ([A_LEAF, A_LEAF, (DICT, 2, 0, 0)], "a", "repeat"),
    "one string twice": ([A_LEAF, A_LEAF, (DICT, 2, 0, 1)], "aa", "repeat"),
    "unsorted keys": ([A_LEAF, A_LEAF, (DICT, 2, 0, 1)], "ba", "not sorted"),
    "keys in UTF-16 order": ([A_LEAF, A_LEAF, (DICT, 2, 0, 1)], "\U0001f600\uff5e", "not sorted"),
    "key out of range": ([A_LEAF, (DICT, 1, 1)], "a", "string 1 of only 1"),
    "keys on a list": ([A_LEAF, (LIST, 1, 0)], "a", "not a dict"),
    "None with a child": ([A_LEAF, (NONE, 1)], (), "has arity 1"),
    "leaf with a child": ([A_LEAF, (LEAF, 1)], (), "has arity 1"),
    "no nodes": ([], (), "0 roots"),
    "two roots": ([A_LEAF, A_LEAF], (), "2 roots"),
    "type 0": ([(0, 0)], (), "unknown type 0"),
    "type 6": ([(6, 0)], (), "unknown type 6"),
    "too deep": ([A_LEAF, *[(LIST, 1)] * 201], (), "levels in a tree"),
    "key too long": ([A_LEAF, (DICT, 1, 0)], ["k" * 4097], "bytes of a key"),
}


@pytest.mark.parametrize("case", MALFORMED_TREEDEFS)
def test_a_malformed_treedef_is_refused_with_its_cause_by_client_and_server(loft, case):
    nodes, strings, cause = MALFORMED_TREEDEFS[case]
    stored = Encoded(None)
    stored.manifest = manifest_of(nodes, strings)

    with pytest.raises(InvalidInput, match=cause):
        stored.load()
    with pytest.raises(InvalidInput, match=cause):
        commit(loft, stored.manifest)
    assert not loft.trees()


def texts(*names):
    return [{"text": name} for name in names]


MALFORMED_ANNOTATIONS = {
    "no such node": ({"nodes": [3], "kind": "NODE_KIND_DEQUE"}, "not there"),
    "no node": ({"nodes": [], "kind": "NODE_KIND_DEQUE"}, "has no node"),
    "one node twice": ({"nodes": [2, 2], "kind": "NODE_KIND_DEQUE"}, "annotated twice"),
    "unlike nodes": ({"nodes": [2, 0], "kind": "NODE_KIND_DEQUE"}, "differ in type or arity"),
    "on a leaf": ({"nodes": [0], "kind": "NODE_KIND_DEQUE"}, "does not fit"),
    "no kind": ({}, "kind 0 is unknown"),
    "kind from the future": ({"kind": 99}, "newer Tensorloft"),
    "too few keys": ({"kind": "NODE_KIND_DICT", "keys": texts("a")}, "1 keys where 2"),
    "equal keys": ({"kind": "NODE_KIND_DICT", "keys": [{"integer": 1}, {"real": 1}]}, "repeats"),
    "list as a key": ({"kind": "NODE_KIND_DICT", "keys": [{"list": {}}, {}]}, "cannot be a key"),
    "bad order": ({"kind": "NODE_KIND_DICT", "keys": texts("a", "b"), "order": [1, 1]}, "order"),
    "code as a field": (
        {"kind": "NODE_KIND_RECORD", "type_name": "A", "keys": texts("a", "b=exit()")},
        "identifiers",
    ),
    "special method as a field": (
        {"kind": "NODE_KIND_RECORD", "type_name": "A", "keys": texts("a", "__init__")},
        "identifiers",
    ),
    "module in a type name": (
        {"kind": "NODE_KIND_NAMED_TUPLE", "type_name": "os.system", "keys": texts("a", "b")},
        "identifiers",
    ),
    "number in a namespace": ({"kind": "NODE_KIND_NAMESPACE", "keys": [{}, {"real": 1}]}, "string"),
    "deque that drops items": (
        {"kind": "NODE_KIND_DEQUE", "attributes": [{"name": "maxlen", "value": {"integer": 1}}]},
        "maxlen",
    ),
}


@pytest.mark.parametrize("case", MALFORMED_ANNOTATIONS)
def test_a_malformed_annotation_is_refused_with_its_cause(case):
    fields, cause = MALFORMED_ANNOTATIONS[case]

    with pytest.raises(InvalidInput, match=cause):
        Outline(manifest_of([A_LEAF, A_LEAF, (TUPLE, 2)], annotations=[{"nodes": [2], **fields}]))


@pytest.mark.parametrize(
    ("leaves", "cause"),
    [
        ([], "has 1 leaves but the manifest lists 0"),
        ([{}], "at w: the leaf has no value"),
        ([{"literal": {"set": {"items": [{"list": {}}]}}}], "at w: .* do not make a set"),
    ],
)
def test_leaves_must_fit_the_treedef(leaves, cause):
    treedef = encode_tree({"w": 0}).manifest.treedef

    with pytest.raises(InvalidInput, match=cause):
        Outline(Manifest(treedef=treedef, leaves=leaves))


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(1, 5), st.integers(0, 2), st.lists(st.integers(0, 2), max_size=2)),
        max_size=4,
    )
)
def test_any_treedef_that_is_accepted_means_the_same_to_jax(nodes):
    manifest = manifest_of([(kind, arity, *ids) for kind, arity, ids in nodes], "ab")
    try:
        outline = Outline(manifest)
    except InvalidInput:
        return
    numbers = range(len(manifest.leaves))

    assert read_by_jax(manifest.treedef).unflatten(numbers) == build_tree(outline, numbers)


def test_a_treedef_written_another_way_is_served_in_jaxs_own_form(loft):
    manifest = manifest_of([(DICT, 0), A_LEAF, (DICT, 2, 2, 0)], ["b", "unused", "a"])
    manifest.treedef.nodes[0].dict_keys.SetInParent()

    commit(loft, manifest)

    canonical = loft.treedef("tree").SerializeToString()

    assert canonical == jax.tree.structure({"a": {}, "b": 0}).serialize_using_proto()


def test_a_flat_manifest_is_that_of_the_dict():
    manifest = flat_manifest({"b": Tensor(dtype="int8"), "a": Tensor(dtype="bool")})

    assert manifest.treedef == encode_tree({"a": 0, "b": 0}).manifest.treedef
    assert [leaf.tensor.dtype for leaf in manifest.leaves] == ["bool", "int8"]


def nested(depth, inner):
    for _ in range(depth):
        inner = [inner]
    return inner


def test_a_tree_may_be_200_deep_and_no_deeper():
    assert exactly(round_trip(nested(200, 1), like=nested(200, 0))) == exactly(nested(200, 1))
    with pytest.raises(LimitExceeded, match="levels in a tree"):
        encode_tree(nested(201, 1))


def test_a_tree_that_contains_itself_is_refused():
    tree = {"again": []}
    tree["again"].append(tree)

    with pytest.raises(LimitExceeded, match=r"again\[0\].again.* contains itself"):
        encode_tree(tree)


def test_more_than_a_million_nodes_are_refused_on_both_sides():
    with pytest.raises(LimitExceeded, match="nodes in a tree"):
        encode_tree([None] * 1_000_000)
    one_node = manifest_of([(NONE, 0)]).treedef.SerializeToString()
    with pytest.raises(LimitExceeded, match="nodes in a tree"):
        Outline(Manifest(treedef=PyTreeDefProto.FromString(one_node * 1_000_001)))


@pytest.mark.soak
def test_a_million_nodes_at_depth_200_make_the_round_trip(loft):
    tree = nested(199, list(range(1_000_000 - 200)))

    assert loft.load(loft.save("deep", tree)) == tree


def test_a_missing_path_says_what_is_there():
    outline = outline_of({"layers": [{"w": 0, "b": 0}], "step": 0})

    with pytest.raises(NotFound, match=r"nothing at layers\[0\].v: layers\[0\] holds 'b', 'w'"):
        outline.leaf_number(("layers", 0, "v"))
    with pytest.raises(NotFound, match=r"layers\[1\]: layers holds 0"):
        outline.subtree(["layers", 1])
    with pytest.raises(NotFound, match="step is a leaf"):
        outline.leaf_number(("step", "x"))
    with pytest.raises(InvalidInput, match="layers is not a leaf"):
        outline.leaf_number("layers")


def test_positions_count_from_the_end_too_but_dict_keys_are_not_positions():
    outline = outline_of({"list": [0, 0], "map": {"a": 0}, "point": Point(0, 0)})

    assert outline.leaf_number(("list", -1)) == 1
    assert outline.leaf_number(("point", 1)) == outline.leaf_number(("point", "x")) == 4
    with pytest.raises(NotFound):
        outline.leaf_number(("map", 0))


def test_flat_names_that_collide_are_refused_with_both_paths():
    assert outline_of({"a": [0, {"b": 0}], "a/b": 0}).flat_names() == ["a.0", "a.1.b", "a/b"]
    with pytest.raises(InvalidInput, match=r"a\.b and \['a\.b'\] would both be named 'a\.b'"):
        outline_of({"a.b": 0, "a": {"b": 0}}).flat_names()


@given(st.lists(keys, max_size=4))
def test_a_path_crosses_the_wire_with_its_types(path):
    assert exactly(decode_path(encode_path(as_path(path)))) == exactly(tuple(path))


def test_a_path_is_written_as_python_would_reach_it():
    assert format_path(("layers", 0, "a.b", "0", "w")) == "layers[0]['a.b']['0'].w"
    assert format_path(()) == "(root)"


def test_what_is_no_path_is_refused():
    with pytest.raises(InvalidInput, match="type slice cannot be a key"):
        as_path(("a", slice(2)))
    with pytest.raises(InvalidInput, match="set its `name` or its `index`"):
        decode_path([PathKey()])
