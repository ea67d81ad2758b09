"""Settings of programs."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ProgramSettings:
    pass
