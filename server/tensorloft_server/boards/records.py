"""A board's record, its states, and the moves between them."""

import enum
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Final

SHARED_POOL: Final = "shared"


class State(enum.IntEnum):
    """Where a board is in its life, numbered as `determined.task.v1.State`."""

    QUEUED = 8
    PULLING = 3
    STARTING = 4
    RUNNING = 5
    TERMINATING = 7
    TERMINATED = 6


_ENDS: Final = {State.TERMINATING, State.TERMINATED}
NEXT_STATES: Final[Mapping[State, Set[State]]] = {
    State.QUEUED: {State.STARTING, State.TERMINATED},
    State.PULLING: {State.STARTING, State.RUNNING, *_ENDS},
    # A board whose worker went with its server queues again, under the same address.
    State.STARTING: {State.QUEUED, State.PULLING, State.RUNNING, *_ENDS},
    State.RUNNING: {State.QUEUED, State.PULLING, State.STARTING, *_ENDS},
    State.TERMINATING: {State.TERMINATED},
    State.TERMINATED: {State.QUEUED},  # Only one that is asleep.
}
LIVE_STATES: Final = (State.QUEUED, State.PULLING, State.STARTING, State.RUNNING)


@dataclass(frozen=True)
class Board:
    """A board's record, as the catalog has it."""

    id: str
    job_id: str
    workspace_id: int
    user_id: int
    username: str
    display_name: str
    description: str
    experiment_ids: tuple[int, ...]
    trial_ids: tuple[int, ...]
    pool: str
    arguments: tuple[str, ...]
    priority: int
    idle_timeout_us: int
    """0 is never."""
    state: State
    exit_status: str
    """Known from TERMINATING on."""
    started_us: int
    ended_us: int | None = None
    idle_at_us: int | None = None
    worker_id: str = ""
    """Empty until the board has a place."""
    worker_place: str = ""
    worker_address: str = ""
    worker_fingerprint: bytes | None = None
    """The SHA-256 of the worker's certificate, if it speaks TLS."""
    replica_id: str | None = None
    lease_until_us: int = 0
    asleep: bool = False
    """It ended only from idleness, and a visit may wake it."""
    matrix_version_id: int | None = None
    """For a board that was opened on one matrix, its version, which may be gone."""
    matrix_leaf: int | None = None

    @property
    def service_address(self) -> str:
        return f"/proxy/{self.id}/"

    @property
    def idle_timeout_s(self) -> float:
        return self.idle_timeout_us / 1e6

    @property
    def idle_status(self) -> str:
        return f"idle: no request for {self.idle_timeout_s:g} s"

    @property
    def live(self) -> bool:
        """Whether it answers or is on its way to."""
        return self.state in LIVE_STATES


@dataclass(frozen=True)
class Visit:
    """A board, and what a visitor may do with it."""

    board: Board
    weights: bool
    """Whether they may see what its projector shows."""
    waker: str
    """Who they are, for the log, should they wake it."""


@dataclass(frozen=True)
class LogLine:
    """One line of a board's log."""

    id: int
    time_us: int
    level: str
    """INFO, WARNING or ERROR."""
    source: str
    """`server` or `worker`."""
    text: str
