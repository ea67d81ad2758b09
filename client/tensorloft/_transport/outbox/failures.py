"""Errors from the background, and which of the caller's later calls raise them."""

import logging
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from tensorloft._core.errors import TensorloftError
from tensorloft._transport.spool.destination import Destination
from tensorloft._values.versions import Version

log = logging.getLogger("tensorloft")

_ERRORS_NAMED: Final = 3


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
    """An error that is raised once, unless the caller has already seen it through `future`."""

    destination: Destination
    error: TensorloftError
    future: SaveFuture | None = None
    stops_saves: bool = True
    """Whether the next save raises the error. If False, only `flush` and `close` raise it."""
    is_orphan: bool = False
    """Whether it is about a rank's part whose launch died. Only `upload` fails for that, since
    nothing of a later launch is missing."""


@dataclass(eq=False, kw_only=True)
class Refusal(Failure):
    """Why an entry is blocked. `flush` and `close` raise it until a later try has succeeded."""

    cause: TensorloftError
    tried_at: float = 0.0
    """When the last refused try began."""
    rest_s: float = 0.0
    retry_at: float = 0.0
    is_final: bool = False
    """Whether this process has stopped retrying. The error is then raised once, like any failure.
    """


def explained(what: str, error: BaseException) -> TensorloftError:
    """Return an error of the same public class, with `what` in front of its message."""
    if not isinstance(error, TensorloftError):
        return TensorloftError(f"{what}: {error!r}")
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == "tensorloft")
    kind: type[TensorloftError] = next(kinds)
    return kind(f"{what}: {error}")


class Failures:
    """The errors that have not been raised yet.

    Any thread may call these methods. They take no locks, so signal handlers may call them too.
    """

    def __init__(self) -> None:
        self._unraised: deque[Failure] = deque()

    def add(self, failure: Failure) -> None:
        if not any(str(each.error) == str(failure.error) for each in self._unraised.copy()):
            log.error("%s", failure.error)
        self._unraised.append(failure)

    def withdraw(self, failure: Failure) -> None:
        with suppress(ValueError):
            self._unraised.remove(failure)

    def take(
        self, of: Destination | None, *, at_save: bool = False, orphans: bool = False
    ) -> TensorloftError | None:
        """Return the pending errors of the trial `of`, or of every trial, combined into one."""
        errors: dict[object, TensorloftError] = {}
        for failure in self._unraised.copy():
            to, refusal = failure.destination, failure if isinstance(failure, Refusal) else None
            is_anyones = not (to.trial or refusal)
            if not (of is None or is_anyones or to.is_same_trial(of)):
                continue
            if (at_save and not failure.stops_saves) or (failure.is_orphan and not orphans):
                continue
            failure.stops_saves = False
            if not refusal or refusal.is_final:
                self.withdraw(failure)
            is_seen = failure.future and failure.future.is_collected
            if not is_seen or (refusal and not at_save):
                errors[str(failure.error) if refusal else failure] = failure.error
        found = list(errors.values())
        if len(found) <= 1:
            return found[0].with_traceback(None) if found else None
        more = len(found) - _ERRORS_NAMED
        text = "; also, ".join(map(str, found[:_ERRORS_NAMED]))
        return type(found[0])(f"{text}; and {more:,} more, in the log" if more > 0 else text)
