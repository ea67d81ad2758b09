"""Streams that wait without a thread, and the one poll of the catalog that resumes them."""

import contextvars
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Final

from tensorloft._core.errors import TensorloftError, Unavailable
from tensorloft_server.rpc.admission import Slot
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.feeds import Feed, Wait
from tensorloft_server.runtime.periodic import Periodic

THREADS: Final = 16
_POLL_S: Final = 0.1
"""How soon a change made by another replica is noticed."""
_REST_PER_POLL: Final = 9
"""Polling takes a tenth of the time at most, however often it is asked for."""
_SLOW_CALLER_S: Final = 1.0
"""How long a caller may keep a thread waiting for it, once every thread is so kept."""


@dataclass(eq=False)
class Watcher:
    """One call's stream of responses, and where it stopped."""

    slot: Slot
    responses: Generator[bytes | Wait, None, None]
    send: Callable[[bytes | None], None]
    """Blocks while the caller's window is full. None ends the call, with its context's status."""
    variables: contextvars.Context = field(default_factory=contextvars.Context)
    marks: dict[tuple[Feed, Hashable], object] = field(default_factory=dict)
    """What was polled before it last ran, so that no later change is missed."""


class Watchers:
    """Runs watchers on a few threads of their own, each only while it has something to send."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._threads = ThreadPoolExecutor(THREADS, "watchers")
        self._poller = Periodic("polling for watchers", _POLL_S, self._poll)
        self._lock = threading.Lock()
        self._waiting: dict[Watcher, Wait] = {}
        self._running: set[Watcher] = set()

    def start(self) -> None:
        self._poller.start()

    def stop(self) -> None:
        """End the threads. The calls have ended."""
        self._poller.stop()
        self._threads.shutdown()

    def add(self, watcher: Watcher) -> None:
        if watcher.slot.context.add_callback(lambda: self._resume(watcher)):
            self._threads.submit(self._run, watcher, None)

    def poll_soon(self) -> None:
        """Say that this replica may have changed the catalog."""
        if self._waiting:
            self._poller.wake()

    def _poll(self) -> None:
        started = time.thread_time()
        self._drop_slow_callers()
        with self._lock:
            waiting = dict(self._waiting)
        if not waiting:
            return
        try:
            marks = self._read_marks({topic for wait in waiting.values() for topic in wait.topics})
        except TensorloftError as error:
            for watcher in waiting:
                self._resume(watcher, type(error)(str(error)))
            return
        for watcher, wait in waiting.items():
            present = {topic: marks[topic] for topic in wait.topics}
            if present != watcher.marks:
                watcher.marks = present
                self._resume(watcher)
        time.sleep((time.thread_time() - started) * _REST_PER_POLL)

    def _read_marks(
        self, topics: set[tuple[Feed, Hashable]]
    ) -> dict[tuple[Feed, Hashable], object]:
        if self._runtime.stopping.is_set():
            raise Unavailable("the server is stopping; try again")
        keys: dict[Feed, list[Hashable]] = defaultdict(list)
        for feed, key in topics:
            keys[feed].append(key)
        with self._runtime.catalog.read() as connection:
            found = {feed: feed(connection, wanted) for feed, wanted in keys.items()}
        return {(feed, key): found[feed].get(key) for feed, key in topics}

    def _drop_slow_callers(self) -> None:
        with self._lock:
            slots = [each.slot for each in self._running]
        if len(slots) == THREADS:
            for slot in slots:
                slot.end_if_stalled(_SLOW_CALLER_S)

    def _resume(self, watcher: Watcher, error: TensorloftError | None = None) -> None:
        with self._lock:
            if self._waiting.pop(watcher, None):
                self._threads.submit(self._run, watcher, error)

    def _run(self, watcher: Watcher, error: TensorloftError | None) -> None:
        with self._lock:
            self._running.add(watcher)
        wait = watcher.variables.run(_send_until_wait, watcher, error)
        with self._lock:
            self._running.remove(watcher)
            if wait:
                self._waiting[watcher] = wait
        if not watcher.slot.context.is_active():  # Its callback may have come while it ran.
            self._resume(watcher)


def _send_until_wait(watcher: Watcher, error: TensorloftError | None) -> Wait | None:
    """Send what there is to send, or `error`. Return None if the call has ended."""
    try:
        if error:
            watcher.responses.throw(error)
        while watcher.slot.context.is_active():
            response = next(watcher.responses)
            if isinstance(response, Wait):
                return response
            watcher.send(response)
        watcher.responses.close()
    except Exception:  # The stream's end, or an error that the guard has made its status.
        watcher.send(None)
    return None
