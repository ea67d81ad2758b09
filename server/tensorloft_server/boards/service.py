"""The rules of boards."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Final

from tensorloft._core.errors import NotFound, Unavailable
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.names import stored_request_id
from tensorloft_server.access.permits import Permit
from tensorloft_server.access.service import Access
from tensorloft_server.boards import history, launch, repository
from tensorloft_server.boards.launch import Launch, Launcher
from tensorloft_server.boards.listing import BoardFilter, Order, Search
from tensorloft_server.boards.records import SHARED_POOL, Board, LogLine, State
from tensorloft_server.boards.shares import Shares
from tensorloft_server.boards.supervisor import Supervisor
from tensorloft_server.boards.view import View
from tensorloft_server.boards.worker_auth import WorkerAuth
from tensorloft_server.programs.service import Programs
from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.feeds import Wait

_READY_WAIT_S: Final = 10
_KILL_WAIT_S: Final = 5


class Boards:
    """The boards domain: launching, listing, following and killing.

    A board in a workspace where the caller has no role is `NotFound`.
    """

    def __init__(self, runtime: Runtime, access: Access, runs: Runs, programs: Programs) -> None:
        self._access = access
        self._runs = runs
        self._programs = programs
        self._repository = repository.BoardRepository(runtime)
        self._auth = WorkerAuth(runtime)
        self._supervisor = Supervisor(runtime, self._repository, self._auth)
        self._launcher = Launcher(runtime.settings, runs, self._supervisor.pools)
        self.pools = self._supervisor.pools
        self.shares = Shares(runtime, access, self._repository)
        self.route = self._supervisor.route

    may_manage = staticmethod(repository.may_manage)

    def start(self) -> None:
        """Begin background work. Both listeners are up."""
        self._supervisor.start()

    def stop(self) -> None:
        """End background work and this replica's workers. Both listeners are down."""
        self._supervisor.stop()

    def launch(self, caller: Caller, wanted: Launch, wait: bool = False) -> Board:
        """Make a board in the call's workspace. For `wait`, see `get`."""
        request_id = stored_request_id(wanted.request_id)
        board, shown_experiment_ids = self._launcher.draft(caller, wanted)
        with self._repository.change() as change:
            if earlier := launch.find_earlier_launch(change, board, request_id):
                board = earlier
            else:
                self._launcher.check_quota(change, board)
                launch.insert(change, board, shown_experiment_ids, request_id)
                if board.pool == SHARED_POOL:
                    board = self._supervisor.shared.admit(change, board)
        if board.state is State.RUNNING:
            return board
        self._supervisor.wake()
        return self.get(caller, board.id, wait=True) if wait else board

    def relaunch(self, caller: Caller, board_id: str, request_id: str = "") -> Board:
        """Launch a board of the caller's own like that one, on those of its sources that remain."""
        old = self.get(caller, board_id)
        remaining = self._runs.trials_of(old.workspace_id, old.experiment_ids, old.trial_ids)
        wanted = Launch.like(old, request_id)
        if remaining:
            experiment_ids = {trial.experiment_id for trial in remaining}
            trial_ids = {trial.id for trial in remaining}
            wanted = replace(
                wanted,
                experiment_ids=[each for each in old.experiment_ids if each in experiment_ids],
                trial_ids=[each for each in old.trial_ids if each in trial_ids],
            )
        return self.launch(replace(caller, workspace_id=old.workspace_id), wanted)

    def get(self, caller: Caller, board_id: str, wait: bool = False) -> Board:
        """With `wait`, give the board a few seconds to answer or to end."""
        settled = State.RUNNING, State.TERMINATED
        return self._wait_for_state(caller, board_id, settled, _READY_WAIT_S if wait else 0)

    def list(
        self,
        caller: Caller,
        wanted: BoardFilter,
        order: Order,
        page_size: int = 0,
        page_token: str = "",
    ) -> tuple[builtins.list[Board], str]:
        with self._repository.read() as connection:
            return Search(connection, caller, wanted).page(order, page_size, page_token)

    def count(self, caller: Caller, wanted: BoardFilter) -> int:
        with self._repository.read() as connection:
            return Search(connection, caller, wanted).count()

    def slice(
        self, caller: Caller, wanted: BoardFilter, order: Order, offset: int, limit: int | None
    ) -> builtins.list[Board]:
        """Page by position, for clients that must. Unlike `list`, it slows as records gather."""
        with self._repository.read() as connection:
            return Search(connection, caller, wanted).slice(order, offset, limit)

    def kill(self, caller: Caller, board_id: str) -> Board:
        with self._repository.change() as change:
            board = repository.find_manageable(change.connection, caller, board_id)
            if board.live:
                board = change.end(board, f"killed by {caller.username}")
        if board.state is State.TERMINATING:
            self._supervisor.wake()
            with suppress(Unavailable):  # The kill stands, whether or not we see it through.
                return self._wait_for_state(caller, board.id, [State.TERMINATED], _KILL_WAIT_S)
        return board

    def set_priority(self, caller: Caller, board_id: str, priority: int) -> Board:
        with self._repository.change() as change:
            board = repository.require_live(
                repository.find_manageable(change.connection, caller, board_id)
            )
            if launch.check_priority(priority) != board.priority:
                change.add_log_line(board, f"{caller.username} set the priority to {priority}")
            return change.update(board, priority=priority)

    def logs(
        self, caller: Caller, board_id: str, tail: int = 0
    ) -> Iterator[builtins.list[LogLine]]:
        """Yield batches of the lines written so far."""
        batches = self.log_stream(caller, board_id, follow=False, tail=tail)
        return (batch for batch in batches if not isinstance(batch, Wait))

    def log_stream(
        self, caller: Caller, board_id: str, follow: bool, tail: int = 0, after_id: int = 0
    ) -> Iterator[builtins.list[LogLine] | Wait]:
        """Yield batches of lines. With `follow`, wait for more until the board is over."""
        board = self.get(caller, board_id)
        permit = Permit(self._access, caller, board.workspace_id)
        return history.log_lines(self._repository, board.id, follow, tail, after_id, permit)

    def watch(
        self, caller: Caller, board_id: str = "", cursor: str = ""
    ) -> Iterator[tuple[Sequence[Board], str] | Wait]:
        """Yield the live boards and then each change of state, each batch with its cursor."""
        board = self.get(caller, board_id) if board_id else None
        workspace_id = board.workspace_id if board else caller.require(Role.VIEWER)
        permit = Permit(self._access, caller, workspace_id)
        only = board.id if board else None
        return history.changes(self._repository, workspace_id, only, cursor, permit)

    def login_link(self, caller: Caller, board_id: str) -> str:
        return self._access.login_link(caller, self.get(caller, board_id).service_address)

    def view(self, credential: str | None) -> View:
        """Return what the holder of a board's credential may read."""
        board = self._repository.find(self._auth.board_id(credential))
        if board is None or not board.live:
            raise NotFound("the board has ended; launch a new one")
        trials = self._runs.trials_of(board.workspace_id, board.experiment_ids, board.trial_ids)
        return View(board, trials, (self._runs.source, self._programs.source))

    def _wait_for_state(
        self, caller: Caller, board_id: str, states: Sequence[State], timeout_s: float
    ) -> Board:
        for _ in self._repository.poll(timeout_s):
            with self._repository.read() as connection:
                board = repository.find_visible(connection, caller, board_id)
            if board.state in states or not timeout_s:
                break
        return board
