"""Determined's routes."""

import asyncio
import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf.message import Message

from tensorloft._core.errors import NotFound, TensorloftError, Unavailable, wire_error
from tensorloft.proto.determined.api.v1 import api_pb2 as pb
from tensorloft_server.access.caller import Caller
from tensorloft_server.boards.determined.service import Determined
from tensorloft_server.domains import Domains
from tensorloft_server.web import auth
from tensorloft_server.web.gateway import json_messages

_MOST_LOG_STREAMS: Final = 64
_HEADERS: Final = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def install(app: web.Application, domains: Domains) -> None:
    determined = Determined(domains.runtime, domains.access, domains.runs, domains.boards)
    gateway = _Gateway(determined)
    call, board = gateway.call, "/api/v1/tensorboards/{tensorboard_id}"
    table: list[tuple[str, str, Handler]] = [
        ("GET", "/info", gateway.info),
        ("GET", "/api/v1/master", gateway.master),
        ("POST", "/api/v1/auth/login", gateway.login),
        ("POST", "/api/v1/auth/logout", gateway.logout),
        ("GET", "/api/v1/auth/user", call(determined.me, pb.GetMeRequest)),
        ("GET", "/api/v1/me", call(determined.me, pb.GetMeRequest)),
        ("GET", "/api/v1/tensorboards", call(determined.tensorboards, pb.GetTensorboardsRequest)),
        ("POST", "/api/v1/tensorboards", call(determined.launch, pb.LaunchTensorboardRequest)),
        ("GET", board, call(determined.tensorboard, pb.GetTensorboardRequest)),
        ("POST", f"{board}/kill", call(determined.kill, pb.KillTensorboardRequest)),
        (
            "POST",
            f"{board}/set_priority",
            call(determined.set_priority, pb.SetTensorboardPriorityRequest),
        ),
        ("GET", "/api/v1/tasks/{task_id}", call(determined.task, pb.GetTaskRequest)),
        ("GET", "/api/v1/tasks/{task_id}/logs", gateway.logs),
        ("GET", "/api/v1/workspaces", call(determined.workspaces, pb.GetWorkspacesRequest)),
        ("GET", "/api/v1/workspaces/{id}", call(determined.workspace, pb.GetWorkspaceRequest)),
        ("*", "/api/v1/{rest:.*}", _unsupported),
        ("GET", "/det/interactive/{board_id:[0-9a-f-]+}/{rest:.*}", _to_board),
    ]
    for method, path, handler in table:
        app.router.add_route(method, path, _with_errors(handler))


class _Gateway:
    """Turns Determined's JSON requests into calls of `Determined`."""

    def __init__(self, determined: Determined) -> None:
        self._determined = determined
        # A followed log holds a thread, which must not be one that other requests wait for.
        self._log_threads = ThreadPoolExecutor(_MOST_LOG_STREAMS, "task-logs")
        self._log_streams = asyncio.Semaphore(_MOST_LOG_STREAMS)

    def call(self, method: Callable[[Caller, Any], Message], kind: type[Message]) -> Handler:
        async def answer(request: web.Request) -> web.Response:
            caller = await self._caller(request)
            message = await json_messages.decode(request, kind)
            fields = await asyncio.to_thread(lambda: json_messages.encode(method(caller, message)))
            return _json(fields)

        return answer

    async def info(self, request: web.Request) -> web.Response:
        master = self._determined.master()
        names = "version", "master_id", "cluster_id", "cluster_name"
        fields = {name: getattr(master, name) for name in names}
        return _json({**fields, "telemetry": {"enabled": False}, "sso_providers": None})

    async def master(self, request: web.Request) -> web.Response:
        return _json(json_messages.encode(self._determined.master()))

    async def login(self, request: web.Request) -> web.Response:
        auth.refuse_other_sites(request)
        message = await json_messages.decode(request, pb.LoginRequest)
        login = await asyncio.to_thread(self._determined.login, message)
        response = _json(json_messages.encode(login))
        auth.begin_session(request, response, login.token)
        return response

    async def logout(self, request: web.Request) -> web.StreamResponse:
        response = await self.call(self._determined.logout, pb.LogoutRequest)(request)
        auth.end_session(request, response)
        return response

    async def logs(self, request: web.Request) -> web.StreamResponse:
        caller = await self._caller(request)
        message = await json_messages.decode(request, pb.TaskLogsRequest)
        if self._log_streams.locked():
            raise Unavailable(
                f"the server is already streaming {_MOST_LOG_STREAMS} logs; try again"
            )
        gone = threading.Event()
        async with self._log_streams:
            lines = await asyncio.to_thread(
                self._determined.task_logs, caller, message, lambda: not gone.is_set()
            )
            response = web.StreamResponse(headers={**_HEADERS, "Content-Type": "application/json"})
            await response.prepare(request)
            run = functools.partial(asyncio.get_running_loop().run_in_executor, self._log_threads)
            try:
                while (line := await run(lambda: next(lines, None))) is not None:
                    await _write_line(response, {"result": json_messages.encode(line)})
            except TensorloftError as error:
                await _write_line(response, json_messages.encode_stream_error(error))
            finally:
                gone.set()
        return response

    async def _caller(self, request: web.Request) -> Caller:
        caller = await asyncio.to_thread(self._determined.authenticate, auth.token_of(request))
        auth.refuse_forgery(request)
        return caller


def _with_errors(handler: Handler) -> Handler:
    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except TensorloftError as error:
            return _json(json_messages.encode_error(error), wire_error(error).http_status)

    return answer


async def _unsupported(request: web.Request) -> web.Response:
    raise NotFound(
        f"Tensorloft does not support {request.method} {request.rel_url.raw_path}; the supported "
        "Determined commands are `det tensorboard` and `det user login`, `logout` and `whoami`"
    )


async def _to_board(request: web.Request) -> web.Response:
    """The link that `det` prints. The proxy asks the browser to log in."""
    return auth.redirect(request, f"/proxy/{request.match_info['board_id']}/")


def _json(fields: dict[str, Any], status: int = 200) -> web.Response:
    return web.json_response(fields, status=status, headers=_HEADERS)


async def _write_line(response: web.StreamResponse, fields: dict[str, Any]) -> None:
    await response.write(f"{json.dumps(fields)}\n".encode())
