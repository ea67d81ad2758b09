"""Driving each board that has a worker of its own to the state that its record asks for.

Every pass starts from the database and from what the pool observes, so a pass can be cut off
anywhere. One replica at a time holds a board's lease; any replica takes one that has run out.
"""

import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import TensorloftError, Unavailable
from tensorloft_server.boards.pools.base import Phase, Pool, WorkerSpec, WorkerStatus
from tensorloft_server.boards.records import Board, State
from tensorloft_server.boards.repository import BoardRepository, BoardTransaction
from tensorloft_server.boards.tables import board_log, boards
from tensorloft_server.boards.worker_auth import WorkerAuth
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.storage.schema import now_us

log = logging.getLogger(__name__)

_INTERVAL_S: Final = 1.0
_SWEEP_S: Final = 30.0
"""How often a replica that holds no board asks its pool for orphans."""
_LOG_LINES: Final = 10_000
"""A worker's output is dropped once its board's log is this long."""
_PLACED: Final = (State.PULLING, State.STARTING, State.RUNNING, State.TERMINATING)
_STATE_OF_PHASE: Final = {
    Phase.PULLING: State.PULLING,
    Phase.STARTING: State.STARTING,
    Phase.READY: State.RUNNING,
}
_LOG_TEXT: Final = {
    State.PULLING: "pulling the image",
    State.STARTING: "waiting for the worker",
    State.RUNNING: "ready",
}


@dataclass
class _Waiting:
    """A board that waits on its pool, and the last reason that was logged for it."""

    since: float = field(default_factory=time.monotonic)
    detail: str = ""


