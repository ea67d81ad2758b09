"""What the console asks of tokens, users and roles, beyond listing them."""

from dataclasses import dataclass

import sqlalchemy as sa

from tensorloft._core.errors import NotFound
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.tables import TokenKind, members, tokens, users
from tensorloft_server.access.tokens import Token
from tensorloft_server.access.users import User, as_user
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

    def was_made_for(self, user_id: int, request_id: str) -> bool:
        """Say whether a user has a token that was made with this request id."""
        query = sa.select(tokens.c.id).filter_by(user_id=user_id, request_id=request_id)
        with self._catalog.read() as connection:
            return connection.scalar(query) is not None


@dataclass(frozen=True)
class Grant:
    """A role, and whether a group at the identity provider gives it."""

    role: Role
    by_group: bool


class UserBrowser:
    """Finds users and their roles. A method that takes no caller makes no access check."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def user(self, user_id: int) -> User:
        """Return a user, or raise `NotFound`."""
        query = users.select().where(users.c.id == sa.literal(user_id, sa.BigInteger))
        with self._catalog.read() as connection:
            row = connection.execute(query).first()
        if row is None:
            raise NotFound(f"user {user_id} not found; choose a user from the list")
        return as_user(row)

    def matching(self, caller: Caller, text: str) -> list[User]:
        """Return the users, by name, who have the casefolded `text` in a name or their subject."""
        caller.require_admin()
        with self._catalog.read() as connection:
            rows = connection.execute(users.select().order_by(users.c.folded_name))
            return [
                user
                for user in map(as_user, rows)
                if text in f"{user.name} {user.display_name} {user.subject}".casefold()
            ]

    def grants_of(self, user_id: int) -> dict[int, Grant]:
        """Return a user's roles, by workspace id."""
        return self._grants("workspace_id", user_id=user_id)

    def grants_in(self, caller: Caller) -> dict[int, Grant]:
        """Return the roles in the caller's workspace, by user id."""
        return self._grants("user_id", workspace_id=caller.require(Role.VIEWER))

    def member_counts(self, caller: Caller) -> dict[int, int]:
        """Return how many members each workspace has, by id, if it has any."""
        caller.require_admin()
        query = sa.select(members.c.workspace_id, sa.func.count()).group_by(members.c.workspace_id)
        with self._catalog.read() as connection:
            return dict(connection.execute(query).tuples().all())

    def _grants(self, key: str, **wanted: int) -> dict[int, Grant]:
        with self._catalog.read() as connection:
            return {
                getattr(row, key): Grant(Role(row.role), row.role_by_hand is not None)
                for row in connection.execute(members.select().filter_by(**wanted))
            }
