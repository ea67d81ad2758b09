"""The RPCs of programs."""

from tensorloft_server.access.calls import RpcService
from tensorloft_server.programs.service import Programs


def services(programs: Programs) -> list[RpcService]:
    return []
