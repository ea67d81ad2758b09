"""The first step at which two runs' checkpoints differ."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tensorloft._core.errors import NotFound
from tensorloft._values.findings import RunDifference
from tensorloft._values.hparams import Hparam
from tensorloft._values.structure.paths import Path
from tensorloft_server.programs.findings.figures import Figures, TensorList, updates_between
from tensorloft_server.programs.findings.records import Measured
from tensorloft_server.trees.versions import StoredVersion

Changes = dict[Path, float | None]
"""The tensors that differ, the largest first, each with its relative norm if that is known."""


class Run(NamedTuple):
    """One side of the comparison: a trial's line, or the versions of a plain tree, by step."""

    name: str
    stored: Mapping[int, StoredVersion]
    measured: Mapping[int, Measured]
    hparams: Mapping[str, Hparam]

    @property
    def steps(self) -> set[int]:
        return self.stored.keys() | self.measured.keys()


def first_difference(
    a: Run,
    b: Run,
    diff: Callable[[StoredVersion, StoredVersion], Changes],
    figures_at: Callable[[Run, int], Figures],
) -> RunDifference | None:
    """Compare stored checkpoints by `diff`, and deleted ones by what was measured of them."""
    if not (steps := sorted(a.steps & b.steps)):
        raise NotFound(
            f"{a.name!r} and {b.name!r} have no checkpoint at the same step; save both runs at the "
            "same steps, or compare two versions with `tensorloft diff`"
        )
    last_equal_step = None
    for step in steps:
        if step in a.stored and step in b.stored:
            one, other = a.stored[step], b.stored[step]
            changes = {} if one.manifest_digest == other.manifest_digest else diff(one, other)
            refs = one.ref, other.ref
        else:
            changes, refs = _changes(figures_at(a, step), figures_at(b, step)), None
        if changes:
            hparams = _unequal(a.hparams, b.hparams)
            sizes = list(changes.values())
            return RunDifference(step, list(changes), sizes, hparams, last_equal_step, refs)
        last_equal_step = step
    return None


def _changes(a: Figures, b: Figures) -> Changes:
    every = TensorList.union([b.tensors, a.tensors])
    sizes, ranks = np.full(len(every), np.nan), np.full(len(every), np.inf)
    own, theirs = b.tensors.shared_with(a.tensors)
    relative = updates_between(a, b)["relative"][own]
    sizes[own] = relative
    with np.errstate(all="ignore"):  # Without sketches, the norms' difference is a lower bound.
        least = np.abs(b.values["norm"][own] / a.values["norm"][theirs] - 1)
    is_flawed = (b.values["flaw"][own] | a.values["flaw"][theirs]) > 0
    ranks[own] = np.where(is_flawed, np.inf, np.where(np.isnan(relative), least, relative))
    return {
        every.entries[at].path: None if np.isnan(sizes[at]) else float(sizes[at])
        for at in np.lexsort((-ranks, every.parts))
        if sizes[at] != 0
    }


def _unequal(a: Mapping[str, Hparam], b: Mapping[str, Hparam]) -> dict[str, tuple[Hparam, Hparam]]:
    pairs = {name: (a.get(name), b.get(name)) for name in sorted(a.keys() | b.keys())}
    # By their text too, since NaN does not equal itself.
    return {name: (x, y) for name, (x, y) in pairs.items() if x != y and repr(x) != repr(y)}
