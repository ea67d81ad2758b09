"""The authenticating proxy in front of every board, and the pages of a board that is not up."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Final

import aiohttp
from aiohttp import web
from yarl import URL

from tensorloft._core.errors import (
    DeadlineExceeded,
    LimitExceeded,
    NotFound,
    PermissionDenied,
    QuotaExceeded,
    Unauthenticated,
    Unavailable,
)
from tensorloft_server.access.caller import Role
from tensorloft_server.boards.records import Board, State, Visit
from tensorloft_server.boards.supervisor import Route
from tensorloft_server.boards.worker.contract import REFUSED_STATUS
from tensorloft_server.domains import Domains
from tensorloft_server.web import auth, pages, projector

_SESSION: Final = web.AppKey("board workers", aiohttp.ClientSession)
_PAGE_PATHS: Final = ("", "index.html")
_FRAME_PATHS: Final = ("data/plugin_entry.html", "data/plugin/projector/projector_binary.html")
"""TensorBoard's own pages inside its page. They hold nothing that was logged."""
_PAGE_WAIT_S: Final = 5
"""How long a browser waits for a worker before it gets a page that says so."""
_DATA_WAIT_S: Final = 45
"""Long enough for another replica to take a board over."""
_RETRY_S: Final = 0.02
_LONGEST_RETRY_S: Final = 0.25
_TIMEOUT: Final = aiohttp.ClientTimeout(sock_connect=5, sock_read=150)
_WHOLE_BYTES: Final = 1 << 20
# Nothing else passes: not a user's credentials, nor a header that would choose the experiment.
_REQUEST_HEADERS: Final = ("Accept-Encoding", "Content-Type", "X-TensorBoard-Feature-Flags")
_RESPONSE_HEADERS: Final = (
    "Content-Disposition",
    "Content-Encoding",
    "Content-Length",
    "Content-Type",
    "Expires",
)
_SCRIPT_TYPES: Final = ("application/javascript", "text/javascript")
# What was logged, an SVG for one, is served from the console's origin and must not run there.
_SANDBOX: Final = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_SAFE_HEADERS: Final = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # A share link's address is its secret.
}
_PROJECTOR_HEADERS: Final = {
    **_SAFE_HEADERS,
    "Cache-Control": "private, no-store",
    "Content-Security-Policy": _SANDBOX,
}


@dataclass(frozen=True)
class _BoardRequest:
    """A request to a board, from someone who may see it."""

    request: web.Request
    find: Callable[[], Visit]
    """Checks that right again, and returns the board's present record. It blocks."""

    @property
    def parts(self) -> list[str]:
        """`proxy` or `share`, the id or token, and the path within the board, still encoded."""
        return self.request.rel_url.raw_path.split("/", 3)[1:]

    @property
    def prefix(self) -> str:
        return auth.local_url(self.request, "/{}/{}".format(*self.parts))

    @property
    def is_page(self) -> bool:
        return self.parts[2] in _PAGE_PATHS


def install(app: web.Application, domains: Domains) -> None:
    app.cleanup_ctx.append(_session)
    for root, handler in ("/proxy/{board_id}", _as_user), ("/share/{token}", _by_link):
        app.router.add_get(root, _add_slash)
        # TensorBoard changes nothing. It uses POST for queries that are too long for a URL.
        app.router.add_get(root + "/{path:.*}", handler)
        app.router.add_post(root + "/{path:.*}", handler)
    app.router.add_post("/boards/{board_id}/relaunch", pages.page(_relaunch))


async def _session(app: web.Application) -> AsyncIterator[None]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=_TIMEOUT,
        auto_decompress=False,
        skip_auto_headers=_REQUEST_HEADERS,
    ) as app[_SESSION]:
        yield


async def _add_slash(request: web.Request) -> web.Response:
    """TensorBoard's URLs are relative, and would leave the prefix without it."""
    query = request.rel_url.raw_query_string
    return auth.redirect(request, f"{request.rel_url.raw_path}/{'?' * bool(query)}{query}")


async def _as_user(request: web.Request) -> web.StreamResponse:
    async def answer(request: web.Request) -> web.StreamResponse:
        caller, boards = await auth.caller_of(request), request.app[auth.DOMAINS].boards
        find = partial(boards.visit, caller, request.match_info["board_id"])
        return await _answer(_BoardRequest(request, find))

    wants_page = request.match_info["path"] in _PAGE_PATHS
    return await (pages.page(answer) if wants_page else answer)(request)


async def _by_link(request: web.Request) -> web.StreamResponse:
    shares = request.app[auth.DOMAINS].boards.shares
    board_request = _BoardRequest(request, partial(shares.visit, request.match_info["token"]))
    try:
        return await _answer(board_request)
    except Unauthenticated as error:
        if not board_request.is_page:
            raise
        return pages.render(request, "boards/bad_link.html", 401, problem=error)


