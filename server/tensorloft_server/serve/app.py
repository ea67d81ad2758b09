"""Putting the server together, and taking it apart in the reverse order."""

import ipaddress
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from tensorloft._core.settings import Settings
from tensorloft_server.domains import Domains
from tensorloft_server.rpc.listener import RpcListener
from tensorloft_server.runtime import tls
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.endpoints import Endpoints
from tensorloft_server.serve import datafolder
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store
from tensorloft_server.web.listener import WebListener

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Server:
    """A server that is up: its domains, its addresses and its admin's token."""

    domains: Domains
    endpoints: Endpoints
    admin_token: str = field(repr=False)


@contextmanager
def running(settings: Settings) -> Iterator[Server]:
    """Serve until the block ends."""
    with datafolder.locked(settings.data), ExitStack() as resources, ExitStack() as listeners:
        web = WebListener(settings)
        listeners.callback(web.stop)
        rpc = RpcListener(settings)
        listeners.callback(rpc.stop, settings.grace_s)

        blobs = open_blobs(settings.data, settings.blobs, settings.s3_public_url)
        catalog = open_catalog(settings.data, settings.database)
        resources.callback(catalog.close)
        endpoints = Endpoints(settings, rpc.port, web.port, tls.certified_name(settings))
        runtime = Runtime(settings, open_store(catalog, blobs), endpoints)
        listeners.callback(runtime.stopping.set)
        listeners.callback(runtime.readiness.drain)

        domains = Domains(runtime)
        admin_token = domains.access.bootstrap(datafolder.saved_token(settings.data))
        datafolder.save_token(settings.data, admin_token)
        rpc.start(domains)
        web.start(domains)
        for domain in (
            *(domains.access, domains.programs, domains.boards, domains.admin),
            *(domains.webhooks, domains.monitor),
        ):
            resources.callback(domain.stop)
            domain.start()
        runtime.readiness.start()
        listeners.callback(_drain, runtime)
        if not endpoints.tls and not _is_loopback(settings.host):
            log.warning(
                "listening on %s without TLS, so tokens and data cross the network unencrypted; "
                "pass --tls-cert and --tls-key, or run the server behind a TLS proxy",
                settings.host,
            )
        yield Server(domains, endpoints, admin_token)


def _drain(runtime: Runtime) -> None:
    """Go on serving while load balancers notice that this server is not ready."""
    log.info("stopping")
    runtime.readiness.drain()
    time.sleep(runtime.settings.drain_s)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
