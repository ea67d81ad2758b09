import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from blake3 import blake3

import tensorloft
from tensorloft._api.saving import Save
from tensorloft._transport.lanes.choice import LANES
from tensorloft._values.manifests.encode import encode_tree
from tensorloft.proto.v1 import trees_pb2 as pb
from tests.support.server import wait_for
from tests.support.trees import MIB, blob_bytes, blob_files, noise, same


def test_deleting_every_tree_and_collecting_returns_the_space(start_server):
    server = start_server()
    with server.connect() as loft:
        loft.save("a", [noise(0, MIB), noise(1, MIB)])
        loft.save("b", [noise(1, MIB), noise(2, MIB)])
        [usage] = json.loads(server.cli("usage", "--json").stdout)
        figures = "logical_bytes", "saved_bytes", "stored_bytes", "tree_count"
        assert [usage[name] for name in figures] == [4 * MIB, MIB, 3 * MIB, 2]
        assert loft.gc(empty_trash=True).freed_bytes == 0
        for name in "a", "b":
            loft.delete(name, all_versions=True)
    assert "Removed from the trash: 2; blobs removed: 2" in server.cli("gc", "--empty-trash").stdout
    assert blob_files(server.data) == []


@pytest.mark.parametrize("lane", LANES)
def test_a_reader_follows_pieces_that_move_under_it_and_hears_of_a_deletion(start_server, lane):
    server = start_server()
    kept = {f"w{n}": noise(n, MIB // 2) for n in range(3)}
    with server.connect(lane=lane) as loft:
        loft.save("dead", [kept, noise(9, 4 * MIB)])
        loft.save("kept", kept)
        streams = loft.stream("kept"), loft.stream("kept")
        loft.delete("dead@1")
        collected = loft.gc(empty_trash=True)
        assert (collected.rewritten_pack_count, collected.freed_bytes) == (1, 4 * MIB)
        assert blob_bytes(server.data) == 3 * MIB // 2
        assert same(dict(streams[0]), kept)

        loft.delete("kept@1")
        loft.gc(empty_trash=True)
        with pytest.raises(tensorloft.NotFound):
            list(streams[1])


def begin_upload(loft, array):
    """Return the upload's id, and whether the server lacked the array, which it now has."""
    data = array.tobytes()
    plan = loft._session.trees.PlanSave(pb.PlanSaveRequest(digests=blake3(data).digest()))
    header = {"digests": blake3(data).digest(), "sizes_bytes": [len(data)]}
    if plan.missing:
        request = pb.UploadPiecesRequest(header={"upload_id": plan.upload_id, **header}, data=data)
        loft._session.trees.UploadPieces([request])
    return plan.upload_id, bool(plan.missing)


def test_what_an_upload_was_told_not_to_send_is_kept_for_it(start_server):
    server = start_server()
    with server.connect() as loft:
        loft.delete(loft.save("t", noise(0)))
        upload_id, lacked = begin_upload(loft, noise(0))
        assert not lacked
        assert loft.gc(empty_trash=True).freed_bytes == 0
        loft._session.trees.AbortSave(pb.AbortSaveRequest(upload_id=upload_id))
        assert loft.gc(empty_trash=True).freed_bytes == 4096


def test_a_vanished_clients_upload_is_collected_in_the_background(start_server):
    server = start_server("--upload-idle-s", 2, "--gc-interval-s", 0.1)
    with server.connect() as loft:
        upload_id, _ = begin_upload(loft, noise(0))
        assert blob_files(server.data)
        wait_for(lambda: not blob_files(server.data))
        with pytest.raises(tensorloft.Conflict, match="expired"):
            loft._session.trees.PlanSave(pb.PlanSaveRequest(upload_id=upload_id))


def test_a_stalled_save_whose_upload_was_collected_begins_again(start_server):
    server = start_server("--upload-idle-s", 0.5)
    with server.connect() as loft, server.connect() as admin:
        stalls = [lambda: wait_for(lambda: admin.gc(empty_trash=True).abandoned_upload_count)]
        encoded = encode_tree(noise(0, 3 * MIB))
        save = Save(loft._session, pb.NewVersion(name="t"))
        save.now(encoded, lambda *_: stalls and stalls.pop()())
        assert same(loft.load("t@1"), noise(0, 3 * MIB))
        admin.gc(empty_trash=True)
        assert blob_bytes(server.data) == 3 * MIB


def test_only_files_that_could_be_ours_are_swept_as_strays(start_server):
    server = start_server()
    with server.connect() as loft:
        loft.save("t", noise(0))
        [ours] = blob_files(server.data)
        stray, foreign = ours.with_name(ours.parent.name + "0" * 31), ours.with_name("notes.txt")
        stray.write_bytes(b"abc")
        foreign.write_bytes(b"abc")
        assert loft.gc(empty_trash=True).freed_bytes == 3
    assert blob_files(server.data) == [ours, foreign]


def test_savers_of_the_same_few_tensors_race_the_collector_and_lose_nothing(server, workspace):
    over = threading.Event()

    def churn(lane):
        with server.connect(workspace=workspace, lane=lane) as loft:
            for number in range(40):
                tree = [noise(number % 3, MIB // 8), noise(3 + number % 5)]
                version = loft.save(lane, tree)
                assert same(loft.load(version), tree)
                loft.delete(version)

    def collect():
        with server.connect() as loft:
            return sum(
                loft.gc(empty_trash=True).removed_blob_count for _ in iter(over.is_set, True)
            )

    with ThreadPoolExecutor(5) as threads:
        collectors = [threads.submit(collect) for _ in range(2)]
        try:
            list(threads.map(churn, ["auto", "http", "grpc"]))
        finally:
            over.set()
        assert sum(each.result() for each in collectors) > 0
