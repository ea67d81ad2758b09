"""`WatchService`."""

from tensorloft_server.access.calls import RpcService
from tensorloft_server.trees.service import Trees


def services(trees: Trees) -> list[RpcService]:
    return []
