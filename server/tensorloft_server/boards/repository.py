"""Reading records, changing them together with their logs, and waiting for changes."""

import json
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import Conflict, NotFound, PermissionDenied, Unavailable
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.tables import users
from tensorloft_server.boards.records import NEXT_STATES, SHARED_POOL, Board, State
from tensorloft_server.boards.tables import board_log, boards
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.schema import now_us

RECORDS: Final = sa.select(boards, users.c.name.label("username"), users.c.display_name).join(users)
LAST_LINE_ID: Final = sa.select(sa.func.coalesce(sa.func.max(board_log.c.id), 0))
_BY_ID: Final = RECORDS.where(boards.c.id == sa.bindparam("id"))
_UPDATE: Final = boards.update().where(boards.c.id == sa.bindparam("board_id"))
_UUID: Final = re.compile(r"[0-9a-f-]{36}")
_POLL_S: Final = 0.25
"""How soon a change made by another replica is noticed."""
_LINE_CHARACTERS: Final = 2000
_LARGEST_IDLE_SLACK_US: Final = 10_000_000


def decode(row: sa.Row[Any]) -> Board:
    """Return the board in a row of `RECORDS`."""
    fields = row._asdict()
    del fields["request_id"]
    for name in "experiment_ids", "trial_ids", "arguments":
        fields[name] = tuple(json.loads(fields.pop(f"{name}_json")))
    fields["state"] = State(fields["state"])
    return Board(**fields)


def find(connection: sa.Connection, board_id: str) -> Board | None:
    board_id = board_id.strip().lower()
    row = _UUID.fullmatch(board_id) and connection.execute(_BY_ID, {"id": board_id}).first()
    return decode(row) if row else None


def find_visible(connection: sa.Connection, caller: Caller, board_id: str) -> Board:
    """Return a board in whose workspace the caller has a role, or raise `NotFound`."""
    board = find(connection, board_id)
    if board is None or not caller.has(Role.VIEWER, board.workspace_id):
        raise NotFound(f"tensorboard {board_id[:80]!r} not found; see `tensorloft board list`")
    return board


def may_manage(caller: Caller, board: Board) -> bool:
    return caller.user_id == board.user_id or caller.has(Role.ADMIN, board.workspace_id)


def find_manageable(connection: sa.Connection, caller: Caller, board_id: str) -> Board:
    """Return a board that the caller may kill, share or move in its queue."""
    board = find_visible(connection, caller, board_id)
    if not may_manage(caller, board):
        raise PermissionDenied(
            f"board {board.id} belongs to {board.username}; ask that user, or an admin of the "
            "board's workspace"
        )
    return board


def require_live(board: Board) -> Board:
    if not board.live:
        raise Conflict(f"board {board.id} has ended ({board.exit_status}); launch a new board")
    return board


def idle_deadline_us(board: Board) -> int | None:
    """Return when a board that is used now becomes idle.

    The slack lets most requests leave the deadline as it is, and so write nothing.
    """
    timeout_us = board.idle_timeout_us
    slack_us = min(timeout_us // 10, _LARGEST_IDLE_SLACK_US)
    return now_us() + timeout_us + slack_us if timeout_us else None


class BoardTransaction:
    """One transaction on boards, while no replica has another."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection

    def current(self, seen: Board) -> Board | None:
        """Return the present record, if what was decided from `seen` still holds for it."""
        board = find(self.connection, seen.id)
        same = board and (board.state, board.replica_id) == (seen.state, seen.replica_id)
        return board if same else None

    def update(self, board: Board, **values: Any) -> Board:
        self.connection.execute(_UPDATE, {"board_id": board.id, **values})
        return replace(board, **values)

    def advance(
        self, board: Board, state: State, text: str, level: str = "INFO", **values: Any
    ) -> Board:
        """Move a board to `state`, and say why in its log."""
        assert state in NEXT_STATES[board.state], f"{board.state.name} to {state.name}"
        idle_at_us = idle_deadline_us(board) if state is State.RUNNING else None
        if state is State.TERMINATED:
            values.update(ended_us=now_us(), replica_id=None, worker_address="")
        self.add_log_line(board, text, level, state=state)
        return self.update(board, state=state, idle_at_us=idle_at_us, **values)

    def end(self, board: Board, exit_status: str, level: str = "INFO") -> Board:
        """End a live board: at once, unless it has a worker to be removed first."""
        exit_status = _storable(exit_status)
        has_worker = board.pool != SHARED_POOL and board.state is not State.QUEUED
        state = State.TERMINATING if has_worker else State.TERMINATED
        return self.advance(board, state, exit_status, level, exit_status=exit_status)

    def requeue(self, board: Board, text: str) -> Board:
        """Put a board that is asleep back in its pool's queue, under the same id."""
        assert board.asleep
        return self.advance(
            board,
            State.QUEUED,
            text,
            asleep=False,
            exit_status="",
            ended_us=None,
            worker_id="",
            worker_place="",
            lease_until_us=0,
        )

    def add_log_line(
        self,
        board: Board,
        text: str,
        level: str = "INFO",
        source: str = "server",
        state: State | None = None,
    ) -> None:
        line = {"level": level, "source": source, "text": _storable(text), "state": state}
        self.connection.execute(
            board_log.insert(), {"board_id": board.id, "time_us": now_us(), **line}
        )


class BoardRepository:
    """Reads boards' records, opens transactions on them, and wakes those who wait for a change."""

    def __init__(self, runtime: Runtime) -> None:
        self._catalog = runtime.catalog
        self._stopping = runtime.stopping
        self._changed = threading.Condition()
        self._changes = 0
        self._last_moves: dict[int, int] = {}
        self._polled_id: int | None = None
        self.read = self._catalog.read

    def find(self, board_id: str) -> Board | None:
        with self.read() as connection:
            return find(connection, board_id)

    def where(self, *conditions: sa.ColumnElement[bool]) -> list[Board]:
        with self.read() as connection:
            return [decode(row) for row in connection.execute(RECORDS.where(*conditions))]

    @contextmanager
    def change(self) -> Iterator[BoardTransaction]:
        # One lock keeps quotas and queues exact, and makes log lines appear in the order of their
        # ids, which is what lets a reader resume from the last id that it saw.
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "boards")
            yield BoardTransaction(connection)
        with self._changed:
            self._changes += 1
            self._changed.notify_all()

    def last_moves(self, connection: sa.Connection, _ids: Sequence[int]) -> Mapping[int, int]:
        """The feed of workspaces: the last change of state in each, since this was first read."""
        last_id = connection.scalar(LAST_LINE_ID)
        if self._polled_id is not None and last_id > self._polled_id:
            moves = (
                sa.select(boards.c.workspace_id, sa.func.max(board_log.c.id))
                .join_from(board_log, boards)
                .where(board_log.c.id > self._polled_id, board_log.c.state.is_not(None))
                .group_by(boards.c.workspace_id)
            )
            self._last_moves.update(connection.execute(moves).tuples().all())
        self._polled_id = last_id
        return self._last_moves

    def poll(self, timeout_s: float) -> Iterator[None]:
        """Yield at once, and again whenever a record may have changed, until the time is up."""
        deadline = time.monotonic() + timeout_s
        while True:
            seen = self._changes
            yield
            if self._stopping.is_set():
                raise Unavailable("the server is stopping; try again")
            if time.monotonic() >= deadline:
                return
            with self._changed:
                if self._changes == seen:
                    self._changed.wait(_POLL_S)


def _storable(text: str) -> str:
    return text[:_LINE_CHARACTERS].replace("\0", "\\x00").encode(errors="replace").decode()
