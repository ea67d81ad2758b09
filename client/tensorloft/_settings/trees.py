"""Settings of the tensor store."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TreeSettings:
    pass
