"""The one thread that measures the machine for all of this process's attempts.

It is apart from the outbox's threads, since a sick GPU or a network disk can hang whoever asks it.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from typing import Final

from tensorloft._transport.forks import importing
from tensorloft.proto.v1.records_pb2 import SystemSample

log = logging.getLogger("tensorloft")

_FIRST_S: Final = 0.5
_USUAL_S: Final = 10.0


class Sampler:
    """Dispatchers call it, and programs never do, so it may take a lock."""

    def __init__(self) -> None:
        self.latest: SystemSample | None = None
        self._readers: set[object] = set()
        self._changed = threading.Condition()
        self._is_running = False
        self._interval_s = _FIRST_S
        self._due_at = 0.0

    def add_reader(self, reader: object) -> None:
        """Sample soon and often at first, so that a short attempt has curves too."""
        with self._changed:
            soon = time.monotonic() + _FIRST_S
            self._due_at = min(self._due_at, soon) if self._readers else soon
            self._readers.add(reader)
            self._interval_s = _FIRST_S
            self._changed.notify()
            if not self._is_running:
                with suppress(RuntimeError):  # The program is ending.
                    threading.Thread(
                        target=self._run, name="tensorloft-system", daemon=True
                    ).start()
                    self._is_running = True

    def remove_reader(self, reader: object) -> None:
        with self._changed:
            self._readers.discard(reader)
            self._changed.notify()

    def _run(self) -> None:
        try:
            if self._wait(early_s=_FIRST_S / 2):  # A briefer attempt is spared the imports.
                self._sample()
        except Exception as error:
            log.warning("system metrics are no longer recorded in this process: %r", error)

    def _sample(self) -> None:
        with importing():
            from tensorloft._transport.recording.machine import Machine

        machine = Machine()
        machine.find_gpus()
        while self._wait():
            self.latest = SystemSample(wall_time=time.time(), values=machine.measure())
            with self._changed:
                self._due_at = time.monotonic() + self._interval_s
                self._interval_s = min(1.5 * self._interval_s, _USUAL_S)
        machine.close()

    def _wait(self, early_s: float = 0) -> bool:
        """Return True when a sample is due, or False once nobody reads them."""
        with self._changed:
            while self._readers and (left_s := self._due_at - early_s - time.monotonic()) > 0:
                self._changed.wait(left_s)
            self._is_running = bool(self._readers)
            return self._is_running


shared = Sampler()


def _after_fork_in_child() -> None:
    global shared
    shared = Sampler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
