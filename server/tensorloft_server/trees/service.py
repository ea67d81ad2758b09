"""The rules of trees."""

from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime import Runtime


class Trees:
    def __init__(self, runtime: Runtime, runs: Runs) -> None:
        self._runtime = runtime

    def start(self) -> None:
        """Begin background work. Both listeners are up."""

    def stop(self) -> None:
        """End background work. Both listeners are down."""
