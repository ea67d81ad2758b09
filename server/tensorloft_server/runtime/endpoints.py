"""Where this server can be reached."""

import socket
from dataclasses import dataclass

from tensorloft._core.settings import Settings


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
