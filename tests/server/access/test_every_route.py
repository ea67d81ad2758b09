"""Who may use each HTTP route. A new one needs a row in `ROUTES`."""

import json
import re
from urllib.parse import quote, urlencode

import numpy as np
import pytest

from tensorloft_server.web.listener import build_app
from tests.server.access.team import Needs
from tests.support.people import Visitor

NOTHING, LOGIN, VIEWER, EDITOR, ADMIN, SERVER_ADMIN = Needs
SIGNED = "a signed part of its path, and no token"

# Route: the least that it needs.
ROUTES = {
    "GET /": NOTHING,
    "GET /static": NOTHING,
    "GET /login": NOTHING,
    "POST /login": NOTHING,
    "GET /login/once": NOTHING,
    "POST /logout": LOGIN,
    "GET /healthz": NOTHING,
    "GET /readyz": NOTHING,
    "GET /metrics": LOGIN,
    "GET /blobs/{ticket}": SIGNED,
    "PUT /uploads/{ticket}/{number}": SIGNED,
    # The Hub
    "GET /hub/{workspace}/api/models/{repo}": VIEWER,
    "GET /hub/{workspace}/api/models/{repo}/revision/{revision}": VIEWER,
    "GET /hub/{workspace}/api/models/{repo}/auth-check": VIEWER,
    "GET /hub/{workspace}/api/models/{repo}/refs": VIEWER,
    "GET /hub/{workspace}/api/models/{repo}/tree/{revision}": VIEWER,
    "GET /hub/{workspace}/api/models/{repo}/tree/{revision}/{folder}": VIEWER,
    "POST /hub/{workspace}/api/models/{repo}/paths-info/{revision}": VIEWER,
    "GET /hub/{workspace}/{repo}/resolve/{revision}/{file}": VIEWER,
    "* /hub/{workspace}/{rest}": NOTHING,
    # Boards
    "GET /proxy/{board_id}": NOTHING,
    "GET /proxy/{board_id}/{path}": VIEWER,
    "POST /proxy/{board_id}/{path}": VIEWER,
    "GET /share/{token}": NOTHING,
    "GET /share/{token}/{path}": SIGNED,
    "POST /share/{token}/{path}": SIGNED,
    "POST /boards/{board_id}/relaunch": EDITOR,
    # The console
    "GET /account": LOGIN,
    "POST /account/password": LOGIN,
    "POST /account/tokens": LOGIN,
    "GET /account/tokens/{token_id}/revoke": EDITOR,
    "POST /account/tokens/{token_id}/revoke": EDITOR,
    "GET /w/{workspace}/boards": VIEWER,
    "POST /w/{workspace}/boards": EDITOR,
    "GET /w/{workspace}/boards/{board_id}": VIEWER,
    "GET /w/{workspace}/boards/{board_id}/kill": EDITOR,
    "GET /w/{workspace}/boards/{board_id}/shares/{share_id}/revoke": EDITOR,
    "POST /w/{workspace}/boards/{board_id}/kill": EDITOR,
    "POST /w/{workspace}/boards/{board_id}/shares": EDITOR,
    "POST /w/{workspace}/boards/{board_id}/shares/{share_id}/revoke": EDITOR,
    "GET /w/{workspace}/experiments": VIEWER,
    "GET /w/{workspace}/experiments/{experiment_id}": VIEWER,
    "GET /w/{workspace}/trials/{trial_id}": VIEWER,
    "GET /w/{workspace}/trials/{trial_id}/output": VIEWER,
    "POST /w/{workspace}/trials/{trial_id}": EDITOR,
    "POST /w/{workspace}/trials/{trial_id}/aliases": EDITOR,
    "GET /w/{workspace}/trials/{trial_id}/media": VIEWER,
    "GET /w/{workspace}/trials/{trial_id}/image": VIEWER,
    "GET /w/{workspace}/trials/{trial_id}/updates": VIEWER,
    "GET /w/{workspace}/trials/{trial_id}/update": VIEWER,
    "GET /w/{workspace}/difference": VIEWER,
    "GET /w/{workspace}/trees": VIEWER,
    "GET /w/{workspace}/versions": VIEWER,
    "GET /w/{workspace}/tensors": VIEWER,
    "GET /w/{workspace}/stats": VIEWER,
    "GET /w/{workspace}/diff": VIEWER,
    "GET /w/{workspace}/files": VIEWER,
    "GET /w/{workspace}/hub": VIEWER,
    "GET /w/{workspace}/metadata": VIEWER,
    "GET /w/{workspace}/download": VIEWER,
    "POST /w/{workspace}/projector": EDITOR,
    "GET /w/{workspace}/members": VIEWER,
    "POST /w/{workspace}/members": ADMIN,
    "GET /w/{workspace}/members/{user_id}/remove": ADMIN,
    "POST /w/{workspace}/members/{user_id}/remove": ADMIN,
    "GET /w/{workspace}/audit": ADMIN,
    "GET /w/{workspace}/settings": ADMIN,
    "POST /w/{workspace}/name": ADMIN,
    "POST /w/{workspace}/quota": SERVER_ADMIN,
    "GET /w/{workspace}/usage": VIEWER,
    "GET /w/{workspace}/trash": VIEWER,
    "POST /w/{workspace}/trash": EDITOR,
    "GET /w/{workspace}/experiments/{experiment_id}/delete": EDITOR,
    "POST /w/{workspace}/experiments/{experiment_id}/delete": EDITOR,
    "GET /w/{workspace}/trials/{trial_id}/delete": EDITOR,
    "POST /w/{workspace}/trials/{trial_id}/delete": EDITOR,
    "GET /w/{workspace}/versions/delete": EDITOR,
    "POST /w/{workspace}/versions/delete": EDITOR,
    "GET /admin/usage": SERVER_ADMIN,
    "GET /admin/gc": SERVER_ADMIN,
    "POST /admin/gc": SERVER_ADMIN,
    "GET /admin/users": SERVER_ADMIN,
    "POST /admin/users": SERVER_ADMIN,
    "GET /admin/users/{user_id}": SERVER_ADMIN,
    "POST /admin/users/{user_id}/name": SERVER_ADMIN,
    "POST /admin/users/{user_id}/password": SERVER_ADMIN,
    "POST /admin/users/{user_id}/tokens": SERVER_ADMIN,
    "GET /admin/users/{user_id}/{change}": SERVER_ADMIN,
    "POST /admin/users/{user_id}/{change}": SERVER_ADMIN,
    "GET /admin/workspaces": SERVER_ADMIN,
    "POST /admin/workspaces": SERVER_ADMIN,
    "GET /admin/audit": SERVER_ADMIN,
    "GET /admin/webhooks": SERVER_ADMIN,
    "POST /admin/webhooks": SERVER_ADMIN,
    "POST /admin/webhooks/{webhook_id}/test": SERVER_ADMIN,
    "GET /admin/webhooks/{webhook_id}/remove": SERVER_ADMIN,
    "POST /admin/webhooks/{webhook_id}/remove": SERVER_ADMIN,
    # Determined
    "GET /info": NOTHING,
    "GET /det/interactive/{board_id}/{rest}": NOTHING,
    "* /api/v1/{rest}": NOTHING,
    "GET /api/v1/master": NOTHING,
    "POST /api/v1/auth/login": NOTHING,
    "POST /api/v1/auth/logout": LOGIN,
    "GET /api/v1/auth/user": LOGIN,
    "GET /api/v1/me": LOGIN,
    "GET /api/v1/tensorboards": LOGIN,
    "POST /api/v1/tensorboards": EDITOR,
    "GET /api/v1/tensorboards/{tensorboard_id}": VIEWER,
    "POST /api/v1/tensorboards/{tensorboard_id}/kill": EDITOR,
    "POST /api/v1/tensorboards/{tensorboard_id}/set_priority": EDITOR,
    "GET /api/v1/tasks/{task_id}": VIEWER,
    "GET /api/v1/tasks/{task_id}/logs": VIEWER,
    "GET /api/v1/workspaces": LOGIN,
    "GET /api/v1/workspaces/{id}": VIEWER,
}
# Only a server with single sign-on has these, so `test_sign_on.py` walks them.
SIGN_ON_ROUTES = {
    "GET /login/sso": NOTHING,
    "GET /login/sso/callback": NOTHING,
    "GET /login/terminal": NOTHING,
    "GET /login/terminal/code": LOGIN,
    "POST /login/terminal/code": LOGIN,
}


