"""Bearer tokens. Only their digests are stored."""

import hashlib
import secrets
import string
from dataclasses import dataclass, field
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import Conflict, InvalidInput, NotFound
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import Caller
from tensorloft_server.access.names import clean_label, stored_request_id
from tensorloft_server.access.tables import TokenKind, tokens, users
from tensorloft_server.access.users import managed_user
from tensorloft_server.storage import paging
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us

# 256 bits, in the only characters that llama.cpp sends.
_ALPHABET: Final = string.ascii_letters + string.digits
_LENGTH: Final = 43
_DAY_S: Final = 86_400
_LONGEST_LIFETIME_S: Final = 36_500 * _DAY_S
# An expired token is kept this long, so that its holder is told why it stopped working.
_KEEP_EXPIRED_US: Final = 30 * _DAY_S * 10**6
_WITH_OWNER: Final = sa.select(tokens, users.c.name.label("username")).join(users)


@dataclass(frozen=True)
class Token:
    """A token's record, without its secret."""

    id: int
    username: str
    kind: TokenKind
    description: str
    created_us: int
    expires_us: int | None


@dataclass(frozen=True)
class IssuedToken:
    """A new token with its secret, which is not stored."""

    token: Token
    secret: str = field(repr=False)


class Tokens:
    """Creates, lists and revokes API tokens."""

    def __init__(self, catalog: Catalog, sign_on_lifetime_s: float) -> None:
        self._catalog = catalog
        self._sign_on_lifetime_s = sign_on_lifetime_s

    def create(
        self,
        caller: Caller,
        username: str,
        description: str,
        lifetime_s: float | None,
        request_id: str = "",
    ) -> IssuedToken:
        """Make a token for the caller, or as a server admin for anyone.

        A provider does not say when someone leaves, so the tokens of those who use single sign-on
        always expire, and they cannot renew one API token with another.
        """
        if lifetime_s is not None and not 0 < lifetime_s <= _LONGEST_LIFETIME_S:
            raise InvalidInput(
                "a token's lifetime must be positive and at most 100 years; omit the lifetime to "
                "use the default"
            )
        with self._catalog.write() as connection:
            user = managed_user(connection, caller, username)
            if not user.active:
                raise Conflict(
                    f"user {user.name!r} is disabled; enable the user before creating a token"
                )
            if stored_request_id(request_id):
                # The first reply was lost, and with it the only copy of that token.
                self._catalog.lock(connection, "token requests")
                same_call = tokens.c.user_id == user.id, tokens.c.request_id == request_id
                connection.execute(tokens.delete().where(*same_call))
            label = clean_label(description, "token")
            latest_us = None
            if user.subject:
                lifetime_s = lifetime_s or self._sign_on_lifetime_s
                in_use = {"id": caller.token_id, "user_id": user.id, "kind": TokenKind.API.value}
                latest_us = connection.scalar(sa.select(tokens.c.expires_us).filter_by(**in_use))
            issued = issue(
                connection,
                user.id,
                TokenKind.API,
                label,
                lifetime_s,
                latest_us=latest_us,
                request_id=request_id or None,
            )
            record_token(connection, caller, "token.create", issued.token)
            return issued

    def page(
        self, caller: Caller, username: str, page_size: int, page_token: str, everyone: bool = False
    ) -> tuple[list[Token], str]:
        """List the tokens that have not expired, oldest first."""
        query = _WITH_OWNER.where(unexpired())
        with self._catalog.read() as connection:
            if everyone:
                caller.require_admin()
            else:
                owner = managed_user(connection, caller, username)
                query = query.where(tokens.c.user_id == owner.id)
            rows, token = paging.page_by_id(connection, query, tokens.c.id, page_size, page_token)
        return [_as_token(row) for row in rows], token

    def revoke(self, caller: Caller, token_id: int) -> None:
        """End a token at once on every replica. One that has gone already is `NotFound`."""
        query = _WITH_OWNER.where(tokens.c.id == token_id)
        if not caller.is_admin:
            query = query.where(tokens.c.user_id == caller.user_id)
        self._catalog.make_room()
        with self._catalog.write() as connection:
            row = connection.execute(query.with_for_update(of=tokens)).first()
            if row is None:
                raise NotFound(f"token {token_id} not found; see `tensorloft token list`")
            connection.execute(tokens.delete().filter_by(id=token_id))
            record_token(connection, caller, "token.revoke", _as_token(row))


def issue(
    connection: sa.Connection,
    user_id: int,
    kind: TokenKind,
    description: str,
    lifetime_s: float | None,
    *,
    latest_us: int | None = None,
    request_id: str | None = None,
) -> IssuedToken:
    """Make a token that expires after `lifetime_s` or at `latest_us`, whichever is first."""
    secret, now = "tl_" + "".join(secrets.choice(_ALPHABET) for _ in range(_LENGTH)), now_us()
    ends_us = latest_us, lifetime_s and now + round(lifetime_s * 1e6)
    connection.execute(tokens.delete().where(tokens.c.expires_us < now - _KEEP_EXPIRED_US))
    insert = tokens.insert().values(
        user_id=user_id,
        digest=digest(secret),
        kind=kind.value,
        description=description,
        request_id=request_id,
        created_us=now,
        expires_us=min(filter(None, ends_us), default=None),
    )
    token_id = connection.scalar(insert.returning(tokens.c.id))
    row = connection.execute(_WITH_OWNER.where(tokens.c.id == token_id)).one()
    return IssuedToken(_as_token(row), secret)


def record_token(
    connection: sa.Connection, caller: Caller | int | None, action: str, token: Token
) -> None:
    """Add an audit entry whose target is the token's user."""
    details = {"token": token.id, "description": token.description or None}
    record(connection, caller, action, token.username, details=details)


def unexpired() -> sa.ColumnElement[bool]:
    return tokens.c.expires_us.is_(None) | (tokens.c.expires_us > now_us())


def digest(secret: str) -> bytes:
    """A fast hash is enough for 256 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _as_token(row: sa.Row[Any]) -> Token:
    return Token(
        row.id, row.username, TokenKind(row.kind), row.description, row.created_us, row.expires_us
    )
