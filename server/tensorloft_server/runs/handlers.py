"""The RPCs of runs."""

from tensorloft_server.access.calls import RpcService
from tensorloft_server.runs.service import Runs


def services(runs: Runs) -> list[RpcService]:
    return []
