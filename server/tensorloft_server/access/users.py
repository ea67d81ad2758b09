"""Users. They are disabled and never deleted, so that records keep their owners."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import AlreadyExists, Conflict, NotFound, PermissionDenied
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import DEFAULT_WORKSPACE_ID, Caller, Role
from tensorloft_server.access.members import has_one_workspace, set_member
from tensorloft_server.access.names import clean_label, clean_name, folded, stored_request_id
from tensorloft_server.access.passwords import Passwords, clear_login_failures, prehash
from tensorloft_server.access.tables import TokenKind, tokens, users
from tensorloft_server.storage import paging
from tensorloft_server.storage.catalog import Catalog, batches
from tensorloft_server.storage.schema import now_us

FIRST_ADMIN_ID: Final = 1


@dataclass(frozen=True)
class User:
    """A user's record, without the password's hash."""

    id: int
    name: str
    display_name: str
    is_admin: bool
    active: bool
    has_password: bool
    created_us: int
    subject: str
    """Who they are to the identity provider; empty if they do not sign in through it."""


class Users:
    """Creates, lists and changes users."""

    def __init__(self, catalog: Catalog, passwords: Passwords) -> None:
        self._catalog = catalog
        self._passwords = passwords

    def create(
        self,
        caller: Caller,
        name: str,
        *,
        password: str | None,
        display_name: str = "",
        is_admin: bool = False,
        request_id: str = "",
    ) -> User:
        """Make a user, who is an editor if there is one workspace, and else has no role."""
        caller.require_admin()
        values = {
            **new_user(name, is_admin),
            "display_name": clean_label(display_name, "display"),
            "request_id": stored_request_id(request_id),
            "password_hash": None if password is None else self._passwords.hash(password),
        }
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "users")
            if row := user_row(connection, name):
                if request_id and row.request_id == request_id:
                    return as_user(row)
                raise AlreadyExists(f"user {row.name!r} already exists; choose another name")
            row = connection.execute(users.insert().values(values).returning(users)).one()
            record(connection, caller, "user.create", row.name, details={"admin": is_admin})
            if has_one_workspace(connection):
                set_member(connection, caller, row, DEFAULT_WORKSPACE_ID, Role.EDITOR)
        return as_user(row)

    def me(self, caller: Caller) -> User:
        return self.by_ids([caller.user_id])[caller.user_id]

    def by_ids(self, user_ids: Collection[int]) -> dict[int, User]:
        """Return those that exist, with no access check."""
        with self._catalog.read() as connection:
            return {
                row.id: as_user(row)
                for batch in batches(list(user_ids))
                for row in connection.execute(users.select().where(users.c.id.in_(batch)))
            }

    def page(self, caller: Caller, page_size: int, page_token: str) -> tuple[list[User], str]:
        caller.require_admin()
        with self._catalog.read() as connection:
            rows, token = paging.page_by_id(
                connection, users.select(), users.c.id, page_size, page_token
            )
        return [as_user(row) for row in rows], token

    def update(
        self,
        caller: Caller,
        name: str,
        *,
        display_name: str | None = None,
        is_admin: bool | None = None,
        active: bool | None = None,
    ) -> User:
        """Change what is not None. Disabling a user revokes their tokens."""
        if is_admin is not None or active is not None:
            caller.require_admin()
        label = display_name and clean_label(display_name, "display")
        given = {"display_name": label, "is_admin": is_admin, "active": active}
        changes = {column: value for column, value in given.items() if value is not None}
        with self._catalog.write() as connection:
            row = managed_user(connection, caller, name)
            if row.id == FIRST_ADMIN_ID and False in (is_admin, active):
                raise Conflict(
                    f"{row.name!r} must stay an active admin, because the server's own token "
                    "belongs to this user"
                )
            changed = {
                column.removeprefix("is_"): value
                for column, value in changes.items()
                if value != getattr(row, column)
            }
            if changed:
                record(connection, caller, "user.update", row.name, details=changed)
            if is_admin is not None:
                changes["admin_by_group"] = False
            if changes:
                update = users.update().where(users.c.id == row.id).values(changes)
                row = connection.execute(update.returning(users)).one()
            if active is False:
                connection.execute(tokens.delete().where(tokens.c.user_id == row.id))
        return as_user(row)

    def set_password(self, caller: Caller, name: str, password: str, current: str = "") -> None:
        """Replace a password, and end the user's logins apart from the caller's own.

        Anyone but a server admin must know the `current` password, if there is one.
        """
        with self._catalog.read() as connection:
            row = managed_user(connection, caller, name)
        if row.subject and not (row.password_hash or caller.is_admin):
            # A password would let them in after the provider has stopped doing so.
            raise PermissionDenied(
                "you log in by single sign-on; only an admin can give you a password"
            )
        if (
            not caller.is_admin
            and row.password_hash
            and not self._passwords.verify(row.folded_name, row.password_hash, prehash(current))
        ):
            raise PermissionDenied(
                "the current password is wrong; if you have forgotten it, an admin can set a new "
                "password"
            )
        hashed = self._passwords.hash(password)
        with self._catalog.write() as connection:
            connection.execute(
                users.update().where(users.c.id == row.id).values(password_hash=hashed)
            )
            connection.execute(
                tokens.delete().where(
                    tokens.c.user_id == row.id,
                    tokens.c.kind == TokenKind.LOGIN.value,
                    tokens.c.id != caller.token_id,
                )
            )
            clear_login_failures(connection, row.folded_name)
            record(connection, caller, "user.password", row.name)


def new_user(name: str, is_admin: bool) -> dict[str, object]:
    """Return the values of the row of a user who has no password."""
    return {
        "name": clean_name(name, "user"),
        "folded_name": folded(name, "user"),
        "display_name": "",
        "is_admin": is_admin,
        "active": True,
        "created_us": now_us(),
    }


def as_user(row: sa.Row[Any]) -> User:
    has_password = row.password_hash is not None
    return User(
        row.id,
        row.name,
        row.display_name,
        row.is_admin,
        row.active,
        has_password,
        row.created_us,
        row.subject or "",
    )


def user_row(connection: sa.Connection, name: str) -> sa.Row[Any] | None:
    named = users.select().where(users.c.folded_name == folded(name, "user"))
    return connection.execute(named).first()


def existing_user(connection: sa.Connection, name: str) -> sa.Row[Any]:
    row = user_row(connection, name)
    if row is None:
        raise NotFound(
            f"user {name!r} not found; an admin can add the user with `tensorloft user add`"
        )
    return row


def managed_user(connection: sa.Connection, caller: Caller, name: str) -> sa.Row[Any]:
    """Return the row of `name`, or with no name the caller's. Another's needs a server admin."""
    name = name or caller.username
    if folded(name, "user") != folded(caller.username, "user"):
        caller.require_admin()
    return existing_user(connection, name)
