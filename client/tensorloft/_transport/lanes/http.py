"""The `http` lane: ranges by signed URL, received straight into their place."""

import http.client
import ssl
from collections import defaultdict
from functools import cached_property
from typing import Final
from urllib.parse import urlsplit

from tensorloft._transport.connection import Connection
from tensorloft._transport.lanes.base import Lane, LaneFailed, StalePlan
from tensorloft.proto.v1.trees_pb2 import Blob, PlanHeader

_CONNECT_TIMEOUT_S: Final = 2
_SILENCE_TIMEOUT_S: Final = 60
# An expired signature, a blob that has gone, and a blob that is too short.
_STALE_STATUSES: Final = frozenset({401, 403, 404, 416})


class HttpLane(Lane):
    name = "http"

    def __init__(self, connection: Connection, header: PlanHeader, *, chosen: bool) -> None:
        """Unless the caller has `chosen` it, the lane does not go without the channel's TLS."""
        self._connection = connection
        self._host_is_guess = header.url_host_is_guess
        self._needs_tls = connection.credentials.tls and not chosen
        self._idle: dict[str, list[http.client.HTTPConnection]] = defaultdict(list)

    def read(self, blob: Blob, offset: int, into: memoryview) -> None:
        url = urlsplit(blob.url)
        idle = self._idle[url.netloc]
        try:
            link = idle.pop()
        except IndexError:
            link = None
        target = url._replace(scheme="", netloc="").geturl()
        try:
            if link:
                try:
                    _get(link, target, offset, into)
                except (OSError, http.client.HTTPException):  # It was closed while idle.
                    link = None
            if not link:
                link = self._connect(url.scheme, url.hostname or "", url.port)
                _get(link, target, offset, into)
        except (OSError, http.client.HTTPException) as error:
            raise LaneFailed(f"{url.scheme}://{url.netloc} does not answer ({error})") from None
        idle.append(link)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def _connect(self, scheme: str, host: str, port: int | None) -> http.client.HTTPConnection:
        if self._host_is_guess:
            host = urlsplit(f"//{self._connection.address}").hostname or host
        link: http.client.HTTPConnection
        if scheme == "https":
            link = http.client.HTTPSConnection(
                host, port, timeout=_CONNECT_TIMEOUT_S, context=self._tls
            )
        elif self._needs_tls:
            raise LaneFailed("its URLs have no TLS")
        else:
            link = http.client.HTTPConnection(host, port, timeout=_CONNECT_TIMEOUT_S)
        link.connect()
        link.sock.settimeout(_SILENCE_TIMEOUT_S)
        return link

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()  # S3 has an authority of its own.
        if ca_file := self._connection.credentials.ca_file:
            context.load_verify_locations(ca_file)
        return context


def _get(link: http.client.HTTPConnection, target: str, offset: int, into: memoryview) -> None:
    """Fill `into`, and leave the link open for another request only if that worked."""
    try:
        link.request("GET", target, headers={"Range": f"bytes={offset}-{offset + len(into) - 1}"})
        response = link.getresponse()
        if response.status in _STALE_STATUSES:
            raise StalePlan
        if response.status != http.client.PARTIAL_CONTENT:
            raise LaneFailed(f"{link.host} answers {response.status} to a request for a range")
        if response.length is not None and response.length != len(into):
            raise StalePlan
        while into:
            count = response.readinto(into)
            if not count:
                raise http.client.IncompleteRead(b"", len(into))
            into = into[count:]
        response.read()
    except BaseException:
        link.close()
        raise
