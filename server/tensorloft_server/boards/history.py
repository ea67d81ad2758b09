"""Following boards: one board's log, and a workspace's changes of state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft_server.access.permits import Permit
from tensorloft_server.boards.records import Board, LogLine, State
from tensorloft_server.boards.repository import LAST_LINE_ID, RECORDS, BoardRepository, decode, find
from tensorloft_server.boards.tables import board_log, boards
from tensorloft_server.runtime.feeds import Wait
from tensorloft_server.storage import paging

_BATCH: Final = 200
_LINES: Final = sa.select(
    board_log.c.id, board_log.c.time_us, board_log.c.level, board_log.c.source, board_log.c.text
)


def log_lines(
    repository: BoardRepository,
    board_id: str,
    follow: bool,
    tail: int,
    after_id: int,
    permit: Permit,
) -> Iterator[list[LogLine] | Wait]:
    """Yield batches of a board's lines; see `ReadTensorboardLogs`."""
    if tail < 0:
        raise InvalidInput(f"tail is {tail}; pass a positive number, or 0 for every line")
    lines = _LINES.where(board_log.c.board_id == board_id)
    if tail:
        with repository.read() as connection:
            skipped = lines.order_by(board_log.c.id.desc()).offset(tail).limit(1)
            after_id = max(after_id, connection.scalar(skipped) or 0)
    if follow:
        yield []  # The caller learns that the stream is open, even if there is nothing new.
    while True:
        with repository.read() as connection:
            board = find(connection, board_id)
            query = lines.where(board_log.c.id > after_id).order_by(board_log.c.id)
            batch = [LogLine(*row) for row in connection.execute(query.limit(_BATCH))]
        permit.check()
        if batch:
            after_id = batch[-1].id
            yield batch
        if len(batch) < _BATCH:
            if not follow or board is None or board.state is State.TERMINATED:
                return
            yield Wait((_last_lines, board_id), permit.topic)


def changes(
    repository: BoardRepository,
    workspace_id: int,
    board_id: str | None,
    cursor: str,
    permit: Permit,
) -> Iterator[tuple[Sequence[Board], str] | Wait]:
    """Yield boards, with the cursor that resumes after them; see `WatchTensorboards`."""
    watched = boards.c.id == board_id if board_id else boards.c.workspace_id + 0 == workspace_id
    if resumed := paging.after_key(cursor, int):
        after_id = resumed[0]
        yield [], cursor
    else:
        unfinished = boards.c.state.in_(set(State) - {State.TERMINATED})
        query = RECORDS.where(watched) if board_id else RECORDS.where(watched, unfinished)
        with repository.read() as connection:
            after_id = connection.scalar(LAST_LINE_ID)
            present = [decode(row) for row in connection.execute(query)]
        present.sort(key=lambda board: board.started_us)
        while len(present) > _BATCH:
            yield present[:_BATCH], ""
            del present[:_BATCH]
        yield present, paging.page_token(after_id)

    moves = (
        sa.select(board_log.c.id, board_log.c.board_id, board_log.c.state)
        .join(boards)
        .where(watched, board_log.c.state.is_not(None))
        .order_by(board_log.c.id)
        .limit(_BATCH)
    )
    topic = (_last_lines, board_id) if board_id else (repository.last_moves, workspace_id)
    while True:
        with repository.read() as connection:
            rows = connection.execute(moves.where(board_log.c.id > after_id)).all()
            after_id = rows[-1].id if rows else connection.scalar(LAST_LINE_ID)
            found = [(find(connection, row.board_id), State(row.state)) for row in rows]
        permit.check()
        if rows:
            moved = [_as_it_was(board, state) for board, state in found if board]
            yield moved, paging.page_token(after_id)
        if len(rows) < _BATCH:
            yield Wait(topic, permit.topic)


def _as_it_was(board: Board, state: State) -> Board:
    """A board that has ended and is live again can only have been idle."""
    return replace(board, state=state, exit_status=board.exit_status or board.idle_status)


def _last_lines(connection: sa.Connection, board_ids: Sequence[str]) -> Mapping[str, int]:
    """The feed of boards' logs: the id of each one's last line."""
    last = LAST_LINE_ID.where(board_log.c.board_id == boards.c.id).scalar_subquery()
    rows = connection.execute(sa.select(boards.c.id, last).where(boards.c.id.in_(board_ids)))
    return dict(rows.tuples().all())
