"""What a board shows, and to whom."""

import gzip
import json
import math
import re
from urllib.parse import urlencode, urljoin

import grpc
import pytest
from tensorboard.data.proto import data_provider_pb2 as provider_pb
from tensorboard.data.proto.data_provider_pb2_grpc import TensorBoardDataProviderStub

from tensorloft_server.boards.worker.contract import SECRET_HEADER, TICKET_HEADER, Ticket
from tests.server.boards import media
from tests.server.boards.visits import (
    LOSS,
    RUNNING,
    curve,
    listening_on,
    log_experiment,
    request,
    visit,
    workers_of,
)

BROWSER = {"Accept": "text/html"}


def image_query(server, board, run, tag):
    (image,) = visit(server, board, "data/plugin/images/images", run=run, tag=tag).json()
    return f"data/plugin/images/individualImage?{image['query']}"


def test_a_board_follows_its_experiment(server, loft, board):
    log_experiment(loft, trials=["later"], values=[3.0])

    assert visit(server, board, "data/runs").json() == ["a", "b", "later"]
    assert curve(server, board, "later") == [3.0]


def test_runs_of_several_experiments_have_distinct_names(server, loft):
    made = [
        log_experiment(loft, "x", ["y/z", "."], [1.0]),
        log_experiment(loft, "x/y", ["z"], [2.0]),
    ]

    board = loft.boards.launch([each.id for each in made])

    second = f"x/y/z ({made[1].trials[0].id})"
    assert visit(server, board, "data/runs").json() == ["x/y/z", "x", second]
    assert (curve(server, board, "x/y/z"), curve(server, board, second)) == ([1.0], [2.0])


def test_odd_names_and_values_come_through(server, loft):
    run, tags = "é 100% <b>&+?#", ["a,b", "timing(s)/gen", "mean@1", "a/../b", "%2F", "损失" * 680]
    with loft.trial("odd", run) as trial:
        for step, value in enumerate([1.0, math.nan, math.inf]):
            trial.log(dict.fromkeys(tags, value), step=step)
    board = loft.boards.launch(trial_ids=[trial.id])

    assert set(visit(server, board, "data/plugin/scalars/tags").json()[run]) == set(tags)
    for tag in tags:
        assert curve(server, board, run, tag) == [1.0, "NaN", "Infinity"]


def test_the_time_series_tab_can_post_its_query(server, board):
    form = urlencode({"requests": json.dumps([{"plugin": "scalars", "tag": "loss"}])})
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept-Encoding": "gzip"}
    url = f"{server.http}{board.service_address}data/plugin/timeseries/timeSeries"

    reply = request(url, server.token, headers, form)

    (answer,) = json.loads(gzip.decompress(reply.body))
    assert [point["value"] for point in answer["runToSeries"]["b"]] == LOSS


def test_without_its_final_slash_a_board_redirects_and_then_stays_under_its_prefix(server, board):
    base = server.http + board.service_address

    reply = request(f"{base[:-1]}?darkMode=true", server.token)

    assert urljoin(base, reply.headers["Location"]) == f"{base}?darkMode=true"
    page = visit(server, board).text
    assert '<meta name="tb-relative-root" content="./">' in page
    assert "url(font-roboto/" in page and "url(/" not in page
    (script,) = re.findall(r'<script src="([^"]+)"', page)
    assert visit(server, board, script).status == 200
    for path in "images", "data/notifications":
        assert urljoin(base + path, visit(server, board, path).headers["Location"]).startswith(base)


def test_a_board_needs_a_role_in_its_workspace(server, member, board):
    outsider = member(None)
    for path in "", "data/runs", "index.js":
        url = server.http + board.service_address + path
        assert request(url).status == 401
        assert request(url, "wrong").status == 401
        assert request(url, outsider.token).status == 404

    reply = request(server.http + board.service_address, headers=BROWSER)

    assert reply.headers["Location"] == f"/login?next={board.service_address}"


def test_the_printed_link_logs_in_once_and_leaves_no_token_in_the_address(server, loft, board):
    link = loft.boards.url(board.id)

    reply = request(link, headers=BROWSER)

    assert server.token not in link
    assert reply.headers["Location"] == board.service_address
    cookie = {"Cookie": reply.headers["Set-Cookie"].partition(";")[0]}
    assert request(f"{server.http}{board.service_address}data/runs", None, cookie).status == 200
    assert "Set-Cookie" not in request(link, headers=BROWSER).headers


