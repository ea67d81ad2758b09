"""What every domain is given: the settings, the store, and where this server can be reached."""

import logging
import socket
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorloft._errors import TensorloftError
from tensorloft._settings import Settings
from tensorloft_server.readiness import Readiness
from tensorloft_server.signing import Signer
from tensorloft_server.storage.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoints:
    """The bound ports, under the names that each kind of caller should use."""

    settings: Settings
    port: int
    http_port: int
    tls_name: str | None = None
    """With TLS, a name on the certificate, which the addresses below need not be."""

    @property
    def tls(self) -> bool:
        return self.settings.tls_cert is not None

    @property
    def address(self) -> str:
        """The gRPC port, for a process on this machine."""
        return join_address(self._local_host, self.port)

    @property
    def http(self) -> str:
        """The HTTP base URL, for a process on this machine."""
        return self._url(self._local_host)

    @property
    def public_http(self) -> str:
        """The base of links that are given to people."""
        if self.settings.public_url:
            return self.settings.public_url
        return self._url(self.settings.advertise_host or self._local_host)

    @property
    def peer_address(self) -> str:
        """The gRPC port, for a pod or another replica."""
        return join_address(self._peer_host, self.port)

    @property
    def peer_http(self) -> str:
        """The HTTP base URL, for another replica."""
        return self._url(self._peer_host)

    @property
    def _local_host(self) -> str:
        host = self.settings.host
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)

    @property
    def _peer_host(self) -> str:
        wildcard = self._local_host != self.settings.host
        return self.settings.advertise_host or (
            socket.gethostname() if wildcard else self.settings.host
        )

    def _url(self, host: str) -> str:
        return f"{'https' if self.tls else 'http'}://{join_address(host, self.http_port)}"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass
class Runtime:
    settings: Settings
    store: Store
    endpoints: Endpoints
    replica_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """New at every start."""
    stopping: threading.Event = field(default_factory=threading.Event)
    """Set when shutdown begins. Endless streams must then end, with `Unavailable`."""

    def __post_init__(self) -> None:
        self.catalog = self.store.catalog
        self.blobs = self.store.blobs
        self.signer = Signer(self.store.secret)
        self.readiness = Readiness(self.store)


class Periodic:
    """A thread that repeats `work` and outlives its failures."""

    def __init__(self, name: str, interval_s: float, work: Callable[[], object]) -> None:
        self._interval_s = interval_s
        self._work = work
        self._wake = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        """Begin; the first turn comes after one interval, or at `wake`."""
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        """Wait for the turn in progress, and take no more."""
        self._stopped = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while True:
            self._wake.wait(self._interval_s)
            self._wake.clear()
            if self._stopped:
                return
            try:
                self._work()
            except TensorloftError as error:
                log.warning("%s will try again: %s", self._thread.name, error)
            except Exception:
                log.exception("%s failed, and will try again", self._thread.name)
