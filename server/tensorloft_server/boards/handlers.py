"""The RPCs of boards."""

from tensorloft_server.access.calls import RpcService
from tensorloft_server.boards.service import Boards


def services(boards: Boards) -> list[RpcService]:
    return []
