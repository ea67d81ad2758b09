"""Settings of boards and their pools."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BoardSettings:
    pass
