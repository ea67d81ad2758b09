"""What an outbox's threads and its callers share: outages, failures, refusals and waiting."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from tensorloft._core.errors import TensorloftError, Unavailable
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.upload import NO_ROOM
from tensorloft._values.versions import Version

log = logging.getLogger("tensorloft")

_POLL_S: Final = 0.1
_ERRORS_NAMED: Final = 3
_FIRST_REST_S: Final = 1.0
_LONGEST_REST_S: Final = 15.0


class SaveFuture(Future[Version]):
    """A background save's future, which knows whether its caller has seen the failure."""

    is_collected = False

    def result(self, timeout: float | None = None) -> Version:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_collected = True
        return error


@dataclass(eq=False)
class Failure:
    """Something that went wrong behind the caller, and is still to be raised."""

    destination: Destination
    error: TensorloftError
    future: SaveFuture | None = None
    stops_saves: bool = True
    """False where the job is better off going on, so that only `flush` and `close` raise it."""


@dataclass(eq=False, kw_only=True)
class Refusal(Failure):
    """Why the server does not take points or a save for now, such as a quota. They are kept.

    It is raised each time while it stands, and not at all once a later try has succeeded.
    """

    cause: TensorloftError
    tried_at: float
    """When the last try began."""
    rest_s: float = _FIRST_REST_S
    rests_until: float = 0.0
    asked_at: float = 0.0
    is_final: bool = False
    """This process tries no more, so it is raised once, as any failure is."""

    @property
    def is_resting(self) -> bool:
        return self.asked_at <= self.tried_at and time.monotonic() < self.rests_until

    def confirm(self, since: float) -> bool:
        """Say whether a try has been refused since then, and if not, ask for one."""
        self.asked_at = max(self.asked_at, since)
        return since <= self.tried_at


def explained(what: str, error: BaseException) -> TensorloftError:
    """Return an error of the same public class that says what it happened to."""
    if not isinstance(error, TensorloftError):
        return TensorloftError(f"{what}: {error!r}")
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == "tensorloft")
    kind: type[TensorloftError] = next(kinds)
    return kind(f"{what}: {error}")


class Status:
    """A signal handler may call in while its thread is anywhere in here.

    So there is one lock, which is reentrant and is let go in full by any wait, and a caller's
    thread changes shared state only by single steps such as an append.
    """

    def __init__(self, spool: Path) -> None:
        self.is_stopped = False
        self.is_connected = False
        """The server has shown, since the last outage, that it has the right store."""
        self.request_count = 0
        """Goes up whenever a caller begins to wait, so that nothing lingers meanwhile."""
        self._spool = spool
        self._changed = threading.Condition(threading.RLock())
        self._outages: dict[str, TensorloftError] = {}
        self._outage_count = 0
        self._has_given_up = False
        self._failures: deque[Failure] = deque()

    @property
    def outage(self) -> TensorloftError | None:
        return next(iter(list(self._outages.values())), None)

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def hurry(self) -> None:
        self.request_count += 1
        self.notify()

    def sleep(self, seconds: float, until: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_stopped or until(), seconds)

    def note_outage(self, source: str, error: TensorloftError) -> None:
        if not self._outages:
            log.warning(
                "the server is away, so points and checkpoints are kept in %s and it will try "
                "again: %s",
                self._spool,
                error,
            )
        self._outages[source] = error
        self._outage_count += 1
        self.is_connected = False
        self.notify()

    def note_success(self, source: str) -> None:
        if self._outages.pop(source, None) and not self._outages:
            self._has_given_up = False
            log.warning("the server is back, and what was kept is being sent")

    def wait(self, is_done: Callable[[], object], wait_s: float, *, is_last: bool = False) -> bool:
        """Wait for as long as the server works, and return False once it is away for `wait_s`.

        It is tried at least once more. With `is_last`, an outage is waited out only once, so that
        closing a trial, its connection and the program does not take three times as long.
        """
        if is_done():
            return True
        self.hurry()
        outage_count, working_at = self._outage_count, time.monotonic()
        with self._changed:
            while not is_done():
                if self.is_stopped:
                    return False
                if not self._outages:
                    working_at = time.monotonic()
                elif is_last and self._has_given_up:
                    return False
                elif self._outage_count > outage_count and time.monotonic() - working_at >= wait_s:
                    self._has_given_up |= is_last
                    return False
                self._changed.wait(_POLL_S)
        return True

    def still_away(self, wait_s: float) -> Unavailable:
        return Unavailable(
            f"the server has been away for {wait_s:g} s, and what it lacks is kept to be sent "
            f"later: {self.outage or 'this connection is closed'}"
        )

    def fail(self, failure: Failure) -> None:
        if not any(str(each.error) == str(failure.error) for each in list(self._failures)):
            log.error("%s", failure.error)
        self._failures.append(failure)

    def kept(self, what: str, cause: TensorloftError) -> TensorloftError:
        """Return the error that tells of something that is refused, and not lost."""
        return explained(
            f"{what} failed for now, and the data is kept in the spool {self._spool}, for this "
            "process or `tensorloft upload` to send later",
            cause,
        )

    def refuse(
        self,
        earlier: Refusal | None,
        to: Destination,
        what: str,
        cause: TensorloftError,
        tried_at: float,
    ) -> Refusal:
        """Note a refused try, after which it rests for longer. Only the first is logged."""
        error = self.kept(what, cause)
        if refusal := earlier:
            refusal.error, refusal.cause = error, cause
            refusal.rest_s = min(2 * refusal.rest_s, _LONGEST_REST_S)
        else:
            stops_saves = not isinstance(cause, NO_ROOM)
            refusal = Refusal(to, error, stops_saves=stops_saves, cause=cause, tried_at=tried_at)
            self.fail(refusal)
        refusal.rests_until, refusal.tried_at = time.monotonic() + refusal.rest_s, tried_at
        return refusal

    def withdraw(self, refusal: Refusal) -> None:
        with suppress(ValueError):
            self._failures.remove(refusal)

    def take_failures(self, chosen: Callable[[Failure], bool]) -> TensorloftError | None:
        """Return as one the chosen refusals and, once, the failures that nobody has seen."""
        errors = []
        for failure in list(self._failures):
            if chosen(failure):
                if isinstance(failure, Refusal) and not failure.is_final:
                    failure.stops_saves = False
                else:
                    self._failures.remove(failure)
                if not (failure.future and failure.future.is_collected):
                    errors.append(failure.error)
        if len(errors) <= 1:
            return errors[0] if errors else None
        more = len(errors) - _ERRORS_NAMED
        text = "; also, ".join(map(str, errors[:_ERRORS_NAMED]))
        return type(errors[0])(f"{text}; and {more:,} more, in the log" if more > 0 else text)

    @contextmanager
    def reporting_faults(self, destination: Destination) -> Iterator[None]:
        """Keep a thread alive through a fault of our own, which the caller then hears of."""
        try:
            yield
        except Exception as error:
            if not self.is_stopped:
                log.exception("sending for %s failed", destination.label)
                self.fail(Failure(destination, explained("sending failed", error)))
                self.note_outage("fault", explained("sending failed", error))
                time.sleep(1)
        else:
            self.note_success("fault")
