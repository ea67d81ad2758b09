"""The live side of boards on this replica: its pools, idleness, and the route to each worker."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from tensorloft._core.errors import StorageFull, TensorloftError
from tensorloft_server.boards.pools.registry import dedicated_pools
from tensorloft_server.boards.pools.shared import SharedPool
from tensorloft_server.boards.reconciler import Reconciler
from tensorloft_server.boards.records import SHARED_POOL, Board, State
from tensorloft_server.boards.repository import BoardRepository, idle_deadline_us
from tensorloft_server.boards.tables import boards
from tensorloft_server.boards.worker_auth import WorkerAuth
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.storage.schema import now_us

log = logging.getLogger(__name__)

_IDLE_INTERVAL_S: Final = 1.0
_REPLICA_FILE: Final = "replica-id"


@dataclass(frozen=True)
class Route:
    """How to send one request to a board's worker."""

    address: str
    fingerprint: bytes | None
    """With TLS, the SHA-256 of the only certificate to accept."""
    headers: Mapping[str, str] = field(repr=False)


class Supervisor:
    """Runs this replica's pools, ends idle boards, and routes requests to workers."""

    def __init__(self, runtime: Runtime, repository: BoardRepository, auth: WorkerAuth) -> None:
        self._runtime = runtime
        self._repository = repository
        self._auth = auth
        self.shared = SharedPool(runtime, repository, auth)
        self._reconcilers = {
            pool.name: Reconciler(runtime, repository, auth, pool)
            for pool in dedicated_pools(runtime, self.wake)
        }
        self.pools = (SHARED_POOL, *self._reconcilers)
        self._idleness = Periodic("ending idle boards", _IDLE_INTERVAL_S, self._end_idle_boards)
        self._parts: list[SharedPool | Periodic | Reconciler] = [self.shared, self._idleness]
        self._parts += self._reconcilers.values()

    def start(self) -> None:
        # The data folder has one server at a time, so the last one to use it is certainly gone,
        # and its boards need not wait for their leases to run out.
        marker = self._runtime.settings.data / _REPLICA_FILE
        with suppress(OSError, ValueError):
            self._release_leases(marker.read_text(encoding="ascii").strip("\0"))
        with suppress(OSError):
            marker.write_text(self._runtime.replica_id, encoding="ascii")
        for part in self._parts:
            part.start()

    def stop(self) -> None:
        for part in self._parts:
            part.stop()
        self._release_leases(self._runtime.replica_id)

    def wake(self) -> None:
        for reconciler in self._reconcilers.values():
            reconciler.wake()

    def route(self, board: Board, weights: bool) -> Route | None:
        """Count a request as use of the board, and return its route if it has one yet."""
        if board.state is not State.RUNNING:
            return None
        self._postpone_idle_deadline(board)
        endpoints = self._runtime.endpoints
        if board.pool == SHARED_POOL:
            if not (worker := self.shared.worker()):
                return None
            headers = self._auth.headers(worker.id, board.id, endpoints.address, weights)
            return Route(worker.address, worker.fingerprint, headers)
        reconciler = self._reconcilers.get(board.pool)
        ours = reconciler and reconciler.pool.local and board.replica_id == self._runtime.replica_id
        provider = endpoints.address if ours else endpoints.peer_address
        headers = self._auth.headers(board.worker_id, board.id, provider, weights)
        return Route(board.worker_address, board.worker_fingerprint, headers)

    def _postpone_idle_deadline(self, seen: Board) -> None:
        if seen.idle_at_us is not None and seen.idle_at_us - now_us() < seen.idle_timeout_us:
            with suppress(StorageFull), self._repository.change() as change:
                if board := change.current(seen):
                    change.update(board, idle_at_us=idle_deadline_us(board))

    def _end_idle_boards(self) -> None:
        if idle := self._repository.where(boards.c.idle_at_us < now_us()):
            with self._repository.change() as change:
                for board in filter(None, map(change.current, idle)):
                    if board.idle_at_us is not None and board.idle_at_us < now_us():
                        change.update(change.end(board, board.idle_status), asleep=True)
            self.wake()

    def _release_leases(self, replica_id: str) -> None:
        """Let any replica take that one's boards now. If this fails, their leases run out."""
        held = boards.c.state.in_(set(State) - {State.TERMINATED}), boards.c.pool != SHARED_POOL
        theirs = boards.update().where(*held, boards.c.replica_id == replica_id)
        try:
            with self._repository.change() as change:
                change.connection.execute(theirs, {"lease_until_us": 0})
        except TensorloftError as error:
            log.warning(
                "could not hand over boards to other replicas, which will take them when their "
                "leases expire: %s",
                error,
            )
