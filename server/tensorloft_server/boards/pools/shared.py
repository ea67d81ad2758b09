"""The one worker of which every shared board is a tenant.

A shared board is only a record. Each replica serves it with its own worker, so there is nothing to
hand over when a worker or a replica dies.
"""

import logging
import time
import uuid
from dataclasses import dataclass
from typing import Final

from tensorloft_server.boards.pools.base import Phase, WorkerSpec
from tensorloft_server.boards.pools.process import ProcessPool
from tensorloft_server.boards.records import SHARED_POOL, Board, State
from tensorloft_server.boards.repository import BoardRepository, BoardTransaction
from tensorloft_server.boards.tables import boards
from tensorloft_server.boards.worker_auth import WorkerAuth
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic

log = logging.getLogger(__name__)

_INTERVAL_S: Final = 1.0
_FAILED_STARTS: Final = 3
"""After this many in a row, the boards that wait for the worker are told why it does not come."""
_LONGEST_PAUSE_S: Final = 30


@dataclass(frozen=True)
class ReadyWorker:
    """The shared worker, once it answers."""

    id: str
    address: str
    fingerprint: bytes | None


class SharedPool:
    """Keeps this replica's shared worker alive, and admits boards to it."""

    def __init__(self, runtime: Runtime, repository: BoardRepository, auth: WorkerAuth) -> None:
        self._repository = repository
        self._auth = auth
        self._loop = Periodic("the shared pool", _INTERVAL_S, self._reconcile)
        self._processes = ProcessPool(1, self._loop.wake)
        self._wanted = not runtime.settings.lazy_shared_worker
        self._ready: ReadyWorker | None = None
        self._fingerprint: bytes | None = None
        self._failed_starts = 0
        self._next_start = 0.0

    def start(self) -> None:
        self._loop.start()
        self._loop.wake()

    def wake(self) -> None:
        self._loop.wake()

    def stop(self) -> None:
        self._loop.stop()
        self._processes.close()

    def worker(self) -> ReadyWorker | None:
        """Return the worker if it answers, and otherwise see that one is on its way."""
        if not self._wanted:
            self._wanted = True
            self._loop.wake()
        return self._ready

    def admit(self, change: BoardTransaction, board: Board) -> Board:
        """Take in a new board, which answers at once if the worker is warm."""
        tenancy = {"worker_id": SHARED_POOL, "worker_place": "the shared worker"}
        board = change.advance(board, State.STARTING, "joining the shared worker", **tenancy)
        return change.advance(board, State.RUNNING, "ready") if self.worker() else board

    def _reconcile(self) -> None:
        failure = self._keep_worker_alive()
        waiting = self._repository.where(
            boards.c.pool == SHARED_POOL, boards.c.state == State.STARTING
        )
        if waiting and (self.worker() or failure):
            with self._repository.change() as change:
                for board in filter(None, map(change.current, waiting)):
                    if failure:
                        change.end(board, f"crashed: {failure}", "ERROR")
                    else:
                        change.advance(board, State.RUNNING, "ready")

    def _keep_worker_alive(self) -> str | None:
        """Keep one worker alive. Return the cause, if it has failed to start again and again."""
        failure = None
        for worker_id, status in self._processes.observe().items():
            for line in self._processes.output(worker_id):
                log.info("shared worker: %s", line)
            if status.phase is Phase.READY:
                self._ready = ReadyWorker(worker_id, status.address, self._fingerprint)
                self._failed_starts = 0
            elif status.phase is Phase.FAILED:
                log.warning("replacing the shared worker: %s", status.detail)
                self._processes.stop(worker_id)
                self._failed_starts += self._ready is None
                self._ready = None
                if self._failed_starts >= _FAILED_STARTS:
                    self._next_start = time.monotonic() + min(self._failed_starts, _LONGEST_PAUSE_S)
                    failure = status.detail
        if self._wanted and not self._processes.observe() and time.monotonic() >= self._next_start:
            worker_id = str(uuid.uuid4())
            config, self._fingerprint = self._auth.new_worker(worker_id)
            self._processes.start(WorkerSpec(worker_id, "", config))
        return failure
