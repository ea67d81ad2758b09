"""Saves on each lane, to a folder and to a bucket."""

import numpy as np
import pytest

import tensorloft
from tensorloft._api.saving import Save
from tensorloft._values.manifests.encode import encode_tree
from tensorloft.proto.v1 import trees_pb2 as pb
from tests.support.relay import Relay
from tests.support.server import wait_for
from tests.support.services import fetch, free_port
from tests.support.trees import MIB, blob_bytes, blob_files, noise, same


def varied_tree(seed):
    """A tensor of several parts, one that is not contiguous, and small ones that need padding."""
    return {
        "large": noise([seed, 0], 17 * MIB + 4),
        "transposed": noise([seed, 1], 9 * MIB).reshape(1536, -1).T,
        "layers": [{"w": noise([seed, n], MIB), "b": noise([seed, n], 12)} for n in (2, 3)],
    }


def calls(server, method):
    lines = fetch(f"{server.http}/metrics", server.token)[1].decode().splitlines()
    counts = [line for line in lines if line.startswith("tensorloft_requests_total")]
    return sum(float(line.split()[-1]) for line in counts if method in line)


def save_with(loft, tree, progress):
    return Save(loft._session, pb.NewVersion(name="t")).now(encode_tree(tree), progress)


def test_a_save_travels_on_its_lane_and_is_sent_once(server, workspace, lane, caplog):
    tree = varied_tree(0)
    with Relay(server) as relay, relay.connect(workspace=workspace, lane=lane) as loft:
        version = loft.save("t", tree)
        assert (relay.moved_bytes < 100_000) == (lane != "grpc")
        assert version.sent_bytes == version.size_bytes
        assert loft.save_async("t", tree).result().sent_bytes == 0
        relay.moved_bytes = 0
        assert same(loft.load(loft.save_async("t", varied_tree(1)).result()), varied_tree(1))
        assert (relay.moved_bytes < 100_000) == (lane != "grpc")
        assert same(loft.load(version), tree)
    assert not caplog.records


def test_one_tensor_goes_over_several_streams(server, workspace, backend_arguments):
    method = "SignPart" if "--blobs" in backend_arguments else "/uploads/"
    before = calls(server, method)
    with server.connect(workspace=workspace, lane="http") as loft:
        loft.save("t", noise(0, 25 * MIB))
    wait_for(lambda: calls(server, method) == before + 4, 10, "four parts")


def test_a_tensor_that_changes_after_it_was_hashed_is_not_stored(loft):
    tensor = noise(0, 20 * MIB)

    def scribble(done_bytes, total_bytes):
        tensor.view(np.uint32)[::1000] += 1

    with pytest.raises(tensorloft.InvalidInput, match="save_async"):
        save_with(loft, tensor, scribble)
    assert loft.trees() == []


def test_a_lane_that_does_not_work_gives_way_and_says_so_if_it_was_named(start_server, caplog):
    server = start_server("--public-url", f"http://127.0.0.1:{free_port()}")
    (server.data / "blobs/store.json").write_text('{"id": "another", "format_version": 1}')
    causes = {"auto": None, "local": "another machine", "http": "does not answer"}
    for seed, (lane, cause) in enumerate(causes.items()):
        caplog.clear()
        with server.connect(lane=lane) as loft, server.connect(lane="grpc") as reader:
            for number in range(2):
                tensor = noise([seed, number], 9 * MIB)
                assert same(reader.load(loft.save("t", tensor)), tensor)
        assert [cause in each.message for each in caplog.records] == [True] * bool(cause)
    with server.connect() as loft:
        loft.gc()
    assert blob_bytes(server.data) == 6 * 9 * MIB


def test_an_upload_that_is_collected_under_any_lane_begins_again(start_server):
    server = start_server("--upload-idle-s", 0.4)
    with server.connect() as admin:
        for seed, lane in enumerate(["local", "http", "grpc"]):
            stalls = [lambda: wait_for(lambda: admin.gc().abandoned_upload_count)]
            with server.connect(lane=lane) as loft:
                tensor = noise(seed, 9 * MIB)
                version = save_with(loft, tensor, lambda *_, left=stalls: left and left.pop()())
                assert same(loft.load(version), tensor)
        wait_for(lambda: admin.gc() and blob_bytes(server.data) == 3 * 9 * MIB, 20, "no garbage")
    assert "Traceback" not in server.log()


def test_no_lane_eats_into_the_reserve(start_server):
    server = start_server("--reserve-mb", 10**9)
    for lane in "local", "http", "grpc":
        with server.connect(lane=lane) as loft, pytest.raises(tensorloft.StorageFull):
            loft.save("t", noise(0, 9 * MIB))
    assert blob_files(server.data) == []


def test_a_save_goes_straight_to_the_bucket(start_server, s3_arguments, caplog):
    server = start_server(*s3_arguments)
    with Relay(server) as relay:
        for seed, lane in enumerate(["auto", "http", "local", "grpc"]):
            relay.moved_bytes = 0
            with relay.connect(lane=lane) as loft:
                version = loft.save("t", varied_tree(seed))
            assert (relay.moved_bytes < 100_000) == (lane in ("auto", "http"))
            with server.connect() as loft:
                assert same(loft.load(version), varied_tree(seed))
    assert calls(server, "/uploads/") == 0
    assert server.connect().fsck(deep=True) == []
    assert not caplog.records


@pytest.mark.parametrize("follows_outage", [False, True])
def test_a_save_that_the_server_keeps_losing_ends(server, workspace, monkeypatch, follows_outage):
    def losing(writer, *arguments):
        failures = [tensorloft.Conflict("lost"), *[tensorloft.Unavailable("away")] * follows_outage]
        tries.append(writer._upload_id)

        def attempt():
            raise failures.pop()

        writer._connection.retrying(attempt)

    tries = []
    monkeypatch.setattr("tensorloft._transport.packing.PackWriter.write", losing)
    expected = tensorloft.Unavailable if follows_outage else tensorloft.Conflict
    with server.connect(workspace=workspace, retry_s=0.2) as loft, pytest.raises(expected):
        loft.save("t", noise(0))
    assert len(set(tries)) > 3 if follows_outage else len(set(tries)) == 3
