"""The pools, apart from the shared one, that the settings turn on."""

from collections.abc import Callable
from urllib.parse import urlsplit

from tensorloft_server.boards.pools.base import Pool
from tensorloft_server.boards.pools.process import ProcessPool
from tensorloft_server.runtime.context import Runtime


def dedicated_pools(runtime: Runtime, changed: Callable[[], None]) -> list[Pool]:
    """A pool may call `changed` to be observed sooner than its next pass."""
    settings = runtime.settings
    # Only a database server allows replicas on other machines, which must reach these workers.
    peer_host = urlsplit(runtime.endpoints.peer_http).hostname or settings.host
    hosts = () if runtime.catalog.is_sqlite else (settings.host, peer_host)
    pools: list[Pool] = [ProcessPool(settings.process_pool_size, changed, *hosts)]
    if settings.kubernetes_image:
        from tensorloft_server.boards.pools.kubernetes import KubernetesPool  # A slow import.

        pools.append(KubernetesPool(runtime))
    return pools