def test_a_board_shows_nothing_but_its_own_trials(server, loft, experiment):
    secret = log_experiment(loft, "secret", ["hidden"], [42.0])
    other = loft.boards.launch([secret.id])
    board = loft.boards.launch(trial_ids=[experiment.trials[0].id])
    ticket = Ticket(other.id, server.token, server.address).to_json()

    for headers in {}, {"TensorBoard-Experiment-Id": other.id}, {TICKET_HEADER: ticket}:
        assert visit(server, board, "data/runs", headers).json() == ["a"]
    assert visit(server, board, "data/runs", experiment=other.id).json() == ["a"]
    for named in other.id, secret.id, "defaultExperimentId":
        assert visit(server, board, f"experiment/{named}/data/runs").json() == ["a"]
    for path in (
        f"../{other.id}/data/runs",
        f"%2e%2e/{other.id}/data/runs",
        f"..%2F{other.id}%2Fdata%2Fruns",
        f"/proxy/{other.id}/data/runs",
    ):
        assert visit(server, board, path).status == 404
    for run in "b", "hidden", "secret/hidden", "\0":
        assert (
            visit(server, board, "data/plugin/scalars/scalars", run=run, tag="loss").status == 404
        )


def test_a_blob_key_works_only_on_a_board_that_shows_its_trial(server, loft, board, tmp_path):
    large = media.noise(1, side=1500)
    media.write_images(tmp_path / "run", photo=large)
    pictures = loft.boards.launch([loft.sync(tmp_path, "pictures").id])
    query = image_query(server, pictures, "run", "photo")

    assert len(large) > 6_000_000
    assert visit(server, pictures, query).body == large
    assert visit(server, board, query).status == 404
    for key in "", "0", "0-", "1-1", "9-1", "0-" + "9" * 30, "0-\0", "0-é":
        reply = visit(server, pictures, "data/plugin/images/individualImage", blob_key=key)
        assert reply.status in (400, 404), key


def test_logged_content_is_served_sandboxed(server, loft, tmp_path):
    media.write_images(tmp_path / "run", drawing=media.SVG)
    board = loft.boards.launch([loft.sync(tmp_path, "pictures").id])

    reply = visit(server, board, image_query(server, board, "run", "drawing"))

    assert reply.body == media.SVG
    assert reply.headers["Content-Security-Policy"].startswith("sandbox;")
    assert reply.headers["X-Content-Type-Options"] == "nosniff"


def test_a_workers_port_gives_nothing_without_its_secret(server, board):
    ticket = Ticket(board.id, server.token, server.address).to_json()
    workers = workers_of(server)

    assert workers
    for worker in workers:
        for headers in {}, {SECRET_HEADER: "guess"}, {SECRET_HEADER: "é", TICKET_HEADER: ticket}:
            for path in "/", "/data/runs", f"/experiment/{board.id}/data/runs":
                url = f"http://{listening_on(worker)}{path}"
                assert request(url, server.token, headers).status == 401


def test_the_data_provider_takes_no_users_token_and_no_share_link(server, loft, board):
    share_token = loft.boards.share(board.id).url.split("/")[-2]
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = TensorBoardDataProviderStub(channel)
        for token in None, server.token, share_token, board.id:
            metadata = [("authorization", f"Bearer {token}")] if token else []
            with pytest.raises(grpc.RpcError) as listing:
                stub.ListRuns(provider_pb.ListRunsRequest(experiment_id=board.id), 30, metadata)
            with pytest.raises(grpc.RpcError) as reading:
                list(stub.ReadBlob(provider_pb.ReadBlobRequest(blob_key="0-1"), 30, metadata))
            assert {listing.value.code(), reading.value.code()} == {grpc.StatusCode.UNAUTHENTICATED}


def test_a_malformed_query_harms_nothing(server, board):
    assert visit(server, board, "data/plugin/images/images", sample="x").status >= 400
    assert visit(server, board, "%ff%00").status == 404
    assert request(server.http + board.service_address, server.token, method="PUT").status == 405
    assert curve(server, board) == LOSS


def test_an_ended_boards_page_says_why_and_launches_one_like_it(server, loft, member, experiment):
    viewer, editor = member("viewer"), member("editor")
    old = loft.boards.launch([experiment.id], description="<i>mine</i>", idle_timeout_s=600)
    loft.boards.kill(old.id)
    relaunch = f"{server.http}/boards/{old.id}/relaunch"

    page = visit(server, old, token=editor.token)

    assert page.status == 410
    assert "killed by admin" in page.text and "&lt;i&gt;mine" in page.text
    assert "Launch a new board like" in page.text
    assert "Launch a new board like" not in visit(server, old, token=viewer.token).text
    assert request(relaunch, viewer.token, body="").status == 403
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    twice = {
        request(relaunch, editor.token, form, "request_id=1").headers["Location"] for _ in "12"
    }
    (new,) = loft.boards.list(states="live")
    assert twice == {new.service_address}
    assert (new.username, new.description, new.state) == (editor.name, old.description, RUNNING)
    assert loft.boards._details(new.id).config.idle_timeout_s == 600


def test_a_cookie_alone_does_not_launch_a_board(server, loft, board):
    cookie = request(loft.boards.url(board.id)).headers["Set-Cookie"].partition(";")[0]

    reply = request(f"{server.http}/boards/{board.id}/relaunch", None, {"Cookie": cookie}, "")

    assert reply.status == 403
    assert loft.boards.list() == [board]
