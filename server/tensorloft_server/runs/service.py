"""The rules of runs."""

from tensorloft_server.runs.names import Experiment as Experiment
from tensorloft_server.runs.names import Names
from tensorloft_server.runs.names import Trial as Trial
from tensorloft_server.runtime import Runtime


class Runs(Names):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.catalog)

    def start(self) -> None:
        """Begin background work. Both listeners are up."""

    def stop(self) -> None:
        """End background work. Both listeners are down."""
