"""Damaged blobs, on every lane."""

import json
import os
import uuid

import numpy as np
import pytest

import tensorloft
from tensorloft._transport.lanes.choice import LANES
from tests.support.server import ServerProcess
from tests.support.trees import MIB, find_stored, flip, noise, same

HARMS = {
    "a flipped byte": flip,
    "a blob cut short": os.truncate,
    "a missing blob": lambda path, offset: path.unlink(),
}


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("damaged") / "data") as server:
        yield server
    assert "Traceback" not in server.log()


@pytest.fixture
def admin(own_server):
    name = uuid.uuid4().hex
    with own_server.connect(workspace=name) as loft:
        with own_server.connect() as first:
            first.access.add_workspace(name)
        yield loft
        for version in loft.trees():
            loft.delete(version.name, all_versions=True)
        loft.gc(empty_trash=True)


@pytest.mark.parametrize("size_bytes", [4096, 17 * MIB], ids=["packed", "large"])
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("lane", [*LANES, "auto"])
def test_no_wrong_byte_is_returned_and_saving_again_heals(
    own_server, admin, lane, harm, size_bytes, tmp_path
):
    tree = {"sound": noise(0), "layers": [{"w": noise(1, size_bytes)}]}
    admin.save("other", tree["sound"])
    admin.save("t", tree)
    path, offset = find_stored(own_server.data, tree["layers"][0]["w"])
    HARMS[harm](path, offset + size_bytes - 5)

    with own_server.connect(workspace=admin._session.connection.workspace, lane=lane) as loft:
        for read in (
            lambda: loft.load("t"),
            lambda: loft.tensor("t", ("layers", 0, "w"))[-2:],
            lambda: list(loft.stream("t")),
            lambda: loft.pull("t", tmp_path / "out.safetensors"),
            lambda: loft.stats("t"),
        ):
            with pytest.raises(tensorloft.CorruptData, match=r"layers\[0\]\.w of t@1"):
                read()
        assert list(tmp_path.iterdir()) == []
        assert same(loft.load("t", "sound"), tree["sound"])

        assert loft.save("again", tree).sent_bytes == size_bytes
        assert same(loft.load("t@1"), tree)
    assert admin.fsck(deep=True) == []


@pytest.mark.parametrize("harm", HARMS)
def test_fsck_names_every_version_and_tensor_that_is_affected(own_server, admin, harm):
    admin.save("sound", noise(0))
    admin.save("a", {"w": noise(1)})
    admin.save("b", [noise(0), noise(1)])
    path, offset = find_stored(own_server.data, noise(1))
    HARMS[harm](path, offset + 100)

    assert len(admin.fsck()) == (0 if harm == "a flipped byte" else 2)
    done = own_server.cli("fsck", "--deep", "--json", check=False)
    assert done.returncode == 1
    assert [(each["ref"], each["tensor"]) for each in json.loads(done.stdout)] == [
        ("a@1", "w"),
        ("b@1", "[1]"),
    ]
    assert admin.save("c", noise(1)).sent_bytes == 4096
    assert "No damage" in own_server.cli("fsck", "--deep").stdout
    assert same(admin.load("b"), [noise(0), noise(1)])


def test_a_save_does_not_rest_on_a_blob_that_has_gone_unnoticed(own_server, admin):
    admin.save("a", noise(1))
    find_stored(own_server.data, noise(1))[0].unlink()
    assert admin.save("b", noise(1)).sent_bytes == 4096
    assert same(admin.load("a"), noise(1))


def test_a_blob_that_is_put_back_is_sound_again(own_server, admin):
    admin.save("t", noise(1))
    path, offset = find_stored(own_server.data, noise(1))
    flip(path, offset + 100)
    assert admin.fsck(deep=True)
    flip(path, offset + 100)
    assert admin.fsck(deep=True) == []
    assert admin.save("t", noise(1)).sent_bytes == 0


def test_the_collector_does_not_launder_damage(own_server, admin):
    admin.save("dead", [noise(0, MIB), noise(1)])
    admin.save("kept", noise(1))
    admin.delete("dead@1")
    path, offset = find_stored(own_server.data, noise(1))
    flip(path, offset + 100)
    assert admin.gc(empty_trash=True).rewritten_pack_count == 0
    assert [each.ref for each in admin.fsck()] == ["kept@1"]


def test_a_damaged_manifest_is_named_and_can_be_deleted(start_server):
    server = start_server()
    with server.connect() as loft:
        loft.save("t", {"a-key-to-find": np.zeros(1)})
    server.stop()
    database = server.data / "catalog.sqlite"
    flip(database, database.read_bytes().index(b"a-key-to-find"))
    with server.start().connect() as loft:
        with pytest.raises(tensorloft.CorruptData, match="manifest of t@1"):
            loft.load("t")
        assert [each.ref for each in loft.fsck(deep=True)] == ["t@1"]
        loft.delete("t@1")
        assert loft.fsck(deep=True) == []


def test_a_blob_that_the_disk_cannot_read_is_damage_too(own_server, admin):
    admin.save("t", noise(1))
    path, _ = find_stored(own_server.data, noise(1))
    path.unlink()
    path.symlink_to("/proc/self/mem")  # Whose first page gives EIO.
    assert [each.ref for each in admin.fsck(deep=True)] == ["t@1"]
    with pytest.raises(tensorloft.CorruptData, match="cannot be read"):
        admin.load("t")
    assert admin.save("again", noise(1)).sent_bytes == 4096
    assert same(admin.load("t"), noise(1))