class Reconciler:
    """Starts and stops one pool's workers until they match the boards' records."""

    def __init__(
        self, runtime: Runtime, repository: BoardRepository, auth: WorkerAuth, pool: Pool
    ) -> None:
        self.pool = pool
        self._repository = repository
        self._auth = auth
        self._replica_id = runtime.replica_id
        self._lease_us = round(runtime.settings.board_lease_s * 1e6)
        self._start_timeout_s = runtime.settings.board_start_timeout_s
        interval_s = min(_INTERVAL_S, runtime.settings.board_lease_s / 5)
        self._loop = Periodic(f"the {pool.name} pool", interval_s, self._reconcile)
        self._waits: defaultdict[str, _Waiting] = defaultdict(_Waiting)
        self._next_sweep = 0.0

    def start(self) -> None:
        self._loop.start()
        self._loop.wake()

    def wake(self) -> None:
        self._loop.wake()

    def stop(self) -> None:
        self._loop.stop()
        self.pool.close()

    def _reconcile(self) -> None:
        present = self._unfinished_boards()
        ours = self._leased_here(present)
        self._renew_leases(ours)
        if not (self._claim_unleased(present) or ours or time.monotonic() > self._next_sweep):
            return
        self._next_sweep = time.monotonic() + (0 if ours else _SWEEP_S)
        try:
            workers = self.pool.observe()
        except TensorloftError as error:
            self._reconcile_unobserved(error)
            raise
        # A record names its worker before that is started. With the pool read first, a worker that
        # no record names is therefore an orphan, and not another replica's newest.
        present = self._unfinished_boards()
        for orphan in workers.keys() - {board.worker_id for board in present}:
            self.pool.stop(orphan)
        ours = self._leased_here(present)
        for board_id in self._waits.keys() - {board.id for board in ours}:
            del self._waits[board_id]
        for board in ours:
            self._reconcile_board(board, workers)

    def _reconcile_unobserved(self, error: TensorloftError) -> None:
        """A board with no worker can end without its pool, and does unless that is just away."""
        for board in self._leased_here(self._unfinished_boards()):
            if board.state is State.TERMINATING and not board.worker_id:
                self._remove(board)
            elif not (board.worker_id or isinstance(error, Unavailable)):
                self._fail(board, str(error))
            elif board.state is not State.RUNNING:
                self._keep_waiting(board, str(error))

    def _unfinished_boards(self) -> list[Board]:
        unfinished = boards.c.state.in_([State.QUEUED, *_PLACED])
        return self._repository.where(boards.c.pool == self.pool.name, unfinished)

    def _leased_here(self, present: Sequence[Board]) -> list[Board]:
        return [board for board in present if board.replica_id == self._replica_id]

    def _renew_leases(self, held: Sequence[Board]) -> None:
        if any(board.lease_until_us - now_us() < self._lease_us * 2 / 3 for board in held):
            ours = boards.c.id.in_([board.id for board in held])
            renewal = boards.update().where(ours, boards.c.replica_id == self._replica_id)
            with self._repository.change() as change:
                change.connection.execute(renewal, {"lease_until_us": now_us() + self._lease_us})

    def _claim_unleased(self, present: Sequence[Board]) -> bool:
        """Take what no replica holds, as far as there is room. Return whether any was taken."""
        free = [
            board
            for board in present
            if board.replica_id != self._replica_id and board.lease_until_us < now_us()
        ]
        if not free:
            return False
        free.sort(key=lambda board: (board.state is State.QUEUED, board.priority, board.started_us))
        with self._repository.read() as connection:
            full = self._is_full(connection)
        taken = False
        for seen in free:
            if full and seen.state is State.QUEUED:
                break
            with self._repository.change() as change:
                board = change.current(seen)
                if board and board.lease_until_us < now_us():
                    taken |= self._take_lease(change, board)
                full = self._is_full(change.connection)
        return taken

    def _is_full(self, connection: sa.Connection) -> bool:
        placed = sa.select(sa.func.count()).where(
            boards.c.pool == self.pool.name, boards.c.state.in_(_PLACED)
        )
        if self.pool.local:
            placed = placed.where(boards.c.replica_id == self._replica_id)
        return (connection.scalar(placed) or 0) >= self.pool.capacity

    def _take_lease(self, change: BoardTransaction, board: Board) -> bool:
        until_us = now_us() + self._lease_us
        lease: dict[str, Any] = {"replica_id": self._replica_id, "lease_until_us": until_us}
        if board.state is State.TERMINATING or (board.worker_id and not self.pool.local):
            change.update(board, **lease)
            return True
        if board.state is not State.QUEUED:
            lost = {"worker_id": "", "worker_place": "", "worker_address": "", "replica_id": None}
            text = (
                "the board's worker stopped with the server that ran it; waiting for a new worker"
            )
            board = change.advance(board, State.QUEUED, text, "WARNING", **lost)
        if self._is_full(change.connection):
            return False
        change.advance(board, State.STARTING, "got a slot in the pool", **lease)
        return True

    def _reconcile_board(self, board: Board, workers: Mapping[str, WorkerStatus]) -> None:
        status = workers.get(board.worker_id)
        if status:
            self._store_output(board)
        if board.state is State.TERMINATING:
            self._remove(board)
        elif status is None and board.state is State.STARTING and not board.worker_place:
            self._start_worker(board)
        elif status is None:
            self._fail(board, f"the board's worker, {board.worker_place}, has disappeared")
        elif status.phase is Phase.FAILED:
            self._fail(board, status.detail)
        else:
            self._record_status(board, status)

    def _start_worker(self, seen: Board) -> None:
        # A new id each time: a start that seemed to fail may yet leave a worker, now an orphan.
        worker_id = str(uuid.uuid4())
        config, fingerprint = self._auth.new_worker(worker_id, seen.arguments)
        with self._repository.change() as change:
            if not (board := change.current(seen)):
                return
            board = change.update(board, worker_id=worker_id, worker_fingerprint=fingerprint)
        try:
            self.pool.start(WorkerSpec(worker_id, board.id, config))
        except Unavailable as error:
            self._keep_waiting(board, str(error))
        except TensorloftError as error:
            self._fail(board, str(error))

    def _record_status(self, seen: Board, status: WorkerStatus) -> None:
        state = _STATE_OF_PHASE[status.phase]
        found = {"worker_place": status.place, "worker_address": status.address}
        board: Board | None = seen
        if state is not seen.state or any(getattr(seen, key) != found[key] for key in found):
            with self._repository.change() as change:
                if board := change.current(seen):
                    if status.place != board.worker_place:
                        change.add_log_line(board, f"the worker is {status.place}")
                    board = change.update(board, **found)
                    if state is not board.state:
                        board = change.advance(board, state, _LOG_TEXT[state])
        if state is State.RUNNING:
            self._waits.pop(seen.id, None)
        elif board:
            self._keep_waiting(board, status.detail)

    def _keep_waiting(self, board: Board, detail: str) -> None:
        wait = self._waits[board.id]
        if board.live and time.monotonic() - wait.since > self._start_timeout_s:
            cause = f"the worker did not answer within {self._start_timeout_s:g} s"
            self._fail(board, f"{cause}: {detail}" if detail else cause)
        elif detail and detail != wait.detail:
            with self._repository.change() as change:
                change.add_log_line(board, detail, "WARNING")
            wait.detail = detail

    def _fail(self, seen: Board, cause: str) -> None:
        log.warning("board %s crashed: %s", seen.id, cause)
        with self._repository.change() as change:
            if not (board := change.current(seen)):
                return
            board = change.end(board, f"crashed: {cause}", "ERROR")
        self._remove(board)

    def _remove(self, seen: Board) -> None:
        if seen.worker_id:
            self.pool.stop(seen.worker_id)
        with self._repository.change() as change:
            if board := change.current(seen):
                change.advance(board, State.TERMINATED, "the worker has been removed")
        self.wake()  # Its slot in the pool is free.

    def _store_output(self, board: Board) -> None:
        if lines := self.pool.output(board.worker_id):
            stored = sa.select(sa.func.count()).where(board_log.c.board_id == board.id)
            with self._repository.change() as change:
                room = max(_LOG_LINES - (change.connection.scalar(stored) or 0), 0)
                for line in lines[:room]:
                    level = line.partition(":")[0]
                    known = level if level in ("WARNING", "ERROR") else "INFO"
                    change.add_log_line(board, line.removeprefix(f"{known}: "), known, "worker")
                if 0 < room <= len(lines):
                    change.add_log_line(
                        board, "the log is full; further output of the worker is discarded"
                    )