async def _answer(board_request: _BoardRequest) -> web.StreamResponse:
    """Forward the request, waking the board, and waiting out a worker that is on its way."""
    request, domains = board_request.request, board_request.request.app[auth.DOMAINS]

    boards = domains.boards

    def locate() -> tuple[Visit, Board, Route | None] | web.Response:
        visit = board_request.find()
        if board_request.is_page and not boards.remains(visit.board):
            return pages.render(request, "boards/gone.html", 410, board=visit.board)
        try:
            board = boards.wake(visit)
        except (PermissionDenied, QuotaExceeded) as error:
            if not board_request.is_page:
                raise
            return pages.render(
                request, "boards/asleep.html", 503, board=visit.board, problem=error
            )
        return visit, board, boards.route(board, visit.weights)

    for_person = board_request.is_page and "text/html" in request.headers.get("Accept", "")
    deadline = time.monotonic() + (_PAGE_WAIT_S if for_person else _DATA_WAIT_S)
    pause_s = _RETRY_S
    while True:
        if isinstance(located := await asyncio.to_thread(locate), web.Response):
            return located
        visit, board, route = located
        if route and (own := projector.ROUTES.get(board_request.parts[2])):
            return await projector.answer(
                request, own, boards, board, visit.weights, _PROJECTOR_HEADERS
            )
        if route and (response := await _forward(board_request, board, route)) is not None:
            return response
        in_queue = board.state is State.QUEUED and pause_s >= _LONGEST_RETRY_S
        is_coming = board.live or board.asleep
        if not is_coming or in_queue or time.monotonic() > deadline:
            return _unavailable_response(board_request, board, is_coming)
        if domains.runtime.stopping.is_set():
            raise Unavailable("the server is stopping; try again")
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 1.25, _LONGEST_RETRY_S)


async def _forward(
    board_request: _BoardRequest, board: Board, route: Route
) -> web.StreamResponse | None:
    """Return the worker's response, or None if no worker was there to give one."""
    request = board_request.request
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise LimitExceeded("the request's body is too large; ask for fewer runs") from None
    url = URL.build(
        scheme="https" if route.fingerprint else "http",
        authority=route.address,
        path=f"/{board_request.parts[2]}",
        query_string=request.rel_url.raw_query_string,
        encoded=True,
    )
    sent = {**_select_headers(request.headers, _REQUEST_HEADERS), **route.headers}
    # A share link's holder has no console to go back to.
    if links_back := board_request.is_page and auth.known_caller(request) is not None:
        sent.pop("Accept-Encoding", None)
    try:
        async with request.app[_SESSION].request(
            request.method,
            url,
            headers=sent,
            data=body or None,
            allow_redirects=False,
            ssl=_pinned(route.fingerprint) if route.fingerprint else True,
        ) as reply:
            if reply.status == REFUSED_STATUS:
                return None  # Another worker has the port that this one had.
            headers = _response_headers(board_request, reply)
            if links_back:
                headers.pop("Content-Length", None)
                page = _with_way_back(request, board, await reply.read())
                return web.Response(status=reply.status, headers=headers, body=page)
            if (reply.content_length or 0) <= _WHOLE_BYTES:
                return web.Response(status=reply.status, headers=headers, body=await reply.read())
            return await _stream(request, reply, headers)
    except aiohttp.SocketTimeoutError:
        raise DeadlineExceeded("the board's worker did not answer in time; try again") from None
    except aiohttp.ClientError:
        return None


def _with_way_back(request: web.Request, board: Board, page: bytes) -> bytes:
    """Put a line of links to the console above TensorBoard."""
    line = pages.render(request, "boards/way_back.html", board=board).body
    assert isinstance(line, bytes)
    return page.replace(b"<tb-webapp>", line + b"<tb-webapp>", 1)


async def _stream(
    request: web.Request, reply: aiohttp.ClientResponse, headers: Mapping[str, str]
) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status, headers=headers)
    try:
        await response.prepare(request)
        async for piece in reply.content.iter_any():
            await response.write(piece)
    except aiohttp.ClientError:
        response.force_close()  # The body is short of its length, which tells the browser.
    return response


@lru_cache(maxsize=256)
def _pinned(fingerprint: bytes) -> aiohttp.Fingerprint:
    """aiohttp reuses a connection only for the same object."""
    return aiohttp.Fingerprint(fingerprint)


def _select_headers(headers: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers and headers[name].isascii()}


def _response_headers(
    board_request: _BoardRequest, reply: aiohttp.ClientResponse
) -> dict[str, str]:
    headers = _select_headers(reply.headers, _RESPONSE_HEADERS)
    caching = reply.headers.get("Cache-Control", "no-cache")
    headers["Cache-Control"] = caching if "private" in caching else f"private, {caching}"
    headers.update(_SAFE_HEADERS)
    is_own_page = board_request.is_page or board_request.parts[2] in _FRAME_PATHS
    if is_own_page and (policy := reply.headers.get("Content-Security-Policy")):
        headers["Content-Security-Policy"] = policy
    elif reply.content_type not in _SCRIPT_TYPES:  # TensorBoard's own, some run as web workers.
        headers["Content-Security-Policy"] = _SANDBOX
    if location := reply.headers.get("Location"):
        headers["Location"] = (
            board_request.prefix + location if location.startswith("/") else location
        )
    return headers


def _unavailable_response(
    board_request: _BoardRequest, board: Board, is_coming: bool
) -> web.Response:
    if not board_request.is_page:
        if is_coming:
            state = "unreachable" if board.state is State.RUNNING else board.state.name.lower()
            raise Unavailable(f"board {board.id} is {state}; try again")
        raise NotFound(f"board {board.id} has ended ({board.exit_status}); launch a new board")
    if is_coming:
        response = pages.render(board_request.request, "boards/waiting.html", 503, board=board)
        response.headers["Retry-After"] = "1"
        return response
    caller = auth.known_caller(board_request.request)
    return pages.render(
        board_request.request,
        "boards/ended.html",
        410,
        board=board,
        may_launch=caller and caller.has(Role.EDITOR, board.workspace_id),
        request_id=uuid.uuid4().hex,
    )


async def _relaunch(request: web.Request) -> web.Response:
    caller, boards = await auth.caller_of(request), request.app[auth.DOMAINS].boards
    request_id = (await pages.check_form(request)).get("request_id", "")
    board = await asyncio.to_thread(
        boards.relaunch, caller, request.match_info["board_id"], request_id
    )
    return auth.redirect(request, board.service_address)
