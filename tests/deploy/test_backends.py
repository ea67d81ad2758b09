"""The same promises through a server, on each pair of database and blob store."""

from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import pytest

import tensorloft
from tensorloft.proto.v1 import trees_pb2
from tensorloft_server.storage.store import open_blobs
from tests.deploy.usage import LOSSES, curve, use_everything
from tests.support.backends import COMBINATIONS, arguments_for
from tests.support.server import ServerProcess, wait_for
from tests.support.services import fetch
from tests.support.trees import noise, same


@pytest.fixture(scope="module", params=COMBINATIONS)
def server(request, tmp_path_factory, private_home):
    data = tmp_path_factory.mktemp("backends") / "data"
    with ServerProcess(data, *arguments_for(request.param, request)) as own:
        yield own
    assert "Traceback" not in own.log(), own.log()


def stored_bytes(server):
    options = dict(zip(server.arguments[::2], server.arguments[1::2], strict=True))
    return sum(each.size_bytes for each in open_blobs(server.data, options.get("--blobs")).list(""))


def test_trees_curves_and_boards_outlast_a_kill(server):
    ref, board = use_everything(server)
    server.kill()
    server.start()
    assert wait_for(lambda: curve(server.http, server.token, board)) == LOSSES
    with server.connect() as loft:
        assert loft.load(ref, "b").tobytes() == b"abcd"
        assert loft.boards.kill(board.id).exit_status
    assert fetch(server.http + board.service_address, server.token)[0] != 200


def test_after_gc_no_signed_url_gives_a_tensor_that_was_deleted_for_good(loft):
    kept, secret = noise(0, 1 << 19), noise(1, 16)  # Too little to be worth a rewrite for space.
    loft.save("t", [kept, secret]), loft.save("t", [kept])

    def packs(ref):
        plan = loft._session.trees.PlanLoad(trees_pb2.PlanLoadRequest(ref=ref))
        return [blob.url for part in plan for blob in part.pieces.new_blobs]

    def has_secret(url):
        with suppress(HTTPError), urlopen(url) as reply:
            return secret.tobytes() in reply.read()

    [url] = packs("t@2")
    loft.delete("t@1", permanent=True)
    assert has_secret(url)
    loft.gc()
    assert not any(map(has_secret, [url, *packs("t@2")]))
    assert same(loft.load("t"), [kept])


def test_versions_share_bytes_and_can_be_read_in_part(loft):
    weights = np.random.default_rng(1).standard_normal((600, 1000))
    loft.save("t", {"w": weights, "step": np.array(1)})
    second = loft.save("t", {"w": weights, "step": np.array(2)})
    assert (second.number, second.sent_bytes) == (2, 8)
    assert np.array_equal(loft.tensor("t", "w")[590:, ::7], weights[590:, ::7])
    assert loft.stats("t")["w",].max == weights.max()
    assert list(loft.diff("t@1", "t@2")) == [("step",)]
    loft.delete("t@2")
    assert loft.save("t", weights).number == 3
    with pytest.raises(tensorloft.NotFound):
        loft.load("t@2")


def test_awkward_names_and_values_come_back_exactly(loft):
    names = ["B", "a", "a%", "a/b", "é", "é" * 256]
    for name in names:
        loft.save(name, np.zeros(1), step=2**40, metadata={"note": "\0"})
    assert [each.name for each in loft.trees()] == names
    assert loft.versions("a")[0].metadata == {"note": "\0"}
    tag = np.random.default_rng(2).bytes(2048).hex()  # Too long for a PostgreSQL index entry.
    values = np.array([np.nan, -0.0, np.inf, 0.123456789012])
    with loft.trial("e", "t") as trial:
        for step, value in enumerate(values, 2**40):
            trial.log({tag: value}, step=step)
    assert np.asarray(loft.scalars("e", "t", tag).values).tobytes() == values.tobytes()


def test_collection_returns_the_space_of_what_was_deleted_and_no_more(server, loft, cli):
    kept, dropped = (np.random.default_rng(seed).random(1 << 19) for seed in (3, 4))
    loft.save("kept", kept)
    cli("gc", "--empty-trash")
    before = stored_bytes(server)
    loft.save("dropped", [kept, dropped])
    assert stored_bytes(server) >= before + dropped.nbytes
    loft.delete("dropped", all_versions=True)
    cli("gc", "--empty-trash")
    assert stored_bytes(server) == before
    assert np.array_equal(loft.load("kept"), kept)
    cli("fsck", "--deep")
