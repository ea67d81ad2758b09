"""The console's routes."""

from aiohttp import web

from tensorloft_server.domains import Domains


def install(app: web.Application, domains: Domains) -> None:
    pass
