from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest

import tensorloft
from tensorloft.proto.v1 import access_pb2 as pb
from tests.support.people import Visitor, new_person
from tests.support.server import wait_for


def refusal(server, token):
    with server.connect(token=token) as client:
        try:
            client.access.whoami()
        except tensorloft.Unauthenticated as error:
            return str(error)
    return None


def test_a_token_stops_working_when_it_expires(server, loft):
    ada = new_person(server)
    lasting = loft.access.create_token("ci", username=ada.name, lifetime_s=3600)
    brief = loft.access.create_token("brief", username=ada.name, lifetime_s=0.05)
    assert "expired" in wait_for(lambda: refusal(server, brief.secret))
    assert refusal(server, lasting.secret) is None
    assert lasting.token.expire_time.seconds - lasting.token.create_time.seconds == 3600
    assert [each.description for each in loft.access.tokens(ada.name)] == ["", "ci"]


@pytest.mark.parametrize("lifetime_s", [0, -1, float("nan"), float("inf"), 1e30])
def test_an_impossible_lifetime_is_refused(loft, lifetime_s):
    with pytest.raises(tensorloft.InvalidInput, match="lifetime"):
        loft.access.create_token(lifetime_s=lifetime_s)


def test_a_revocation_holds_at_once_on_every_replica(replicas):
    one, other = replicas
    with one.connect() as client:
        made = client.access.create_token()
        assert refusal(other, made.secret) is None
        client.access.revoke_token(made.token.id)
    assert "revoked" in refusal(other, made.secret)


def test_logout_ends_a_login_and_spares_an_api_token(server, loft):
    ada = new_person(server, "secret password")
    login = loft.access.login(ada.name, ada.password)
    kinds = [each.kind for each in loft.access.tokens(ada.name)]
    assert kinds == [pb.TOKEN_KIND_API, pb.TOKEN_KIND_LOGIN]
    for token in login, ada.token:
        with server.connect(token=token) as client:
            client.access.logout()
    assert refusal(server, login)
    assert refusal(server, ada.token) is None


def test_a_restart_replaces_the_servers_own_token_if_it_was_revoked(start_server):
    server = start_server()
    first = server.token
    with server.connect() as client:
        [own] = client.access.tokens()
        client.access.revoke_token(own.id)
    assert refusal(server.restart(), first)
    assert refusal(server, server.token) is None


def test_a_login_link_works_once_across_replicas_and_leaves_no_token_in_the_address(replicas):
    with replicas[0].connect() as client:
        link = client.access.login_link("/account?x=1")
    assert replicas[0].token not in link
    assert Visitor(replicas[0]).send("HEAD", link).status == 405
    browsers = [Visitor(replicas[number % 2], browser=True) for number in range(6)]
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda browser: browser.get(link), browsers))
    assert sorted(reply.status for reply in replies) == [303, *[401] * 5]
    [(winner, reply)] = [pair for pair in zip(browsers, replies, strict=True) if pair[0].cookies]
    assert reply.headers["Location"] == "/account?x=1"
    assert {"HttpOnly", "SameSite=Lax"} <= set(reply.headers["Set-Cookie"].split("; "))
    assert winner.get("/account").status == 200
    assert winner.get(link).headers["Location"] == "/account?x=1"


def test_a_login_code_is_no_token_and_dies_with_the_token_that_made_it(server, loft):
    made = loft.access.create_token()
    with server.connect(token=made.secret) as client:
        link = client.access.login_link()
    assert refusal(server, parse_qs(urlsplit(link).query)["code"][0])
    loft.access.revoke_token(made.token.id)
    reply = Visitor(server, browser=True).get(link)
    assert reply.status == 401
    assert "has been used or has expired" in reply.text


def test_a_login_by_link_does_not_outlast_the_token_that_asked_for_it(server, loft):
    ada = new_person(server)
    made = loft.access.create_token(username=ada.name, lifetime_s=600)
    with server.connect(token=made.secret) as client:
        assert Visitor(server).get(client.access.login_link()).status == 303
        login = client.access.tokens()[-1]
    assert login.kind == pb.TOKEN_KIND_LOGIN
    assert login.expire_time.ToMicroseconds() <= made.token.expire_time.ToMicroseconds()
