"""The server does the work and the caller never hears of it, so the caller asks again."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensorloft
from tests.support import events
from tests.support.nudging import nudged
from tests.support.trees import MIB, noise, same


class Forgetful(grpc.GenericRpcHandler):
    """Passes each call on, and the first time that it sees a request, drops the reply."""

    def __init__(self, channel):
        self.channel = channel
        self.seen = set()

    def service(self, details):
        def relay(requests, context):
            sent = tuple(requests)
            metadata = [pair for pair in details.invocation_metadata if pair[0] != "user-agent"]
            try:
                replies = list(self.channel.stream_stream(details.method)(iter(sent), 60, metadata))
            except grpc.RpcError as error:
                context.set_trailing_metadata(error.trailing_metadata())
                context.abort(error.code(), error.details())
            if (details.method, sent) not in self.seen:
                self.seen.add((details.method, sent))
                context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
            yield from replies

        return grpc.stream_stream_rpc_method_handler(relay)


@pytest.fixture
def unlucky(server, workspace):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        forgetful = Forgetful(channel)
        proxy = grpc.server(ThreadPoolExecutor(16), [forgetful])
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        with tensorloft.connect(f"127.0.0.1:{port}", server.token, workspace, retry_s=30) as loft:
            yield loft
        proxy.stop(0).wait()
    assert forgetful.seen


def test_each_write_of_trees_happens_once(unlucky, loft):
    for step in range(3):
        assert unlucky.save("t", np.full(4, step), step=step).number == step + 1
    assert unlucky.compute("t + 1", {"t": "t"}, save_as="t").version.number == 4
    assert unlucky.delete("t@1") == 1
    unlucky.prune("t", keep_last=2)
    assert [each.number for each in loft.versions("t")] == [3, 4]
    assert unlucky.delete("t", all_versions=True) == 2
    assert unlucky.undelete("t") == 2
    assert [each.number for each in loft.versions("t")] == [3, 4]


def test_a_lane_and_a_patch_store_their_pieces_once(unlucky, loft):
    tensor = noise(0, 9 * MIB)
    assert unlucky.save("t", tensor, delta=True).sent_bytes == 9 * MIB
    assert unlucky.save("t", nudged(tensor), delta=True).sent_bytes < MIB / 4
    assert same([loft.load(each) for each in loft.versions("t")], [tensor, nudged(tensor)])


def test_ranks_make_one_version(unlucky, loft):
    def save(rank):
        shard = tensorloft.Shard(noise(rank), (1024 * rank,), (2048,))
        return unlucky.save("t", shard, rank=rank, world_size=2, save_id="job")

    with ThreadPoolExecutor(2) as threads:
        assert list(set(threads.map(save, range(2)))) == loft.versions("t")
    assert same(loft.load("t"), np.concatenate([noise(0), noise(1)]))


def test_each_point_is_stored_once(unlucky, loft, tmp_path):
    with unlucky.trial("logged", "a") as trial:
        for step in range(3):
            trial.log({"loss": step}, step=step)
            trial.flush()
    events.append(tmp_path / "a", events.curve((step, step) for step in range(3)))
    unlucky.sync(tmp_path, "synced")
    for experiment in "logged", "synced":
        assert list(loft.scalars(experiment, "a", "loss", raw=True).values) == [0, 1, 2]
    unlucky.rename_trial("logged", "a", "b")
    unlucky.rename_experiment("logged", "renamed")
    unlucky.delete_trial("renamed", "b")
    unlucky.delete_experiment("synced")
    assert [(each.name, each.trials) for each in loft.experiments()] == [("renamed", [])]
    assert [each.name for each in unlucky.trash()] == ["synced", "renamed/b"]
    assert unlucky.undelete("renamed/b") == unlucky.undelete("synced") == 1


def test_boards_users_and_tokens_are_made_once(unlucky, loft, workspace):
    board = unlucky.boards.launch(trial_ids=[loft.trial("sweep", "a").id], wait=False)
    link = unlucky.boards.share(board.id)
    assert [each.id for each in loft.boards.shares(board.id)] == [link.id]
    unlucky.boards.unshare(board.id, link.id)
    unlucky.boards.kill(board.id)
    assert [each.id for each in loft.boards.list()] == [board.id]

    name = f"{workspace}-new"
    unlucky.access.add_workspace(name)
    unlucky.access.add_user(name, "a long password")
    unlucky.access.grant(name, "viewer", workspace=name)
    made = unlucky.access.create_token("job", username=name)
    assert [each.id for each in loft.access.tokens(name)] == [made.token.id]
    unlucky.access.revoke_token(made.token.id)
    unlucky.access.remove_member(name, workspace=name)
    assert loft.access.tokens(name) == []
