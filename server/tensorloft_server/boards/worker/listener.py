"""A worker's port, which answers the proxy and nobody else."""

import asyncio
import gc
import hmac
import io
import logging
import re
import socket
import ssl
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final
from urllib.parse import unquote_to_bytes
from wsgiref.types import WSGIApplication

import grpc
from aiohttp import web
from werkzeug.test import run_wsgi_app

from tensorloft_server.boards.worker import tensorboard_app
from tensorloft_server.boards.worker.contract import (
    LONGEST_LINE_BYTES,
    READY_LINE,
    REFUSED_STATUS,
    SECRET_HEADER,
    TICKET_HEADER,
    Ticket,
    WorkerConfig,
)

log = logging.getLogger(__name__)

_THREADS: Final = 16
_BODY_BYTES: Final = 16 << 20
# TensorBoard's page puts a placeholder there in some of its URLs. Only the ticket counts.
_EXPERIMENT: Final = re.compile(r"^/experiment/[^/]*(?=/)")


def serve(config: WorkerConfig) -> None:
    app = tensorboard_app.build(config.arguments, config.roots_pem)
    gc.freeze()  # A curve is thousands of small objects; collecting them need not visit these.
    asyncio.run(_listen(config, app))


async def _listen(config: WorkerConfig, app: WSGIApplication) -> None:
    async def answer(request: web.Request) -> web.Response:
        secret = request.headers.get(SECRET_HEADER, "")
        if not (secret.isascii() and hmac.compare_digest(secret, config.secret)):
            return web.Response(status=REFUSED_STATUS, text="Open this board through its server.\n")
        ticket = Ticket.from_json(request.headers[TICKET_HEADER])
        environ = _environ(request, await request.read(), ticket)
        return await asyncio.to_thread(_run, app, environ, ticket)

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    routes = web.Application(client_max_size=_BODY_BYTES)
    routes.router.add_route("*", r"/{path:[\s\S]*}", answer)
    runner = web.AppRunner(
        routes, access_log=None, handle_signals=False, max_line_size=LONGEST_LINE_BYTES
    )
    await runner.setup()
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    listener = socket.create_server((config.host, config.port), family=family)
    await web.SockSite(runner, listener, ssl_context=_tls_context(config.identity_pem)).start()
    print(f"{READY_LINE}{listener.getsockname()[1]}", flush=True)
    await asyncio.Event().wait()


def _environ(request: web.Request, body: bytes, ticket: Ticket) -> dict[str, Any]:
    path = unquote_to_bytes(request.rel_url.raw_path).decode("latin-1")
    headers = {
        f"HTTP_{name.upper().replace('-', '_')}": value
        for name, value in request.headers.items()
        if not name.lower().startswith("tensorloft-")
    }
    return {
        **headers,
        "HTTP_TENSORBOARD_EXPERIMENT_ID": ticket.board_id,
        "REQUEST_METHOD": request.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": _EXPERIMENT.sub("", path),
        "QUERY_STRING": request.rel_url.raw_query_string,
        "CONTENT_TYPE": request.headers.get("Content-Type", ""),
        "CONTENT_LENGTH": str(len(body)),
        "SERVER_NAME": "worker",
        "SERVER_PORT": "0",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": request.scheme,
        "wsgi.input": io.BytesIO(body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": False,
        "wsgi.run_once": False,
    }


def _run(app: WSGIApplication, environ: dict[str, Any], ticket: Ticket) -> web.Response:
    tensorboard_app.ticket.set(ticket)
    try:
        pieces, status, headers = run_wsgi_app(app, environ, buffered=True)
    except grpc.RpcError as error:
        log.warning("cannot read from the server: %s", error.details())
        return web.Response(status=503, text=f"The board cannot read its data: {error.details()}\n")
    except Exception as error:
        # Its plugins raise on many a malformed query, which anyone who sees the board can send.
        log.error("TensorBoard could not answer %r: %r", environ["PATH_INFO"], error)
        return web.Response(status=500, text="TensorBoard could not answer this request.\n")
    return web.Response(status=int(status[:3]), headers=list(headers), body=b"".join(pieces))


def _tls_context(identity_pem: str) -> ssl.SSLContext | None:
    if not identity_pem:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile("w", encoding="ascii") as file:  # It reads only from files.
        file.write(identity_pem)
        file.flush()
        context.load_cert_chain(file.name)
    return context
