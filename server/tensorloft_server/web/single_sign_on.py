"""The routes of single sign-on."""

from aiohttp import web

from tensorloft_server.domains import Domains


def install(app: web.Application, domains: Domains) -> None:
    pass
