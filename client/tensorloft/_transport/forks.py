"""Keeping gRPC's threads and connections out of a fork.

gRPC repairs itself in a child only if no thread was inside it at the fork. Otherwise it skips its
handlers, and the child may crash or hang. So a fork holds new calls back, waits briefly for those
under way, and interrupts the rest, which are then tried again.

gRPC also restarts its threads in a child before it lets go of the inherited sockets, so the child
can take bytes out of a message that was meant for its parent. No hook of ours can run before those
threads do. So the parent closes its connections before it forks, and both sides then open new ones.

No lock is taken, since a signal handler may make a call at any point of another.
"""

import _thread
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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
_streams: Final[dict[object, int]] = {}
"""The response streams that are open, and the thread that reads each."""
_forking_threads: Final[dict[int, bool]] = {}
"""Each thread that is about to fork, and whether it still lets open streams be read."""
_closers: Final[set[weakref.WeakMethod[Callable[[], None]]]] = set()


def close_before_forks(close: Callable[[], None]) -> None:
    """Call a method before each fork, once no thread is inside gRPC, while its object lives."""
    _closers.add(weakref.WeakMethod(close, _closers.discard))


@contextmanager
def inside_grpc(
    interrupt: Callable[[], None], grace_s: float = GRACE_S, *, reads_on: bool = False
) -> Iterator[None]:
    """Keep forks out of the block. One that has waited `grace_s` calls `interrupt` to end it.

    The block waits for a fork that has begun, unless it `reads_on` in an `open_stream`.
    """
    call = _Call(threading.get_ident(), grace_s, interrupt)
    try:
        _calls.add(call)
        while _forking_threads and any(
            thread != call.thread and not (reads_on and lets_read)
            for thread, lets_read in _forking_threads.copy().items()
        ):
            _calls.discard(call)
            time.sleep(5 * _POLL_S)
            _calls.add(call)
        yield
    finally:
        _calls.discard(call)


def importing() -> AbstractContextManager[None]:
    """Keep forks out of a late import, which their child would wait for ever to see finished."""
    return inside_grpc(lambda: None)


@contextmanager
def open_stream() -> Iterator[None]:
    """Have a fork in another thread wait up to `GRACE_S` for the block to end."""
    _streams[key := object()] = threading.get_ident()
    try:
        yield
    finally:
        _streams.pop(key, None)


def _before_fork() -> None:
    began = time.monotonic()
    while True:
        try:
            _wait_for_streams(began)
            _wait_for_calls(began)
            for closer in list(_closers):
                if close := closer():
                    close()
            return
        except KeyboardInterrupt as interruption:
            # Python ignores what a fork hook raises, so the signal is delivered again afterwards.
            number = getattr(interruption, "signal_number", signal.SIGINT)
            threading.Timer(2 * GRACE_S, _thread.interrupt_main, [number]).start()


def _wait_for_streams(began: float) -> None:
    own = threading.get_ident()
    _forking_threads[own] = True
    while set(_streams.copy().values()) - {own} and time.monotonic() - began < GRACE_S:
        time.sleep(_POLL_S)
    _forking_threads[own] = False
    _streams.clear()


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
        after_in_parent=lambda: _forking_threads.pop(threading.get_ident(), None),
        after_in_child=_after_fork_in_child,
    )
