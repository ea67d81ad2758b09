"""What the reconciler asks of a pool in which each board has a worker of its own."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tensorloft_server.boards.worker.contract import CONFIG_VARIABLE, MODULE, WorkerConfig


@dataclass(frozen=True)
class WorkerSpec:
    """What a pool needs to start one worker."""

    id: str
    """A UUID, never used for another worker."""
    board_id: str
    config: WorkerConfig

    def command(self, python: str = "python") -> list[str]:
        # -P keeps the working folder, which may hold anyone's files, off the import path.
        return [python, "-P", "-m", MODULE]

    def environment(self, host: str, port: int) -> dict[str, str]:
        """Return all the variables that a worker needs to listen there. They hold its secret."""
        return {CONFIG_VARIABLE: replace(self.config, host=host, port=port).to_json()}


class Phase(enum.Enum):
    """How far a worker has got, as its pool sees it."""

    PULLING = enum.auto()
    STARTING = enum.auto()
    READY = enum.auto()
    FAILED = enum.auto()
    """It will never answer. A worker has no good reason to exit, so this covers every exit."""


@dataclass(frozen=True)
class WorkerStatus:
    """What a pool reports about one worker."""

    phase: Phase
    place: str = ""
    """Where it runs, in words, such as "process 41 on host-a"."""
    address: str = ""
    """When READY, the `host:port` at which replicas reach it."""
    detail: str = ""
    """Why it waits or has failed, in words for the board's owner."""


class Pool(Protocol):
    """Starts, observes and stops workers.

    Driven by one thread. `Unavailable` from any method means "ask again in a moment".
    """

    @property
    def name(self) -> str: ...

    @property
    def capacity(self) -> int:
        """How many workers it holds: on each replica if `local`, and otherwise in all."""

    @property
    def local(self) -> bool:
        """Whether workers end with the replica that started them, and only it can see them."""

    def start(self, spec: WorkerSpec) -> None:
        """Ask for a worker without waiting for it. Any error but `Unavailable` ends the board."""

    def observe(self) -> Mapping[str, WorkerStatus]:
        """Return every worker by id, from when `start` returns until `stop` has removed it.

        Those that no live record names are then stopped, so leave out other stores' workers.
        """

    def output(self, worker_id: str) -> Sequence[str]:
        """Return the lines that a worker has written since the last call."""

    def stop(self, worker_id: str) -> None:
        """Remove a worker, if it is there. It may be observed for a while yet."""

    def close(self) -> None:
        """Let go of what this replica holds. Local workers end."""
