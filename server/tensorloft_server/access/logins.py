"""The token that a login gives, whichever way its user came in."""

from dataclasses import dataclass, field

import sqlalchemy as sa

from tensorloft_server.access.tables import TokenKind, tokens, users
from tensorloft_server.access.tokens import issue, record_token, unexpired
from tensorloft_server.access.users import User, as_user


@dataclass(frozen=True)
class Login:
    """A successful login: the user, and the token that it gave."""

    user: User
    token: str = field(repr=False)
    expires_us: int | None


def issue_login(
    connection: sa.Connection,
    user: User,
    origin: str,
    lifetime_s: float,
    latest_us: int | None = None,
) -> Login:
    """Log `user` in, with a token that is described as `origin`."""
    issued = issue(connection, user.id, TokenKind.LOGIN, origin, lifetime_s, latest_us=latest_us)
    record_token(connection, user.id, "login.succeed", issued.token)
    return Login(user, issued.secret, issued.token.expires_us)


def pass_on_login(
    connection: sa.Connection, token_id: int | None, origin: str, lifetime_s: float
) -> Login | None:
    """Log in the holder of a token, for no longer than it lasts. None if it no longer works."""
    owner = sa.select(users, tokens.c.expires_us).join(tokens)
    row = connection.execute(owner.where(tokens.c.id == token_id, unexpired())).first()
    return (
        issue_login(connection, as_user(row), origin, lifetime_s, row.expires_us) if row else None
    )