@pytest.fixture
def team(request, route):
    return request.getfixturevalue("shared_team" if route.startswith("GET") else "own_team")


def request_for(route, team, **changed):
    """Return the method, URL, body and headers of a request that works on the team's things."""
    method, pattern = route.replace("*", "GET").split()
    parts = {
        **dict.fromkeys(["board_id", "tensorboard_id", "task_id"], team.board_id),
        **dict.fromkeys(["workspace", "id"], team.workspace_id),
        **dict.fromkeys(["path", "rest"], "data/runs"),
        "experiment_id": team.experiment_id,
        "trial_id": team.trial_id,
        "user_id": team.editor_id,
        "repo": team.tree,
        "revision": 1,
        "folder": "",
        "file": "model.safetensors",
        "change": "disable",
        "number": 1,
        "webhook_id": team.webhook_id if "{webhook_id}" in route else 0,
        "share_id": team.share.id,
        "token_id": team.token_id,
        "token": team.share.url.split("/")[-2],
        "ticket": team.blob.ticket,
        **changed,
    }
    url = pattern.format(**{name: quote(str(value)) for name, value in parts.items()})
    if method == "GET":
        query = {"name": team.tree, "ref": team.tree, "against": team.ref}
        if url.endswith("/image"):
            query = {"tag": "picture", "step": 1}
        if url.endswith(("/experiments", "/trees", "/members", "/audit", "/usage", "/trash")):
            # They repeat what they were asked.
            query = {}
        return method, f"{url}?{urlencode(query)}" if url.startswith("/w/") else url, None, {}
    if url.startswith("/api/"):
        return method, url, json.dumps({"experimentIds": [team.experiment_id], "priority": 1}), {}
    form = {"experiment": team.experiment_id, "password": "new password", "again": "new password"}
    form |= {
        "ref": "matrix",
        "leaf": 0,
        "paths": "model.safetensors",
        "username": "admin",
        "role": "admin",
    }
    form |= {"quota": "1 TB", "entry": "dropped@1", "last_deletion_us": 10**17}
    form |= {"version": team.tree, "alias": team.name}
    form |= {"url": team.webhook_url, "scope": team.workspace_id, "event": "trial.failed"}
    if url.endswith("/versions/delete"):
        form["ref"] = team.ref
    form |= dict.fromkeys(["name", "display_name"], changed.get("workspace", f"{team.name}-new"))
    return method, url, urlencode(form), {"Content-Type": "application/x-www-form-urlencoded"}


