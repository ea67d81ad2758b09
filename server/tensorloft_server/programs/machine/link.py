"""The socket between the server and a sandbox. Nothing that crosses it is a pickle."""

import enum
import socket
import struct
from collections.abc import Callable
from typing import Final

OUTLINES_KEPT: Final = 64
"""By each end. A batch may name thousands of versions, of which a group needs only its own."""

_HEADER: Final = struct.Struct("<BQ")


class Kind(enum.IntEnum):
    """The types of message between the server and a sandbox."""

    JOB = enum.auto()
    """To the sandbox: JSON with the time allowed and each ref's version id, then a `REQUEST`."""
    REQUEST = enum.auto()
    """To the sandbox: a `RunProgramRequest`."""
    OUTLINE = enum.auto()
    """A version id as JSON. The answer, of the same kind, is its manifest."""
    READ = enum.auto()
    """JSON of a version id, a leaf number, and rows or null. The answer is the bare bytes."""
    DATA = enum.auto()
    """The next bytes of a tensor of the result."""
    END_OF_TENSOR = enum.auto()
    DONE = enum.auto()
    """The result's manifest."""
    FAILED = enum.auto()
    """What went wrong, as text for the caller."""


class Link:
    """Raises `ConnectionError` once the other end has gone.

    `check` is called before each transfer, and again whenever the socket's timeout passes.
    """

    def __init__(self, connection: socket.socket, check: Callable[[], None] = lambda: None) -> None:
        self._socket = connection
        self._check = check

    def send(self, kind: Kind, payload: bytes | memoryview = b"") -> None:
        self.write(_HEADER.pack(kind, len(payload)))
        self.write(payload)

    def receive(self) -> tuple[Kind, bytes]:
        kind, size_bytes = _HEADER.unpack(self._read(_HEADER.size))
        return Kind(kind), self._read(size_bytes)

    def write(self, data: bytes | memoryview) -> None:
        self._transfer(self._socket.send, memoryview(data))

    def read_into(self, buffer: memoryview) -> None:
        self._transfer(self._socket.recv_into, buffer)

    def _read(self, size_bytes: int) -> bytes:
        buffer = bytearray(size_bytes)
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def _transfer(self, move: Callable[[memoryview], int], rest: memoryview) -> None:
        while rest:
            self._check()
            try:
                moved = move(rest)
            except TimeoutError:
                continue
            if not moved:
                raise ConnectionResetError
            rest = rest[moved:]
