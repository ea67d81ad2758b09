"""Following boards: one board's log, and a workspace's changes of state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft_server.boards.records import Board, LogLine, State
from tensorloft_server.boards.repository import RECORDS, BoardRepository, decode, find
from tensorloft_server.boards.tables import board_log, boards
from tensorloft_server.storage import paging

_BATCH: Final = 200
_LAST_ID: Final = sa.select(sa.func.coalesce(sa.func.max(board_log.c.id), 0))
_LINES: Final = sa.select(
    board_log.c.id, board_log.c.time_us, board_log.c.level, board_log.c.source, board_log.c.text
)


def log_lines(
    repository: BoardRepository,
    board_id: str,
    follow: bool,
    tail: int,
    after_id: int,
    wanted: Callable[[], bool],
) -> Iterator[list[LogLine]]:
    if tail < 0:
        raise InvalidInput(f"tail is {tail}; give a positive number, or 0 for every line")
    lines = _LINES.where(board_log.c.board_id == board_id)
    if tail:
        with repository.read() as connection:
            skipped = lines.order_by(board_log.c.id.desc()).offset(tail).limit(1)
            after_id = max(after_id, connection.scalar(skipped) or 0)
    if follow:
        yield []  # The caller learns that the stream is open, even if there is nothing new.
    for _ in repository.poll():
        while True:
            with repository.read() as connection:
                board = find(connection, board_id)
                query = lines.where(board_log.c.id > after_id).order_by(board_log.c.id)
                batch = [LogLine(*row) for row in connection.execute(query.limit(_BATCH))]
            if not wanted():
                return
            if not batch:
                break
            after_id = batch[-1].id
            yield batch
        if not follow or board is None or board.state is State.TERMINATED:
            return


def changes(
    repository: BoardRepository,
    workspace_id: int,
    board_id: str | None,
    cursor: str,
    wanted: Callable[[], bool],
) -> Iterator[tuple[Sequence[Board], str]]:
    """Yield boards, with the cursor that resumes after them; see `WatchTensorboards`."""
    watched = boards.c.id == board_id if board_id else boards.c.workspace_id + 0 == workspace_id
    if resumed := paging.after_key(cursor, int):
        after_id = resumed[0]
        yield [], cursor
    else:
        unfinished = boards.c.state.in_(set(State) - {State.TERMINATED})
        query = RECORDS.where(watched) if board_id else RECORDS.where(watched, unfinished)
        with repository.read() as connection:
            after_id = connection.scalar(_LAST_ID)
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
    for _ in repository.poll():
        while True:
            with repository.read() as connection:
                rows = connection.execute(moves.where(board_log.c.id > after_id)).all()
                after_id = rows[-1].id if rows else connection.scalar(_LAST_ID)
                found = [(find(connection, row.board_id), State(row.state)) for row in rows]
            if not wanted():
                return
            if not rows:
                break
            moved = [replace(board, state=state) for board, state in found if board]
            yield moved, paging.page_token(after_id)
