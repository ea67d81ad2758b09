"""The rules of runs."""

from tensorloft_server.runtime import Runtime


class Runs:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def start(self) -> None:
        """Begin background work. Both listeners are up."""

    def stop(self) -> None:
        """End background work. Both listeners are down."""
