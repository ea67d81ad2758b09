"""What callers ask of scalars: pages of them, samples, and a summary of each trial."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft_server.runs import hparams
from tensorloft_server.runs.batch import SCALARS_PLUGIN
from tensorloft_server.runs.columns import Columns, joined
from tensorloft_server.runs.curves import GREATEST_STEP, LEAST_STEP, Curve, Curves, RawPlace
from tensorloft_server.runs.names import Trial
from tensorloft_server.runs.source import Selection, SeriesKind
from tensorloft_server.runs.stored import selected
from tensorloft_server.storage import paging

# At 26 bytes a point at worst, a page fits in gRPC's default of 4 MiB.
_PAGE_POINTS: Final = 100_000
_SUMMARY_PAGE_BYTES: Final = MIB
_SUMMARY_BYTES: Final = 80


@dataclass(frozen=True)
class ScalarQuery:
    raw: bool = False
    min_step: int = LEAST_STEP
    max_step: int = GREATEST_STEP
    samples: int = 0
    page_size: int = 0
    page_token: str = ""

    def __post_init__(self) -> None:
        if self.min_step > self.max_step:
            raise InvalidInput(f"min_step {self.min_step} is above max_step {self.max_step}")
        if not 0 <= self.samples <= _PAGE_POINTS:
            raise InvalidInput(f"samples is {self.samples}; give 1 to {_PAGE_POINTS:,}")
        if self.samples and self.raw:
            raise InvalidInput("raw points cannot be sampled; ask for one or the other")
        paging.page_size(self.page_size)


@dataclass(frozen=True)
class ScalarSummary:
    tag: str
    count: int
    last: float
    last_step: int
    least: float
    least_step: int
    greatest: float
    greatest_step: int


@dataclass(frozen=True)
class TrialSummary:
    trial: Trial
    hparams: Mapping[str, hparams.Hparam]
    scalars: Sequence[ScalarSummary]


def scalar_curves(
    connection: sa.Connection, trial_id: int, tags: Collection[str] | None
) -> Iterable[tuple[str, Curve]]:
    curves = Curves(connection)
    for row in selected(connection, SeriesKind.SCALAR, Selection([trial_id], SCALARS_PLUGIN, tags)):
        yield row.tag.decode(), curves.of(trial_id, row.id)


def read_page(curve: Curve, query: ScalarQuery) -> tuple[Columns, str]:
    low, high = query.min_step, query.max_step
    if query.samples:
        return curve.sample(query.samples, low, high), ""
    size = min(query.page_size or _PAGE_POINTS, _PAGE_POINTS)
    if query.raw:
        after = paging.after_key(query.page_token, int, int)
        points, place = curve.raw(RawPlace(after[0], max(0, after[1])) if after else None, size)
        points = points[(low <= points.steps) & (points.steps <= high)]
        return points, paging.page_token(*place) if place else ""
    (first,) = paging.after_key(query.page_token, int) or (low,)
    parts, count = [], 0
    for block in curve.blocks(max(low, first), high):
        parts.append(block[: size + 1 - count])
        if (count := count + len(block)) > size:
            points = joined(parts)
            return points[:size], paging.page_token(int(points.steps[size]))
    return joined(parts), ""


def values_at(curve: Curve, steps: Collection[int]) -> dict[int, float]:
    wanted = np.array(sorted(steps), np.int64)
    found: dict[int, float] = {}
    for block in curve.blocks(min(steps), max(steps)):
        points = block[np.isin(block.steps, wanted)]
        found.update(zip(points.steps.tolist(), points.values.tolist(), strict=True))
    return found


def summarize(
    connection: sa.Connection, trials: Sequence[Trial], tags: Collection[str] | None
) -> list[TrialSummary]:
    """Summarise the first of `trials`, and as many more as fit in a page."""
    summaries, size_bytes = [], 0
    for trial in trials:
        curves = scalar_curves(connection, trial.id, tags)
        scalars = [each for tag, curve in curves if (each := _summary(tag, curve))]
        summaries.append(TrialSummary(trial, hparams.read(connection, trial.id), scalars))
        size_bytes += len(str(summaries[-1].hparams).encode())
        size_bytes += sum(_SUMMARY_BYTES + len(each.tag.encode()) for each in scalars)
        if size_bytes > _SUMMARY_PAGE_BYTES:
            break
    return summaries


def _summary(tag: str, curve: Curve) -> ScalarSummary | None:
    count, notable = 0, []
    for block in curve.blocks():
        count += len(block)
        notable.append(block[np.array([*_extremes(block), -1])])
    if not notable:
        return None
    points = joined(notable)
    last, least, greatest = (
        (float(points.values[index]), int(points.steps[index]))
        for index in (-1, *_extremes(points))
    )
    return ScalarSummary(tag, count, *last, *least, *greatest)


def _extremes(points: Columns) -> tuple[int, int]:
    """Return the indices of the first least and first greatest value, passing over NaN."""
    values = points.values
    least, greatest = np.fmin.reduce(values), np.fmax.reduce(values)
    return int((values == least).argmax()), int((values == greatest).argmax())
