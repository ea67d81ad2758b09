"""The rules of access."""

import hashlib
import secrets

import sqlalchemy as sa

from tensorloft._errors import AlreadyExists, NotFound, Unauthenticated
from tensorloft._limits import check_name
from tensorloft_server.access.caller import DEFAULT_WORKSPACE_ID, Caller
from tensorloft_server.access.tables import tokens, users, workspaces
from tensorloft_server.runtime import Runtime


class Access:
    def __init__(self, runtime: Runtime) -> None:
        self._catalog = runtime.catalog

    def bootstrap(self, saved_token: str | None) -> str:
        """Make workspace 1 and the first admin if need be, and return a token of an admin."""
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "bootstrap")
            if not connection.scalar(sa.select(users.c.id)):
                connection.execute(workspaces.insert().values(name="default"))
                connection.execute(
                    users.insert().values(name="admin", display_name="", is_admin=True)
                )
            known = sa.select(tokens.c.id).where(tokens.c.digest == _digest(saved_token or ""))
            if saved_token and connection.scalar(known):
                return saved_token
            token = f"tl_{secrets.token_urlsafe(32)}"
            connection.execute(tokens.insert().values(user_id=1, digest=_digest(token)))
            return token

    def authenticate(self, token: str | None, workspace: str | None = None) -> Caller:
        """Return who holds `token`, acting on the workspace with that name or id."""
        if not token:
            raise Unauthenticated("no token was sent; run `tensorloft login`")
        with self._catalog.read() as connection:
            user = connection.execute(
                sa.select(users).join(tokens).where(tokens.c.digest == _digest(token))
            ).first()
            if user is None:
                raise Unauthenticated("the token is not valid; run `tensorloft login`")
            workspace_id: int | None = DEFAULT_WORKSPACE_ID
            if workspace:
                named = sa.select(workspaces.c.id).where(workspaces.c.name == workspace)
                workspace_id = connection.scalar(named)
        if workspace_id is None:
            raise NotFound(f"workspace {workspace!r} not found")
        return Caller(user.id, user.name, user.display_name, user.is_admin, {}, workspace_id)

    def create_workspace(self, caller: Caller, name: str) -> int:
        caller.require_admin()
        insert = self._catalog.insert(workspaces).values(name=check_name(name, "workspace"))
        with self._catalog.write() as connection:
            made = connection.scalar(insert.on_conflict_do_nothing().returning(workspaces.c.id))
        if made is None:
            raise AlreadyExists(f"workspace {name!r} exists")
        return int(made)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
