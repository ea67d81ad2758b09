"""Line charts, laid out for `charts.html` to draw. Places are percentages from the top left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorloft_server.runs.series.columns import Columns

Floats = NDArray[np.float64]

MOST_POINTS: Final = 400
# A value this many interquartile ranges out would flatten everything else.
_OUTLYING: Final = 30
_LARGEST: Final = 1e300
_SUFFIXES: Final = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


class Curve(NamedTuple):
    """Points to draw, with the name and the address that the legend gives them."""

    name: str
    points: Columns
    href: str = ""
    is_faint: bool = False
    """It is there for comparison, and may leave the chart so that the others keep their shape."""


class Unit(NamedTuple):
    """What the horizontal axis counts: how many steps make one, and what follows each number."""

    steps: int = 1
    suffix: str = ""


_STEPS: Final = Unit()


class Mark(NamedTuple):
    """Something that happened at a step. Its `kind` is a class of the style sheet."""

    kind: str
    step: int
    label: str
    href: str = ""


@dataclass(frozen=True)
class Line:
    """A curve as it is drawn."""

    name: str
    href: str
    path: str
    dots: str
    """The path of the points that have no neighbour to be joined to."""
    first_nonfinite: tuple[float, Mark] | None
    is_faint: bool


@dataclass(frozen=True)
class Chart:
    """Lines and marks, and each axis's places with their labels."""

    lines: Sequence[Line]
    marks: Sequence[tuple[float, Mark]]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    is_cut: bool
    """Some finite values lie outside the chart."""


class _Axis(NamedTuple):
    """A range of values, which is never empty."""

    low: float
    high: float

    def place(self, value: float) -> float:
        return round((value - self.low) / (self.high - self.low) * 100, 2)

    def ticks(self, least_gap: float = 0) -> tuple[list[float], float]:
        """Return up to eight round values, and the gap between them."""
        rough = max((self.high - self.low) / 7, least_gap)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(each * power for each in (1, 2, 5, 10, 20) if each * power >= rough)
        first, last = math.ceil(self.low / gap), math.floor(self.high / gap)
        return [number * gap for number in range(first, last + 1)], gap


def lay_out(
    curves: Sequence[Curve],
    marks: Sequence[Mark] = (),
    scale: str = "",
    unit: Unit = _STEPS,
    reach: Sequence[float] = (),
) -> Chart:
    """Place curves and marks on axes that fit them.

    Args:
        scale: "log", "full", or else linear without the values that are far out.
        reach: Values that a linear axis includes even if no curve does.
    """
    is_log = scale == "log"
    with np.errstate(all="ignore"):
        heights = [_heights(each.points.values, is_log) for each in curves]
    finite = [each[np.isfinite(each)] for each in heights]
    is_whole = scale in ("log", "full")
    low, high = _value_range([each for each in finite if len(each)], is_whole)
    main = [own for each, own in zip(curves, finite, strict=True) if len(own) and not each.is_faint]
    if not is_whole and main and any(each.is_faint for each in curves):
        least, greatest = _value_range(main, is_whole)
        span = (greatest - least) / 2 or math.inf
        low, high = min(least, max(low, least - span)), max(greatest, min(high, greatest + span))
    low, high = min([low, *reach]), max([high, *reach])
    is_cut = any(
        np.count_nonzero((low <= own) & (own <= high)) < np.isfinite(curve.points.values).sum()
        for curve, own in zip(curves, finite, strict=True)
    )
    margin = _margin(low, high, is_log)
    y = _Axis(low - margin, high + margin)

    steps = [int(each.points.steps[at]) for each in curves if len(each.points) for at in (0, -1)]
    steps += [mark.step for mark in marks]
    first, last = float(min(steps, default=0)), float(max(steps, default=0))
    room = 0 if last > first else max(1, abs(last) * 1e-9)
    x = _Axis(first - room, last + room)

    x_ticks, x_gap = _Axis(x.low / unit.steps, x.high / unit.steps).ticks(least_gap=1)
    return Chart(
        [_line(curve, own, x, y) for curve, own in zip(curves, heights, strict=True)],
        [(x.place(mark.step), mark) for mark in marks],
        [(x.place(each * unit.steps), _label(each, x_gap) + unit.suffix) for each in x_ticks],
        [(round(100 - y.place(height), 2), text) for height, text in _y_ticks(y, is_log)],
        is_cut,
    )


