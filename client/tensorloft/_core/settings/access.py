"""Settings of users and logins."""

from dataclasses import dataclass
from pathlib import Path

import click

from tensorloft._core.settings.option import option


@dataclass(frozen=True, kw_only=True)
class AccessSettings:
    """The options of `serve` for the first admin, logins, the audit record and single sign-on."""

    admin_password_file: Path | None = option(
        None,
        "File with a password for the user `admin`; used only while that user has no password.",
        click.Path(exists=True, dir_okay=False, path_type=Path),
    )
    login_days: float = option(
        30.0, "How many days a login lasts.", click.FloatRange(0, 3650, min_open=True)
    )
    audit_days: float = option(
        365.0,
        "How many days the audit record keeps an entry; 0 keeps entries forever.",
        click.FloatRange(0, 36_500),
    )
    oidc_issuer: str | None = option(
        None, "URL of an OpenID Connect provider; turns single sign-on on."
    )
    oidc_client_id: str | None = option(
        None, "This server's client id at the OpenID Connect provider."
    )
    oidc_client_secret_file: Path | None = option(
        None,
        "File with this server's client secret; not needed for a public client.",
        click.Path(exists=True, dir_okay=False, path_type=Path),
    )
    oidc_scopes: str = option("openid profile email", "Scopes to ask the provider for.")
    oidc_groups_claim: str = option("groups", "The claim that lists a person's groups.")
    oidc_roles: str | None = option(
        None,
        "The roles that each group's members get, as GROUP=WORKSPACE:ROLE;... The group * is "
        "everyone. By default a new user is an editor only if there is a single workspace.",
    )
    oidc_admin_group: str | None = option(None, "The group whose members are server admins.")
    oidc_required_group: str | None = option(
        None,
        "The group, or with Google the domain, whose members may sign in; * is everyone whom the "
        "provider knows. Required for single sign-on.",
    )
    oidc_token_days: float = option(
        90.0,
        "Default lifetime, in days, of the API tokens of users who use single sign-on.",
        click.FloatRange(0, 36_500, min_open=True),
    )
