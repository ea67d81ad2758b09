"""`delta=True`: what is sent, and that the version is an ordinary one whatever has happened."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorloft
from tensorloft._values.tensors.dtypes import DTYPES
from tests.support.nudging import nudged
from tests.support.relay import Relay
from tests.support.trees import MIB, find_stored, flip, noise, same


def test_only_the_changes_are_sent_and_any_reader_gets_the_whole(server, workspace, one_lane):
    tree = {"large": noise(0, 9 * MIB + 4), "frozen": noise(1, MIB), "small": noise(2, 12)}
    with Relay(server) as relay, relay.connect(workspace=workspace) as loft:
        first = loft.save("t", tree, delta=True)
        assert first.sent_bytes == first.size_bytes
        for step in range(3):
            tree["large"][:], relay.moved_bytes = nudged(tree["large"], step), 0
            version = loft.save("t", tree, delta=True)
            assert 0 < version.sent_bytes < relay.moved_bytes < version.sent_bytes + 10_000
            assert version.sent_bytes < 9 * MIB / 100
            assert same(one_lane.load(version), tree)
    one_lane.prune("t", keep_last=1)
    one_lane.gc(empty_trash=True)
    assert same(one_lane.load("t"), tree)


def test_patches_keep_every_bit_of_every_dtype(one_lane):
    raw = {
        name: noise(number, 16 * 1024).view(np.uint8)
        for number, (name, dtype) in enumerate(DTYPES.items())
        if dtype.kind == "plain" and dtype.bits >= 8 and name != "bool"
    }
    raw["bool"] = noise(99, 16 * 1024).view(np.uint8) & 1
    for step in range(2):
        tree = {name: data.view(DTYPES[name].numpy) for name, data in raw.items()}
        tree["float32"][step : step + 2] = -0.0, np.nan
        version = one_lane.save("t", tree, delta=True)
        assert same(one_lane.load(version), tree)
        for data in raw.values():
            data[::301] ^= 1
    assert version.sent_bytes < version.size_bytes / 20


def test_each_tensor_goes_whole_where_a_patch_would_not_pay_or_fit(loft):
    tree = {name: noise(seed, MIB) for seed, name in enumerate(["near", "new", "grown", "gone"])}
    loft.save("t", tree, delta=True)
    tree = {
        "added": noise(4, MIB),
        "near": nudged(tree["near"]),
        "new": noise(5, MIB),
        "grown": noise(2, 2 * MIB),
    }
    version = loft.save("t", tree, delta=True)
    assert 4 * MIB < version.sent_bytes < 4.01 * MIB
    assert same(loft.load(version), tree)
    tree = {name: nudged(each, 1) for name, each in tree.items()}
    assert loft.save("t", tree, delta=True).sent_bytes < 0.05 * MIB
    assert same(loft.load("t"), tree)


def test_a_base_that_is_gone_or_damaged_costs_one_whole_save_and_a_restart_none(start_server):
    server, tensor = start_server(), noise(0, MIB)
    with server.connect(retry_s=30) as loft:

        def sent_bytes():
            tensor[:] = nudged(tensor)
            version = loft.save("t", tensor, delta=True)
            assert same(loft.load(version), tensor)
            return version.sent_bytes

        assert sent_bytes() == MIB
        loft.delete("t", all_versions=True)
        loft.gc(empty_trash=True)
        assert sent_bytes() == MIB
        path, offset = find_stored(server.data, tensor)
        flip(path, offset + MIB // 2)
        assert MIB < sent_bytes() < 1.01 * MIB
        server.restart()
        assert sent_bytes() < MIB / 100


def test_background_checkpoints_are_patches_though_retention_keeps_one(one_lane):
    tensor, futures = noise(0, MIB), []
    with one_lane.trial("sweep", "a") as trial:
        for step in range(4):
            tensor[:] = nudged(tensor, step)
            futures.append(trial.save_async({"w": tensor}, step, keep_last=1, delta=True))
    assert [each.result().sent_bytes < MIB / 100 for each in futures] == [False, True, True, True]
    assert same(one_lane.load(futures[-1].result()), {"w": tensor})


def test_each_rank_patches_its_own_shard(one_lane):
    shards = [noise(rank, MIB) for rank in range(2)]

    def save(rank):
        shard = tensorloft.Shard(shards[rank], (rank * MIB // 4,), (MIB // 2,))
        return one_lane.save("t", shard, rank=rank, world_size=2, save_id="job", delta=True)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(save, range(2)))
        shards = [nudged(each) for each in shards]
        [version] = set(threads.map(save, range(2)))
    assert 0 < version.sent_bytes < MIB / 50
    assert same(one_lane.load(version), np.concatenate(shards))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_saves_deltas_without_its_parents_copy(one_lane):
    tensor = noise(0, MIB)
    one_lane.save("t", tensor, delta=True)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: one_lane.save("t", nudged(tensor, 1), delta=True)
    )
    child.start()
    child.join(60)
    child.kill()
    assert same(one_lane.load("t@2"), nudged(tensor, 1))
    assert one_lane.save("t", nudged(tensor, 2), delta=True).sent_bytes < MIB / 100
