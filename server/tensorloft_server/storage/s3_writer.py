"""Turning the writes of one blob into the parts that another thread sends."""

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from tensorloft._core.errors import TensorloftError


class _Abandoned(Exception):
    """Raised into the reading of parts, so that the upload is aborted."""


class PartedWriter:
    """One request for a small blob; for a large one, parts that go while the next is written.

    obstore aborts a multipart upload only when it pulls the bytes itself, hence the thread.
    """

    def __init__(
        self,
        part_bytes: int,
        put_whole: Callable[[bytearray], None],
        put_parts: Callable[[Iterator[bytearray]], None],
    ) -> None:
        self._part_bytes = part_bytes
        self._put_whole = put_whole
        self._put_parts = put_parts
        self._buffer = bytearray()
        self._parts: queue.Queue[bytearray | _Abandoned | None] = queue.Queue(1)
        self._thread = ThreadPoolExecutor(1, "s3")
        self._sending: Future[None] | None = None

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if len(self._buffer) == self._part_bytes:
                self._queue_part(self._buffer)
                self._buffer = bytearray()
            room = self._part_bytes - len(self._buffer)
            self._buffer += rest[:room]
            rest = rest[room:]

    def finish(self) -> None:
        if self._sending is None:
            self._put_whole(self._buffer)
            return
        self._queue_part(self._buffer)
        self._queue_part(None)
        self._sending.result()

    def close(self) -> None:
        """Abort the upload unless it has ended."""
        if self._sending and not self._sending.done():
            with suppress(TensorloftError, _Abandoned):
                self._queue_part(_Abandoned())
        self._thread.shutdown()

    def _queue_part(self, part: bytearray | _Abandoned | None) -> None:
        self._sending = self._sending or self._thread.submit(self._put_parts, self._written_parts())
        while not self._sending.done():
            with suppress(queue.Full):
                return self._parts.put(part, timeout=0.1)
        return self._sending.result()

    def _written_parts(self) -> Iterator[bytearray]:
        while (part := self._parts.get()) is not None:
            if isinstance(part, _Abandoned):
                raise part
            yield part
