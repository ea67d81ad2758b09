"""Settings of users and logins."""

from dataclasses import dataclass
from pathlib import Path

import click

from tensorloft._core.settings.option import option


@dataclass(frozen=True, kw_only=True)
class AccessSettings:
    """The options of `serve` for the first admin and for logins."""

    admin_password_file: Path | None = option(
        None,
        "File with a password for the user `admin`; used only while that user has none.",
        click.Path(exists=True, dir_okay=False, path_type=Path),
    )
    login_days: float = option(
        30.0, "How long a login lasts.", click.FloatRange(0, 3650, min_open=True)
    )
    audit_days: float = option(
        365.0,
        "How long the audit record keeps an entry; 0 is for ever.",
        click.FloatRange(0, 36_500),
    )
