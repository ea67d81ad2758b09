"""What the rules judge, and the form of their verdicts."""

from functools import cached_property
from typing import Final, NamedTuple

import numpy as np

from tensorloft._values.findings import Finding
from tensorloft_server.programs.blocks import Values
from tensorloft_server.programs.findings.figures import Flaw
from tensorloft_server.programs.findings.history import History
from tensorloft_server.programs.model_parts import Part

MOST_PATHS: Final = 1000
_NAMES_SHOWN: Final = 2
_NAME_CHARACTERS: Final = 200


class Verdict(NamedTuple):
    """A finding, and the row of the checkpoint that shows it."""

    row: int
    finding: Finding


class Evidence:
    """A history with its norms, and what several rules need of it."""

    def __init__(self, history: History, norms: Values) -> None:
        self.tensors = history.tensors
        self.steps = history.steps
        self.flaws = history.flaws
        self.norms = norms
        is_weight = self.tensors.is_weight
        is_judged = is_weight & ~(self.broken & is_weight).any(1, keepdims=True)
        self.updates: Values = np.where(is_judged, history.updates, np.nan)
        """Of the weights alone, and of no checkpoint whose weights are broken."""
        self.relative_updates: Values = np.where(is_judged, history.relative_updates, np.nan)

    @cached_property
    def broken(self) -> Values:
        """Where a tensor has a value that it surely should not have.

        A mask or a running minimum may have begun with infinities, and a buffer with anything.
        """
        was_finite = np.logical_or.accumulate(self.flaws == Flaw.NONE)
        parts = self.tensors.parts
        has_nan = (self.flaws == Flaw.NAN) & (parts != Part.BUFFER)
        found: Values = (has_nan | (was_finite & (self.flaws > Flaw.NONE))) & (parts != Part.OTHER)
        return found

    def verdict(
        self, kind: str, row: int, columns: Values, message: str, *, is_alarm: bool
    ) -> Verdict:
        paths = [self.tensors.entries[at].path for at in columns[:MOST_PATHS]]
        return Verdict(row, Finding(kind, self.steps[row], paths, message, is_alarm))

    def listed(self, columns: Values) -> str:
        """Name some tensors, as the subject of a sentence."""
        shown = columns if len(columns) <= _NAMES_SHOWN + 1 else columns[:_NAMES_SHOWN]
        *names, last = [self.tensors.names[at][:_NAME_CHARACTERS] for at in shown] + (
            [f"{len(columns) - len(shown):,} more tensors"] if len(shown) < len(columns) else []
        )
        return f"{', '.join(names)} and {last}" if names else last

    def listed_with_verb(self, columns: Values) -> str:
        return f"{self.listed(columns)} {'has' if len(columns) == 1 else 'have'}"
