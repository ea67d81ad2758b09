"""Media and large leaves share the byte store with tensors, and with all that is done to those."""

import os

import numpy as np
import pytest

import tensorloft
from tensorloft._values.manifests.encode import encode_tree
from tensorloft.proto.v1 import runs_pb2, trees_pb2, uploads_pb2
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.trees import large_leaves
from tests.server.contents.histories import history, layers, save_all
from tests.server.contents.test_uploads import ByHand
from tests.server.trees.test_protocol import commit, stub  # noqa: F401
from tests.support import events
from tests.support.people import new_person
from tests.support.trees import blob_files, noise


def log_images(loft, trial, images):
    media = [{"tag": "i", "step": n, "image": {"encoded": e}} for n, e in enumerate(images)]
    with loft.trial("sweep", trial) as opened:
        batch = runs_pb2.LogRequest(trial_id=opened.id, writer_id="w", sequence=1, media=media)
        loft._session.runs.Log(batch)


def images_of(loft, trial):
    return [each.encoded for each in loft.images("sweep", trial, "i")]


def on_a_board(server, loft):
    board = events.launch_board(server, loft, loft.experiment("sweep"))
    [run] = board.json("runs")
    route = f"{board.url}/data/plugin/images/individualImage"
    points = board.json("plugin/images/images", run=run, tag="i")
    return [events.fetch(f"{route}?{each['query']}", server.token)[1] for each in points]


def test_an_image_that_compaction_has_encoded_outlives_its_tensor_and_is_backed_up(
    start_server, tmp_path
):
    server, trees = start_server(), history(4)
    images = [trees[0]["w"].tobytes(), os.urandom(50_000), b"small"]
    with server.connect() as loft:
        log_images(loft, "a", images)
        save_all(loft, trees)
        loft.compact()
        assert len(layers(loft, "t@1")) == 2
        assert images_of(loft, "a") == images
        loft.delete("t", all_versions=True)
        loft.gc(empty_trash=True)
        log_images(loft, "deleted", [gone := os.urandom(50_000)])
        loft.delete_trial("sweep", "deleted")
        loft.backup(tmp_path / "backup")
    server.cli("restore", tmp_path / "backup", "--data", tmp_path / "restored")
    restored = start_server(data=tmp_path / "restored")
    with restored.connect() as loft:
        assert images_of(loft, "a") == on_a_board(restored, loft) == images
        loft.undelete("sweep/deleted")
        assert (images_of(loft, "deleted"), loft.fsck(deep=True)) == ([gone], [])
        loft.delete_experiment("sweep")
        loft.gc(empty_trash=True)
    assert blob_files(restored.data) == []


def test_a_false_digest_reaches_no_image_and_no_large_leaf(server, workspace, loft):
    has_bucket = "s3://" in str(server.arguments)
    direct = uploads_pb2.WRITE_LANE_HTTP if has_bucket else uploads_pb2.WRITE_LANE_LOCAL
    text = os.urandom(20_000).hex()
    leaf = encode_tree(text).manifest.leaves[0].SerializeToString()
    image = os.urandom(50_000)
    other = new_person(server, roles={workspace: "editor"})

    def claim(value):
        with server.connect(token=other.token, workspace=workspace) as theirs:
            upload = ByHand(server, theirs, direct).write(noise(0))
            upload.finish(noise(0), np.frombuffer(value, np.uint8))

    claim(image)
    claim(leaf)
    log_images(loft, "a", [image])
    loft.save("t", text)
    claim(image)
    claim(leaf)
    assert (images_of(loft, "a"), loft.load("t")) == ([image], text)


@pytest.mark.parametrize("type_name", ["", "typed"])
def test_a_copy_of_a_stand_in_is_only_bytes(loft, stub, type_name):  # noqa: F811
    loft.save("secret", text := os.urandom(20_000).hex())
    cut, _ = large_leaves.cut(encode_tree(text).manifest.SerializeToString())
    forged = Manifest.FromString(cut)
    forged.leaves[0].literal.type = type_name
    commit(stub, data := forged.SerializeToString())
    plan = stub.PlanLoad(trees_pb2.PlanLoadRequest(ref="t"))
    assert b"".join(each.manifest for each in plan) == data


def test_a_fork_reads_no_blob_and_its_images_are_mended_with_its_parents(start_server):
    server, image = start_server(), b"\x89PNG\r\n\x1a\n" + os.urandom(50_000)
    with server.connect() as loft:
        with loft.trial("sweep", "parent") as parent:
            parent.log_image("i", image, step=0)
            version = parent.save({"w": 1}, step=1)
        for path in blob_files(server.data):
            path.unlink()
        with loft.trial("sweep", "fork") as fork:
            fork.resume(version=version.ref)
            fork.log({"loss": 1}, step=2)
        with pytest.raises(tensorloft.CorruptData, match="series 'i' of trial 'fork'"):
            images_of(loft, "fork")
        log_images(loft, "again", [image])
        assert images_of(loft, "fork") == images_of(loft, "parent") == [image]
