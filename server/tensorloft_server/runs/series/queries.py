"""What callers ask of scalars: pages of them, samples, and a summary of each trial."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._values.hparams import Hparam
from tensorloft_server.runs.series import hparams, run_hparams, scalar_summaries
from tensorloft_server.runs.series.batch import SCALARS_PLUGIN
from tensorloft_server.runs.series.columns import Columns, joined
from tensorloft_server.runs.series.curves import Curve, RawPlace
from tensorloft_server.runs.series.scalar_summaries import ScalarSummary
from tensorloft_server.runs.series.source import Selection, SeriesKind
from tensorloft_server.runs.series.stored import selected
from tensorloft_server.runs.trials.lineage import GREATEST_STEP, LEAST_STEP
from tensorloft_server.runs.trials.registry import Trial
from tensorloft_server.storage import paging

# At 26 bytes a point at worst, a page fits in gRPC's default of 4 MiB.
_PAGE_POINTS: Final = 100_000
_SUMMARY_PAGE_BYTES: Final = MIB
_SUMMARY_BYTES: Final = 80
_TRIALS_READ_TOGETHER: Final = 100


@dataclass(frozen=True)
class PointQuery:
    """Which points of a series to read."""

    raw: bool = False
    min_step: int = LEAST_STEP
    max_step: int = GREATEST_STEP
    samples: int = 0
    page_size: int = 0
    page_token: str = ""
    attempt_id: int = 0

    def __post_init__(self) -> None:
        if self.min_step > self.max_step:
            raise InvalidInput(f"min_step {self.min_step} is above max_step {self.max_step}")
        if not 0 <= self.samples <= _PAGE_POINTS:
            raise InvalidInput(f"samples is {self.samples}; pass 1 to {_PAGE_POINTS:,}")
        if self.samples and self.raw:
            raise InvalidInput("raw points cannot be sampled; ask for one or the other")
        paging.page_size(self.page_size)


@dataclass(frozen=True)
class TrialSummary:
    """A trial with its hyperparameters and a summary of each of its curves."""

    trial: Trial
    hparams: Mapping[str, Hparam]
    scalars: Sequence[ScalarSummary]


def read_whole(curves: Iterable[Curve], query: PointQuery, taken: int) -> list[Columns]:
    """Return the first curves, as many as fit whole in a page that has `taken` points already."""
    room, found = min(query.page_size or _PAGE_POINTS, _PAGE_POINTS) - taken, []
    for curve in curves:
        if (room := room - curve.stored_count) < 0:
            break
        found.append(read_page(curve, replace(query, page_token=""))[0])
    return found


def read_page(curve: Curve, query: PointQuery) -> tuple[Columns, str]:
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


def summarize(
    connection: sa.Connection, trials: Sequence[Trial], tags: Collection[str] | None
) -> list[TrialSummary]:
    """Summarise the first of `trials`, and as many more as fit in a page."""
    summaries, size_bytes = [], 0
    for start in range(0, len(trials), _TRIALS_READ_TOGETHER):
        part = trials[start : start + _TRIALS_READ_TOGETHER]
        ids, rows = [trial.id for trial in part], defaultdict(list)
        indexed, selection = hparams.indexed(connection, ids), Selection(ids, SCALARS_PLUGIN, tags)
        for row in selected(connection, SeriesKind.SCALAR, selection, *scalar_summaries.COLUMNS):
            rows[row.trial_id].append(row)
        for trial in part:
            scalars = [s for row in rows[trial.id] if (s := scalar_summaries.of_row(row))]
            is_stale = trial.summaries_stale
            values = run_hparams.shown(connection, trial.id) if is_stale else indexed[trial.id]
            summaries.append(TrialSummary(trial, dict(sorted(values.items())), scalars))
            size_bytes += len(str((values, trial)).encode())
            size_bytes += sum(_SUMMARY_BYTES + len(each.tag.encode()) for each in scalars)
            if size_bytes > _SUMMARY_PAGE_BYTES:
                return summaries
    return summaries
