"""Logging a terminal in, by a short code that its user types into a browser."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import NotFound, Unauthenticated
from tensorloft._core.text import printable
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller
from tensorloft_server.access.tables import pending_logins, tokens
from tensorloft_server.access.tokens import digest
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us

_LIFETIME_US: Final = 10 * 60 * 10**6
# Anyone may ask for a code, so the oldest make way.
_MOST_PENDING: Final = 10_000
_LETTERS: Final = "BCDFGHJKLMNPQRSTVWXZ"  # No vowels, so no words, and nothing like a digit.
_PENDING: Final = pending_logins.c


@dataclass(frozen=True)
class PendingLogin:
    """A terminal that waits. `host` is its own word, and `address` is where it called from."""

    code: str = field(repr=False)
    host: str
    address: str


class Terminals:
    """Keeps the terminals that wait, for ten minutes and for every replica."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def begin(self, host: str, address: str) -> tuple[str, str]:
        """Return the code that the person types, and the secret with which the terminal asks."""
        letters, secret = (
            "".join(secrets.choice(_LETTERS) for _ in range(8)),
            secrets.token_urlsafe(),
        )
        self._catalog.make_room()
        with self._catalog.write() as connection:
            connection.execute(pending_logins.delete().filter_by(code=letters))
            insert = pending_logins.insert().values(
                digest=digest(secret),
                code=letters,
                host=printable(host)[:64],
                address=printable(address)[:64],
                expires_us=now_us() + _LIFETIME_US,
            )
            newest = connection.execute(insert.returning(_PENDING.id)).scalar_one()
            stale = (_PENDING.expires_us < now_us()) | (_PENDING.id <= newest - _MOST_PENDING)
            connection.execute(pending_logins.delete().where(stale))
        return f"{letters[:4]}-{letters[4:]}", secret

    def find(self, code: str) -> PendingLogin:
        """Return the terminal that shows `code`, or raise `NotFound`."""
        with self._catalog.read() as connection:
            row = connection.execute(pending_logins.select().where(_waits_with(code))).first()
        if row is None:
            raise _unknown_code()
        return PendingLogin(row.code, row.host, row.address)

    def approve(self, caller: Caller, code: str) -> None:
        """Let the terminal that shows `code` log in as the caller, or raise `NotFound`."""
        update = pending_logins.update().where(_waits_with(code)).values(token_id=caller.token_id)
        with self._catalog.write() as connection:
            held = sa.select(tokens.c.id).filter_by(id=caller.token_id).with_for_update(read=True)
            if connection.scalar(held) is None:
                raise Unauthenticated("your login has ended; log in again")
            row = connection.execute(update.returning(_PENDING.host, _PENDING.address)).first()
            if row is None:
                raise _unknown_code()
            record(connection, caller, "login.approve", caller.username, details=row._asdict())

    def refuse(self, code: str) -> None:
        with self._catalog.write() as connection:
            connection.execute(pending_logins.delete().where(_waits_with(code)))

    def is_waiting(self, secret: str) -> bool:
        """Whether nobody has answered yet. Terminals ask often, so this writes nothing."""
        waiting = sa.select(_PENDING.id).where(_has(secret), _PENDING.token_id.is_(None))
        with self._catalog.read() as connection:
            return connection.scalar(waiting) is not None


def spend_approval(connection: sa.Connection, secret: str) -> tuple[int | None, str]:
    """Forget a terminal. Return the id of the token that approved it, if any did, and its host."""
    spend = pending_logins.delete().where(_has(secret))
    row = connection.execute(spend.returning(_PENDING.token_id, _PENDING.host)).first()
    return (row.token_id, row.host) if row else (None, "")


def _has(secret: str) -> sa.ColumnElement[bool]:
    return (_PENDING.digest == digest(secret)) & (_PENDING.expires_us > now_us())


def _waits_with(code: str) -> sa.ColumnElement[bool]:
    letters = re.sub("[^A-Z]", "", code.upper())
    return (
        (_PENDING.code == letters) & _PENDING.token_id.is_(None) & (_PENDING.expires_us > now_us())
    )


def _unknown_code() -> NotFound:
    return NotFound(
        "no terminal is waiting to log in with that code; check the code, or run "
        "`tensorloft login` again"
    )
