"""Authentication: the first admin, logins, and the check on every call."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final
from urllib.parse import urlencode

import sqlalchemy as sa

from tensorloft._core.errors import (
    Conflict,
    InvalidInput,
    NotFound,
    PermissionDenied,
    Unauthenticated,
)
from tensorloft._core.text import read_secret
from tensorloft_server.access.audit import record, record_failed_login
from tensorloft_server.access.audit_log import AuditLog
from tensorloft_server.access.caller import DEFAULT_WORKSPACE_ID, Caller, Role
from tensorloft_server.access.logins import Login as Login
from tensorloft_server.access.logins import issue_login, pass_on_login
from tensorloft_server.access.names import folded
from tensorloft_server.access.passwords import Passwords, prehash
from tensorloft_server.access.sign_on.service import SignOn
from tensorloft_server.access.tables import (
    TokenKind,
    login_codes,
    members,
    tokens,
    users,
    workspaces,
)
from tensorloft_server.access.tokens import Tokens, digest, issue, record_token, unexpired
from tensorloft_server.access.users import FIRST_ADMIN_ID, User, Users, as_user, new_user, user_row
from tensorloft_server.access.workspaces import (
    Workspaces,
    new_workspace,
    unknown_workspace,
    workspace_key,
)
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.storage.schema import now_us

_CODE_LIFETIME_US: Final = 30 * 60 * 10**6
_EXPIRY_INTERVAL_S: Final = 3600
_ROLES: Final = (
    sa.select(
        *users.c["id", "name", "display_name", "is_admin"], *members.c["workspace_id", "role"]
    )
    .select_from(users.outerjoin(members))
    .where(users.c.active)
)
_CHOSEN_WORKSPACE: Final = workspaces.alias("chosen")
# Run on every call, so it is one statement, built once.
_BEARER: Final = (
    _ROLES.join(tokens, tokens.c.user_id == users.c.id)
    .outerjoin(
        _CHOSEN_WORKSPACE,
        (_CHOSEN_WORKSPACE.c.id == sa.bindparam("wanted_id"))
        | (_CHOSEN_WORKSPACE.c.folded_name == sa.bindparam("wanted_name")),
    )
    .add_columns(
        tokens.c.id.label("token_id"),
        tokens.c.expires_us,
        _CHOSEN_WORKSPACE.c.id.label("chosen_id"),
        _CHOSEN_WORKSPACE.c.created_us.label("chosen_created_us"),
    )
    .where(tokens.c.digest == sa.bindparam("digest"))
)


class Access:
    """The access domain: authentication, users, tokens and workspaces.

    Nothing is cached, so a revoked token or role is refused at once by every replica.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._catalog = runtime.catalog
        self._passwords = Passwords(self._catalog)
        self.store_id = runtime.store.id
        self.login_lifetime_s = runtime.settings.login_days * 86_400
        self.users = Users(self._catalog, self._passwords)
        self.tokens = Tokens(self._catalog, runtime.settings.oidc_token_days * 86_400)
        self.workspaces = Workspaces(self._catalog)
        self.audit = AuditLog(self._catalog, runtime.settings.audit_days)
        settings = runtime.settings
        configured = settings.oidc_issuer or settings.oidc_client_id
        self.sign_on = SignOn(runtime, self.login_lifetime_s) if configured else None
        self._expiry = Periodic("expiring audit entries", _EXPIRY_INTERVAL_S, self.audit.expire)

    def start(self) -> None:
        self._expiry.start()
        self._expiry.wake()

    def stop(self) -> None:
        self._expiry.stop()

    def bootstrap(self, saved_token: str | None) -> str:
        """Make workspace 1 and the first admin if need be, and return a token of that admin."""
        first_password = self._first_password_hash()
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "bootstrap")
            if not connection.scalar(sa.select(users.c.id).limit(1)):
                # PostgreSQL's counters outlive a failed first start, so the ids are set to 1.
                for table, values in (
                    (workspaces, new_workspace("default")),
                    (users, new_user("admin", is_admin=True)),
                ):
                    connection.execute(table.insert().values(values))
                    connection.execute(table.update().values(id=1))
            if first_password:
                unset = users.c.id == FIRST_ADMIN_ID, users.c.password_hash.is_(None)
                update = users.update().where(*unset).values(password_hash=first_password)
                if name := connection.scalar(update.returning(users.c.name)):
                    record(connection, None, "user.password", name)
            if self.sign_on:
                self.sign_on.accounts.limit_tokens(connection)
            known = sa.select(tokens.c.user_id).where(
                tokens.c.digest == digest(saved_token or ""), unexpired()
            )
            if saved_token and connection.scalar(known) == FIRST_ADMIN_ID:
                return saved_token
            where = f"connection.json of {self._runtime.endpoints.peer_address}"
            issued = issue(connection, FIRST_ADMIN_ID, TokenKind.SERVER, where, None)
            record_token(connection, None, "token.create", issued.token)
            return issued.secret

    def authenticate(
        self, token: str | None, workspace: str | None = None, identity: str = ""
    ) -> Caller:
        """Return who holds `token`, acting on the workspace with that identity, name or id."""
        if not token:
            raise Unauthenticated("no token was sent; run `tensorloft login`")
        key = identity.partition("~")[0] or workspace
        wanted_id, name = workspace_key(key) if key else (DEFAULT_WORKSPACE_ID, None)
        with self._catalog.read() as connection:
            rows = connection.execute(
                _BEARER, {"digest": digest(token), "wanted_id": wanted_id, "wanted_name": name}
            ).all()
        if not rows:
            raise Unauthenticated("the token is wrong or was revoked; run `tensorloft login`")
        first = rows[0]
        if first.expires_us is not None and first.expires_us <= now_us():
            raise Unauthenticated("the token has expired; run `tensorloft login`")
        found = f"{first.chosen_id}~{first.chosen_created_us}"
        if identity and identity != found:
            raise NotFound(
                f"the workspace {workspace!r} that this client opened no longer exists, because "
                "the server's data has been restored or replaced; connect again to use the "
                "workspace that now has that name"
            )
        if first.chosen_id is None:
            raise unknown_workspace(workspace or "")
        return replace(_as_caller(rows, first.chosen_id, first.token_id), workspace_identity=found)

    def caller_for(self, user_id: int, token_id: int | None = None) -> Caller:
        """Return a user with their present roles, for what outlasts the call that began it.

        Raises `Unauthenticated` if they are disabled, or if `token_id` no longer works.
        """
        query = _ROLES.where(users.c.id == user_id)
        if token_id is not None:
            query = query.where(sa.exists().where(tokens.c.id == token_id, unexpired()))
        with self._catalog.read() as connection:
            rows = connection.execute(query).all()
        if not rows:
            raise Unauthenticated("the user or their token is no longer valid; log in again")
        return _as_caller(rows, DEFAULT_WORKSPACE_ID, token_id)

    def login(self, username: str, password: str, origin: str, prehashed: bool = False) -> Login:
        """Trade a password for a token, which is described as `origin`.

        Raises `QuotaExceeded` while the name must wait after failures.
        """
        name = folded(username, "user")
        with self._catalog.read() as connection:
            row = user_row(connection, username)
        stored_hash = row.password_hash if row else None
        presented = password if prehashed else prehash(password)
        self._catalog.make_room()
        if self._passwords.verify(name, stored_hash, presented) and row:
            if not row.active:
                record_failed_login(self._catalog, row.name, "disabled")
                raise PermissionDenied(
                    f"user {row.name!r} is not active; ask an admin to enable the account"
                )
            # The password may have been replaced while it was being checked.
            unchanged = users.select().filter_by(id=row.id, password_hash=stored_hash, active=True)
            with self._catalog.write() as connection:
                if user := connection.execute(unchanged.with_for_update(read=True)).first():
                    return issue_login(connection, as_user(user), origin, self.login_lifetime_s)
        failure = (row.name, "wrong password") if row else ("", "unknown user")
        record_failed_login(self._catalog, *failure)
        raise Unauthenticated("invalid credentials: the user name or the password is wrong")

    def logout(self, caller: Caller) -> None:
        """Revoke the caller's token if a login gave it. Others may be in use elsewhere."""
        delete = tokens.delete().filter_by(id=caller.token_id, kind=TokenKind.LOGIN.value)
        self._catalog.make_room()
        with self._catalog.write() as connection:
            if connection.execute(delete).rowcount:
                details = {"token": caller.token_id}
                record(connection, caller, "login.end", caller.username, details=details)

    def login_code(self, caller: Caller) -> str:
        """Return a code that `redeem` accepts once, on any replica, for half an hour."""
        code, now = secrets.token_urlsafe(24), now_us()
        self._catalog.make_room()
        with self._catalog.write() as connection:
            held = sa.select(tokens.c.id).filter_by(id=caller.token_id).with_for_update(read=True)
            if connection.scalar(held) is None:
                raise Unauthenticated("the token was revoked; run `tensorloft login`")
            connection.execute(login_codes.delete().where(login_codes.c.expires_us < now))
            connection.execute(
                login_codes.insert().values(
                    digest=digest(code),
                    token_id=caller.token_id,
                    expires_us=now + _CODE_LIFETIME_US,
                )
            )
        return code

    def login_link(self, caller: Caller, path: str = "/") -> str:
        """Return a URL that logs a browser in as the caller, once, and leads to `path`."""
        if not is_local_path(path):
            raise InvalidInput(
                f"{path[:80]!r} is not a path on this server; the path must begin with a single /"
            )
        query = urlencode({"code": self.login_code(caller), "next": path}, safe="/")
        return f"{self._runtime.endpoints.public_http}/login/once?{query}"

    def redeem(self, code: str) -> Login:
        """Trade a login code for a login, which does not outlast the token that asked for it."""
        spend = login_codes.delete().where(
            login_codes.c.digest == digest(code), login_codes.c.expires_us > now_us()
        )
        self._catalog.make_room()
        with self._catalog.write() as connection:
            token_id = connection.scalar(spend.returning(login_codes.c.token_id))
            login = pass_on_login(connection, token_id, "login link", self.login_lifetime_s)
        if login is None:
            raise Unauthenticated("this link has been used or has expired; ask for a new link")
        return login

    def link_user(self, caller: Caller, username: str, subject: str) -> User:
        """As a server admin, do what `Accounts.link` does."""
        caller.require_admin()
        return self.require_sign_on().accounts.link(caller, username, subject)

    def require_sign_on(self) -> SignOn:
        """Return `sign_on`, or raise `Conflict` if the server has none."""
        if self.sign_on is None:
            raise Conflict(
                "this server has no single sign-on; to enable it, start the server with "
                "--oidc-issuer"
            )
        return self.sign_on

    def _first_password_hash(self) -> str | None:
        path = self._runtime.settings.admin_password_file
        if path is None:
            return None
        with self._catalog.read() as connection:
            if connection.scalar(sa.select(users.c.password_hash).filter_by(id=FIRST_ADMIN_ID)):
                return None
        password = read_secret(path.read_bytes(), f"the password in {path}")
        try:
            return self._passwords.hash(password)
        except InvalidInput as error:
            raise InvalidInput(f"--admin-password-file {path}: {error}") from None


def is_local_path(path: str) -> bool:
    """Whether no browser would take `path` for an address on another host."""
    plain = path.isprintable() and "\\" not in path
    return plain and path.startswith("/") and not path.startswith("//")


def _as_caller(rows: Sequence[sa.Row[Any]], workspace_id: int, token_id: int | None) -> Caller:
    """`rows` are one user's, from `_ROLES`."""
    user = rows[0]
    roles = {row.workspace_id: Role(row.role) for row in rows if row.role}
    return Caller(
        user.id, user.name, user.display_name, user.is_admin, roles, workspace_id, token_id
    )
