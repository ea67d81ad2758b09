"""Large strings, bytes and the like, which leave the catalog and come back whole."""

import random
import sqlite3
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import pytest
from blake3 import blake3
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.harness import peak_mb
from tensorloft import (
    AlreadyExists,
    CorruptData,
    HostCallback,
    InvalidInput,
    NotFound,
    PerRank,
    QuotaExceeded,
)
from tensorloft._values.framing import field_prefix
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.manifests.joining import join
from tensorloft._values.structure.outline import Outline
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.storage.store import open_catalog
from tensorloft_server.trees import large_leaves, manifests, tables
from tensorloft_server.trees.outlines import OutlineCache
from tests.server.trees.test_protocol import commit, refusal, stub  # noqa: F401
from tests.support import needs
from tests.support.people import Visitor
from tests.support.server import wait_for
from tests.support.trees import MIB, blob_bytes, blob_files, flip, noise, same

TEXT = "é☃ " + random.Random(0).randbytes(50_000).hex()
DATA = random.Random(1).randbytes(3 * MIB)
MANY_SMALL = [f"{number:01000}" for number in range(1500)]
EVERY_KIND = {
    "bytes": DATA,
    "integer": -(7**70_000),
    "like a stand-in": large_leaves._MARK + bytes(41),
    "nested": {"again": TEXT, "small": "x", "w": noise(0)},
    "set": frozenset(range(9000)),
    "text": TEXT,
    "typed": Decimal("1" * 20_000),
    "typed set": frozenset(map(Decimal, range(3000))),
}


def serialised(tree):
    return encode_tree(tree).manifest.SerializeToString(deterministic=True)


def planned(stub, ref):  # noqa: F811
    return b"".join(each.manifest for each in stub.PlanLoad(pb.PlanLoadRequest(ref=ref)))


def largest_row(server):
    with closing(sqlite3.connect(server.data / "catalog.sqlite")) as database:
        return database.execute("SELECT max(length(data)) FROM manifests").fetchone()[0]


def damage(server, data):
    [(path, at)] = [
        (path, at) for path in blob_files(server.data) if (at := path.read_bytes().find(data)) >= 0
    ]
    flip(path, at)


def test_every_kind_comes_back_whole_and_in_part(loft):
    saved = loft.save("t", {**EVERY_KIND, "many": MANY_SMALL})
    assert same(loft.load("t"), {**EVERY_KIND, "many": MANY_SMALL})
    assert same(loft.load("t", "nested"), EVERY_KIND["nested"])
    assert saved.size_bytes == saved.sent_bytes == 4096
    loft.save("call", HostCallback(lambda text=TEXT: text))
    assert loft.load("call", trust_callbacks=True)() == TEXT


def test_they_are_stored_once_counted_backed_up_compacted_and_collected(start_server, tmp_path):
    server = start_server()
    trees = [{**EVERY_KIND, "many": MANY_SMALL, "log": f"{n}" + "ab" * MIB} for n in range(3)]
    with server.connect() as loft:
        for tree in trees:
            loft.save("t", tree)
        assert largest_row(server) < 100
        before = loft.usage()[0].live_bytes
        assert 13 * MIB < before <= blob_bytes(server.data) < 15 * MIB
        loft.compact()
        assert loft.usage()[0].live_bytes < before - 6 * MIB
        loft.backup(tmp_path / "backup")
        loft.delete("t", all_versions=True)
        loft.gc(empty_trash=True)
        assert blob_files(server.data) == []
    server.cli("restore", tmp_path / "backup", "--data", tmp_path / "restored")
    with start_server(data=tmp_path / "restored").connect() as loft:
        assert all(same(loft.load(f"t@{n}"), tree) for n, tree in enumerate(trees, 1))
        assert loft.fsck(deep=True, trash=True) == []


def test_damage_is_named_spares_other_readers_and_is_repaired_by_saving_again(start_server):
    server, tree = start_server(), {"text": TEXT, "w": noise(0)}
    with server.connect() as loft:
        for name, value in ("t", tree), ("deleted", tree), ("many", MANY_SMALL):
            loft.save(name, value)
        loft.delete("deleted@1")
        damage(server, TEXT.encode())
        damage(server, MANY_SMALL[7].encode())
        assert same(loft.load("t", "w"), tree["w"]) and list(loft.stats("t")) == [("w",)]
        with pytest.raises(CorruptData, match=r"the value at .*text.* of t@1 is damaged"):
            loft.load("t")
        with pytest.raises(CorruptData, match="the manifest of many@1 is damaged"):
            loft.load("many")
        found = {each.ref: each for each in loft.fsck(deep=True, trash=True)}
        assert list(found) == ["t@1", "deleted@1", "many@1"] and "text" in found["t@1"].tensor
        assert "trash" in found["deleted@1"].problem and "trash" not in found["t@1"].problem

        loft.save("again", [TEXT])
        loft.save("many", MANY_SMALL)

        assert same(loft.load("t"), tree) and loft.fsck(deep=True, trash=True) == []


