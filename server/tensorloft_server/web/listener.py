"""The HTTP server: its port, its thread, its routes, and errors as responses.

Domain services block, so routes call them through `asyncio.to_thread`.
"""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Final, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from tensorloft._core.errors import (
    Conflict,
    InternalError,
    TensorloftError,
    Unavailable,
    wire_error,
)
from tensorloft._core.settings import Settings
from tensorloft_server.boards.worker.contract import LONGEST_LINE_BYTES
from tensorloft_server.domains import Domains
from tensorloft_server.runtime import metrics, request_ids, tls
from tensorloft_server.runtime.endpoints import join_address
from tensorloft_server.web import auth, blobs, hub, operations, proxy, single_sign_on
from tensorloft_server.web.console import routes as console
from tensorloft_server.web.gateway import routes as gateway

log = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS: Final = 64
_MOST_QUEUED: Final = 1024


def build_app(domains: Domains) -> web.Application:
    app = web.Application(middlewares=[_record_request, _errors_as_json])
    app.on_response_prepare.append(_add_request_id)
    for part in auth, single_sign_on, operations, blobs, hub, proxy, gateway, console:
        part.install(app, domains)
    return app


@web.middleware
async def _record_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    request_ids.begin_request(request.headers.get(request_ids.REQUEST_ID_HEADER, ""))
    started, outcome = time.perf_counter(), "CANCELLED"
    try:
        response = await handler(request)
        outcome = str(response.status)
        return response
    except web.HTTPException as response:
        outcome = str(response.status)
        raise
    finally:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        metrics.record_request("http", route, outcome, time.perf_counter() - started)


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    response.headers[request_ids.REQUEST_ID_HEADER] = request_ids.request_id.get()


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (web.HTTPException, ConnectionError):
        raise
    except TensorloftError as typed:
        error = typed
    except Exception:
        log.exception("%s %s failed", request.method, request.rel_url.raw_path)
        error = InternalError(
            f"the server failed; see request {request_ids.request_id.get()} in the server's log"
        )
    wire = wire_error(error)
    return web.json_response(
        {"error": {"reason": wire.reason, "error": str(error)}},
        status=wire.http_status,
        headers={"X-Content-Type-Options": "nosniff"},
    )


class _BoundedExecutor(ThreadPoolExecutor):
    """Refuses work that would only wait behind too much other work."""

    def __init__(self) -> None:
        super().__init__(_THREADS, "web")
        self._room = threading.Semaphore(_MOST_QUEUED)

    def submit(self, work: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        if not self._room.acquire(blocking=False):
            raise Unavailable(f"the server is busy with {_MOST_QUEUED} requests; try again")
        future = super().submit(work, *arguments, **options)
        future.add_done_callback(lambda _: self._room.release())
        return future


class WebListener:
    """The HTTP port, which binds when it is made and answers from `start`."""

    def __init__(self, settings: Settings) -> None:
        self._tls = tls.server_context(settings)
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        try:
            self._socket = socket.create_server((settings.host, settings.http_port), family=family)
        except OSError as error:
            raise Conflict(
                f"cannot listen for HTTP on {join_address(settings.host, settings.http_port)}: "
                f"{(error.strerror or str(error)).partition(' (')[0]}. Stop the program that uses "
                "the port, or choose another port with --http-port"
            ) from None
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux drops a peer that takes no more bytes.
            stall_ms = int(settings.stall_timeout_s * 1000)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_ms)
        self.port: int = self._socket.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_BoundedExecutor())
        self._thread = threading.Thread(target=self._loop.run_forever, name="web", daemon=True)
        self._runner: web.AppRunner | None = None

    def start(self, domains: Domains) -> None:
        async def listen() -> None:
            self._runner = web.AppRunner(
                build_app(domains),
                access_log=None,
                handler_cancellation=True,
                max_line_size=LONGEST_LINE_BYTES,
                shutdown_timeout=domains.runtime.settings.grace_s,
            )
            await self._runner.setup()
            await web.SockSite(
                self._runner, self._socket, ssl_context=self._tls, backlog=_MOST_QUEUED
            ).start()

        self._thread.start()
        self._run(listen())

    def stop(self) -> None:
        if self._thread.is_alive():
            if self._runner:
                self._run(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()
        self._socket.close()

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()
