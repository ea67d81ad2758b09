"""The rules of programs."""

from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime import Runtime
from tensorloft_server.trees.service import Trees


class Programs:
    def __init__(self, runtime: Runtime, runs: Runs, trees: Trees) -> None:
        self._runtime = runtime

    def start(self) -> None:
        """Begin background work. Both listeners are up."""

    def stop(self) -> None:
        """End background work. Both listeners are down."""
