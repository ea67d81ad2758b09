"""Getting a trial's points to the server, once each and in order, without holding up the caller."""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from tensorloft._connection import Connection, new_request_id
from tensorloft._errors import InvalidInput, StorageFull, TensorloftError, Unavailable
from tensorloft._limits import MIB
from tensorloft._runs.hparams import encode_hparams
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

log = logging.getLogger("tensorloft")

_LINGER_S: Final = 0.5
_TICK_S: Final = 0.1
_CALL_TIMEOUT_S: Final = 30.0
_BATCH_BYTES: Final = 2 * MIB
_SCALAR_BYTES: Final = 26
_COLUMN_POINTS: Final = 1 << 15
_MOST_HELD_BYTES: Final = 256 * MIB

_senders: Final["weakref.WeakSet[Sender]"] = weakref.WeakSet()


@dataclass
class _Logged:
    """Points that are in no batch yet."""

    scalars: dict[str, list[Any]] = field(default_factory=dict)
    """By tag: step, wall time, value, step, ..."""
    media: list[pb.MediaPoint] = field(default_factory=list)
    hparams: dict[str, bool | float | str] = field(default_factory=dict)
    size_bytes: int = 0


@dataclass
class _Batch:
    request: pb.LogRequest
    points: int = 0
    size_bytes: int = 0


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
        self._writer_id, self._begin_time, self._sequence = new_request_id(), time.time(), 0
        # Re-entrant, for a signal handler that logs or flushes.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._logged = _Logged()
        self._batches: deque[_Batch] = deque()
        self._accepted = self._settled = self._awaited = self._held_bytes = self._dropped = 0
        self._sending = False
        self._outage: TensorloftError | None = None
        self._loss: TensorloftError | None = None

    def add_scalars(self, step: int, wall_time: float, values: list[tuple[str, float]]) -> None:
        with self._lock:
            if self._admit(len(values), _SCALAR_BYTES * len(values)):
                columns = self._logged.scalars
                for tag, value in values:
                    columns.setdefault(tag, []).extend((step, wall_time, value))
        self._ensure_sending()

    def add_media(self, point: pb.MediaPoint) -> None:
        with self._lock:
            if self._admit(1, point.ByteSize()):
                self._logged.media.append(point)
        self._ensure_sending()

    def add_hparams(self, values: Mapping[str, bool | float | str]) -> None:
        with self._lock:
            fresh = values.keys() - self._logged.hparams.keys()
            if self._admit(len(fresh), 0):
                self._logged.hparams.update(values)
        self._ensure_sending()

    def flush(self, give_up: bool = False, since: float | None = None) -> None:
        """Wait for all that was added so far, and raise if any point has been lost since last time.

        Args:
            give_up: If the server stores nothing for `patience_s`, drop what is left.
            since: When the wait began, by the monotonic clock, if before now.
        """
        with self._changed:
            self._awaited = target = self._accepted
            self._changed.notify_all()
            progress, since = self._settled, since or time.monotonic()
            while self._settled < target:
                if self._settled > progress:
                    progress, since = self._settled, time.monotonic()
                if (left_s := since + self._patience_s - time.monotonic()) > 0:
                    self._changed.wait(min(left_s, threading.TIMEOUT_MAX))
                elif give_up:
                    self._abandon()
                else:
                    raise Unavailable(
                        f"{target - self._settled:,} points of {self._label} are not stored after "
                        f"{self._patience_s:g} s, and are kept to be sent later: {self._cause()}"
                    )
            loss, self._loss = self._loss, None
            dropped, self._dropped = self._dropped, 0
        if loss:
            raise type(loss)(f"gave up on {dropped:,} points of {self._label}: {loss}")

    def close(self, since: float) -> None:
        """Flush for the last time: the connection is about to close."""
        self._closed = True
        self.flush(give_up=True, since=since)

    def _admit(self, points: int, size_bytes: int) -> bool:
        if self._closed:
            raise InvalidInput(
                f"the connection of {self._label} is closed; connect and open it again"
            )
        if self._held_bytes + self._logged.size_bytes + size_bytes > _MOST_HELD_BYTES:
            backlog = f"{_MOST_HELD_BYTES // MIB} MiB are already waiting for the server"
            self._lose(points, Unavailable(backlog))
            return False
        self._accepted += points
        self._logged.size_bytes += size_bytes
        return True

    def _ensure_sending(self) -> None:
        if self._sending:
            return None
        with self._lock:
            if self._sending or self._settled == self._accepted:
                return None
            self._sending = True
        if not _exiting() or threading.current_thread() is not threading.main_thread():
            try:
                return threading.Thread(
                    target=self._run, name="tensorloft-log", daemon=False
                ).start()
            except RuntimeError:
                pass
        self._run()  # So late in the exit that no thread would be waited for.

    def _run(self) -> None:
        stuck_since = None
        while batch := self._next_batch():
            try:
                self._stub.Log(batch.request, timeout=_CALL_TIMEOUT_S)
                self._settle(batch, None)
                stuck_since = None
            except (Unavailable, StorageFull) as error:
                with self._changed:
                    if self._outage is None:
                        log.warning(
                            "%s keeps its points and will try again: %s", self._label, error
                        )
                    self._outage = error
                    stuck_since = (stuck_since or time.monotonic()) if _exiting() else None
                    if stuck_since and time.monotonic() - stuck_since >= self._patience_s:
                        self._abandon()
                time.sleep(2 * _TICK_S)
            except TensorloftError as error:
                self._settle(batch, error)

    def _next_batch(self) -> _Batch | None:
        with self._changed:
            if self._settled == self._accepted:
                self._sending = False
                return None
            due = time.monotonic() + _LINGER_S
            while not self._is_urgent() and time.monotonic() < due:
                self._changed.wait(_TICK_S)
            # During an outage this packs the backlog, but not into a great many tiny batches.
            logged = None
            if not self._batches or self._logged.size_bytes >= _BATCH_BYTES:
                logged, self._logged = self._logged, _Logged()
            settled = self._settled
        cut = list(self._cut(logged)) if logged else []
        with self._lock:
            if self._settled == settled:  # Or else they were given up on meanwhile.
                self._batches += cut
                self._held_bytes += sum(batch.size_bytes for batch in cut)
            if self._batches:
                return self._batches[0]
        return self._next_batch()

    def _is_urgent(self) -> bool:
        waited_for = self._awaited > self._settled or _exiting()
        return waited_for or bool(self._batches) or self._logged.size_bytes >= _BATCH_BYTES

    def _cut(self, logged: _Logged) -> Iterator[_Batch]:
        batch = self._new_batch()
        for name, value in encode_hparams(logged.hparams).items():
            batch.request.hparams[name].CopyFrom(value)
            batch.points += 1
        parts: Iterable[pb.ScalarPoints | pb.MediaPoint] = (
            *_columns(logged.scalars),
            *logged.media,
        )
        for part in parts:
            if batch.size_bytes >= _BATCH_BYTES:
                yield batch
                batch = self._new_batch()
            if isinstance(part, pb.ScalarPoints):
                batch.request.scalars.append(part)
                batch.points += len(part.steps)
            else:
                batch.request.media.append(part)
                batch.points += 1
            batch.size_bytes += part.ByteSize()
        if batch.points:
            yield batch

    def _new_batch(self) -> _Batch:
        self._sequence += 1
        request = pb.LogRequest(
            trial_id=self._trial_id,
            writer_id=self._writer_id,
            sequence=self._sequence,
            begin_time=self._begin_time,
        )
        return _Batch(request)

    def _settle(self, batch: _Batch, refusal: TensorloftError | None) -> None:
        with self._changed:
            if self._batches and self._batches[0] is batch:
                self._batches.popleft()
                self._settled += batch.points
                self._held_bytes -= batch.size_bytes
                self._outage = None
                if refusal:
                    self._lose(batch.points, refusal)
                self._changed.notify_all()

    def _abandon(self) -> None:
        cause = self._cause()
        self._lose(self._accepted - self._settled, cause, always_say=True)
        self._logged, self._settled, self._held_bytes = _Logged(), self._accepted, 0
        self._batches.clear()
        self._changed.notify_all()

    def _cause(self) -> TensorloftError:
        return self._outage or Unavailable("the server does not answer; check that it is running")

    def _lose(self, points: int, cause: TensorloftError, always_say: bool = False) -> None:
        if always_say or self._loss is None:
            log.error("gave up on %d points of %s: %s", points, self._label, cause)
        self._loss = self._loss or cause
        self._dropped += points


def _columns(scalars: Mapping[str, list[Any]]) -> Iterator[pb.ScalarPoints]:
    for tag, column in scalars.items():
        for start in range(0, len(column), 3 * _COLUMN_POINTS):
            part = column[start : start + 3 * _COLUMN_POINTS]
            yield pb.ScalarPoints(
                tag=tag, steps=part[::3], wall_times=part[1::3], values=part[2::3]
            )


def _exiting() -> bool:
    return not threading.main_thread().is_alive()


def _after_fork() -> None:
    for sender in list(_senders):
        sender.begin()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