def _heights(values: Floats, is_log: bool) -> Floats:
    bounded = np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)
    return np.log10(np.where(bounded > 1 / _LARGEST, bounded, np.nan)) if is_log else bounded


def _value_range(curves: Sequence[Floats], whole: bool) -> tuple[float, float]:
    if not curves:
        return 0, 1
    values = np.concatenate(curves)
    lower, upper = np.quantile(values, [0.25, 0.75])
    if not whole and upper > lower:
        # Where the curves begin is no outlier, however far they then fall.
        starts = [each[0] for each in curves]
        lower, upper = min(lower, *starts), max(upper, *starts)
        reach = (upper - lower) * _OUTLYING
        if values.min() < lower - reach or upper + reach < values.max():
            reach = upper - lower
            values = values[(lower - reach <= values) & (values <= upper + reach)]
    return float(values.min()), float(values.max())


def _margin(low: float, high: float, is_log: bool) -> float:
    """Return the room above and below the values, which gives even a flat curve a range."""
    if is_log:
        return min(max((high - low) * 0.05, 1e-9), 1) if high > low else 0.1
    margin = max((high - low) * 0.05, abs(high) * 1e-9) if high > low else abs(high) * 0.1
    return margin if margin > 1 / _LARGEST else 1


def _line(curve: Curve, heights: Floats, x: _Axis, y: _Axis) -> Line:
    steps, values = curve.points.steps, curve.points.values
    with np.errstate(all="ignore"):
        across = (steps - x.low) / (x.high - x.low) * 100
        down = (100 - (heights - y.low) / (y.high - y.low) * 100).clip(-1000, 1100)
    drawn = np.flatnonzero(np.isfinite(heights))
    paths: tuple[list[str], list[str]] = [], []
    for run in np.split(drawn, np.flatnonzero(np.diff(drawn) > 1) + 1) if len(drawn) else ():
        pairs = zip(across[run].tolist(), down[run].tolist(), strict=True)
        points = " ".join(f"{a:.2f},{b:.2f}" for a, b in pairs)
        paths[len(run) == 1].append(f"M{points}h0")
    first_nonfinite = None
    for at in np.flatnonzero(~np.isfinite(values))[:1]:
        step, what = int(steps[at]), "NaN" if np.isnan(values[at]) else "infinity"
        label, nan_steps = f"First {what} at step {step:,}", steps[np.isnan(values)]
        if what != "NaN" and len(nan_steps):
            label += f", first NaN at step {int(nan_steps[0]):,}"
        first_nonfinite = x.place(step), Mark("nonfinite", step, label)
    path, dots = map("".join, paths)
    return Line(curve.name, curve.href, path, dots, first_nonfinite, curve.is_faint)


def _label(value: float, gap: float) -> str:
    """Write a tick with just the digits that tell it from its neighbours."""
    if not value:
        return "0"
    digits = max(math.floor(math.log10(abs(value))) - math.floor(math.log10(gap)) + 1, 3)
    for size, suffix in _SUFFIXES:
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value:.{digits}g}"


def _y_ticks(y: _Axis, is_log: bool) -> list[tuple[float, str]]:
    if not is_log:
        values, gap = y.ticks()
        return [(each, _label(each, gap)) for each in values]
    if y.high - y.low > 2.5:
        return [(each, f"1e{each:.0f}") for each in y.ticks(least_gap=1)[0]]
    if y.high - y.low > 1:
        powers = range(math.floor(y.low), math.ceil(y.high))
        values, gap = [each * 10.0**power for power in powers for each in (1, 2, 5)], math.inf
    else:
        values, gap = _Axis(10**y.low, 10**y.high).ticks()
    ticks = [(math.log10(each), _label(each, min(each, gap))) for each in values]
    return [each for each in ticks if y.low <= each[0] <= y.high]
