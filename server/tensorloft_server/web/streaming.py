"""Sending large bodies from threads, since the event loop is one core and serves every page."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Final

from aiohttp import web

from tensorloft._core.errors import TensorloftError
from tensorloft._core.limits import MIB
from tensorloft._core.settings import Settings
from tensorloft_server.contents.spans import FileSpan
from tensorloft_server.trees.ranges import Chunk

log = logging.getLogger(__name__)

# Callers chose these bytes, so a browser must never take them for a page.
OPAQUE_HEADERS: Final = {
    "Content-Type": "application/octet-stream",
    "Content-Disposition": "attachment",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_THREADS: Final = 16
_LONGEST_STALL_S: Final = 86_400


def stall_s_of(settings: Settings) -> float:
    return settings.stall_timeout_s or _LONGEST_STALL_S


class Senders:
    """A few threads that write straight to the sockets of requests without TLS."""

    def __init__(self, settings: Settings) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "sending")
        self._idle = asyncio.Semaphore(_THREADS)
        self._stall_s = stall_s_of(settings)

    def can_take(self, request: web.Request) -> bool:
        return not request.secure and not self._idle.locked()

    async def send(
        self,
        request: web.Request,
        response: web.StreamResponse,
        write: Callable[[socket.socket], bool],
    ) -> None:
        """Send the headers, and have `write` send the body and say whether that was all of it."""
        async with self._idle:
            await response.prepare(request)
            while (transport := request.transport) and transport.get_write_buffer_size():
                await asyncio.sleep(0.01)  # The headers must go first.
            if transport is None:
                raise ConnectionResetError
            link: socket.socket = transport.get_extra_info("socket").dup()
            link.settimeout(self._stall_s)

            def send() -> bool:
                with link, suppress(OSError):
                    return write(link)
                return False

            is_sent = False
            try:
                is_sent = await asyncio.shield(asyncio.wrap_future(self._threads.submit(send)))
            finally:
                if not is_sent:  # That ends the thread, and tells the caller, who asks again.
                    with suppress(OSError):
                        transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
                    with suppress(OSError):
                        link.shutdown(socket.SHUT_RDWR)
                    response.force_close()

    async def stream(
        self, request: web.Request, response: web.StreamResponse, chunks: Iterator[Chunk]
    ) -> None:
        """Send a body whose length the response has, and whose chunks block.

        An error in the first chunk is raised. A later one cuts the connection, so the caller gets
        too few bytes and never wrong ones.
        """
        first: Chunk = await asyncio.to_thread(next, chunks, b"")
        every = chain([first], _until_failure(chunks))

        def write(link: socket.socket) -> bool:
            sent_bytes = 0
            for chunk in every:
                if not isinstance(chunk, FileSpan):
                    link.sendall(chunk)
                elif link.sendfile(chunk.file, chunk.offset, len(chunk)) < len(chunk):
                    return False
                sent_bytes += len(chunk)
            return sent_bytes == response.content_length

        try:
            if self.can_take(request):
                return await self.send(request, response, write)
            await response.prepare(request)
            sent_bytes = 0
            while batch := await asyncio.to_thread(next_batch, every):
                await response.write(batch)
                sent_bytes += len(batch)
            if sent_bytes != response.content_length:
                response.force_close()
        except ConnectionError:
            response.force_close()


def next_batch(chunks: Iterator[Chunk]) -> bytes:
    """Return about a megabyte, which is worth a trip to a thread, or nothing at the end."""
    batch = bytearray()
    while len(batch) < MIB and (chunk := next(chunks, None)) is not None:
        batch += memoryview(bytes(chunk) if isinstance(chunk, FileSpan) else chunk)
    return bytes(batch)


def _until_failure(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    try:
        yield from chunks
    except TensorloftError as error:
        log.warning("a download was cut short: %s", error)
