"""The rules of boards."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import NotFound, PermissionDenied, Unauthenticated, Unavailable
from tensorloft._core.text import printable
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.names import stored_request_id
from tensorloft_server.access.permits import Permit
from tensorloft_server.access.service import Access
from tensorloft_server.boards import history, launch, repository
from tensorloft_server.boards.launch import Launch, Launcher
from tensorloft_server.boards.listing import BoardFilter, Order, Search
from tensorloft_server.boards.projector import Projector
from tensorloft_server.boards.records import SHARED_POOL, Board, LogLine, State, Visit
from tensorloft_server.boards.shares import Shares
from tensorloft_server.boards.supervisor import Supervisor
from tensorloft_server.boards.view import View
from tensorloft_server.boards.worker_auth import WorkerAuth
from tensorloft_server.programs.service import Programs
from tensorloft_server.runs.service import Runs
from tensorloft_server.runs.tables import experiments
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.feeds import Wait
from tensorloft_server.storage.catalog import batches
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees.service import Trees

_READY_WAIT_S: Final = 10
_KILL_WAIT_S: Final = 5
_MATRIX_IDLE_S: Final = 3600
"""A board on one matrix is made by a click, so it sleeps and leaves its owner's quota."""


@dataclass(frozen=True)
class Remains:
    """What still exists of all that a board was launched on."""

    experiment_ids: Sequence[int]
    trial_ids: Sequence[int]
    has_matrix: bool
    deleted_count: int
    """Of its experiments and trials."""

    def __bool__(self) -> bool:
        return bool(self.experiment_ids or self.trial_ids or self.has_matrix)


