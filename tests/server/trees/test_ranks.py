import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import tensorloft
from tensorloft import Shard
from tensorloft._transport import upload
from tensorloft._values.manifests.encode import encode_tree
from tensorloft.proto.v1.trees_pb2 import CommitHeader
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub
from tensorloft.proto.v1.uploads_pb2 import WatchRanksRequest
from tensorloft.proto.v1.uploads_pb2_grpc import UploadServiceStub
from tests.support.server import wait_for
from tests.support.trees import MIB, noise, same

MATRIX = noise(0, 6 * MIB).reshape(1024, 1536)


def quarter(rank):
    row, column = rank // 2 * 512, rank % 2 * 768
    shard = Shard(MATRIX[row : row + 512, column : column + 768], (row, column), MATRIX.shape)
    return {"w": shard, "bias": noise(1), "step": 7}


def save_quarter(connection, rank):
    with tensorloft.connect(**connection) as loft:
        return loft.save("t", quarter(rank), rank=rank, world_size=4, save_id="job")


def load_third(connection, lane, number):
    like = Shard(np.empty((1024, 512), np.float32), (0, 512 * number), MATRIX.shape)
    with tensorloft.connect(**connection, lane=lane) as loft:
        return loft.load("t", "w", like=like).array


def test_four_processes_save_shards_and_three_read_other_cuts(server, workspace, loft, lane):
    connection = {"address": server.address, "token": server.token, "workspace": workspace}
    fresh = multiprocessing.get_context("forkserver")
    fresh.set_forkserver_preload(["pytest", "tensorloft._api.loft"])
    with ProcessPoolExecutor(4, fresh) as processes:
        [version] = set(processes.map(save_quarter, [connection] * 4, range(4)))
        thirds = list(processes.map(load_third, [connection] * 3, [lane] * 3, range(3)))
    assert loft.versions("t") == [version]
    assert version.size_bytes == MATRIX.nbytes + 4096
    assert same(np.hstack(thirds), MATRIX)
    assert same(loft.load("t"), {"w": MATRIX, "bias": noise(1), "step": 7})
    assert same(loft.tensor("t", "w")[500:520:3, ::-7], MATRIX[500:520:3, ::-7])


def save_together(loft, trees, **options):
    """Return what each rank's save gave or raised."""
    options = {"world_size": len(trees), "save_id": "job", **options}
    with ThreadPoolExecutor(len(trees)) as threads:
        saves = [
            threads.submit(loft.save, "t", tree, rank=rank, **options)
            for rank, tree in enumerate(trees)
        ]
    return [save.exception() or save.result() for save in saves]


def test_nothing_appears_while_a_rank_is_missing_and_a_new_attempt_mixes_in_none_of_it(one_lane):
    for outcome in save_together(one_lane, [*map(quarter, range(3))], world_size=4, timeout_s=1):
        assert isinstance(outcome, tensorloft.DeadlineExceeded)
        assert "3] have not saved" in str(outcome)
    assert one_lane.trees() == []
    [version] = set(save_together(one_lane, [*map(quarter, range(4))], save_id="again"))
    assert version.number == 1


def rows(start, stop, value=0):
    return Shard(np.full((stop - start, 2), value), (start, 0), (4, 2))


@pytest.mark.parametrize(
    ("trees", "cause"),
    [
        ([{"w": rows(0, 2)}, {"w": rows(3, 4)}], "overlap or leave a gap"),
        ([{"w": rows(0, 3)}, {"w": rows(2, 4)}], "overlap or leave a gap"),
        ([{"w": rows(0, 2)}, {"w": rows(1, 3)}], "overlap or leave a gap"),
        ([{"w": rows(0, 2)}, {"v": rows(2, 4)}], "different structures"),
        ([{"w": rows(0, 2)}, {"w": rows(2, 4, 0.5)}], "disagree at w"),
        ([{"w": noise(0)}, {"w": noise(1)}], "disagree at w"),
        ([{"step": 1}, {"step": 2}], "disagree at step"),
    ],
)
def test_parts_that_do_not_fit_fail_every_rank(one_lane, trees, cause):
    for outcome in save_together(one_lane, trees, timeout_s=30):
        assert isinstance(outcome, tensorloft.InvalidInput)
        assert cause in str(outcome)
    assert one_lane.trees() == []