def test_a_stock_stub_commits_with_no_upload_and_retries(stub):  # noqa: F811
    manifest, other = (serialised([1, TEXT + end, MANY_SMALL]) for end in "ab")
    first = commit(stub, manifest, request_id="r")
    assert commit(stub, manifest, request_id="r") == first
    assert commit(stub, manifest, unless_stored=True, upload_id="expired") == first
    assert refusal(commit, stub, other, request_id="r").startswith("ALREADY_EXISTS")
    assert commit(stub, other, unless_stored=True).number == 2
    assert (planned(stub, "t@1") == manifest, planned(stub, "t@2") == other) == (True, True)


def test_a_bad_large_leaf_is_refused_as_a_small_one_is(stub):  # noqa: F811
    for good in TEXT.encode()[:4], TEXT.encode()[-9:]:
        not_text = serialised([TEXT]).replace(good, good[:-1] + b"\xe2")
        assert "not a serialised" in refusal(commit, stub, not_text)
    unhashable = encode_tree({"key": frozenset(range(9000))}).manifest
    unhashable.leaves[0].literal.frozen_set.items.add(list={})
    assert "key" in refusal(commit, stub, unhashable.SerializeToString())
    assert "not a serialised" in refusal(commit, stub, serialised([TEXT])[:-1])


def test_ranks_compare_and_join_them(server, workspace, stub):  # noqa: F811
    def part(rank, shared=TEXT):
        own = PerRank(DATA[: 20_000 + rank])
        return {"own": own, "shared": shared, "typed": EVERY_KIND["typed set"], "z": MANY_SMALL}

    def save(rank, tree, save_id):
        with server.connect(workspace=workspace) as process:
            return process.save("t", tree, rank=rank, world_size=2, save_id=save_id, timeout_s=30)

    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(save, range(2), map(part, range(2)), "aa")
        differing = [threads.submit(save, n, part(n, f"{TEXT}{n}"), "b") for n in range(2)]
    assert one == other == save(1, part(1), "a")
    assert all("disagree" in str(each.exception()) for each in differing)
    with pytest.raises(AlreadyExists):
        save(1, part(1, TEXT + "!"), "a")
    expected = join(encode_tree(part(rank)).manifest for rank in range(2))
    assert same(planned(stub, "t"), expected.SerializeToString())
    assert commit(stub, expected.SerializeToString(), unless_stored=True).number == 1


def test_programs_diffs_and_the_console_see_them(one_lane, server, workspace):
    for end in "ab":
        one_lane.save("t", {"new": TEXT + end, "old": TEXT, "w": noise(0)})
    [(path, change)] = one_lane.diff("t@1", "t@2").items()
    assert path == ("new",) and change.after.startswith("'é☃ ") and "100.0 kB" in change.after
    one_lane.compute("x", {"x": "t@1"}, save_as="copy", map_leaves=True)
    assert same(one_lane.load("copy"), one_lane.load("t@1"))
    visitor = Visitor(server, server.token)
    assert "é☃ " in visitor.get(f"/w/{workspace}/tensors?ref=t").text
    assert TEXT[3:] + "b" in visitor.get(f"/w/{workspace}/download?ref=t").text


def test_a_ref_that_is_in_the_trash_says_so(one_lane):
    one_lane.save("t", TEXT)
    one_lane.delete("t@1")
    for ref in "t", "t@1":
        with pytest.raises(NotFound, match=f"`tensorloft trash restore {ref}` brings it back"):
            one_lane.load(ref)
    one_lane.undelete("t")
    assert one_lane.load("t") == TEXT


def test_they_count_against_the_quota(one_lane, workspace):
    one_lane.access.set_quota(MIB, workspace=workspace)
    with pytest.raises(QuotaExceeded):
        one_lane.save("t", DATA)


def field(number, value):
    return field_prefix(len(value), number) + value


