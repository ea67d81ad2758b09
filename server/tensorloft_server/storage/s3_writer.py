"""Turning the writes of one blob into parts, which go while the next is written."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Final

from tensorloft._core.limits import MIB

_IN_FLIGHT_BYTES: Final = 32 * MIB


class PartedWriter:
    """A `BlobWriter` that begins a multipart upload once it has more than one part."""

    def __init__(
        self,
        part_bytes: int,
        begin: Callable[[], str],
        put_part: Callable[[str, int, bytes], str],
    ) -> None:
        """`begin` returns an upload's id. `put_part` takes that, a number and the bytes."""
        self.upload_id: str | None = None
        self.size_bytes = 0
        self._part_bytes = part_bytes
        self._begin = begin
        self._put_part = put_part
        self._buffer = bytearray()
        self._at_once = max(2, _IN_FLIGHT_BYTES // part_bytes)
        self._threads = ThreadPoolExecutor(self._at_once, "s3")
        self._receipts: list[Future[str]] = []

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        self.size_bytes += len(rest)
        while rest:
            if len(self._buffer) == self._part_bytes:
                self._send_part()
            room = self._part_bytes - len(self._buffer)
            self._buffer += rest[:room]
            rest = rest[room:]

    def take_unsent(self) -> bytes:
        data, self._buffer = bytes(self._buffer), bytearray()
        return data

    def receipts(self) -> list[str]:
        """Send the last part, and return the receipt of each."""
        self._send_part()
        return [each.result() for each in self._receipts]

    def close(self) -> None:
        """Wait for the parts that are under way, which would otherwise outlive an abort."""
        self._threads.shutdown(cancel_futures=True)

    def _send_part(self) -> None:
        self.upload_id = self.upload_id or self._begin()
        number = len(self._receipts)
        if number >= self._at_once:
            self._receipts[number - self._at_once].result()
        sending = self._threads.submit(self._put_part, self.upload_id, number, self.take_unsent())
        self._receipts.append(sending)
