"""Which calls get a thread, and when a caller that has gone quiet loses one."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

import grpc

from tensorloft._core.errors import QuotaExceeded, Unavailable
from tensorloft_server.runtime import metrics

# Streams can last, so they have slots of their own and never take those of short calls.
SLOTS: Final[Mapping[str, int]] = {"stream": 256, "call": 224}
# A watch holds no thread while it waits, so only memory limits their number.
WATCHES: Final = 5000
WATCHES_PER_USER: Final = 2000
_LIMITS: Final[Mapping[str, int]] = {**SLOTS, "watch": WATCHES}


@dataclass(eq=False)
class Slot:
    """One call's place in the server, and how long it has waited for its caller."""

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

    def end_if_stalled(self, timeout_s: float) -> None:
        since = self.waiting_since
        if since is not None and time.monotonic() - since > timeout_s:
            self.stalled = True
            self.context.cancel()


class Admission:
    """Limits the calls under way, and cancels those whose caller has stalled."""

    def __init__(self, stall_timeout_s: float) -> None:
        self._stall_timeout_s = stall_timeout_s or math.inf
        self._lock = threading.Lock()
        self._taken: dict[str, set[Slot]] = {kind: set() for kind in _LIMITS}
        self._watches: Counter[int] = Counter()
        for kind, slots in self._taken.items():
            metrics.OPEN_CALLS.labels(kind).set_function(slots.__len__)

    @contextmanager
    def holding(self, slot: Slot, kind: str) -> Iterator[None]:
        """Hold a slot for a "stream", a "call" or a "watch", or raise `Unavailable` at once."""
        with self._lock:
            if len(self._taken[kind]) >= _LIMITS[kind]:
                raise Unavailable(
                    f"the server is busy: all of its {_LIMITS[kind]} {kind} slots are in use; try "
                    "again"
                )
            self._taken[kind].add(slot)
        try:
            yield
        finally:
            with self._lock:
                self._taken[kind].remove(slot)

    @contextmanager
    def watching(self, user_id: int) -> Iterator[None]:
        """Count a watch against its user's share, or raise `QuotaExceeded`."""
        with self._lock:
            if self._watches[user_id] >= WATCHES_PER_USER:
                raise QuotaExceeded(
                    f"you have {WATCHES_PER_USER} watches open on this server, which is the limit; "
                    "close some of them"
                )
            self._watches[user_id] += 1
        try:
            yield
        finally:
            with self._lock:
                self._watches[user_id] -= 1

    def end_stalled(self) -> None:
        with self._lock:
            slots = [slot for each in self._taken.values() for slot in each]
        for slot in slots:
            slot.end_if_stalled(self._stall_timeout_s)