class Boards:
    """The boards domain: launching, listing, following and killing.

    A board in a workspace where the caller has no role is `NotFound`.
    """

    def __init__(
        self, runtime: Runtime, access: Access, runs: Runs, trees: Trees, programs: Programs
    ) -> None:
        self._access = access
        self._runs = runs
        self._programs = programs
        self._repository = repository.BoardRepository(runtime)
        self._auth = WorkerAuth(runtime)
        self._supervisor = Supervisor(runtime, self._repository, self._auth)
        self._launcher = Launcher(runtime.settings, runs, self._supervisor.pools)
        self.pools = self._supervisor.pools
        self.shares = Shares(runtime, access, self._repository)
        self.embeddings = runs.embeddings
        self.projector = Projector(runtime.catalog, trees, self.embeddings)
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
            earlier = launch.find_earlier_launch(change, board, request_id)
            board = earlier or self._add(change, board, shown_experiment_ids, request_id)
        if board.state is State.RUNNING:
            return board
        self._supervisor.wake()
        return self.get(caller, board.id, wait=True) if wait else board

    def relaunch(self, caller: Caller, board_id: str, request_id: str = "") -> Board:
        """Launch a board of the caller's own like that one, on those of its sources that remain."""
        old = self.get(caller, board_id)
        if not (left := self.remains(old)):
            raise NotFound(
                f"everything that board {old.id} showed has been deleted; launch a new board on "
                "other experiments or trials"
            )
        wanted = Launch.like(old, request_id)
        wanted = replace(wanted, experiment_ids=left.experiment_ids, trial_ids=left.trial_ids)
        return self.launch(replace(caller, workspace_id=old.workspace_id), wanted)

    def open_projector(self, caller: Caller, ref: str, path: object) -> str:
        """Return the address, on this server, of a projector that shows one matrix.

        An editor's own board on it is reused, or else launched. A viewer gets anyone's live one.

        Args:
            ref: A version in the call's workspace.
            path: The keys that lead to the matrix, as a tuple.

        Raises:
            NotFound: There is no such version, or nothing at `path`.
            InvalidInput: What is there is not a matrix of real numbers.
            PermissionDenied: A board has to be launched, and the caller is not an editor.
            QuotaExceeded: The caller has as many live boards as the server allows.
        """
        version, leaf, name = self.projector.resolve(caller, ref, path)
        wanted = Launch(
            description=launch.shortened(printable(f"{version.ref}: {name}")),
            idle_timeout_s=_MATRIX_IDLE_S,
            matrix_version_id=version.id,
            matrix_leaf=leaf,
        )
        owner_id = caller.user_id if caller.has(Role.EDITOR) else None
        with self._repository.change() as change:
            board = launch.find_on_matrix(change, wanted, owner_id)
            board = board or self._add(change, *self._launcher.draft(caller, wanted), None)
        self._supervisor.shared.wake()
        return f"{board.service_address}#projector"

    def visit(self, caller: Caller, board_id: str) -> Visit:
        """Return what a user may do with a board. Whoever sees it may load its weights anyway."""
        return Visit(self.get(caller, board_id), True, caller.username)

    def wake(self, visit: Visit) -> Board:
        """Put a board that is asleep back in its pool, if its owner could launch it now.

        Returns:
            Its record. One whose old worker is still being removed is not woken yet.

        Raises:
            NotFound: All that it showed has been deleted.
            PermissionDenied: Its owner is no longer an editor of its workspace.
            QuotaExceeded: Its owner has as many live boards as the server allows.
        """
        board = visit.board
        if not (board.asleep and board.state is State.TERMINATED):
            return board
        if not self.remains(board):
            raise NotFound(f"everything that board {board.id} showed has been deleted")
        if not self._owner_may_launch(board):
            raise PermissionDenied(
                f"the board's owner, {board.username}, may no longer launch boards in its workspace"
            )
        with self._repository.change() as change:
            board = repository.find(change.connection, board.id) or board
            if board.asleep and board.state is State.TERMINATED:  # Nobody has been quicker.
                self._launcher.check_quota(change, board)
                board = self._admit(change, change.requeue(board, f"woken by {visit.waker}"))
        self._supervisor.wake()
        return board

    def remains(self, board: Board) -> Remains:
        """Return which of a board's experiments and trials, and whether its matrix, still exist."""
        query = sa.select(experiments.c.id).filter_by(workspace_id=board.workspace_id)
        with self._repository.read() as connection:
            present = {
                each
                for batch in batches(board.experiment_ids)
                for each in connection.scalars(query.where(experiments.c.id.in_(batch)))
            }
        trials = {each.id for each in self._runs.trials_of(board.workspace_id, (), board.trial_ids)}
        return Remains(
            [each for each in board.experiment_ids if each in present],
            [each for each in board.trial_ids if each in trials],
            self.projector.version_of(board) is not None,
            len(board.experiment_ids) + len(board.trial_ids) - len(present) - len(trials),
        )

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
            elif board.asleep:
                reason = f"killed by {caller.username}"
                change.add_log_line(board, f"{reason}; the board will not wake again")
                ended_us = board.ended_us and now_us()
                board = change.update(board, asleep=False, exit_status=reason, ended_us=ended_us)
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
        board_id, weights = self._auth.claim(credential)
        board = self._repository.find(board_id)
        if board is None or not board.live:
            raise NotFound("the board has ended; launch a new board")
        return self.view_of(board, weights)

    def view_of(self, board: Board, weights: bool) -> View:
        """Return what a board shows, to anyone."""
        trials = self._runs.trials_of(board.workspace_id, board.experiment_ids, board.trial_ids)
        of_checkpoints = [self._programs.source] if weights else []
        return View(board, trials, (self._runs.source, *of_checkpoints), weights)

    def refresh_summaries(self, view: View) -> None:
        """Make the last points of a board's curves quick to read."""
        self._runs.refresh_summaries({trial.experiment_id for trial in view.trials})

    def _add(
        self,
        change: repository.BoardTransaction,
        board: Board,
        shown_experiment_ids: set[int],
        request_id: str | None,
    ) -> Board:
        self._launcher.check_quota(change, board)
        launch.insert(change, board, shown_experiment_ids, request_id)
        return self._admit(change, board)

    def _admit(self, change: repository.BoardTransaction, board: Board) -> Board:
        """A board of any other pool is left in the queue, for that pool's reconciler."""
        return self._supervisor.shared.admit(change, board) if board.pool == SHARED_POOL else board

    def _owner_may_launch(self, board: Board) -> bool:
        try:
            return self._access.caller_for(board.user_id).has(Role.EDITOR, board.workspace_id)
        except Unauthenticated:
            return False

    def _wait_for_state(
        self, caller: Caller, board_id: str, states: Sequence[State], timeout_s: float
    ) -> Board:
        for _ in self._repository.poll(timeout_s):
            with self._repository.read() as connection:
                board = repository.find_visible(connection, caller, board_id)
            if board.state in states or not timeout_s:
                break
        return board
