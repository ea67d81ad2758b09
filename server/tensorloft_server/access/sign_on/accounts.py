"""The users behind the provider's identities, and the rights that their groups give them."""

import logging
from collections.abc import Collection
from itertools import count
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.settings import Settings
from tensorloft._core.text import printable, trimmed
from tensorloft_server.access.audit import record
from tensorloft_server.access.caller import DEFAULT_WORKSPACE_ID, Caller, Role
from tensorloft_server.access.members import has_one_workspace, set_group_roles
from tensorloft_server.access.sign_on.groups import EVERYONE, parse_rules
from tensorloft_server.access.sign_on.provider import Identity, is_subject, issuer_of
from tensorloft_server.access.tables import TokenKind, members, tokens, users
from tensorloft_server.access.users import User, as_user, existing_user, new_user, user_row
from tensorloft_server.access.workspaces import workspace_row
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us

log = logging.getLogger(__name__)

_LONGEST_NAME: Final = 60


class Accounts:
    """Matches identities to users by issuer and subject, and by nothing else."""

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._issuer = issuer_of(settings)
        self._rules = parse_rules(settings.oidc_roles) if settings.oidc_roles is not None else None
        self._admin_group = settings.oidc_admin_group
        self._token_lifetime_s = settings.oidc_token_days * 86_400
        self._required_group = trimmed(settings.oidc_required_group)
        if not self._required_group:
            raise InvalidInput(
                "single sign-on needs to know who may sign in; set --oidc-required-group to a "
                "group, to your domain if the provider is Google, or to '*' to admit everyone who "
                "has an account with the provider"
            )

    def admits(self, identity: Identity) -> bool:
        return self._required_group in (EVERYONE, *(identity.groups or ()))

    def refusal(self, identity: Identity) -> str:
        """Tell someone who is not admitted why, with what the provider said of them."""
        rule = f"only members of the group {self._required_group!r} may use this server"
        if identity.groups is None:
            return (
                f"the server could not find out your groups, and {rule}: {identity.groups_problem}"
            )
        sent = sorted(name for name in identity.groups if f"/{name}" not in identity.groups)
        listed = printable(", ".join(sent)[:500]) or "none"
        return (
            f"{rule}, and the identity provider lists your groups as: {listed}. Ask an admin to "
            "add you to the required group"
        )

    def limit_tokens(self, connection: sa.Connection) -> None:
        """Give an expiry to API tokens that were made before their users had single sign-on."""
        linked = sa.select(users.c.id).where(users.c.subject.is_not(None))
        endless = tokens.update().filter_by(kind=TokenKind.API.value, expires_us=None)
        expires_us = now_us() + round(self._token_lifetime_s * 1e6)
        connection.execute(
            endless.where(tokens.c.user_id.in_(linked)).values(expires_us=expires_us)
        )

    def update(self, connection: sa.Connection, identity: Identity) -> User | None:
        """Return the identity's user, made if it is admitted, with their rights up to date."""
        self._catalog.lock(connection, "users")
        row = self._find(connection, identity.subject)
        if self.admits(identity):
            row = row or self._create(connection, identity)
            if row.active:
                groups = identity.groups or frozenset()
                roles = self._roles(connection, row, groups)
                _set_rights(connection, row, roles, self._admin_group in groups)
        elif row:
            _withdraw(connection, row)
            if identity.groups is not None:  # A fault in the settings must not end running jobs.
                api_tokens = tokens.delete().filter_by(user_id=row.id, kind=TokenKind.API.value)
                connection.execute(api_tokens)
        return row and as_user(existing_user(connection, row.name))

    def link(self, caller: Caller, username: str, subject: str) -> User:
        """Make the identity `subject` sign in as this user, or with no subject make none do so.

        Whoever loses an identity by this loses their logins and what its groups gave them.
        """
        subject = trimmed(subject)
        if subject and not is_subject(subject):
            raise InvalidInput(
                "a single sign-on subject must be at most 255 printable characters; see "
                "`tensorloft user list`"
            )
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "users")
            row = existing_user(connection, username)
            holder = self._find(connection, subject)
            if holder and holder.id == row.id:
                return as_user(row)
            for loser in holder, row:
                if loser and loser.subject:
                    _withdraw(connection, loser)
                    connection.execute(
                        users.update().filter_by(id=loser.id).values(issuer=None, subject=None)
                    )
                    record(
                        connection,
                        caller,
                        "user.unlink",
                        loser.name,
                        details={"subject": loser.subject},
                    )
            if subject:
                linked = {"issuer": self._issuer, "subject": subject}
                connection.execute(users.update().filter_by(id=row.id).values(linked))
                record(connection, caller, "user.link", row.name, details=linked)
                self.limit_tokens(connection)
            return as_user(existing_user(connection, username))

    def _find(self, connection: sa.Connection, subject: str) -> sa.Row[Any] | None:
        """Return the user, whom nobody can disable or change until the transaction ends."""
        linked = users.select().filter_by(issuer=self._issuer, subject=subject)
        return connection.execute(linked.with_for_update(key_share=True)).first()

    def _create(self, connection: sa.Connection, identity: Identity) -> sa.Row[Any]:
        wanted = _plain(identity.suggested_name.partition("@")[0]) or "user"
        names = (wanted if number == 1 else f"{wanted}-{number}" for number in count(1))
        name = next(name for name in names if not user_row(connection, name))
        linked = {"issuer": self._issuer, "subject": identity.subject}
        values = {**new_user(name, False), **linked, "display_name": _plain(identity.display_name)}
        row = connection.execute(users.insert().values(values).returning(users)).one()
        record(connection, None, "user.create", name, details=linked)
        return row

    def _roles(
        self, connection: sa.Connection, user: sa.Row[Any], groups: Collection[str]
    ) -> dict[int, Role]:
        if self._rules is None:
            # Adding a workspace takes nothing from those who were editors of the only one.
            given = members.select().where(members.c.role_by_hand.is_not(None))
            own = given.filter_by(
                user_id=user.id, workspace_id=DEFAULT_WORKSPACE_ID, role=Role.EDITOR.value
            )
            is_editor = has_one_workspace(connection) or connection.execute(own).first()
            return {DEFAULT_WORKSPACE_ID: Role.EDITOR} if is_editor else {}
        roles: dict[int, Role] = {}
        for rule in self._rules:
            if rule.covers(groups):
                try:
                    workspace_id = workspace_row(connection, rule.workspace).id
                except (NotFound, InvalidInput) as error:
                    log.warning(
                        "the --oidc-roles rule for the group %r is ignored: %s", rule.group, error
                    )
                else:
                    roles[workspace_id] = max(rule.role, roles.get(workspace_id, rule.role))
        return roles


def _set_rights(
    connection: sa.Connection, user: sa.Row[Any], roles: dict[int, Role], admin: bool
) -> None:
    set_group_roles(connection, user, roles)
    by_hand = user.is_admin and not user.admin_by_group
    if not by_hand and admin != user.is_admin:
        connection.execute(
            users.update().filter_by(id=user.id).values(is_admin=admin, admin_by_group=admin)
        )
        record(connection, None, "user.update", user.name, details={"admin": admin, "by": "groups"})


def _withdraw(connection: sa.Connection, user: sa.Row[Any]) -> None:
    _set_rights(connection, user, {}, False)
    connection.execute(tokens.delete().filter_by(user_id=user.id, kind=TokenKind.LOGIN.value))


def _plain(text: str) -> str:
    return "".join(filter(str.isprintable, text))[:_LONGEST_NAME].strip()
