"""The console's routes."""

from pathlib import Path
from typing import Final

from aiohttp import web

from tensorloft_server.domains import Domains
from tensorloft_server.web.console import login

_STATIC: Final = Path(__file__).parent.with_name("static")


def install(app: web.Application, domains: Domains) -> None:
    app.router.add_static("/static", _STATIC)
    app.add_routes(login.routes)
