"""A backup mends a running server."""

import json
import tarfile

import numpy as np
import pytest

from tensorloft import CorruptData, NotFound
from tests.server.boards.test_projector import write_embedding
from tests.server.contents.histories import all_load, history, layers, save_all, stored_at
from tests.server.runs.test_media_with_trees import images_of, log_images
from tests.support import needs
from tests.support.trees import MIB, blob_files, find_stored, flip, noise, same


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def loft(server):
    with server.connect() as client:
        yield client


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "back up?#%20é"


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_mends_a_flipped_byte_past_the_quota_and_only_reads(server, loft, backup):
    loft.save("t", [noise(0, 3 * MIB), noise(1)])
    loft.backup(backup)
    before = listing(backup)
    path, offset = find_stored(server.data, noise(0, 3 * MIB))
    flip(path, offset + MIB)
    loft.access.set_quota(1)
    assert "--repair" in server.cli("fsck", "--deep", check=False).stderr

    assert "Pieces repaired: 1 (3.1 MB)" in server.cli("fsck", "--repair", backup).stdout
    assert same(loft.load("t"), [noise(0, 3 * MIB), noise(1)]) and listing(backup) == before
    assert json.loads(server.cli("fsck", "--repair", backup, "--json").stdout) == []
    assert [each.details["pieces"] for each in loft.access.audit(action="store.repair")] == ["1"]


@pytest.mark.parametrize("compacted_first", [False, True])
def test_mending_a_base_mends_its_patches_and_keeps_them_small(
    server, loft, backup, compacted_first
):
    saved = save_all(loft, history(4))
    if compacted_first:
        loft.compact("t")
    loft.backup(backup)
    loft.compact("t")
    flip(*stored_at(server, loft, "t@4"))
    assert {each.ref for each in loft.fsck(deep=True)} == set(saved)

    done = loft.repair(backup)
    assert (done.piece_count, done.damage) == (1, []) and all_load(loft, saved)
    assert layers(loft, "t@2") == ["plain", "encoded"]


def test_every_blob_is_lost_and_comes_back_from_a_compacted_backup(server, loft, backup):
    image = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    loft.access.add_workspace("other")
    with server.connect(workspace="other") as other:
        saved, theirs = save_all(loft, history(4)), save_all(other, history(2, seed=1))
        with loft.trial("sweep", "a") as trial:
            trial.log_image("sample", image, step=1)
        loft.save("text", "x" * MIB), loft.delete(loft.save("deleted", noise(7)))
        loft.compact(), loft.backup(backup)
        [logged] = loft.images("sweep", "a", "sample")
        for path in blob_files(server.data):
            path.unlink()

        assert loft.repair(backup).damage == []
        assert all_load(loft, saved) and all_load(other, theirs)
    assert loft.images("sweep", "a", "sample") == [logged] and loft.load("text") == "x" * MIB
    assert loft.undelete("deleted") and same(loft.load("deleted"), noise(7))


def test_what_the_backup_lacks_or_has_damaged_is_named_and_the_rest_mended(server, loft, backup):
    loft.save("t", {"good": noise(0), "bad": noise(1)})
    loft.backup(backup)
    loft.save("newer", noise(2))
    flip(*find_stored(backup, noise(1)))
    for seed in range(3):
        flip(*find_stored(server.data, noise(seed)))

    done = loft.repair(backup)
    assert done.piece_count == 1 and same(loft.load("t", path=("good",)), noise(0))
    assert [each.ref for each in done.damage] == ["t@1", "newer@1"]
    failed = server.cli("fsck", "--repair", backup, check=False)
    assert failed.returncode == 1 and "newer@1" in failed.stdout and "another" in failed.stderr


def test_nightly_backups_of_a_damaged_store_keep_the_good_copies(server, loft, backup):
    saved = save_all(loft, history(3))
    loft.backup(backup)
    loft.compact("t")  # The blobs that the backup has are now gone from the store.
    flip(*stored_at(server, loft, "t@1"))
    for _ in range(2):
        with pytest.raises(CorruptData, match="--repair"):
            loft.backup(backup)
    assert len(list(backup.glob("catalog-*"))) == 2

    assert loft.repair(backup).damage == [] and all_load(loft, saved)
    loft.backup(backup)
    assert len(list(backup.glob("catalog-*"))) == 1


def test_a_backup_of_the_first_release_mends_its_store(start_server, tmp_path):
    with tarfile.open(needs.ROOT / "tests/promises/stores/format-1-schema-0006.tar.xz") as archive:
        archive.extractall(tmp_path / "frozen", filter="data")
    server = start_server(data=tmp_path / "frozen/data")
    for path in blob_files(server.data):
        path.unlink()
    with server.connect() as loft:
        done = loft.repair(tmp_path / "frozen/backup")
    assert done.piece_count > 0 and done.damage == []


def test_a_folder_that_is_no_backup_is_refused_at_once(loft, backup):
    with pytest.raises(NotFound, match="no complete backup"):
        loft.repair(backup)
    loft.backup(backup)
    [catalog] = backup.glob("catalog-*")
    catalog.write_bytes(bytes(catalog.stat().st_size))
    with pytest.raises(CorruptData, match="another backup"):
        loft.repair(backup)


def test_deleting_what_is_damaged_ends_the_complaint_and_the_trash_is_still_mended(
    server, loft, backup, tmp_path
):
    image, vectors = noise(1, 50_000).tobytes(), np.random.default_rng(0).random((500, 64), "f4")
    loft.save("t", noise(0))
    log_images(loft, "a", [image])
    write_embedding(tmp_path / "logs" / "b", vectors)
    loft.sync(tmp_path / "logs", "other")
    loft.backup(backup)
    for stored in noise(0), np.frombuffer(image, np.uint8), vectors:
        flip(*find_stored(server.data, stored))
    assert len(loft.fsck(deep=True)) == 3

    loft.delete("t@1"), loft.delete_trial("sweep", "a"), loft.delete_experiment("other")
    assert "No damage" in server.cli("fsck", "--deep").stdout
    with_trash = server.cli("fsck", "--trash", "--json", check=False)
    assert len(json.loads(with_trash.stdout)) == 3 and "empty the trash" in with_trash.stderr
    loft.undelete("t@1")
    assert [each.ref for each in loft.fsck()] == ["t@1"]

    loft.delete("t@1")
    done = loft.repair(backup, trash=True)
    assert (done.piece_count, done.damage) == (3, [])
    loft.undelete("t@1"), loft.undelete("sweep/a")
    assert same(loft.load("t"), noise(0)) and images_of(loft, "a") == [image]
