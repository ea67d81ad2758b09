"""The rules of boards."""

from tensorloft_server.access.service import Access
from tensorloft_server.programs.service import Programs
from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime import Runtime


class Boards:
    def __init__(self, runtime: Runtime, access: Access, runs: Runs, programs: Programs) -> None:
        self._runtime = runtime

    def start(self) -> None:
        """Begin background work. Both listeners are up."""

    def stop(self) -> None:
        """End background work. Both listeners are down."""
