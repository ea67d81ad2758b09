"""Getting a trial's points to the server, once each and in order, without holding up the caller."""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from tensorloft._core.errors import InvalidInput, StorageFull, TensorloftError, Unavailable
from tensorloft._core.limits import MIB
from tensorloft._transport.backlog import BATCH_BYTES, SCALAR_BYTES, Backlog, Batch
from tensorloft._transport.connection import Connection, new_request_id
from tensorloft.proto.v1.runs_pb2 import MediaPoint
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

log = logging.getLogger("tensorloft")

_LINGER_S: Final = 0.5
_TICK_S: Final = 0.1
_CALL_TIMEOUT_S: Final = 30.0
_MOST_HELD_BYTES: Final = 256 * MIB

_senders: Final["weakref.WeakSet[Sender]"] = weakref.WeakSet()


class Sender:
    """One writer of a trial. Threads may share it; a forked child becomes a writer of its own.

    Its thread lives only while there is something to send. It is no daemon, so the interpreter
    waits for it, in `multiprocessing` workers too, where `atexit` handlers do not run.
    """

    def __init__(
        self, connection: Connection, trial_id: int, label: str, patience_s: float
    ) -> None:
        self._stub = connection.stub(RunServiceStub)
        self._trial_id = trial_id
        self._label = label
        self._patience_s = patience_s
        self._closed = False
        self.begin()
        _senders.add(self)

    def begin(self) -> None:
        """Start out as a new writer, with nothing to send."""
        self._writer_id, self._begin_time = new_request_id(), time.time()
        self._lock = threading.RLock()  # A signal handler may log or flush.
        self._changed = threading.Condition(self._lock)
        self._backlog = Backlog()
        self._batches: deque[Batch] = deque()
        self._batched_bytes = 0
        # Sequence numbers: of the newest batch, and of the newest that is stored or given up on.
        self._newest = self._settled = 0
        self._sending = False
        self._outage: TensorloftError | None = None
        self._loss: TensorloftError | None = None
        self._lost_points = 0

    def add_scalars(self, step: int, wall_time: float, values: list[tuple[str, float]]) -> None:
        with self._lock:
            if self._admit(len(values), SCALAR_BYTES * len(values)):
                columns = self._backlog.scalars
                for tag, value in values:
                    columns.setdefault(tag, []).extend((step, wall_time, value))
            self._ensure_sending()

    def add_media(self, point: MediaPoint) -> None:
        with self._lock:
            if self._admit(1, point.ByteSize()):
                self._backlog.media.append(point)
            self._ensure_sending()

    def add_hparams(self, values: Mapping[str, bool | float | str]) -> None:
        with self._lock:
            if self._admit(len(values), 0):
                self._backlog.hparams.update(values)
            self._ensure_sending()

    def flush(self, give_up: bool = False, since: float | None = None) -> None:
        """Wait for all that was added so far, and raise if any point has been lost since last time.

        Args:
            give_up: If the server stores nothing for `patience_s`, drop what is left.
            since: When the wait began, by the monotonic clock, if that was before now.
        """
        with self._changed:
            self._cut()
            self._ensure_sending()
            self._changed.notify_all()
            target, progress, since = self._newest, self._settled, since or time.monotonic()
            while self._settled < target:
                if self._settled > progress:
                    progress, since = self._settled, time.monotonic()
                if (left_s := since + self._patience_s - time.monotonic()) > 0:
                    self._changed.wait(min(left_s, threading.TIMEOUT_MAX))
                elif give_up:
                    self._abandon()
                else:
                    raise Unavailable(
                        f"nothing was stored for {self._patience_s:g} s, with "
                        f"{self._counted(self._unsent())} kept to be sent later: {self._cause()}"
                    )
            loss, self._loss = self._loss, None
            lost_points, self._lost_points = self._lost_points, 0
        if loss:
            raise type(loss)(f"gave up on {self._counted(lost_points)}: {loss}")

    def close(self, since: float) -> None:
        """Flush for the last time: the connection is about to close."""
        self._closed = True
        self.flush(give_up=True, since=since)

    def _admit(self, points: int, size_bytes: int) -> bool:
        if self._closed:
            raise InvalidInput(f"the connection of {self._label} is closed; connect again")
        if self._batched_bytes + self._backlog.size_bytes + size_bytes > _MOST_HELD_BYTES:
            waiting = f"{_MOST_HELD_BYTES // MIB} MiB are already waiting for the server"
            self._lose(points, Unavailable(waiting))
            return False
        self._backlog.size_bytes += size_bytes
        return True

    def _ensure_sending(self) -> None:
        if self._sending:
            return
        if not _exiting() or threading.current_thread() is not threading.main_thread():
            with suppress(RuntimeError):
                threading.Thread(target=self._run, name="tensorloft-log", daemon=False).start()
                self._sending = True
                return
        self._run()  # So late in the exit that no thread would be waited for.

    def _run(self) -> None:
        stuck_since = None
        while batch := self._next_batch():
            try:
                self._stub.Log(batch.request, timeout=_CALL_TIMEOUT_S)
            except (Unavailable, StorageFull) as error:
                stuck_since = (stuck_since or time.monotonic()) if _exiting() else None
                self._back_off(batch, error, stuck_since)
            except TensorloftError as error:
                self._settle(batch, error)
            else:
                self._settle(batch, None)
                stuck_since = None

    def _next_batch(self) -> Batch | None:
        with self._changed:
            due = time.monotonic() + _LINGER_S
            while self._backlog and not self._batches and not self._is_due(due):
                self._changed.wait(_TICK_S)
            # During an outage the backlog is packed too, though not into many tiny batches.
            if not self._batches or self._backlog.size_bytes >= BATCH_BYTES:
                self._cut()
            self._sending = bool(self._batches)
            return self._batches[0] if self._batches else None

    def _is_due(self, due: float) -> bool:
        return time.monotonic() >= due or self._backlog.size_bytes >= BATCH_BYTES or _exiting()

    def _cut(self) -> None:
        if not self._backlog:
            return
        batches, self._backlog = self._backlog.batches(), Backlog()
        for batch in batches:
            request = batch.request
            request.trial_id, request.writer_id = self._trial_id, self._writer_id
            request.begin_time, request.sequence = self._begin_time, self._newest + 1
            self._newest += 1
            self._batches.append(batch)
            self._batched_bytes += batch.size_bytes

    def _settle(self, batch: Batch, refusal: TensorloftError | None) -> None:
        with self._changed:
            if batch.request.sequence > self._settled:
                self._batches.popleft()
                self._settled = batch.request.sequence
                self._batched_bytes -= batch.size_bytes
                self._outage = None
                if refusal:
                    self._lose(batch.points, refusal)
                self._changed.notify_all()

    def _back_off(self, batch: Batch, error: TensorloftError, stuck_since: float | None) -> None:
        with self._changed:
            if batch.request.sequence <= self._settled:
                return
            if self._outage is None:
                log.warning("%s keeps its points and will try again: %s", self._label, error)
            self._outage = error
            if stuck_since and time.monotonic() - stuck_since >= self._patience_s:
                self._abandon()
            else:
                self._changed.wait(2 * _TICK_S)

    def _abandon(self) -> None:
        self._lose(self._unsent(), self._cause(), always_say=True)
        self._backlog, self._settled, self._batched_bytes = Backlog(), self._newest, 0
        self._batches.clear()
        self._changed.notify_all()

    def _unsent(self) -> int:
        return self._backlog.points() + sum(batch.points for batch in self._batches)

    def _counted(self, points: int) -> str:
        return f"{points:,} point{'' if points == 1 else 's'} of {self._label}"

    def _cause(self) -> TensorloftError:
        return self._outage or Unavailable("the server does not answer; check that it is running")

    def _lose(self, points: int, cause: TensorloftError, always_say: bool = False) -> None:
        if always_say or self._loss is None:
            log.error("gave up on %s: %s", self._counted(points), cause)
        self._loss = self._loss or cause
        self._lost_points += points


def _exiting() -> bool:
    return not threading.main_thread().is_alive()


def _after_fork() -> None:
    for sender in list(_senders):
        sender.begin()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
