"""The console's routes."""

from pathlib import Path
from typing import Final

from aiohttp import web

from tensorloft._core.errors import Unauthenticated
from tensorloft_server.domains import Domains
from tensorloft_server.web import auth, pages
from tensorloft_server.web.console import (
    account,
    audit,
    boards,
    downloads,
    experiments,
    findings,
    hub,
    login,
    media,
    trash,
    trees,
    trials,
    usage,
    users,
    webhooks,
    workspaces,
)
from tensorloft_server.web.console.page_requests import BROWSERS, Browsers, PageRequest, view

_STATIC: Final = Path(__file__).parent.with_name("static")
_PARTS: Final = (
    *(login, account, boards, experiments, findings, trials, media, trees, downloads, hub),
    *(users, workspaces, audit, usage, trash, webhooks),
)


def install(app: web.Application, domains: Domains) -> None:
    app[BROWSERS] = Browsers(domains)
    app.middlewares.append(pages.missing_pages)
    app.router.add_static("/static", _STATIC)
    app.router.add_get("/", _index)
    for part in _PARTS:
        app.add_routes(part.routes)


async def _index(request: web.Request) -> web.StreamResponse:
    try:
        return await _home(request)
    except Unauthenticated:  # Even a client that is no browser is shown where to go.
        return auth.redirect(request, "/login")


@view
def _home(page: PageRequest) -> web.Response:
    return page.redirect("boards" if page.workspaces else "/account")