def test_every_route_has_a_row(domains):
    routes = {f"{r.method} {r.resource.canonical}" for r in build_app(domains).router.routes()}
    assert {re.sub("^HEAD", "GET", each) for each in routes} == {*ROUTES, *SIGN_ON_ROUTES}


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_serves_those_who_may_use_it_and_nobody_else(server, team, outsider, route):
    if route.endswith("/projector"):
        team.admin.save("matrix", {team.name: np.eye(2)})
    if route.endswith("/trash"):
        team.admin.delete(team.admin.save("dropped", {}).ref)
    needs, before = ROUTES[route], team.state()

    def attempt(token, headers=None, /, **changed):
        method, url, body, usual = request_for(route, team, **changed)
        return Visitor(server, token).send(method, url, body, {**usual, **(headers or {})})

    if needs is NOTHING:
        reply = attempt(None)
        assert reply.status < 500
        assert not team.shows_in(reply.text.encode())
        return
    if needs is SIGNED:
        ticket, link = team.blob.ticket, team.share.url.split("/")[-2]
        for forged in (
            {"ticket": link, "token": ticket},
            {"ticket": f"{ticket}x", "token": f"x{link}"},
        ):
            assert attempt(outsider.token, **forged).status in (401, 404)
        if route.startswith("PUT"):  # A ticket to read is none to write.
            assert attempt(None).status in (401, 404)
        else:
            assert team.name in attempt(None).text
        return

    for token in None, "tl_wrong":
        assert attempt(token).status == 401
    asked = attempt(None, {"Accept": "text/html"})
    assert asked.status == 401 or asked.headers["Location"].startswith("/login")

    reply = attempt(outsider.token)
    assert not team.shows_in(reply.text.encode()) if needs is LOGIN else reply.status in (403, 404)
    # From their own workspace, where a name means something else.
    reply = attempt(outsider.token, workspace=outsider.name)
    assert reply.status in (403, 404) or not team.shows_in(f"{reply.headers}{reply.text}".encode())
    for lower in (each for each in (VIEWER, EDITOR, ADMIN) if each < needs):
        assert attempt(team.tokens[lower]).status in (403, 404)
    if route.startswith("POST"):
        forged = {"Cookie": f"auth={team.tokens[needs]}", "Origin": "https://example.invalid"}
        assert attempt(None, forged).status == 403
    assert team.state() == before

    # The same request works for the right caller, so the refusals were about who asked.
    reply = attempt(team.tokens[needs])
    assert reply.status in (200, 303), reply.text
