"""The rules for weights that do not change: all of them, some of them, or an adapter."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Final

import numpy as np

from tensorloft_server.programs.blocks import Values
from tensorloft_server.programs.findings.evidence import Evidence, Verdict

_ADAPTER: Final = re.compile(
    r"(?<![a-z])(lora|adapters?|ia3|vera|lokr|hada|oft)(?![a-z])|prompt_embeddings|prefix_encoder"
)
_BEGINS_AS_ZERO: Final = re.compile(r"(?<![a-z])lora[._](b|up|embedding_a)(?![a-z])")
_SPARSE: Final = re.compile(r"emb|expert|(?<![a-z])(wte|wpe|pos|pe|tables?)(?![a-z])")
"""Tensors that a batch may leave untouched, or that are often fixed."""

_WARM_UP_STEPS: Final = 1
"""A warm-up takes its first step at a rate of zero."""
_SKIPPED_STEPS: Final = 20
"""A loss scaler may skip about this many steps while it looks for its scale."""
_LEAST_UPDATES: Final = 2
_LEAST_UPDATES_IF_STOPPED: Final = 3
_CLEAR_UPDATE: Final = 1e-5
_CLEAR_UPDATE_IF_COARSE: Final = 1e-3
"""If similar tensors change by this share of their norm, rounding explains no standstill."""


def identical_checkpoints(evidence: Evidence) -> Iterator[Verdict]:
    tensors, steps = evidence.tensors, evidence.steps
    counted = tensors.is_weight & (tensors.sizes > 1)  # A counter of epochs may have one axis.
    counted = counted if counted.any() else tensors.is_weight
    is_absent, is_same = np.isnan(evidence.norms[:, counted]), evidence.updates[:, counted] == 0
    repeats = (is_same | is_absent).all(1) & is_same.any(1)
    for is_repeat, group in groupby(range(1, len(steps)), repeats.__getitem__):
        rows = list(group)
        first, last = steps[rows[0] - 1], steps[rows[-1]]
        if not is_repeat or (rows[0] == 1 and last - first <= _WARM_UP_STEPS):
            continue
        columns = np.flatnonzero(evidence.updates[rows[0]] == 0)
        is_coarse = tensors.is_coarse[columns].all()
        message = (
            f"The weights are identical in the {len(rows) + 1:,} checkpoints from step {first:,} "
            f"to step {last:,}. The usual causes are saving a copy of the model that is not being "
            "trained, an optimizer that does not step, or a learning rate "
            + ("too small for 16-bit weights." if is_coarse else "of zero.")
        )
        may_be_rounding = is_coarse and (evidence.updates[: rows[0]] > 0).any()
        is_sure = len(rows) > 1 and last - first > _SKIPPED_STEPS and not may_be_rounding
        yield evidence.verdict("identical", rows[0], columns, message, is_alarm=is_sure)


def zero_adapters(evidence: Evidence) -> Iterator[Verdict]:
    rows = [row for row, step in enumerate(evidence.steps) if step > _WARM_UP_STEPS]
    adapters = evidence.tensors.is_weight & evidence.tensors.named(_BEGINS_AS_ZERO)
    adapters &= ~np.isnan(evidence.norms[-1])
    is_zero = adapters & ~((evidence.norms > 0) | (evidence.flaws > 0)).any(0)
    if rows and len(found := np.flatnonzero(is_zero)):
        row = next((row for row in rows if evidence.norms[row, found[0]] == 0), rows[-1])
        is_all, last = len(found) == adapters.sum(), evidence.steps[-1]
        message = (
            f"{evidence.listed_with_verb(found)} stayed zero up to step {last:,}, so "
            f"{'the adapter' if is_all else 'that part of the adapter'} has no effect. The usual "
            "causes are that the adapter is not in the optimizer, that no gradient reaches it, or "
            "that an untrained copy is saved."
        )
        is_sure = is_all and last > _SKIPPED_STEPS
        yield evidence.verdict("zero_adapter", row, found, message, is_alarm=bool(is_sure))


class Standstill:
    """Which weights stand still while the model trains, and whether that may be meant."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._tensors = tensors = evidence.tensors
        judged = tensors.is_weight & ~np.isnan(evidence.norms[-1])
        if (adapters := judged & tensors.named(_ADAPTER)).any():  # The rest is frozen by design.
            is_zero = tensors.named(_BEGINS_AS_ZERO) & (evidence.norms[-1] == 0)
            judged = adapters & ~is_zero
        self._judged = judged
        changed = (evidence.updates > 0) & judged
        trained = np.flatnonzero(changed.any(1))
        rows = np.arange(len(changed))[:, None]
        last_change = np.where(changed, rows, 0).max(0)
        self._idle = (evidence.updates == 0) & (rows > last_change)
        idle_count = self._idle[trained].sum(0)
        self._never = judged & (last_change == 0) & (idle_count >= _LEAST_UPDATES)
        self._stopped = judged & (last_change > 0) & (idle_count >= _LEAST_UPDATES_IF_STOPPED)
        self._trains = changed.any(0) & ~self._stopped
        recent = evidence.relative_updates[trained[-_LEAST_UPDATES:]]
        self._pace: Values = np.nan_to_num(recent, posinf=1).min(0, initial=1) * self._trains
        """The smaller of each tensor's last two relative updates."""

    def verdicts(self) -> Iterator[Verdict]:
        if not self._trains.any():
            return
        tensors, never = self._tensors, self._never
        has_values = self._evidence.norms[-1] > 0
        is_sparse = tensors.named(_SPARSE)
        steady = self._count_alike(self._pace > 0)
        # In 16 bits, only values near zero take a small step, and a norm's weights have none.
        rounded = never & tensors.is_coarse & has_values
        rounded &= ~tensors.is_matrix | (steady < self._count_alike(self._trains))
        frozen = never & ~rounded
        is_alone = self._count_alike(self._judged) == 1
        has_kin = np.isin(tensors.broad_kinds, tensors.broad_kinds[self._trains]) & ~is_sparse
        odd = frozen & np.where(is_alone, has_kin, steady > 0)
        is_prefix = np.arange(len(never)) < np.argmax(self._trains)
        if 2 * frozen.sum() >= (self._judged & ~rounded).sum():
            has_hole = (odd & ~is_alone & ~is_prefix).any()
            if not has_hole and 2 * (frozen & is_prefix).sum() > frozen.sum():
                yield self._backbone(never)
                return
            odd = frozen
        least = np.where(tensors.is_coarse, _CLEAR_UPDATE_IF_COARSE, _CLEAR_UPDATE)
        is_clear = self._pace >= least
        stopped = (
            self._stopped & ~tensors.is_coarse & ~is_sparse & (self._count_alike(is_clear) > 0)
        )
        yield from self._frozen(odd | stopped, self._lies_between(is_clear) & ~is_sparse)
        if rounded.any():
            yield self._rounding(rounded)

    def _count_alike(self, chosen: Values) -> Values:
        """Return for each tensor how many of the chosen ones are of its kind."""
        found: Values = np.bincount(self._tensors.kinds, chosen)[self._tensors.kinds]
        return found

    def _lies_between(self, chosen: Values) -> Values:
        """Say of each tensor whether most of its kind are chosen, both before it and after it."""
        kinds, at = self._tensors.kinds, np.arange(len(chosen))
        first, last = np.full(len(at), len(at)), np.full(len(at), -1)
        np.minimum.at(first, kinds[chosen], at[chosen])
        np.maximum.at(last, kinds[chosen], at[chosen])
        is_most = 2 * self._count_alike(chosen) > self._count_alike(self._judged)
        found: Values = is_most & (first[kinds] < at) & (at < last[kinds])
        return found

    def _frozen(self, chosen: Values, is_sure: Values) -> Iterator[Verdict]:
        first_idle = self._idle.argmax(0)
        for row in np.unique(first_idle[chosen]).tolist():
            found = np.flatnonzero(chosen & (first_idle == row))
            message = (
                f"{self._since(found, row)}, while {self._trains.sum():,} of the model's "
                f"{self._judged.sum():,} tensors train. The usual causes are parameters that are "
                "missing from the optimizer, that require no gradient, or that the loss does not "
                "use."
            )
            is_alarm = bool(is_sure[found].any())
            yield self._evidence.verdict("frozen", row, found, message, is_alarm=is_alarm)

    def _backbone(self, chosen: Values) -> Verdict:
        found, trains = np.flatnonzero(chosen), np.flatnonzero(self._trains)
        message = (
            f"Only {self._evidence.listed_with_verb(trains)} changed, and the other {len(found):,} "
            "tensors have not. This is expected if the backbone is frozen. Otherwise something "
            "cuts off the gradient, such as a detach or gradient checkpointing."
        )
        row = int(self._idle[:, found[0]].argmax())
        return self._evidence.verdict("backbone", row, found, message, is_alarm=False)

    def _rounding(self, chosen: Values) -> Verdict:
        found = np.flatnonzero(chosen)
        row = int(self._idle[:, found[0]].argmax())
        message = (
            f"{self._since(found, row)}. The usual cause is that "
            f"{self._tensors.entries[found[0]].dtype} rounds small updates away. An optimizer that "
            "keeps a float32 copy of the weights avoids this."
        )
        return self._evidence.verdict("rounding", row, found, message, is_alarm=False)

    def _since(self, columns: Values, row: int) -> str:
        since = self._evidence.steps[row - 1]
        return f"{self._evidence.listed_with_verb(columns)} not changed since step {since:,}"
