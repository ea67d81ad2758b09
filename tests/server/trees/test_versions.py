import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorloft
from tests.support.trees import MIB, noise, same


def test_versions_are_numbered_described_and_listed_oldest_first(one_lane):
    first = one_lane.save("gpt/small", {"w": noise(0)})
    second = one_lane.save("gpt/small", {"w": noise(1)}, step=2**40, metadata={"note": "é", "n": 1})

    assert (first.ref, first.number, first.step, first.metadata) == ("gpt/small@1", 1, None, {})
    assert (second.step, second.metadata) == (2**40, {"note": "é", "n": 1})
    assert (second.size_bytes, second.sent_bytes, second.leaf_count) == (4096, 4096, 1)
    assert one_lane.versions("gpt/small") == [first, second]
    assert one_lane.trees() == [second] == [one_lane.version("gpt/small")]
    assert same(one_lane.load("gpt/small@1"), {"w": noise(0)})
    assert same(one_lane.load("gpt/small"), {"w": noise(1)})


def test_a_number_is_never_used_again(one_lane):
    for seed in range(3):
        one_lane.save("t", noise(seed))
    assert one_lane.delete("t@3") == 1
    assert same(one_lane.load("t"), noise(1))
    assert one_lane.delete("t", all_versions=True) == 2
    assert one_lane.trees() == []
    assert one_lane.save("t", noise(0)).number == 4


@pytest.mark.parametrize(("ref", "all_versions"), [("t", False), ("t@1", True)])
def test_a_delete_must_say_what_it_means(one_lane, ref, all_versions):
    version = one_lane.save("t", noise(0))
    with pytest.raises(tensorloft.InvalidInput, match="say what to delete"):
        one_lane.delete(ref, all_versions)
    assert one_lane.versions("t") == [version]


