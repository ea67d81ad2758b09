"""Links that show one board to whoever holds them."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound, Unauthenticated
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller
from tensorloft_server.access.names import stored_request_id
from tensorloft_server.access.service import Access
from tensorloft_server.access.tables import users
from tensorloft_server.boards.launch import YEAR_S
from tensorloft_server.boards.records import Visit
from tensorloft_server.boards.repository import (
    BoardRepository,
    find_manageable,
    find_visible,
    require_live,
)
from tensorloft_server.boards.tables import board_shares
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage import paging
from tensorloft_server.storage.schema import now_us

_PURPOSE: Final = "share link"
_DEFAULT_LIFETIME_S: Final = 7 * 86400
_SHARES: Final = sa.select(board_shares, users.c.name).join(users)


@dataclass(frozen=True)
class Share:
    """A link that shows one board without a login."""

    id: str
    board_id: str
    url: str = field(repr=False)
    username: str
    created_us: int
    expires_us: int
    weights: bool
    """Whether it shows what is made from weights: the projector, and checkpoints' statistics."""


class Shares:
    """Creates, lists, revokes and checks share links.

    A link's token is its id, signed, and only the proxy accepts it.
    """

    def __init__(self, runtime: Runtime, access: Access, repository: BoardRepository) -> None:
        self._signer = runtime.signer
        self._endpoints = runtime.endpoints
        self._access = access
        self._repository = repository

    def create(
        self,
        caller: Caller,
        board_id: str,
        expires_in_s: float | None = None,
        request_id: str = "",
        weights: bool = False,
    ) -> Share:
        lifetime_s = _DEFAULT_LIFETIME_S if expires_in_s is None else expires_in_s
        if not 0 < lifetime_s <= YEAR_S:
            raise InvalidInput(
                f"the link would expire in {lifetime_s} s; pass a lifetime of more than 0 seconds "
                "and at most a year"
            )
        with self._repository.change() as change:
            board = find_manageable(change.connection, caller, board_id)
            key = {
                "board_id": board.id,
                "user_id": caller.user_id,
                "request_id": stored_request_id(request_id) or uuid.uuid4().hex,
            }
            query = _SHARES.where(*(board_shares.c[name] == value for name, value in key.items()))
            if change.connection.execute(query).first() is None:
                if not board.asleep:
                    require_live(board)
                share_id, now = uuid.uuid4().hex, now_us()
                row = {"id": share_id, "weights": weights, "created_us": now, **key}
                row["expires_us"] = now + round(lifetime_s * 1e6)
                change.connection.execute(board_shares.insert(), row)
                made = f"{caller.username} created share link {share_id}"
                change.add_log_line(board, f"{made}, which shows weights" if weights else made)
                record(
                    change.connection,
                    caller,
                    "share.create",
                    board.id,
                    workspace_id=board.workspace_id,
                    details={"link": share_id, "weights": weights, "seconds": round(lifetime_s)},
                )
            return self._decode(change.connection.execute(query).one())

    def list(
        self, caller: Caller, board_id: str, page_size: int = 0, page_token: str = ""
    ) -> tuple[list[Share], str]:
        size = paging.page_size(page_size)
        key = board_shares.c.created_us, board_shares.c.id
        query = _SHARES.where(board_shares.c.expires_us > now_us()).order_by(*key).limit(size + 1)
        if after := paging.after_key(page_token, int, str):
            query = query.where(sa.tuple_(*key) > after)
        with self._repository.read() as connection:
            board = find_manageable(connection, caller, board_id)
            rows = connection.execute(query.where(board_shares.c.board_id == board.id))
            found = [self._decode(row) for row in rows]
        if len(found) <= size:
            return found, ""
        return found[:size], paging.page_token(found[size - 1].created_us, found[size - 1].id)

    def revoke(self, caller: Caller, board_id: str, share_id: str) -> None:
        share_id = share_id.strip().lower()
        with self._repository.change() as change:
            board = find_manageable(change.connection, caller, board_id)
            this = (board_shares.c.board_id == board.id) & (board_shares.c.id == share_id)
            row = share_id.isalnum() and change.connection.execute(_SHARES.where(this)).first()
            if not row:
                raise NotFound(
                    f"board {board.id} has no share link {share_id[:80]!r}; see "
                    "`tensorloft board shares`"
                )
            if row.expires_us:
                change.connection.execute(board_shares.update().where(this), {"expires_us": 0})
                change.add_log_line(board, f"{caller.username} revoked share link {share_id}")
                record(
                    change.connection,
                    caller,
                    "share.revoke",
                    board.id,
                    workspace_id=board.workspace_id,
                    details={"link": share_id},
                )

    def visit(self, token: str) -> Visit:
        """Return what a link's token opens, or raise `Unauthenticated`."""
        query = sa.select(board_shares).where(
            board_shares.c.id == self._signer.verify(_PURPOSE, token),
            board_shares.c.expires_us > now_us(),
        )
        with self._repository.read() as connection:
            share = connection.execute(query).first()
        if share is None:
            raise Unauthenticated("the share link has expired or was revoked; ask for a new link")
        try:
            maker = self._access.caller_for(share.user_id)
            with self._repository.read() as connection:
                board = find_visible(connection, maker, share.board_id)
            return Visit(board, share.weights, waker=f"share link {share.id}")
        except (NotFound, Unauthenticated):
            raise Unauthenticated(
                "the user who created this share link can no longer see the board; ask for a new "
                "link"
            ) from None

    def _decode(self, row: sa.Row[Any]) -> Share:
        url = f"{self._endpoints.public_http}/share/{self._signer.sign(_PURPOSE, row.id)}/"
        return Share(
            row.id, row.board_id, url, row.name, row.created_us, row.expires_us, row.weights
        )
