"""Health, readiness and metrics."""

import prometheus_client
from aiohttp import web

from tensorloft_server.domains import Domains
from tensorloft_server.web import auth


def install(app: web.Application, domains: Domains) -> None:
    async def alive(request: web.Request) -> web.Response:
        return web.json_response({"alive": True})

    async def ready(request: web.Request) -> web.Response:
        readiness = domains.runtime.readiness
        is_ready = readiness.is_ready()
        return web.json_response(
            {"ready": is_ready, "problems": readiness.problems()}, status=200 if is_ready else 503
        )

    async def metrics(request: web.Request) -> web.Response:
        await auth.caller_of(request)
        return web.Response(
            body=prometheus_client.generate_latest(),
            headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST},
        )

    app.router.add_get("/healthz", alive)
    app.router.add_get("/readyz", ready)
    app.router.add_get("/metrics", metrics)
