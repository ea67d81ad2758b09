"""What an outbox holds: entries, their states, and what each error does to them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, Final

from tensorloft._core import errors
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox.failures import Refusal, explained
from tensorloft._transport.spool.journal import Journal
from tensorloft._transport.upload import RanksMissing

CALL_TIMEOUT_S: Final = 30.0


class State(Enum):
    IN_MEMORY = auto()
    SPOOLED = auto()
    BLOCKED = auto()
    """The server has refused it, or an entry that must go before it."""
    SENT = auto()
    FAILED = auto()
    """This process has given it up. If the spool still has it, another process can send it."""


class Transition(Enum):
    WAIT = auto()
    """The server is unreachable. The entry keeps its state, and is tried again shortly."""
    BLOCK = auto()
    """It keeps its place, and is tried again after a rest or when a caller asks."""
    FAIL = auto()
    """Later entries go on without it. It stays in the spool, as it may yet succeed."""
    DROP = auto()
    """It fails, and sending it again would change nothing."""


_TRANSITIONS: Final[Mapping[type, Transition]] = {
    errors.Unavailable: Transition.WAIT,
    errors.QuotaExceeded: Transition.BLOCK,
    errors.StorageFull: Transition.BLOCK,
    errors.Unauthenticated: Transition.BLOCK,
    errors.PermissionDenied: Transition.BLOCK,
    errors.NotFound: Transition.BLOCK,
    errors.InvalidInput: Transition.DROP,
    errors.AlreadyExists: Transition.DROP,
    errors.CorruptData: Transition.DROP,
    RanksMissing: Transition.FAIL,
    Exception: Transition.FAIL,
}


class Entry(ABC):
    """Something to send. A worker calls `send`, and only the dispatcher changes the attributes."""

    may_fail: ClassVar[bool] = False
    """If not, later entries depend on it, so it is blocked where another would fail."""
    asks_for_retry: ClassVar[bool] = False
    """Before an earlier entry's refusal blocks it, that entry is tried once more."""
    comes_last: ClassVar[bool] = False
    """It waits for every other entry of its journal that is not blocked."""
    is_incidental: ClassVar[bool] = False
    """It only tells of the run, so nobody is told if it is left unsent."""

    def __init__(self, journal: Journal, connection: Connection, path: Path | None = None) -> None:
        self.journal = journal
        self.destination = journal.description.destination
        self.connection = connection
        self.path = path
        """Its file in the spool, if it has one."""
        self.state = self.unblocked_state
        self.refusal: Refusal | None = None
        """That of its own last try."""
        self.blocked_by: Refusal | None = None
        """While it is blocked, that refusal or an earlier entry's."""
        self.added_at = time.monotonic()
        self.tried_at = 0.0
        self.due_at: float | None = None
        """Since when, or from when, it may be tried. None while an entry is ahead of it."""

    @property
    @abstractmethod
    def line(self) -> Hashable:
        """The entries of one line are sent in their order, one at a time."""

    @property
    @abstractmethod
    def waits_for(self) -> Sequence[Hashable]:
        """The lines whose earlier entries the server must have first."""

    @abstractmethod
    def send(self) -> Any:
        """Make the calls. After an error, or in another process, that stores nothing twice."""

    @property
    def action(self) -> str:
        return f"logging to {self.destination.label}"

    @property
    def unblocked_state(self) -> State:
        return State.SPOOLED if self.path else State.IN_MEMORY

    @property
    def is_over(self) -> bool:
        return self.state in (State.SENT, State.FAILED)

    def transition_for(self, error: Exception) -> Transition:
        found = next(_TRANSITIONS[kind] for kind in type(error).__mro__ if kind in _TRANSITIONS)
        return found if self.may_fail or found is Transition.WAIT else Transition.BLOCK

    def is_due(self, now: float) -> bool:
        rests_until = self.refusal.retry_at if self.refusal else 0
        return self.due_at is not None and max(self.due_at, rests_until) <= now

    def is_settled(self, since: float) -> bool:
        """Say whether it is over, or is blocked by a try that began at `since` or later."""
        return self.is_over or bool(self.blocked_by and self.blocked_by.tried_at >= since)

    def kept(self, cause: errors.TensorloftError) -> errors.TensorloftError:
        """Return the error that says that it is refused, and not lost."""
        return explained(
            f"{self.action} failed for now, and the data is kept in the spool "
            f"{self.journal.spool.path}, for this process or `tensorloft upload` to send later",
            cause,
        )