RUN = b"x" * large_leaves.LARGE_BYTES
VALUE_FIELDS = [field(n, RUN) for n in (1, 3, 6, 7, 13)] + [field(6, b"y"), field(13, b"path")]
VALUE_FIELDS += [field(13, b""), b"\x10\x01", b"\x78\x01", b"\x3a\x81\x00z"]
VALUE_FIELDS += [field(7, large_leaves._MARK), field(6, RUN + b"\xff")]
VALUES = st.lists(st.sampled_from(VALUE_FIELDS), min_size=1, max_size=2).map(b"".join)
LEAVES = st.lists(st.builds(field, st.sampled_from([3, 3, 3, 2]), VALUES), min_size=1, max_size=2)
UNKNOWN = [b"", b"\x78\x05", b"\x7d1234", b"\x7b" + field(2, field(3, field(6, RUN))) + b"\x7c"]


@pytest.mark.parametrize("unknown", UNKNOWN, ids=["plain", "varint", "fixed", "group"])
@given(LEAVES.map(b"".join), st.sampled_from([b"\x12", b"\x92\x00"]))
def test_however_a_manifest_is_spelt_its_digest_is_that_of_protobufs_own_form(unknown, leaf, tag):
    data = unknown + tag + field(2, leaf)[1:] + Manifest(treedef=treedef()).SerializeToString()
    try:
        expected = Outline(Manifest.FromString(data)).manifest.SerializeToString(deterministic=True)
    except (DecodeError, InvalidInput):
        with pytest.raises(InvalidInput):
            manifests.check_sent(data)
        return
    checked = manifests.check_sent(data)
    assert checked.digest == blake3(expected).digest()
    stored = {blake3(value).digest(): value for value in checked.values}
    parts = large_leaves.parts(manifests.Row.decode(checked.data).data)
    assert same(b"".join(manifests.whole(parts, manifests.held(stored))), expected)


def treedef():
    return encode_tree(1).manifest.treedef


def test_an_oversize_outline_stays_while_it_is_read_and_then_goes():
    def add(cache, version_id, size_bytes):
        cache.add(version_id, outline := Outline(encode_tree(1).manifest), size_bytes)
        return weakref.ref(outline)

    cache = OutlineCache()
    large, *small = [add(cache, n, MIB if n else 100 * MIB) for n in range(7)]
    assert cache.get(0) is large() is not None
    assert [each() is not None for each in small] == [False, False, True, True, True, True]
    idle = add(OutlineCache(idle_s=0.01), 0, 100 * MIB)
    wait_for(lambda: idle() is None, what="the outline to go")


SAVE = """
import sys, tensorloft
with tensorloft.connect(*sys.argv[1:3]) as loft:
    loft.save("t", {"text": "é" + "x" * int(sys.argv[3])})
"""
LOAD = SAVE.replace('loft.save("t", {', 'assert loft.load("t") == ({')


@pytest.mark.parametrize("size_mib", [48, pytest.param(255, marks=pytest.mark.soak)])
def test_a_large_string_takes_the_server_under_three_times_its_size(
    start_server, record_property, size_mib
):
    if sys.platform != "linux":
        needs.missing("peak memory is read from Linux's /proc")
    server = start_server()
    for name, code in ("save", SAVE), ("load", LOAD):
        before_mb = peak_mb(server.process.pid)
        arguments = "-c", code, server.address, server.token, str(size_mib * MIB)
        done = subprocess.run([sys.executable, *arguments], capture_output=True, check=False)
        assert done.returncode == 0, done.stderr
        growth = (peak_mb(server.process.pid) - before_mb) * 1e6 / (size_mib * MIB)
        record_property(f"{name}, times the leaf", growth)
        assert growth < 3
        server.restart()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_manifests_that_format_1_kept_whole_are_read_where_they_are(
    start_server, request, database
):
    url = request.getfixturevalue("postgres_url") if database == "postgres" else None
    server = start_server(*["--database", url] if url else [])
    trees = [{"text": TEXT, "step": 1}, {"bytes": DATA, "text": TEXT}, MANY_SMALL]
    with server.connect() as loft:
        versions = [loft.save("t", tree) for tree in trees]
        wholes = [planned(loft._session.trees, each.ref) for each in versions]
    server.stop()
    with closing(open_catalog(server.data, url)) as catalog, catalog.write() as connection:
        connection.execute(tables.version_contents.delete())
        for version_id, whole in enumerate(wholes, 1):
            row = tables.manifests.update().filter_by(version_id=version_id)
            connection.execute(row.values(data=whole))
    with server.start().connect() as loft:
        loft.gc(empty_trash=True)
        assert blob_files(server.data) == []
        assert same([loft.load(each) for each in versions], trees)
        assert loft.load("t@2", "bytes") == DATA
        assert loft.fsck(deep=True, trash=True) == []
