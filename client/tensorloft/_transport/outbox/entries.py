"""The entries that an outbox holds, their states, and how each kind of error affects them."""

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
    """Where an entry is on its way to the server."""

    IN_MEMORY = auto()
    SPOOLED = auto()
    BLOCKED = auto()
    """The server has refused this entry, or an entry that must be sent before it."""
    SENT = auto()
    FAILED = auto()
    """This process has given up on the entry. If it is in the spool, another process can send it.
    """


class Transition(Enum):
    """What happens to an entry after sending it has raised an error."""

    WAIT = auto()
    """The server is unreachable. The entry keeps its state, and is tried again shortly."""
    BLOCK = auto()
    """The entry keeps its place, and is tried again after a delay or when a caller asks."""
    FAIL = auto()
    """Later entries continue without this entry. It stays in the spool, as it may yet succeed."""
    DROP = auto()
    """The entry fails and is discarded, because sending it again would change nothing."""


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
    """If False, later entries depend on this entry, so an error blocks it instead of failing it."""
    asks_for_retry: ClassVar[bool] = False
    """If True, an earlier refused entry is tried once more before its refusal blocks this entry."""
    comes_last: ClassVar[bool] = False
    """If True, the entry waits for every other entry of its journal that is not blocked."""
    is_incidental: ClassVar[bool] = False
    """If True, the entry only describes the run, so leaving it unsent is not reported."""

    def __init__(self, journal: Journal, connection: Connection, path: Path | None = None) -> None:
        self.journal = journal
        self.destination = journal.description.destination
        self.connection = connection
        self.path = path
        """Its file in the spool, if it has one."""
        self.state = self.unblocked_state
        self.refusal: Refusal | None = None
        """The server's refusal of this entry's last try, if it was refused."""
        self.blocked_by: Refusal | None = None
        """The refusal that blocks this entry: its own, or an earlier entry's."""
        self.added_at = time.monotonic()
        self.tried_at = 0.0
        self.due_at: float | None = None
        """The time from which the entry may be tried. None while another entry is ahead of it."""

    @property
    @abstractmethod
    def line(self) -> Hashable:
        """The key of this entry's line. Entries in one line are sent in order, one at a time."""

    @property
    @abstractmethod
    def waits_for(self) -> Sequence[Hashable]:
        """The lines whose earlier entries must reach the server before this entry is sent."""

    @abstractmethod
    def send(self) -> Any:
        """Send the entry. Repeating this, even from another process, stores nothing twice."""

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
        """Say whether the entry is finished, or blocked by a try that began at `since` or later."""
        return self.is_over or bool(self.blocked_by and self.blocked_by.tried_at >= since)

    def kept(self, cause: errors.TensorloftError) -> errors.TensorloftError:
        """Return an error which says that the entry was refused, but is kept in the spool."""
        return explained(
            f"{self.action} failed for now, and the data is kept in the spool "
            f"{self.journal.spool.path}, for this process or `tensorloft upload` to send later",
            cause,
        )