def test_one_process_cannot_publish_part_of_a_tensor(one_lane):
    with pytest.raises(tensorloft.InvalidInput, match="world_size"):
        one_lane.save("t", rows(0, 2))


@pytest.mark.parametrize("permanent", [False, True])
def test_a_rank_learns_of_a_version_that_was_deleted_as_it_waited(one_lane, monkeypatch, permanent):
    def others_finish_and_delete(_seconds):
        monkeypatch.undo()
        last = one_lane.save("t", rows(2, 4), rank=1, world_size=2, save_id="job")
        one_lane.delete(last, permanent=permanent)

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=others_finish_and_delete)
    monkeypatch.setattr(upload, "time", clock)
    first = one_lane.save("t", rows(0, 2), rank=0, world_size=2, save_id="job", timeout_s=60)
    assert (first.ref, one_lane.trees()) == ("t@1", [])

    [again] = set(save_together(one_lane, [rows(0, 2), rows(2, 4, 7)]))
    assert again.ref == "t@2" and one_lane.load("t")[3, 0] == 7


def test_a_rank_whose_part_was_replaced_is_not_told_that_it_was_saved(one_lane, monkeypatch):
    def save(rank, value):
        shard = rows(2 * rank, 2 * rank + 2, value)
        return one_lane.save("t", shard, rank=rank, world_size=2, save_id="job")

    def while_it_waits(_):
        if not asked:
            return
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as threads:
            twin = threads.submit(save, 0, 222)
            wait_for(is_replaced)
            assert save(1, 333) == twin.result()

    def is_replaced():
        with suppress(tensorloft.Conflict):
            return not ask(asked[0])
        return True

    trees = one_lane._session.connection.stub(TreeServiceStub)
    ask, asked = trees.AwaitRanks, []
    monkeypatch.setattr(trees, "AwaitRanks", lambda r: asked.append(r) or ask(r))
    monkeypatch.setattr(upload.Upload, "_wait_for_news", while_it_waits)
    with pytest.raises(tensorloft.AlreadyExists, match="with different values"):
        save(0, 111)


def part_of(loft, rank, count=2):
    """Return a save that the test takes forward itself, as the outbox does."""
    ranked = {"save_id": "job", "index": rank, "count": count}
    header = CommitHeader(version={"name": "t"}, rank=ranked)
    save = upload.Outgoing.of_tree(header, encode_tree({f"w{rank}": noise(rank)}))
    return upload.Upload(loft._session.connection, save, upload.Route(), 60)


@pytest.fixture
def polls(one_lane, monkeypatch):
    trees, asked = one_lane._session.connection.stub(TreeServiceStub), []
    ask = trees.AwaitRanks
    monkeypatch.setattr(trees, "AwaitRanks", lambda r: asked.append(r) or ask(r))
    return asked


def test_a_waiting_rank_asks_again_only_when_there_is_news(one_lane, polls):
    with pytest.raises(tensorloft.DeadlineExceeded, match=r"ranks \[1\]"):
        one_lane.save("t", noise(0), rank=0, world_size=2, save_id="alone", timeout_s=0.6)
    assert len(polls) <= 3

    first = part_of(one_lane, 0)
    assert first.advance() is None
    watch = one_lane._session.connection.stub(UploadServiceStub).WatchRanks
    request = WatchRanksRequest(upload_id=polls[-1].upload_id)
    with ThreadPoolExecutor(1) as threads:
        news = threads.submit(list, watch(request, timeout=10))
        version = part_of(one_lane, 1).run()
        assert len(news.result()) == 1
    assert first.run() == version


def test_the_more_ranks_a_background_save_has_the_more_rarely_each_asks(one_lane, polls):
    waiting = part_of(one_lane, 0, count=4000)
    assert [waiting.advance() for _ in range(50)] == [None] * 50
    assert len(polls) == 1


def test_ranks_poll_if_they_may_open_no_more_watches(one_lane, monkeypatch):
    def refuse(*_, **__):
        finished.append(part_of(one_lane, 1).run())
        raise tensorloft.QuotaExceeded("you have too many watches open")

    finished = []
    monkeypatch.setattr(upload, "UploadServiceStub", lambda _: SimpleNamespace(WatchRanks=refuse))
    assert [part_of(one_lane, 0).run()] == finished
