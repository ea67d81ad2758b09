"""The `http` lane: ranges of blobs out, and their parts in, for whoever has a signed URL."""

import asyncio
import os
import socket
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Final

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tensorloft._core.errors import InvalidInput, Unavailable
from tensorloft._core.limits import MIB
from tensorloft_server.contents.staging import PART_ROUTE
from tensorloft_server.domains import Domains
from tensorloft_server.trees.loads import BLOB_ROUTE

# Callers chose these bytes, so a browser must never take them for a page.
_HEADERS: Final = {
    "Content-Type": "application/octet-stream",
    "Content-Disposition": "attachment",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_THREADS: Final = 16
_RECEIVING_THREADS: Final = 48
_LONGEST_STALL_S: Final = 86_400


def install(app: web.Application, domains: Domains) -> None:
    """aiohttp sends files from its loop, which is one core. So a few threads take what they can."""
    threads, idle = ThreadPoolExecutor(_THREADS, "sendfile"), asyncio.Semaphore(_THREADS)
    stall_s = domains.runtime.settings.stall_timeout_s or _LONGEST_STALL_S

    async def send_blob(request: web.Request) -> web.StreamResponse:
        path = domains.trees.loads.file_of(request.match_info["ticket"])
        if not idle.locked() and (wanted := _plain_range(request, path)):
            async with idle:
                return await _send_in_thread(request, path, *wanted, threads, stall_s)
        return web.FileResponse(path, chunk_size=1 << 20, headers=_HEADERS)

    app.router.add_get(f"{BLOB_ROUTE}/{{ticket}}", send_blob)
    _install_parts(app, domains, stall_s)


def _install_parts(app: web.Application, domains: Domains, stall_s: float) -> None:
    """Parts have threads of their own, so that slow senders keep no page waiting."""
    staging = domains.trees.saves.staging
    threads = ThreadPoolExecutor(_RECEIVING_THREADS, "parts")
    idle = asyncio.Semaphore(_RECEIVING_THREADS)

    async def receive_part(request: web.Request) -> web.Response:
        blob = staging.blob_of(request.match_info["ticket"])
        number = int(request.match_info["number"])
        async with idle:
            chunks = _body(request, asyncio.get_running_loop(), stall_s)
            await asyncio.wrap_future(threads.submit(staging.write_part, blob, number, chunks))
        return web.Response(status=204)

    app.router.add_put(PART_ROUTE + "/{ticket}/{number:[0-9]{1,5}}", receive_part)


def _body(request: web.Request, loop: asyncio.AbstractEventLoop, stall_s: float) -> Iterator[bytes]:
    """Yield a request's body to another thread than the loop's."""

    async def read_some() -> list[bytes]:
        chunks, size_bytes = [], 0
        while size_bytes < MIB and not request.content.at_eof():
            async with asyncio.timeout(stall_s):
                chunks.append((await request.content.readchunk())[0])
            size_bytes += len(chunks[-1])
        return chunks

    try:
        while chunks := asyncio.run_coroutine_threadsafe(read_some(), loop).result():
            yield from chunks
    except (OSError, CancelledError):
        raise Unavailable("the part stopped arriving; send it again") from None
    except (HttpProcessingError, web.RequestPayloadError):
        raise InvalidInput("the request's body is malformed; send it again") from None


def _plain_range(request: web.Request, path: Path) -> tuple[range, int] | None:
    """Return the bytes wanted and the file's size, if there is nothing to do but send them."""
    if request.method == "GET" and "Range" in request.headers and not request.secure:
        with suppress(OSError, ValueError):
            size_bytes = os.stat(path).st_size
            if wanted := range(size_bytes)[request.http_range]:
                return wanted, size_bytes
    return None


async def _send_in_thread(
    request: web.Request,
    path: Path,
    wanted: range,
    size_bytes: int,
    threads: ThreadPoolExecutor,
    stall_s: float,
) -> web.StreamResponse:
    described = {"Content-Range": f"bytes {wanted[0]}-{wanted[-1]}/{size_bytes}"}
    response = web.StreamResponse(status=206, headers=_HEADERS | described)
    response.content_length = len(wanted)
    await response.prepare(request)
    while (transport := request.transport) and transport.get_write_buffer_size():
        await asyncio.sleep(0.01)  # The headers must go first.
    if transport is None:
        raise ConnectionResetError
    link: socket.socket = transport.get_extra_info("socket").dup()
    link.settimeout(stall_s)

    def send() -> bool:
        with link, suppress(OSError), path.open("rb") as file:
            return link.sendfile(file, wanted.start, len(wanted)) == len(wanted)
        return False

    is_sent = False
    try:
        is_sent = await asyncio.shield(asyncio.wrap_future(threads.submit(send)))
    finally:
        if not is_sent:  # That ends the thread, and tells the caller, who plans again.
            with suppress(OSError):
                transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            response.force_close()
    return response
