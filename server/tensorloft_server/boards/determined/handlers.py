"""`determined.api.v1.Determined`."""

from tensorloft_server.access.calls import RpcService
from tensorloft_server.access.service import Access
from tensorloft_server.boards.service import Boards
from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime import Runtime


def services(runtime: Runtime, access: Access, runs: Runs, boards: Boards) -> list[RpcService]:
    return []
