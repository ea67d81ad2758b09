"""Shutting down cleanly, at the end of the program and on SIGTERM."""

import atexit
import ctypes
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Final, TextIO

from tensorloft._core.exit_status import system_exit, watch_system_exit

log = logging.getLogger("tensorloft")

_FAILED_STATUS: Final = 120
"""The status that Python itself uses when it cannot flush a program's output at exit."""

_callbacks: Final[set[Callable[[], None]]] = set()
_guarded: Final[set[object]] = set()
_handler_pid = 0
_own_handler: int | None = None
_has_run = False
_was_terminated = False


class Terminated(KeyboardInterrupt, SystemExit):
    """SIGTERM. It is caught where Ctrl-C is, and else ends the program quietly with status 143."""

    signal_number = signal.SIGTERM

    def __init__(self) -> None:
        SystemExit.__init__(self, 128 + self.signal_number)


class _FailingStream:
    """Stands in for `sys.stderr`, and fails the flush that follows the last exit handler.

    That is Python's one way for an exit handler to change the status. `os._exit` would skip the
    other handlers, and lose what the program's open files have buffered.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        if self._stream:
            self._stream.flush()
        if sys.is_finalizing():
            sys.stderr = self._stream
            raise OSError


def fail_program(reason: str) -> None:
    """From an exit handler, make a program that would have succeeded exit with status 120."""
    if is_failing() or isinstance(sys.stderr, _FailingStream):
        return
    log.error("the program ends with status %d: %s", _FAILED_STATUS, reason)
    sys.stderr = _FailingStream(sys.stderr)


def call_at_exit(callback: Callable[[], None]) -> None:
    watch_system_exit()
    _callbacks.add(callback)
    if _is_worker():  # Those skip `atexit`.
        from multiprocessing.util import Finalize

        Finalize(None, _run_callbacks, exitpriority=0)
        Finalize(None, _end_forked_worker, exitpriority=-sys.maxsize)


def cancel_at_exit(callback: Callable[[], None]) -> None:
    _callbacks.discard(callback)


def has_run() -> bool:
    """Say whether the exit callbacks have run, so that later writes must be sent at once."""
    return _has_run


def ending() -> BaseException | None:
    """Return what is ending the program, if anything: a `SystemExit`, an exception or SIGTERM."""
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return Terminated() if _was_terminated else system_exit() or uncaught or sys.exception()


def is_sigterm(error: BaseException) -> bool:
    """Say whether `error` is `Terminated`, or the `SystemExit` that SIGTERM has led to."""
    is_its_exit = isinstance(error, SystemExit) and error.code == Terminated().code
    return isinstance(error, Terminated) or (_was_terminated and is_its_exit)


def is_failing() -> bool:
    return is_failure(ending())


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):  # Anything but a number is printed, and the status is 1.
        return bool(error.code) if isinstance(error.code, int) else error.code is not None
    return error is not None


def guard_against_sigterm(owner: object) -> None:
    """Make SIGTERM raise `Terminated` until every owner has called `stop_guarding`.

    A handler that the program has installed is left in place.
    """
    global _handler_pid, _own_handler
    _guarded.add(owner)
    if _is_main_thread() and _installed_handler() is None:
        _handler_pid = os.getpid()
        signal.signal(signal.SIGTERM, _on_sigterm)
        _own_handler = _installed_handler()


def stop_guarding(owner: object) -> None:
    _guarded.discard(owner)
    if not _guarded and _is_main_thread():
        _remove_handler()


def _on_sigterm(number: int, _frame: FrameType | None) -> None:
    global _was_terminated
    if signal.getsignal(number) is not _on_sigterm:
        return  # The program's later handler passes it on, as Lightning's does, and is in charge.
    if not _guarded or _handler_pid != os.getpid():
        _remove_handler()
        signal.raise_signal(number)
    _was_terminated = True
    raise Terminated


def _installed_handler() -> int | None:
    """Ask the system, since `signal` does not know of a handler set in C, such as JAX's."""
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
        ("PyOS_getsig", ctypes.pythonapi)
    )
    address: int | None = get_handler(signal.SIGTERM)
    return address


def _remove_handler() -> None:
    if signal.getsignal(signal.SIGTERM) is _on_sigterm and _installed_handler() == _own_handler:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _end_forked_worker() -> None:
    """Such a worker is about to call `os._exit` itself, and so never flushes its streams last."""
    is_forked = sys.modules["multiprocessing"].get_start_method() != "spawn"
    if is_forked and isinstance(sys.stderr, _FailingStream):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_FAILED_STATUS)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _run_callbacks() -> None:
    """Run the exit callbacks.

    If a signal arrives meanwhile, finish them and then exit by that signal. A second signal exits
    at once.
    """
    global _has_run
    if not _callbacks:
        _has_run = True
        return
    guard_against_sigterm(_run_callbacks)
    try:
        _call_each()
    except KeyboardInterrupt as interruption:
        number = getattr(interruption, "signal_number", signal.SIGINT)
        signal.signal(number, signal.SIG_DFL)
        _call_each()
        sys.stdout.flush()
        signal.raise_signal(number)
    finally:
        _has_run = True
        stop_guarding(_run_callbacks)


def _call_each() -> None:
    for callback in list(_callbacks):
        callback()


def _after_fork_in_child() -> None:
    _callbacks.clear()
    _guarded.clear()
    _remove_handler()


atexit.register(_run_callbacks)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
