"""Share links."""

import math

import pytest

import tensorloft
from tensorloft.proto.v1 import access_pb2, tensorboards_pb2
from tensorloft.proto.v1.tensorboards_pb2_grpc import TensorboardServiceStub
from tests.server.boards.visits import log_experiment, request, visit
from tests.support.server import wait_for


def test_a_share_link_shows_one_board_and_opens_nothing_else(server, loft, board):
    other = loft.boards.launch([log_experiment(loft, "secret", ["hidden"]).id])
    url = loft.boards.share(board.id).url
    token = url.split("/")[-2]

    page = request(url)

    assert page.status == 200 and "Set-Cookie" not in page.headers
    assert page.headers["Referrer-Policy"] == "same-origin"
    assert request(url[:-1]).headers["Location"] == f"/share/{token}/"
    steering = {"TensorBoard-Experiment-Id": other.id}
    assert request(f"{url}experiment/{other.id}/data/runs", None, steering).json() == ["a", "b"]
    assert request(f"{url}../../proxy/{other.id}/data/runs").status == 404
    assert visit(server, board, "data/runs", token=token).status == 401
    assert request(f"{server.http}/share/{token[:-2]}/data/runs").status == 401
    with server.connect(token=token) as holder, pytest.raises(tensorloft.Unauthenticated):
        holder.boards.kill(board.id)


def test_a_revoked_link_stops_working_and_the_others_go_on(loft, board):
    first, second = loft.boards.share(board.id), loft.boards.share(board.id)
    assert loft.boards.shares(board.id) == [first, second]

    for _ in range(2):
        loft.boards.unshare(board.id, first.id)

    assert (request(first.url).status, request(second.url).status) == (401, 200)
    assert "revoked" in request(first.url).text
    assert request(f"{first.url}data/runs").status == 401
    assert loft.boards.shares(board.id) == [second]
    with pytest.raises(tensorloft.NotFound, match="no share link"):
        loft.boards.unshare(board.id, "\0")


def test_a_link_expires(loft, board):
    week, brief = loft.boards.share(board.id), loft.boards.share(board.id, expires_in_s=0.05)

    wait_for(lambda: request(f"{brief.url}data/runs").status == 401)

    assert week.expire_time.seconds - week.create_time.seconds == 7 * 86400
    assert loft.boards.shares(board.id) == [week]
    for wrong in 0, -1, math.nan, math.inf:
        with pytest.raises(tensorloft.InvalidInput, match="at most a year"):
            loft.boards.share(board.id, wrong)


def test_a_link_ends_with_its_board(loft, board):
    url = loft.boards.share(board.id).url

    loft.boards.kill(board.id)

    assert request(f"{url}data/runs").status == 404
    assert "killed by admin" in request(url).text and "<form" not in request(url).text
    with pytest.raises(tensorloft.Conflict, match="has ended"):
        loft.boards.share(board.id)


def test_a_link_ends_with_its_makers_access(member, access, workspace, experiment):
    removed, deactivated = makers = member("editor"), member("editor")
    urls = [
        each.loft.boards.share(each.loft.boards.launch([experiment.id]).id).url for each in makers
    ]
    assert [request(url).status for url in urls] == [200, 200]

    access.RemoveMember(access_pb2.RemoveMemberRequest(workspace=workspace, username=removed.name))
    access.UpdateUser(access_pb2.UpdateUserRequest(username=deactivated.name, active=False))

    assert [request(url).status for url in urls] == [401, 401]


def test_a_retry_makes_one_link_and_links_page(loft, board):
    stub = loft._session.connection.stub(TensorboardServiceStub)
    made = [
        stub.CreateShareLink(
            tensorboards_pb2.CreateShareLinkRequest(tensorboard_id=board.id, request_id=name)
        ).share_link
        for name in "abca"
    ]
    listing = tensorboards_pb2.ListShareLinksRequest(tensorboard_id=board.id, page_size=2)

    first = stub.ListShareLinks(listing)
    listing.page_token = first.next_page_token
    last = stub.ListShareLinks(listing)

    assert made[0] == made[3]
    assert [*first.share_links, *last.share_links] == made[:3]
    assert not last.next_page_token
