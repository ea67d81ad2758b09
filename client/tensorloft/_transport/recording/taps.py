"""Copying what Python code writes to `sys.stdout` and `sys.stderr`.

The streams stay the same objects on the same descriptors, and only get a `write` of their own. So
`isatty`, `input`, notebooks and logging handlers that were made earlier all work as before. A pipe
would also catch C code and subprocesses, but it can block them, reorders the two streams, and
loses what it holds when the process is killed.
"""

import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

Write = tuple[int, str]
"""Text, after a number that tells its stream from the other."""

_MOST_TAPS: Final = 8
"""Only the newest are fed, so that a line costs little in a process with many open trials."""
_MOST_WAITING: Final = 4096

_hooks: Final[dict[int, "_Hook"]] = {}


class Tap:
    """What has been printed since it was made. Nothing here takes a lock."""

    def __init__(self) -> None:
        self.writes: deque[Write] = deque()
        self.add: Callable[[Write], None] = self._add_within_limit
        self._hooks: list[_Hook] = []
        _renew_hooks()
        _renew_in_each_cell()
        for stream in {id(each): each for each in (sys.stdout, sys.stderr)}.values():
            with suppress(AttributeError, TypeError):  # It is None, or takes no attributes.
                self._hooks.append(hook := _hooks.get(id(stream)) or _Hook(stream))
                hook.taps.append(self)
                hook.refresh()

    @property
    def is_open(self) -> bool:
        """False after `close`, and in a forked child."""
        return any(self in hook.taps for hook in self._hooks)

    def begin_reading(self) -> None:
        """Keep everything from now on, as `writes` will be emptied all the time."""
        self.add = self.writes.append
        for hook in self._hooks:
            hook.refresh()

    def close(self) -> None:
        hooks, self._hooks = self._hooks, []
        for hook in hooks:
            with suppress(ValueError):
                hook.taps.remove(self)
                hook.refresh()

    def _add_within_limit(self, write: Write) -> None:
        self.writes.append(write)
        if len(self.writes) > _MOST_WAITING:
            with suppress(IndexError):
                del self.writes[_MOST_WAITING // 2]
                self.writes[_MOST_WAITING // 2] = write[0], "\n[some output is left out here]\n"


class _Hook:
    """One stream's `write`, for as long as the stream has taps."""

    def __init__(self, stream: Any) -> None:
        self.taps: list[Tap] = []
        self._stream = stream
        self._adds: list[Callable[[Write], None]] = []
        self._install()
        _hooks[id(stream)] = self

    def renew(self) -> None:
        """Install it again if whoever wrapped `write` before it has put the original back."""
        if vars(self._stream).get("write") is not self._write:
            heard: list[Write] = []
            self._adds.append(heard.append)
            with suppress(OSError, ValueError):
                self._stream.write("")
            self.refresh()
            if not heard:
                self._install()

    def refresh(self) -> None:
        self._adds[:] = [tap.add for tap in self.taps[-_MOST_TAPS:]]
        if self.taps or _hooks.get(id(self._stream)) is not self:
            return
        _hooks.pop(id(self._stream), None)
        if vars(self._stream).get("write") is self._write:  # Otherwise another has wrapped it.
            del self._stream.write
            if self._replaced:
                self._stream.write = self._replaced

    def _install(self) -> None:
        self._replaced = vars(self._stream).get("write")
        original, adds, number = self._stream.write, self._adds, id(self._stream)

        def write(text: str) -> Any:
            count = original(text)
            for add in adds:
                add((number, text))
            return count

        self._stream.write = self._write = write


def _renew_hooks(*_: object) -> None:
    for hook in list(_hooks.values()):
        hook.renew()


def _renew_in_each_cell() -> None:
    """IPython wraps `write` for each cell, and then puts back the one that it found."""
    with suppress(KeyError, AttributeError):
        events = sys.modules["IPython"].get_ipython().events
        if _renew_hooks not in events.callbacks["pre_run_cell"]:
            events.register("pre_run_cell", _renew_hooks)


def _after_fork_in_child() -> None:
    for hook in list(_hooks.values()):
        hook.taps.clear()
        hook.refresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
