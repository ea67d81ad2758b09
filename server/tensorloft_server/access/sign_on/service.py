"""Logging in through the identity provider."""

from typing import Final

from tensorloft._core.errors import PermissionDenied, Unauthenticated
from tensorloft_server.access.audit import record_failed_login
from tensorloft_server.access.logins import Login, issue_login, pass_on_login
from tensorloft_server.access.sign_on.accounts import Accounts
from tensorloft_server.access.sign_on.provider import Identity, Provider
from tensorloft_server.access.sign_on.terminals import Terminals, spend_approval
from tensorloft_server.runtime.context import Runtime

CALLBACK_PATH: Final = "/login/sso/callback"
TERMINAL_PATH: Final = "/login/terminal"


class SignOn:
    """Single sign-on, which a server has only if it is given an issuer."""

    def __init__(self, runtime: Runtime, lifetime_s: float) -> None:
        self._catalog = runtime.catalog
        self._lifetime_s = lifetime_s
        self.provider = Provider(runtime.settings, runtime.endpoints.public_http + CALLBACK_PATH)
        self.accounts = Accounts(runtime.catalog, runtime.settings)
        self.terminals = Terminals(runtime.catalog)
        self.terminal_url = runtime.endpoints.public_http + TERMINAL_PATH

    def login(self, identity: Identity) -> Login:
        """Log in someone for whom the provider has vouched.

        Raises `PermissionDenied` if they are disabled or lack the required group.
        """
        admitted = self.accounts.admits(identity)
        self._catalog.make_room()
        with self._catalog.write() as connection:
            user = self.accounts.update(connection, identity)
            if admitted and user and user.active:
                return issue_login(connection, user, "single sign-on", self._lifetime_s)
        name = user.name if user else ""
        record_failed_login(
            self._catalog, name, "disabled" if admitted else "not in the required group"
        )
        if admitted:
            raise PermissionDenied(
                f"user {name!r} is not active; ask an admin to enable the account"
            )
        raise PermissionDenied(self.accounts.refusal(identity))

    def login_terminal(self, secret: str) -> Login | None:
        """Return a terminal's login, once, or None while it must wait.

        Raises `Unauthenticated` if it was refused, has expired or has had its login.
        """
        if self.terminals.is_waiting(secret):
            return None
        with self._catalog.write() as connection:
            token_id, host = spend_approval(connection, secret)
            login = pass_on_login(
                connection, token_id, f"tensorloft login on {host}", self._lifetime_s
            )
        if login is None:
            raise Unauthenticated(
                "the code was refused or has expired; run `tensorloft login` again"
            )
        return login