def test_only_what_the_workspace_lacks_is_sent(one_lane, server):
    tree = {f"layer{n}": noise([7, n], MIB // 4) for n in range(8)}
    assert one_lane.save("a", tree).sent_bytes == 2 * MIB
    assert one_lane.save("b", tree).sent_bytes == 0
    assert one_lane.save("a", {**tree, "layer3": noise(9, MIB // 4)}).sent_bytes == MIB // 4
    with server.connect() as other_workspace:
        assert other_workspace.save("not-shared", tree).sent_bytes == 2 * MIB


def test_equal_bytes_keep_their_own_dtypes_and_shapes(loft):
    tree = [np.zeros(8, np.float32), np.zeros((2, 2), np.int64), np.zeros(32, bool)]
    assert loft.save("t", tree).sent_bytes == 32
    assert same(loft.load("t"), tree)


def test_savers_of_one_name_get_a_number_each(one_lane):
    def save(seed):
        return one_lane.save("t", [noise(seed), noise(100)]).number

    with ThreadPoolExecutor(8) as threads:
        numbers = list(threads.map(save, range(24)))
    assert sorted(numbers) == list(range(1, 25))
    for seed, number in enumerate(numbers):
        assert same(one_lane.load(f"t@{number}"), [noise(seed), noise(100)])


def test_listings_go_past_a_page_and_take_a_prefix_literally(one_lane, monkeypatch):
    monkeypatch.setattr("tensorloft._transport.paging.PAGE_SIZE", 2)
    names = ["A/1", "a%", "a/1", "a/2", "a/3", "a_", "b"]
    for name in *reversed(names), *["b"] * 4:
        one_lane.save(name, None)
    assert [each.name for each in one_lane.trees()] == names
    assert [each.name for each in one_lane.trees("a/")] == names[2:5]
    assert [each.name for each in one_lane.trees("a%")] == ["a%"]
    assert [each.number for each in one_lane.versions("b")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "name", ["../../etc/x", "/a", "a b", "模型", "'; DROP TABLE trees;--", "<b>"]
)
def test_a_name_is_only_text(one_lane, name):
    assert one_lane.save(name, noise(0)).name == name
    assert same(one_lane.load(f"{name}@1"), noise(0))


@pytest.mark.parametrize("ref", [" t ", "t@1\r\n", "\ufefft@01", "t @ 1", "t\xa0"])
def test_a_ref_is_read_however_it_was_pasted(one_lane, ref):
    assert one_lane.save("t", 1) == one_lane.version(ref)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": ""}, "is empty"),
        ({"name": "a@1"}, "'@'"),
        ({"name": "a\0b"}, "control character"),
        ({"name": "\ud800"}, "not valid Unicode"),
        ({"name": "é" * 257}, "bytes of a name"),
        ({"name": None}, "must be a string"),
        ({"step": 1.5}, "whole number"),
        ({"step": 2**63}, "64 bits"),
        ({"metadata": [1]}, "must be a dict"),
        ({"metadata": {"a": object()}}, "JSON"),
        ({"metadata": {"a": "x" * 70_000}}, "metadata"),
        ({"world_size": 2}, "save_id"),
        ({"rank": 2, "world_size": 2, "save_id": "a"}, "rank"),
    ],
)
def test_a_bad_save_names_its_cause_and_stores_nothing(one_lane, arguments, cause):
    with pytest.raises(tensorloft.InvalidInput, match=cause):
        one_lane.save(**{"name": "t", "tree": noise(0), **arguments})
    assert one_lane.trees() == []


@pytest.mark.parametrize(
    ("ref", "path", "error", "cause"),
    [
        ("u", (), tensorloft.NotFound, "no tree named 'u'"),
        ("t@2", (), tensorloft.NotFound, "its newest version is t@1"),
        ("t@0", (), tensorloft.InvalidInput, "not a ref"),
        ("t@-1", (), tensorloft.InvalidInput, "not a ref"),
        ("t@latest", (), tensorloft.NotFound, "no alias 'latest'"),
        ("t", ("v",), tensorloft.NotFound, "v"),
        ("t", ("w", 5), tensorloft.NotFound, "5"),
    ],
)
def test_a_bad_load_names_its_cause(one_lane, ref, path, error, cause):
    one_lane.save("t", {"w": [noise(0)]})
    for call in one_lane.load, one_lane.tensor:
        with pytest.raises(error, match=cause):
            call(ref, path)


def test_a_wrong_token_and_a_server_that_is_down_have_their_own_errors(start_server):
    server = start_server()
    with server.connect(token="wrong") as loft, pytest.raises(tensorloft.Unauthenticated):
        loft.save("t", noise(0))
    server.stop()
    with (
        server.connect(retry_s=0) as loft,
        pytest.raises(tensorloft.Unavailable, match=server.address),
    ):
        loft.save("t", noise(0))


def test_ls_and_rm(one_lane, cli):
    for name in "run/a", "run/a", "run/b":
        one_lane.save(name, noise(0), step=5)

    def listed(*arguments):
        return [row["ref"] for row in json.loads(cli("ls", *arguments, "--json").stdout)]

    assert listed() == listed("run/") == ["run/a@2", "run/b@1"]
    assert listed("run/a") == ["run/a@1", "run/a@2"]
    assert "run/b@1" in cli("ls").stdout
    refused = cli("rm", "run/a", check=False)
    assert refused.returncode == 1 and "--all" in refused.stderr and not refused.stdout
    cli("rm", "run/a", "--all")
    cli("rm", "run/b@1")
    assert listed() == []


def test_an_array_that_is_saved_again_is_read_again(one_lane):
    array = noise(0, MIB).view(np.uint8)
    original = one_lane.save("t", array)
    for place in 0, MIB // 2, -1:
        array[place] ^= 1
        assert same(one_lane.load(one_lane.save("t", array)), array)
        array[place] ^= 1
        assert one_lane.diff(original, one_lane.save("t", array)) == {}
