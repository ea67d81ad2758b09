"""Sending a body so that a socket's timeout ends a stalled transfer, and never a slow one."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Final

from tensorloft._core.limits import KIB

_SLICE_BYTES: Final = 256 * KIB


def socket_options() -> list[tuple[int, int, int]]:
    """Return the arguments of `setsockopt` for a connection, as far as this system has them."""
    # Without a limit the kernel takes megabytes, and sends them while the response seems overdue.
    options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    with suppress(AttributeError, OSError), socket.socket() as probe:
        limit = socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _SLICE_BYTES
        probe.setsockopt(*limit)
        options.append(limit)
    return options


def small_slices(chunks: Iterable[bytes | bytearray | memoryview]) -> Iterator[memoryview]:
    """Cut chunks up, since the timeout of `sendall` covers all that it is given at once."""
    for chunk in chunks:
        view = memoryview(chunk)
        yield from (view[at : at + _SLICE_BYTES] for at in range(0, len(view), _SLICE_BYTES))
