"""Background work that repeats."""

import logging
import threading
from collections.abc import Callable

from tensorloft._core.errors import TensorloftError

log = logging.getLogger(__name__)


class Periodic:
    """A thread that repeats `work` and outlives its failures."""

    def __init__(self, name: str, interval_s: float, work: Callable[[], object]) -> None:
        self._interval_s = interval_s
        self._work = work
        self._wake = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        """Begin; the first run comes after one interval, or at `wake`."""
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        """Wait for the run in progress, and start no more."""
        self._stopped = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while True:
            self._wake.wait(self._interval_s)
            self._wake.clear()
            if self._stopped:
                return
            try:
                self._work()
            except TensorloftError as error:
                log.warning(
                    "the background task '%s' failed, and will try again: %s",
                    self._thread.name,
                    error,
                )
            except Exception:
                log.exception(
                    "the background task '%s' failed, and will try again", self._thread.name
                )
