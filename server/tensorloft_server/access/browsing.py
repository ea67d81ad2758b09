"""What the console asks of tokens, beyond listing them."""

import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft_server.access.caller import Caller
from tensorloft_server.access.tables import TokenKind, tokens, users
from tensorloft_server.access.tokens import Token
from tensorloft_server.storage.catalog import Catalog


class TokenBrowser:
    """Finds one token's record."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def token(self, caller: Caller, token_id: int) -> Token:
        """Return a token that the caller may revoke, or raise `NotFound`."""
        query = sa.select(tokens, users.c.name).join(users)
        query = query.where(tokens.c.id == sa.literal(token_id, sa.BigInteger))
        if not caller.is_admin:
            query = query.where(tokens.c.user_id == caller.user_id)
        with self._catalog.read() as connection:
            row = connection.execute(query).first()
        if row is None:
            raise NotFound(f"token {token_id} not found; it may have been revoked already")
        kind = TokenKind(row.kind)
        return Token(row.id, row.name, kind, row.description, row.created_us, row.expires_us)

    def was_made_by(self, caller: Caller, request_id: str) -> bool:
        """Say whether the caller has a token that was made with this request id."""
        query = sa.select(tokens.c.id).filter_by(user_id=caller.user_id, request_id=request_id)
        with self._catalog.read() as connection:
            return connection.scalar(query) is not None
