"""Putting the server together, and taking it apart in the reverse order."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Final

from tensorloft._settings import Settings
from tensorloft_server import datafolder
from tensorloft_server.domains import Domains
from tensorloft_server.rpc.listener import RpcListener
from tensorloft_server.runtime import Endpoints, Runtime
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store
from tensorloft_server.web.listener import WebListener

_GRACE_S: Final = 10


@dataclass(frozen=True)
class Server:
    domains: Domains
    endpoints: Endpoints
    admin_token: str = field(repr=False)


@contextmanager
def running(settings: Settings) -> Iterator[Server]:
    """Serve until the block ends."""
    with datafolder.claimed(settings.data), ExitStack() as resources, ExitStack() as listeners:
        web = WebListener(settings)
        listeners.callback(web.stop)
        rpc = RpcListener(settings)
        listeners.callback(rpc.stop, _GRACE_S)

        blobs = open_blobs(settings.data, settings.blobs, settings.s3_public_url)
        catalog = open_catalog(settings.data, settings.database)
        resources.callback(catalog.close)
        endpoints = Endpoints(settings, rpc.port, web.port)
        runtime = Runtime(settings, open_store(catalog, blobs), endpoints)
        listeners.callback(runtime.stopping.set)

        domains = Domains(runtime)
        admin_token = domains.access.bootstrap(datafolder.saved_token(settings.data))
        datafolder.save_token(settings.data, admin_token)
        rpc.start(domains)
        web.start(domains, _GRACE_S)
        for domain in domains.runs, domains.trees, domains.programs, domains.boards:
            resources.callback(domain.stop)
            domain.start()
        yield Server(domains, endpoints, admin_token)
