"""Which calls get a thread, and when a caller that has gone quiet loses one."""

import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

import grpc

from tensorloft._core.errors import Unavailable
from tensorloft_server.runtime import metrics

# Streams can last, so they have slots of their own and never take those of short calls.
PLACES: Final[Mapping[str, int]] = {"stream": 256, "call": 224}


@dataclass(eq=False)
class Slot:
    """One call's claim on a thread, and how long it has waited for its caller."""

    context: grpc.ServicerContext
    waiting_since: float | None = None
    stalled: bool = False

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for the caller, to send a message or to take one.

        A stream that merely has nothing to say is not waiting for its caller, and so lives on.
        """
        self.waiting_since = time.monotonic()
        try:
            yield
        finally:
            self.waiting_since = None


class Admission:
    """Limits the calls under way, and cancels those whose caller has stalled."""

    def __init__(self, stall_timeout_s: float) -> None:
        self._stall_timeout_s = stall_timeout_s or math.inf
        self._lock = threading.Lock()
        self._taken: dict[str, set[Slot]] = {kind: set() for kind in PLACES}
        for kind, slots in self._taken.items():
            metrics.OPEN_CALLS.labels(kind).set_function(slots.__len__)

    @contextmanager
    def holding(self, slot: Slot, kind: str) -> Iterator[None]:
        """Hold a slot for a "stream" or a "call", or raise `Unavailable` at once."""
        with self._lock:
            if len(self._taken[kind]) >= PLACES[kind]:
                raise Unavailable(f"the server is busy with {PLACES[kind]} {kind}s; try again")
            self._taken[kind].add(slot)
        try:
            yield
        finally:
            with self._lock:
                self._taken[kind].remove(slot)

    def end_stalled(self) -> None:
        with self._lock:
            slots = [slot for each in self._taken.values() for slot in each]
        for slot in slots:
            since = slot.waiting_since
            if since is not None and time.monotonic() - since > self._stall_timeout_s:
                slot.stalled = True
                slot.context.cancel()
