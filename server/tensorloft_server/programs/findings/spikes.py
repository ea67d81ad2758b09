"""The rule for a tensor whose update jumps beyond its own history and beyond its peers'.

It works on the logarithms of the updates' norms. Subtracting each tensor's own recent median
leaves how far it jumped. Subtracting the median jump of the other tensors then removes what they
all share: a warm-up, a drop in the rate, or a longer gap between two checkpoints.
"""

import math
from collections.abc import Iterator
from typing import Final

import numpy as np

from tensorloft_server.programs.blocks import Values
from tensorloft_server.programs.findings.evidence import Evidence, Verdict

WINDOW: Final = 8
"""How many earlier updates make a tensor's history."""
_LEAST_HISTORY: Final = 2
_LEAST_PEERS: Final = 3
_JUMP: Final = math.log(8)
_MARGIN: Final = math.log(3)
_LEAST_VALUES: Final = 8
"""The update of a smaller tensor is too erratic to judge."""
_LEAST_RELATIVE: Final = 1e-5
_LEAST_RELATIVE_IF_COARSE: Final = 2.0**-7
_LEAST_RELATIVE_IF_IDLE: Final = 0.5
"""For a tensor with no history of change. Less than this may be a layer that was unfrozen."""


def spikes(evidence: Evidence) -> Iterator[Verdict]:
    tensors = evidence.tensors
    logs = np.log(np.where(evidence.updates > 0, evidence.updates, np.nan))
    least = np.where(tensors.is_coarse, _LEAST_RELATIVE_IF_COARSE, _LEAST_RELATIVE)
    matters = (evidence.relative_updates >= least) & (tensors.sizes >= _LEAST_VALUES)
    suspects = matters & ~(_over_record(logs) < _MARGIN)
    for row in np.flatnonzero(suspects.any(1)).tolist():
        ratios = np.where(suspects[row], _jumps(evidence, logs, row), np.nan)
        if len(found := np.flatnonzero(ratios >= _JUMP)):
            found = found[np.argsort(-ratios[found], kind="stable")]
            times = float(f"{math.exp(ratios[found[0]]):.2g}")
            message = (
                f"{evidence.listed(found)} changed {'about' if len(found) == 1 else 'up to'} "
                f"{times:,.0f} times as much as usual between steps {evidence.steps[row - 1]:,} "
                f"and {evidence.steps[row]:,}, and the other tensors did not. The usual causes are "
                "a gradient that exploded in that layer, a wrong learning rate for the layer, or "
                "code that writes to its weights."
            )
            yield evidence.verdict("spike", row, found, message, is_alarm=True)


def _over_record(logs: Values) -> Values:
    """Return how far each update passes the tensor's greatest recent one, or NaN with none."""
    level = np.nancumsum(_median(np.diff(logs, axis=0, prepend=np.nan).T))
    levelled = logs - level[:, None]
    record = np.full_like(levelled, np.nan)
    for back in range(1, WINDOW + 1):
        record[back:] = np.fmax(record[back:], levelled[:-back])
    found: Values = levelled - record
    return found


def _jumps(evidence: Evidence, logs: Values, row: int) -> Values:
    """Return the logarithm of how much more than expected each tensor changed, or NaN."""
    past = slice(max(0, row - WINDOW), row)
    has_history = np.isfinite(logs[past]).sum(0) >= _LEAST_HISTORY
    own = np.where(has_history, logs[row] - _median(logs[past]), np.nan)
    kinds = evidence.tensors.kinds
    jumps = own - np.fmax(_median(own), _medians_by_kind(own, kinds))
    # A sparse embedding, or a bias whose gradient is only noise, may jump and still change little.
    per_value = logs[row] - np.log(np.maximum(evidence.tensors.sizes, 1)) / 2
    usual = _medians_by_kind(per_value, kinds)
    over_peers = per_value - np.where(np.isnan(usual), _median(per_value), usual)
    jumps[~((own >= _MARGIN) & (over_peers >= _MARGIN))] = np.nan
    was_idle = ~has_history & (np.isfinite(evidence.updates[past]).sum(0) >= _LEAST_HISTORY)
    relative = evidence.relative_updates[row]
    is_rewritten = was_idle & np.isfinite(relative) & (relative >= _LEAST_RELATIVE_IF_IDLE)
    return np.where(is_rewritten, over_peers, jumps)


def _median(values: Values) -> Values:
    """Return the lower median along the first axis, without NaN, so one of two can stand out."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    middle = np.maximum(np.isfinite(values).sum(0) - 1, 0) // 2
    found: Values = np.take_along_axis(np.sort(values, 0), np.expand_dims(middle, 0), 0)[0]
    return found


def _medians_by_kind(values: Values, kinds: Values) -> Values:
    """Return for each tensor the median of those like it, or NaN if they are too few."""
    ordered = values[np.lexsort((values, kinds))]
    totals, known = np.bincount(kinds), np.bincount(kinds, np.isfinite(values)).astype(np.intp)
    medians = ordered[np.cumsum(totals) - totals + np.maximum(known - 1, 0) // 2]
    found: Values = np.where(known >= _LEAST_PEERS, medians, np.nan)[kinds]
    return found
