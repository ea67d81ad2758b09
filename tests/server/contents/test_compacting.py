"""Compacted history is small, and is as good as plain for everything that reads it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorloft
from tensorloft._transport.lanes.choice import LANES
from tensorloft.proto.v1 import manifest_pb2, trees_pb2
from tensorloft_server.contents.pieces import MAX_CHAIN
from tests.server.contents.histories import all_load, history, layers, save_all, stored_at
from tests.support.backends import arguments_for
from tests.support.lanes import lane  # noqa: F401
from tests.support.server import COMMAND, wait_for
from tests.support.trees import MIB, blob_bytes, blob_files, flip, noise, same


def usage_of(loft, workspace):
    [row] = [each for each in loft.usage() if each.workspace == workspace]
    return row


def test_ten_versions_take_little_more_than_one_and_each_loads(server, workspace, lane):  # noqa: F811
    with server.connect(workspace=workspace, lane=lane) as loft:
        saved = save_all(loft, history(10))
        before, done = usage_of(loft, workspace), loft.compact("t")
        after = usage_of(loft, workspace)
        assert done.compacted_piece_count == 9 and done.before_bytes == 9 * 400_000
        assert after.stored_bytes < 0.135 * before.stored_bytes
        assert after.plain_bytes == before.plain_bytes == before.live_bytes
        assert before.live_bytes - after.live_bytes == done.before_bytes - done.after_bytes
        assert layers(loft, "t@10") == layers(loft, "t@1", "frozen") == []
        assert layers(loft, "t@9") == ["plain", "encoded"]
        assert all_load(loft, saved)
        assert loft.compact("t").compacted_piece_count == 0


def test_large_tensors_and_those_with_no_neighbour_load(server, workspace, lane):  # noqa: F811
    [old, new] = history(2, 9_000_000)
    old |= {"alone": np.linspace(0, 1, 100_000, dtype=np.float32), "noise": noise(7, MIB)}
    new |= {"noise": noise(8, MIB)}
    with server.connect(workspace=workspace, lane=lane) as loft:
        saved = save_all(loft, [dict(sorted(each.items())) for each in (old, new)])
        assert loft.compact("t").compacted_piece_count == 3
        assert layers(loft, "t@1", "alone") == layers(loft, "t@1", "noise") == ["encoded"]
        assert all_load(loft, saved)


def test_slices_statistics_programs_and_pulls_see_no_difference(loft, tmp_path):
    trees = history(4, 600_000)
    save_all(loft, trees)
    [plain] = loft.pull("t@1", tmp_path / "plain.safetensors")
    loft.compact("t")
    weights = trees[0]["w"]
    assert same(loft.tensor("t@1", "w")[1300:2700:7, 3:50], weights[1300:2700:7, 3:50])
    assert loft.stats("t@1")[("w",)].max == weights.astype(float).max()
    assert list(loft.diff("t@1", "t@2")) == [("w",), ("step",)]
    assert same(loft.compute("t['w'] + t['w']", {"t": "t@1"}).value, weights + weights)
    [pulled] = loft.pull("t@1", tmp_path / "compacted.safetensors")
    assert pulled.read_bytes() == plain.read_bytes()


def test_shards_are_patches_against_the_same_ranks_next(loft):
    trees = history(2)

    def save(rank, step):
        shard = tensorloft.Shard(np.split(trees[step]["w"], 2)[rank], (1000 * rank, 0), (2000, 100))
        loft.save("t", {"w": shard}, step=step, rank=rank, world_size=2, save_id="job")

    with ThreadPoolExecutor(2) as threads:
        for step in range(2):
            list(threads.map(save, range(2), [step] * 2))
    done = loft.compact("t")
    assert done.compacted_piece_count == 2 and done.after_bytes < done.before_bytes / 20
    assert same(loft.load("t@1", "w"), trees[0]["w"])


def test_a_folders_files_are_compacted_and_pulled_byte_for_byte(loft, tmp_path):
    for step, tree in enumerate(history(2)):
        (folder := tmp_path / f"step{step}").mkdir()
        save_file({"w": tree["w"]}, folder / "model.safetensors")
        (folder / "log.txt").write_text(f"step {step}\n" * 2000 * (step + 1))
        loft.push(folder, "t")
    done = loft.compact("t")
    assert done.compacted_piece_count == 2 and done.after_bytes < done.before_bytes / 15
    loft.pull("t@1", f"{tmp_path}/out/")
    for path in (tmp_path / "step0").iterdir():
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


def test_a_follower_of_an_alias_goes_back_into_compacted_history(loft):
    trees = [{"w": each["w"]} for each in history(4)]
    save_all(loft, trees)
    loft.compact("t")
    target = {"w": np.zeros_like(trees[0]["w"])}
    loft.alias("t@3", "live")
    with loft.follow("t@live", into=target) as follower:
        assert follower.update(timeout_s=30).number == 3 and same(target, trees[2])
        loft.alias("t@1", "live")
        assert follower.update(timeout_s=30).number == 1 and same(target, trees[0])


def test_chains_stay_short_and_history_small_when_compacted_after_every_save(loft, workspace):
    saved = {}
    for tree in history(24, 50_000):
        saved |= save_all(loft, [tree])
        loft.compact("t")
    assert max(len(layers(loft, ref)) for ref in saved) == 1 + MAX_CHAIN
    assert usage_of(loft, workspace).live_bytes < 3.2 * 100_000
    assert all_load(loft, saved)


def test_what_is_newest_or_aliased_is_plain_and_becomes_so_again(loft):
    trees = history(5)
    saved = save_all(loft, trees)
    loft.alias("t@2", "best")
    loft.compact("t")
    assert [ref for ref in saved if not layers(loft, ref)] == ["t@2", "t@5"]
    loft.alias("t@3", "best")
    saved |= save_all(loft, trees[:1])
    assert loft.version("t").sent_bytes == 0
    assert loft.compact("t").expanded_piece_count == 2
    assert [ref for ref in saved if not layers(loft, ref)] == ["t@1", "t@3", "t@6"]
    assert all_load(loft, saved)


def test_trees_with_opposite_histories_compacted_at_once_make_no_circle(loft):
    trees, last = history(4), history(1, seed=1)
    saved = save_all(loft, trees + last, "up") | save_all(loft, trees[::-1] + last, "down")
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(loft.compact, ["up", "down"]))
    assert all_load(loft, saved)


def test_a_deleted_base_is_counted_and_goes_once_nothing_needs_it(start_server):
    server = start_server()
    with server.connect() as loft:
        saved = save_all(loft, history(6))
        loft.compact()
        loft.delete("t@6", permanent=True)
        del saved["t@6"]
        assert all_load(loft, saved) and loft.usage()[0].base_bytes == 400_000
        loft.compact()
        assert all_load(loft, saved) and loft.usage()[0].base_bytes == 0
        assert blob_bytes(server.data) < 500_000
        loft.delete("t", all_versions=True)
        loft.gc(empty_trash=True)
        assert blob_files(server.data) == []


def test_a_save_that_was_told_not_to_send_a_piece_keeps_it_through_compaction(loft):
    save_all(loft, history(2))
    trees = loft._session.trees
    [_, manifest, _] = trees.PlanLoad(trees_pb2.PlanLoadRequest(ref="t@1"))
    tensor = manifest_pb2.Manifest.FromString(manifest.manifest).leaves[-1].tensor
    request = trees_pb2.PlanSaveRequest(digests=tensor.pieces[0].digest)
    assert not trees.PlanSave(request).missing
    loft.compact("t")
    loft.delete("t@1")
    loft.gc(empty_trash=True)
    assert not trees.PlanSave(request).missing


def test_a_caller_that_cannot_decode_is_told_to_read_tensors_and_can(loft):
    first, _ = trees = history(2)
    save_all(loft, trees)
    loft.compact("t")
    stub = loft._session.trees
    with pytest.raises(tensorloft.Conflict, match=r"t@1 is compacted.*ReadTensor"):
        list(stub.PlanLoad(trees_pb2.PlanLoadRequest(ref="t@1")))
    assert list(stub.PlanLoad(trees_pb2.PlanLoadRequest(ref="t@2")))[-1].pieces.offsets
    messages = stub.ReadTensor(trees_pb2.ReadTensorRequest(ref="t@1", path=[{"name": "w"}]))
    assert b"".join(each.data for each in messages) == first["w"].tobytes()


def test_the_server_compacts_what_is_old_enough_when_idle(start_server):
    server = start_server("--compact-idle-s", 0.1, "--compact-after-s", 0)
    with server.connect() as loft:
        saved = save_all(loft, history(3))
        wait_for(lambda: blob_bytes(server.data) < 500_000, what="the compaction")
        loft.alias("t@1", "good")
        wait_for(lambda: not layers(loft, "t@1"), what="the aliased version to be plain")
        assert all_load(loft, saved)
    server.arguments = ["--compact-idle-s", "0.1"]
    with server.restart().connect() as loft:
        loft.unalias("t@good")
        loft.alias("t@2", "good")
        wait_for(lambda: not layers(loft, "t@2"), what="the aliased version to be plain")
        assert layers(loft, "t@1") == []


def test_damage_to_a_base_names_every_version_that_needs_it_and_a_save_repairs_it(start_server):
    server, trees = start_server(), history(3, 600_000)
    with server.connect() as loft:
        saved = save_all(loft, trees)
        loft.compact()
        path, offset = stored_at(server, loft, "t@3")
        flip(path, offset + 20)
        assert same(loft.tensor("t@1", "w")[2000:], trees[0]["w"][2000:])  # Other blocks.
        for name in LANES:
            with server.connect(lane=name) as reader, pytest.raises(tensorloft.CorruptData):
                reader.load("t@1")
        for deep in False, True:
            found = [(each.ref, each.tensor) for each in loft.fsck(deep)]
            assert found == [(ref, "w") for ref in saved]
        assert loft.save("again", trees[2]).sent_bytes == 1_200_000
        assert loft.fsck() == [] and all_load(loft, saved)
        loft.delete("again", all_versions=True)
        loft.gc(empty_trash=True)
        assert loft.fsck(deep=True, trash=True) == []


def test_a_save_does_not_rest_on_a_patch_whose_base_has_lost_its_file(start_server):
    server, trees = start_server(), [{"w": each["w"]} for each in history(2)]
    with server.connect() as loft:
        save_all(loft, trees)
        loft.compact()
        stored_at(server, loft, "t@2")[0].unlink()
        assert loft.save("again", trees[0]).sent_bytes == 400_000
        assert same(loft.load("again"), trees[0]) and same(loft.load("t@1"), trees[0])


def test_damage_is_never_compacted_nor_made_a_base(start_server):
    server, trees = start_server(), history(3)
    with server.connect() as loft:
        save_all(loft, trees)
        flip(*stored_at(server, loft, "t@2"))
        assert loft.compact("t").damaged_piece_count == 1
        assert [each.ref for each in loft.fsck(deep=True)] == ["t@2"]
        assert same(loft.load("t@1"), trees[0])


def test_with_no_room_compaction_fails_and_changes_nothing(start_server):
    server = start_server()
    with server.connect() as loft:
        saved = save_all(loft, history(3))
    server.arguments = ["--reserve-mb", str(10**9)]
    files = blob_files(server.data)
    with server.restart().connect() as loft:
        with pytest.raises(tensorloft.StorageFull, match="add disk space"):
            loft.compact()
        assert all_load(loft, saved) and blob_files(server.data) == files


def test_a_tree_that_is_not_there_is_named(loft):
    with pytest.raises(tensorloft.NotFound, match="absent"):
        loft.compact("absent")
    with pytest.raises(tensorloft.InvalidInput):
        loft.compact("")


@pytest.mark.slow
def test_compacted_history_is_backed_up_restored_and_moved(start_server, tmp_path, request):
    on_request = "--compact-idle-s", 0
    server, target = start_server(*on_request), arguments_for("postgres+s3", request)
    with server.connect() as loft:
        saved = save_all(loft, history(6))
        loft.compact()
        loft.delete("t@6", permanent=True)  # Now only a base, until a collection.
        del saved["t@6"]
        loft.backup(tmp_path / "backup")
    data = tmp_path / "restored"
    subprocess.run([*COMMAND, "restore", tmp_path / "backup", "--data", data], check=True)
    moving = "--to-database", target[1], "--to-blobs", target[3]
    subprocess.run([*COMMAND, "move", "--data", data, *moving], check=True)
    with start_server(*target, *on_request, data=data).connect() as loft:
        assert all_load(loft, saved) and loft.usage()[0].base_bytes > 0
        loft.alias("t@1", "first")
        assert loft.compact().expanded_piece_count == 2  # That one, and the newest.
        assert loft.usage()[0].base_bytes == 0
        assert all_load(loft, saved) and loft.fsck(deep=True, trash=True) == []
        loft.delete("t@2")
        loft.gc(empty_trash=True)
        assert same(loft.load("t@1"), saved["t@1"])
