"""Keeping threads out of gRPC while the process forks.

gRPC repairs itself in a child only if no thread was inside it at the fork. Otherwise it skips its
handlers, and the child may crash or hang. So a fork holds new calls back, waits briefly for those
under way, and interrupts the rest, which are then tried again. No lock is taken, since a signal
handler may make a call at any point of another.
"""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

GRACE_S: Final = 0.25
_POLL_S: Final = 0.001
_MOST_S_TO_LEAVE: Final = 5.0


@dataclass(eq=False)
class _Call:
    """A thread that is inside gRPC."""

    thread: int
    grace_s: float
    interrupt: Callable[[], None] | None


_calls: Final[set[_Call]] = set()
_forking_threads: Final[set[int]] = set()


@contextmanager
def inside_grpc(interrupt: Callable[[], None], grace_s: float = GRACE_S) -> Iterator[None]:
    """Keep forks out of the block. One that has waited `grace_s` calls `interrupt` to end it."""
    call = _Call(threading.get_ident(), grace_s, interrupt)
    try:
        _calls.add(call)
        while _forking_threads - {call.thread}:
            _calls.discard(call)
            time.sleep(5 * _POLL_S)
            _calls.add(call)
        yield
    finally:
        _calls.discard(call)


def _before_fork() -> None:
    began = time.monotonic()
    _forking_threads.add(threading.get_ident())
    while True:
        try:
            return _wait_for_calls(began)
        except KeyboardInterrupt as interruption:
            # Python ignores what a fork hook raises, so the signal is delivered again afterwards.
            number = getattr(interruption, "signal_number", signal.SIGINT)
            threading.Timer(2 * GRACE_S, _thread.interrupt_main, [number]).start()


def _wait_for_calls(began: float) -> None:
    while calls := list(_calls):
        waited_s = time.monotonic() - began
        if waited_s > max(call.grace_s for call in calls) + _MOST_S_TO_LEAVE:
            return
        for call in calls:
            if call.interrupt and waited_s > call.grace_s:
                interrupt, call.interrupt = call.interrupt, None
                interrupt()
        if all(call.thread == threading.get_ident() and not call.interrupt for call in calls):
            return
        time.sleep(_POLL_S)


def _after_fork_in_child() -> None:
    _calls.clear()
    _forking_threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking_threads.discard(threading.get_ident()),
        after_in_child=_after_fork_in_child,
    )
