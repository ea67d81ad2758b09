"""Judging a history. An alarm is surely wrong, and what may be intended is only a note."""

from collections.abc import Iterator

import numpy as np

from tensorloft_server.programs.blocks import Values
from tensorloft_server.programs.findings.evidence import Evidence, Verdict
from tensorloft_server.programs.findings.figures import Flaw
from tensorloft_server.programs.findings.history import History
from tensorloft_server.programs.findings.spikes import spikes
from tensorloft_server.programs.findings.unchanged import (
    Standstill,
    identical_checkpoints,
    zero_adapters,
)
from tensorloft_server.programs.model_parts import Part


def judge(history: History, norms: Values) -> list[Verdict]:
    if not len(history.tensors):
        return []
    with np.errstate(all="ignore"):
        evidence = Evidence(history, norms)
        return [
            *_first_nonfinite(evidence, history),
            *spikes(evidence),
            *zero_adapters(evidence),
            *identical_checkpoints(evidence),
            *Standstill(evidence).verdicts(),
        ]


def _first_nonfinite(evidence: Evidence, history: History) -> Iterator[Verdict]:
    parts, flawed = evidence.tensors.parts, evidence.broken
    if not (is_sure := bool(flawed.any())):
        # These have had infinities from the start. One that stays as it is may be a mask.
        is_trained = (parts == Part.WEIGHT) | (parts == Part.OPTIMIZER)
        flawed = (evidence.flaws > Flaw.NONE) & is_trained & ~(history.updates == 0).any(0)
    if not flawed.any():
        return
    row = int(flawed.any(1).argmax())
    found = np.flatnonzero(flawed[row])
    found = found[np.argsort(parts[found], kind="stable")]
    flaws = set(evidence.flaws[row, found].tolist())
    what = " or ".join(
        w for f, w in ((Flaw.NAN, "NaN"), (Flaw.INFINITY, "infinities")) if f in flaws
    )
    before = f"; the checkpoint at step {evidence.steps[row - 1]:,} had none" if row else ""
    message = (
        f"{evidence.listed_with_verb(found)} {what} at step {evidence.steps[row]:,}{before}. "
        "The usual causes are too high a learning rate, an overflow in float16, or a division "
        "by zero in the loss."
    )
    yield evidence.verdict("nonfinite", row, found, message, is_alarm=is_sure)
