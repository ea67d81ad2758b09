"""Connecting to a host that has several addresses, and may be behind a firewall."""

import encodings.idna  # noqa: F401  Or `getaddrinfo` imports it, at a moment when a fork may come.
import os
import selectors
import socket
import ssl
import threading
import time
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any, Final, cast

from tensorloft._core.uplink import socket_options

_STAGGER_S: Final = 0.25
_CHECK_AGAIN_S: Final = 60.0

_silent: Final[dict[tuple[str, int], float]] = {}
"""The hosts that have let a connection time out, and when to try each again."""


def connect(host: str, port: int, tls: ssl.SSLContext | None, timeout_s: float) -> socket.socket:
    """Return a socket to the first of the host's addresses that answers, or raise `OSError`.

    `timeout_s` is for all of the addresses together, and then for the TLS handshake.
    """
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    by_family = {family: [each for each in found if each[0] == family] for family, *_ in found}
    link = _first_to_answer(list(filter(None, chain(*zip_longest(*by_family.values())))), timeout_s)
    try:
        for option in socket_options():
            link.setsockopt(*option)
        link.settimeout(timeout_s)
        return tls.wrap_socket(link, server_hostname=host) if tls else link
    except BaseException:
        link.close()
        raise


def connect_unless_silent(
    host: str, port: int, tls: ssl.SSLContext | None, timeout_s: float
) -> socket.socket:
    """Like `connect`, but a process waits for a silent host only once.

    After that it raises `TimeoutError` at once, until a try in the background has had an answer.
    """

    def check_again() -> None:
        with suppress(OSError):
            connect(host, port, tls, timeout_s).close()
            _silent.pop((host, port), None)

    if (check_at := _silent.get((host, port))) is not None:
        if check_at <= time.monotonic():
            _silent[host, port] = time.monotonic() + _CHECK_AGAIN_S
            with suppress(RuntimeError):  # The interpreter is ending.
                threading.Thread(target=check_again, name="tensorloft-probe", daemon=True).start()
        raise TimeoutError("timed out")
    try:
        return connect(host, port, tls, timeout_s)
    except TimeoutError:
        _silent[host, port] = time.monotonic() + _CHECK_AGAIN_S
        raise


def _first_to_answer(addresses: list[Any], timeout_s: float) -> socket.socket:
    """Begin a connection to each in turn, without waiting for the last to fail (RFC 8305)."""
    deadline = time.monotonic() + timeout_s
    stagger_s = min(_STAGGER_S, timeout_s / 2 / len(addresses))
    failure = OSError()
    begun: list[socket.socket] = []
    with selectors.DefaultSelector() as waiting:
        try:
            while addresses or waiting.get_map():
                if addresses:
                    family, kind, protocol, _, address = addresses.pop(0)
                    try:
                        link = socket.socket(family, kind, protocol)
                        begun.append(link)
                        link.setblocking(False)
                        with suppress(BlockingIOError):
                            link.connect(address)
                    except OSError as error:
                        failure = error
                        continue
                    waiting.register(link, selectors.EVENT_WRITE)
                ready = waiting.select(stagger_s if addresses else deadline - time.monotonic())
                if not (ready or addresses):
                    raise TimeoutError("timed out")
                for key, _ in ready:
                    link = cast(socket.socket, key.fileobj)
                    waiting.unregister(link)
                    if not (code := link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                        begun.remove(link)
                        return link
                    failure = OSError(code, os.strerror(code))
            raise failure
        finally:
            for each in begun:
                each.close()
