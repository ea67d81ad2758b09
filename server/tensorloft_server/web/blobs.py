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
from tensorloft_server.web.streaming import OPAQUE_HEADERS, Senders, stall_s_of

_RECEIVING_THREADS: Final = 48
_HANDED_BYTES: Final = 4 * MIB
"""The loop hands a thread this much of a body at once, as each hand-over wakes both."""


def install(app: web.Application, domains: Domains) -> None:
    """aiohttp sends files from its loop, which is one core. So a few threads take what they can."""
    senders = Senders(domains.runtime.settings)

    async def send_blob(request: web.Request) -> web.StreamResponse:
        path = domains.trees.loads.file_of(request.match_info["ticket"])
        if senders.can_take(request) and (wanted := _plain_range(request, path)):
            return await _send_range(request, path, *wanted, senders)
        return web.FileResponse(path, chunk_size=1 << 20, headers=OPAQUE_HEADERS)

    app.router.add_get(f"{BLOB_ROUTE}/{{ticket}}", send_blob)
    _install_parts(app, domains, stall_s_of(domains.runtime.settings))


def _install_parts(app: web.Application, domains: Domains, stall_s: float) -> None:
    """Parts have threads of their own, so that slow senders keep no page waiting."""
    staging = domains.trees.saves.staging
    threads = ThreadPoolExecutor(_RECEIVING_THREADS, "parts")
    idle = asyncio.Semaphore(_RECEIVING_THREADS)

    async def receive_part(request: web.Request) -> web.Response:
        blob = staging.blob_of(request.match_info["ticket"])
        number = int(request.match_info["number"])
        async with idle:
            if transport := request.transport:  # asyncio would go round its loop for each 256 KiB.
                transport.max_size = MIB  # type: ignore[attr-defined]
            chunks = _body(request, asyncio.get_running_loop(), stall_s)
            await asyncio.wrap_future(threads.submit(staging.write_part, blob, number, chunks))
        return web.Response(status=204)

    app.router.add_put(PART_ROUTE + "/{ticket}/{number:[0-9]{1,5}}", receive_part)


def _body(request: web.Request, loop: asyncio.AbstractEventLoop, stall_s: float) -> Iterator[bytes]:
    """Yield a request's body to another thread than the loop's."""

    async def read_some() -> list[bytes]:
        chunks, size_bytes = [], 0
        while size_bytes < _HANDED_BYTES and not request.content.at_eof():
            async with asyncio.timeout(stall_s):
                chunks.append((await request.content.readchunk())[0])
            size_bytes += len(chunks[-1])
        return chunks

    try:
        while chunks := asyncio.run_coroutine_threadsafe(read_some(), loop).result():
            yield from chunks
    except (OSError, CancelledError):
        raise Unavailable("the upload of this part was interrupted; send the part again") from None
    except (HttpProcessingError, web.RequestPayloadError):
        raise InvalidInput("the request's body is malformed; send it again") from None


def _plain_range(request: web.Request, path: Path) -> tuple[range, int] | None:
    """Return the bytes wanted and the file's size, if there is nothing to do but send them."""
    if request.method == "GET" and "Range" in request.headers:
        with suppress(OSError, ValueError):
            size_bytes = os.stat(path).st_size
            if wanted := range(size_bytes)[request.http_range]:
                return wanted, size_bytes
    return None


async def _send_range(
    request: web.Request, path: Path, wanted: range, size_bytes: int, senders: Senders
) -> web.StreamResponse:
    def write(link: socket.socket) -> bool:
        with path.open("rb") as file:
            return link.sendfile(file, wanted.start, len(wanted)) == len(wanted)

    described = {"Content-Range": f"bytes {wanted[0]}-{wanted[-1]}/{size_bytes}"}
    response = web.StreamResponse(status=206, headers=OPAQUE_HEADERS | described)
    response.content_length = len(wanted)
    await senders.send(request, response, write)
    return response
