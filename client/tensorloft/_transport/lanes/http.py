"""The `http` lane: ranges and parts by signed URL, at the server's HTTP port or at the bucket.

It uses `http.client`, which receives a range straight into its place. urllib3 copies every byte
once more, and waits for each of a host's addresses in turn.
"""

import base64
import hashlib
import http.client
import math
import re
import ssl
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Final, TypeVar
from urllib.parse import SplitResult, urlsplit

from tensorloft._core.backoff import Backoff, is_transient
from tensorloft._core.uplink import small_slices
from tensorloft._transport.connection import Connection
from tensorloft._transport.lanes import sockets
from tensorloft._transport.lanes.base import (
    LaneFailed,
    PartLane,
    RetriesSpent,
    StalePlan,
    Unreachable,
    Watch,
)
from tensorloft._transport.lanes.parts import Part
from tensorloft.proto.v1.trees_pb2 import Blob
from tensorloft.proto.v1.uploads_pb2 import BeginBlobResponse, SignPartRequest
from tensorloft.proto.v1.uploads_pb2_grpc import UploadServiceStub

T = TypeVar("T")

_CONNECT_TIMEOUT_S: Final = 2
_SILENCE_TIMEOUT_S: Final = 60
_FIRST_PAUSE_S: Final = 0.1
_LONGEST_PAUSE_S: Final = 4
_TRIES: Final = 10
"""Of one request, unless the caller has chosen the lane. gRPC may then do better."""
_LONGEST_ERROR_BYTES: Final = 4096
# A signature or a key that has expired, a blob that has gone, and a blob that is too short. If a
# new plan does no better, the server is asked for the bytes, and says what is wrong.
_STALE_STATUSES: Final = frozenset({301, 400, 401, 403, 404, 416})


class Refusal(Exception):
    """A response that is not the one wanted. The text has its status, and S3's code for it."""

    def __init__(self, response: http.client.HTTPResponse) -> None:
        self.status = response.status
        self.body = response.read(_LONGEST_ERROR_BYTES)
        wait = response.getheader("Retry-After", "")
        self.wait_s = min(float(wait), _SILENCE_TIMEOUT_S) if wait.isdecimal() else 0
        code = re.search(rb"<Code>(\w+)<", self.body)
        super().__init__(f"{self.status} {code[1].decode()}" if code else str(self.status))


