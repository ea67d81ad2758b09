"""Laying out the map of a trial's updates: tensors down, steps across.

A map has a bounded number of cells. Where a cell covers several tensors or checkpoints, it shows
the one that most needs to be seen, and leads to that one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np

from tensorloft._values.findings import Finding
from tensorloft_server.programs.blocks import Values
from tensorloft_server.programs.findings.history import History
from tensorloft_server.programs.findings.records import Measured

MOST_COLUMNS: Final = 50
LEVELS: Final = 8
_TICKS: Final = 6
_LEAST_RANGE: Final = 30.0
"""The colours span at least this factor, so that a calm run looks calm."""
_SAMPLE_CELLS: Final = 20_000
# What a cell prefers to show. Within a rank, it shows the larger update.
_VECTOR, _MATRIX, _FROZEN, _SPIKE, _NOT_FINITE = 1.0, 2.0, 3.0, 4.0, 5.0


class Cell(NamedTuple):
    """One tensor's update at one checkpoint."""

    style: str
    checkpoint_id: int
    tensor: int
    title: str


class Band(NamedTuple):
    """A row of the map."""

    name: str
    """Of its first tensor, or of one with an alarm, without what all the names begin with."""
    size: int
    start: int
    """Its first tensor's position among those of the whole map."""
    alarms: bool
    cells: list[Cell]


@dataclass(frozen=True)
class UpdateMap:
    """A map, ready to be drawn."""

    bands: list[Band]
    prefix: str
    ticks: list[int | None]
    """For each column, its last step if that is to be shown."""
    low: float
    high: float
    styles: set[str]
    is_pooled: bool


def lay_out(
    history: History,
    findings: Sequence[tuple[Measured, Finding]],
    tensors: Values,
    most_rows: int,
) -> UpdateMap | None:
    """Return the map of these tensors, or None if they have no update yet."""
    if len(history.checkpoints) < 2 or not len(tensors):
        return None
    relative = history.relative_updates[1:, tensors]
    is_flawed = history.flaws[1:, tensors] > 0
    is_flawed &= (relative != 0) | ~(history.flaws[:1, tensors] > 0)  # A mask is only unchanged.
    marks = _marks(history, findings)[1:, tensors]
    # A bias that began as zero always has a large relative update, and would hide the matrices.
    ranks = np.where(history.tensors.is_matrix[tensors], _MATRIX, _VECTOR).astype(np.float32)
    with np.errstate(all="ignore"):
        sizes = np.log(relative).clip(-40, 40) / 100 + 0.5
    urgency = np.fmax(np.maximum(ranks * (relative > 0), marks) + sizes, is_flawed * _NOT_FINITE)
    low, high = _range(history)
    rows, columns = _edges(len(tensors), most_rows), _edges(len(relative), MOST_COLUMNS)
    names = [history.tensors.names[at] for at in tensors]
    prefix = _common_prefix(names)
    bands = []
    for top, bottom in pairwise(rows):
        across = urgency[:, top:bottom].argmax(1) + top
        best = urgency[np.arange(len(across)), across].tolist()
        chosen = [max(range(*span), key=best.__getitem__) for span in pairwise(columns)]
        at = chosen, across[chosen]
        values = relative[at].astype(float)
        with np.errstate(all="ignore"):
            levels = (np.log(values / low) / np.log(high / low) * LEVELS).clip(0, LEVELS - 1)
        facts = zip(
            *(e.tolist() for e in (at[1], values, levels, is_flawed[at], marks[at])), strict=True
        )
        cells = []
        for row, (tensor, value, level, has_flaw, mark) in zip(chosen, facts, strict=True):
            style, words = _shown(value, level, has_flaw)
            checkpoint = history.checkpoints[row + 1]
            title = f"{names[tensor].removeprefix(prefix)}, step {checkpoint.step:,}: {words}"
            style += " spike" * (mark == _SPIKE)
            cells.append(Cell(style, checkpoint.id, int(tensors[tensor]), title))
        alarms = marks[:, top:bottom].any(0) | is_flawed[:, top:bottom].any(0)
        name = names[top + int(alarms.argmax())].removeprefix(prefix)
        bands.append(Band(name, bottom - top, top, bool(alarms.any()), cells))
    gap = -(-(len(columns) - 1) // _TICKS)
    ticks = [None if at % gap else history.steps[end] for at, end in enumerate(columns[1:])]
    styles = {word for band in bands for cell in band.cells for word in cell.style.split()}
    is_pooled = len(tensors) > most_rows or len(relative) > MOST_COLUMNS
    return UpdateMap(bands, prefix, ticks, low, high, styles, is_pooled)


def _marks(history: History, findings: Sequence[tuple[Measured, Finding]]) -> Values:
    """Return the rank that an alarm gives each update, or 0."""
    marks = np.zeros_like(history.relative_updates)
    rows = {each.id: row for row, each in enumerate(history.checkpoints)}
    alarms = [(rows[at.id], each) for at, each in findings if each.is_alarm and at.id in rows]
    columns = {e.path: at for at, e in enumerate(history.tensors.entries)} if alarms else {}
    for row, finding in alarms:
        named = [columns[path] for path in finding.paths if path in columns]
        if finding.kind == "spike":
            marks[row, named] = _SPIKE
        elif finding.kind in ("frozen", "zero_adapter"):
            marks[row:, named] = _FROZEN
    return marks


def _shown(relative: float, level: float, has_flaw: bool) -> tuple[str, str]:
    if has_flaw:
        return "nan", "NaN or infinity"
    if relative != relative:
        return "unknown", "not known"
    if relative == 0:
        return "same", "unchanged"
    return f"u{int(level)}", "changed from zero" if relative == np.inf else f"{relative:.2g}"


def _range(history: History) -> tuple[float, float]:
    """Return the ends of the colours' scale, which is the same on every page of a trial's map."""
    sample = history.relative_updates[:, history.tensors.is_weight].ravel()
    sample = sample[:: len(sample) // _SAMPLE_CELLS * 2 + 1]
    if not len(sample := sample[(sample > 0) & np.isfinite(sample)]):
        return 1 / _LEAST_RANGE, 1.0
    low, middle, high = np.quantile(sample, [0.03, 0.5, 0.995]).tolist()
    high = max(high, middle * _LEAST_RANGE)
    return float(f"{low:.1g}"), float(f"{high:.1g}")


def _edges(count: int, most: int) -> list[int]:
    parts = min(count, most)
    return [count * part // parts for part in range(parts + 1)]


def _common_prefix(names: Sequence[str]) -> str:
    first, last = (each.split(".")[:-1] for each in (min(names), max(names)))
    shared = ""
    for word, other in zip(first, last, strict=False):
        if word != other or not all(name.startswith(f"{shared}{word}.") for name in names):
            break
        shared += f"{word}."
    return shared if len(shared) > len("layers.") else ""
