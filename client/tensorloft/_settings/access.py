"""Settings of users and logins."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class AccessSettings:
    pass