class HttpLane(PartLane):
    name = "http"

    def __init__(self, connection: Connection, *, host_is_guess: bool, chosen: bool) -> None:
        """Unless the caller has `chosen` it, the lane does not go without the channel's TLS."""
        self._connection = connection
        self._host_is_guess = host_is_guess
        self._is_chosen = chosen
        self._idle: dict[str, list[http.client.HTTPConnection]] = defaultdict(list)
        self._reached: set[str] = set()

    def read(self, blob: Blob, offset: int, into: memoryview) -> None:
        done = 0

        def read_rest(link: http.client.HTTPConnection, target: str) -> None:
            nonlocal done
            wanted = f"bytes={offset + done}-{offset + len(into) - 1}"
            link.request("GET", target, headers={"Range": wanted})
            with link.getresponse() as response:
                if response.status != http.client.PARTIAL_CONTENT:
                    raise Refusal(response)
                if response.length not in (None, len(into) - done):
                    raise StalePlan
                while done < len(into):
                    if not (count := response.readinto(into[done:])):
                        raise http.client.IncompleteRead(b"", len(into) - done)
                    done += count
                response.read()

        url = urlsplit(blob.url)
        try:
            self._request(url, read_rest, lambda: done)
        except Refusal as refusal:
            kind = StalePlan if refusal.status in _STALE_STATUSES else LaneFailed
            raise kind(f"{url.hostname} answers {refusal} to a request for a range") from None

    def write(self, blob: BeginBlobResponse, part: Part, watch: Watch) -> str:
        headers = {"Content-Length": str(part.size_bytes)}

        def put(link: http.client.HTTPConnection, target: str) -> str:
            try:
                link.request("PUT", target, watch(small_slices(part.chunks())), headers)
            except (ConnectionError, ssl.SSLEOFError):  # A refusal may precede the part's end.
                raise Refusal(link.getresponse()) from None
            with link.getresponse() as response:
                if response.status not in (http.client.OK, http.client.NO_CONTENT):
                    raise Refusal(response)
                response.read()
                return response.getheader("ETag", "")

        if blob.urls:
            url = blob.urls[part.number]
        else:  # The bucket then refuses any other bytes than those that are checked here.
            md5 = hashlib.md5(usedforsecurity=False)
            for chunk in part.chunks(checked=True):
                md5.update(chunk)
            headers["Content-MD5"] = base64.b64encode(md5.digest()).decode()
            request = SignPartRequest(ticket=blob.ticket, number=part.number, md5=md5.digest())
            url = self._connection.stub(UploadServiceStub).SignPart(request).url
        try:
            return self._request(urlsplit(url), put)
        except Refusal as refusal:
            has_expired = refusal.status in (400, 401, 403) and b"expired" in refusal.body.lower()
            kind = StalePlan if has_expired else LaneFailed
            raise kind(f"{urlsplit(url).hostname} answers {refusal} to a part") from None

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def _request(
        self,
        url: SplitResult,
        exchange: Callable[[http.client.HTTPConnection, str], T],
        progress: Callable[[], int] = int,
    ) -> T:
        """Call `exchange` with a link and the URL's target, again after each fault that may pass.

        A try that has made `progress` is not counted. Raises `Refusal` for any other response.
        """
        idle, target = self._idle[url.netloc], url._replace(scheme="", netloc="").geturl()
        backoff, done, link = self._backoff(), 0, None
        with suppress(IndexError):
            link = idle.pop()
        while True:
            was_idle, wait_s = link is not None, 0.0
            try:
                link = link or self._connect(url)
                result = exchange(link, target)
                if link.sock:
                    idle.append(link)
                link = None
                return result
            except Refusal as refusal:
                if not is_transient(refusal.status, refusal.body):
                    raise
                cause, wait_s = f"answers {refusal}", refusal.wait_s
            except (OSError, http.client.HTTPException) as error:
                cause = f"does not answer ({error})"
                if was_idle and not isinstance(error, TimeoutError):
                    continue  # It may have been closed meanwhile.
            finally:
                if link:
                    link.close()
                link = None
            if progress() > done:
                backoff, done = self._backoff(), progress()
            if self._connection.is_closed or not backoff.pause(wait_s):
                raise RetriesSpent(f"{url.scheme}://{url.netloc} {cause}")

    def _backoff(self) -> Backoff:
        tries = math.inf if self._is_chosen else _TRIES
        return Backoff(self._connection.retry_s, _FIRST_PAUSE_S, _LONGEST_PAUSE_S, tries)

    def _connect(self, url: SplitResult) -> http.client.HTTPConnection:
        host = url.hostname or ""
        if self._host_is_guess:
            host = urlsplit(f"//{self._connection.address}").hostname or host
        tls = self._tls if url.scheme == "https" else None
        link: http.client.HTTPConnection
        if tls:
            link = http.client.HTTPSConnection(host, url.port, context=tls)
        elif self._connection.credentials.tls and not self._is_chosen:
            raise LaneFailed("its URLs have no TLS, and this connection requires it")
        else:
            link = http.client.HTTPConnection(host, url.port)
        # Once the host has answered, a slow connection means a busy link, and not a firewall.
        is_known = url.netloc in self._reached
        connect = sockets.connect if is_known or self._is_chosen else sockets.connect_unless_silent
        timeout_s = _SILENCE_TIMEOUT_S / 4 if is_known else _CONNECT_TIMEOUT_S
        try:
            link.sock = connect(host, link.port, tls, timeout_s)
        except OSError as error:
            if is_known and isinstance(error, TimeoutError | ConnectionResetError):
                raise
            raise Unreachable(f"{url.scheme}://{url.netloc} does not answer ({error})") from None
        link.sock.settimeout(_SILENCE_TIMEOUT_S)
        self._reached.add(url.netloc)
        return link

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()  # S3 has an authority of its own.
        if ca_file := self._connection.credentials.ca_file:
            context.load_verify_locations(ca_file)
        return context
