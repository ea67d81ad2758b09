"""Work that goes on behind the caller: saves in their order, and the next tensors of a stream."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Final, TypeVar

log = logging.getLogger("tensorloft")

T = TypeVar("T")

_MOST_PENDING: Final = 2


def in_thread(work: Callable[[], T], *, daemon: bool) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tensorloft-background", daemon=daemon).start()
    return future


class SaveQueue:
    """Runs saves one after another. The interpreter waits for them before it exits."""

    _pending: list[Future[Any]]

    def __init__(self) -> None:
        self._forget()

    def submit(self, name: str, capture: Callable[[], Callable[[], T]]) -> Future[T]:
        """Call `capture` now, and what it returns once the earlier saves have ended.

        Each pending save holds a copy of its tree, so a third waits here for the first.
        """
        wait(self._unfinished()[: 1 - _MOST_PENDING])
        save = capture()
        with self._lock:
            earlier = self._unfinished()

            def in_turn() -> T:
                wait(earlier)
                earlier.clear()
                try:
                    return save()
                except Exception as error:  # Nobody may ever look at the future.
                    log.error("saving %r in the background failed: %s", name, error)
                    raise

            self._pending = [*earlier]
            future = in_thread(in_turn, daemon=False)
            self._pending.append(future)
        return future

    def finish(self) -> None:
        """Return when every save so far has ended, well or not."""
        wait(self._unfinished())

    def _unfinished(self) -> list[Future[Any]]:
        if self._pid != os.getpid():
            self._forget()  # Their threads do not survive a fork.
        return [future for future in self._pending if not future.done()]

    def _forget(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._pending = []
