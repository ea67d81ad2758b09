"""The requests that the server sends to S3 itself, and how long any request is tried."""

import re
import ssl
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Final, NamedTuple, TypeVar, cast
from urllib.parse import unquote, urlsplit

import urllib3

from tensorloft._core.backoff import Backoff, is_transient
from tensorloft._core.uplink import small_slices, socket_options

T = TypeVar("T")

_IDLE_CONNECTIONS: Final = 32
_LONGEST_ERROR_BYTES: Final = 4000
_UNFINISHABLE: Final = ("NoSuchUpload", "InvalidPart", "EntityTooSmall")
_ERROR_DOCUMENT: Final = re.compile(rb"\s*(<\?xml[^>]*>)?\s*<Error[ >]")


class _Transient(OSError):
    """Another try may work."""


class Patience(NamedTuple):
    """How long a request to S3 is tried."""

    tries: int
    first_pause_s: float
    longest_pause_s: float
    silence_s: float
    """A try that moves no bytes for this long has stalled."""
    total_s: float
    """No try begins this long after the first has failed."""

    def retrying(self, attempt: Callable[[], T]) -> T:
        backoff = Backoff(self.total_s, self.first_pause_s, self.longest_pause_s, self.tries)
        while True:
            try:
                return attempt()
            except _Transient:
                if not backoff.pause():
                    raise


PATIENT: Final = Patience(tries=10, first_pause_s=0.1, longest_pause_s=4, silence_s=30, total_s=60)
PROMPT: Final = Patience(tries=4, first_pause_s=0.05, longest_pause_s=0.3, silence_s=5, total_s=2)


class Sender:
    """Connections to S3, through the proxy that the environment names. Safe to share by threads."""

    def __init__(self, ca_file: str | None) -> None:
        self._ca_file = ca_file
        self._pools: dict[str, urllib3.PoolManager] = {}

    def send(
        self,
        method: str,
        url: str,
        body: Iterable[bytes | bytearray | memoryview] | None,
        headers: Mapping[str, str],
        silence_s: float,
    ) -> tuple[bytes, str]:
        """Try a request once, and return the response's body and ETag, or raise `OSError`."""
        try:
            response = self._pool(url).urlopen(
                method,
                url,
                body=None if body is None else cast(Iterable[bytes], small_slices(body)),
                headers=headers,
                timeout=silence_s,
                retries=False,
                redirect=False,
            )
        except urllib3.exceptions.HTTPError as error:
            kind = OSError if "CERTIFICATE_VERIFY_FAILED" in str(error) else _Transient
            raise kind(re.sub("[<>]", "", f"{method} failed: {error}")) from None
        if response.status >= 300:
            raise failure(response.status, response.reason or "", response.data)
        if _ERROR_DOCUMENT.match(response.data):  # It can fail after it has answered 200.
            is_busy = re.search(b"InternalError|SlowDown", response.data)
            raise failure(500 if is_busy else 200, "in the body", response.data)
        return response.data, response.headers.get("ETag", "")

    def _pool(self, url: str) -> urllib3.PoolManager:
        parts = urlsplit(url)
        if parts.netloc not in self._pools:
            options: dict[str, Any] = {
                "maxsize": _IDLE_CONNECTIONS,
                "socket_options": socket_options(),
            }
            if parts.scheme == "https":
                options["ssl_context"] = self._tls
            proxies = urllib.request.getproxies_environment()
            proxy = proxies.get(parts.scheme) or proxies.get("all")
            if proxy and not urllib.request.proxy_bypass(parts.netloc):
                proxy = proxy if "://" in proxy else f"http://{proxy}"
                login = unquote(urllib3.util.parse_url(proxy).auth or "") or None
                options["proxy_headers"] = urllib3.make_headers(proxy_basic_auth=login)
                self._pools[parts.netloc] = urllib3.ProxyManager(proxy, **options)
            else:
                self._pools[parts.netloc] = urllib3.PoolManager(**options)
        return self._pools[parts.netloc]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        # obstore, which sends the other requests, does not ask for every extension of RFC 5280.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self._ca_file:
            context.load_verify_locations(self._ca_file)
        return context


def failure(status: int, reason: str, reply: bytes) -> OSError:
    """Return the error for a response, in the words that obstore has for one."""
    body = reply[:_LONGEST_ERROR_BYTES].decode(errors="replace")
    text = f"status code: {status} {reason}: {body}"
    if any(code in body for code in _UNFINISHABLE):
        return FileNotFoundError(text)
    return (_Transient if is_transient(status, reply) else OSError)(text)
