"""The table of a trial's checkpoints, in which the best and those with an alias always appear."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from tensorloft_server.runs.series.sampling import evenly
from tensorloft_server.trees.standings import Best, Standings
from tensorloft_server.trees.versions import Metric, StoredVersion
from tensorloft_server.web.console import columns
from tensorloft_server.web.console.page_requests import PageRequest, Rows
from tensorloft_server.web.console.trial_page.paging import section_rows

_MARKED: Final = 60
_SCORE_COLUMNS: Final = 4
_TAGS_TRIED: Final = 8


@dataclass(frozen=True)
class Checkpoints:
    """What `trial/checkpoints.html` shows, and what the curves mark."""

    rows: Rows[StoredVersion]
    listed: Sequence[StoredVersion]
    """The rows, with the best checkpoint and those that have an alias, newest first."""
    best: Best | None
    kept_ids: Collection[int]
    """The ids of those that are not abandoned."""
    scores: Mapping[str, Mapping[int, float]]
    """By tag, and then by id."""
    marked: Sequence[StoredVersion]
    is_marked_sample: bool


def describe(page: PageRequest, standings: Standings, tags: Collection[str]) -> Checkpoints:
    every = standings.oldest_first[::-1]
    rows = section_rows(page, "checkpoints", every)
    given = {tag for each in rows.shown for tag in each.metrics}
    ranking = [
        Metric(tag, mode == "max")
        for tag in columns.by_interest(sorted({*tags, *given}))
        if (mode := columns.better_side(tag))
    ][:_TAGS_TRIED]
    best = standings.best(ranking)
    ids = {each.id for each in rows.shown} | ({best.version.id} if best else set())
    listed = [each for each in every if each.id in ids or each.aliases]

    scores: dict[str, dict[int, float]] = {}
    first = [best.metric.tag] if best else []
    for tag in dict.fromkeys([*first, *(each.tag for each in ranking), *sorted(given)]):
        if len(scores) < _SCORE_COLUMNS and (found := standings.scores(listed, tag)):
            scores[tag] = found
    stepped = [each for each in standings.on_line if each.step is not None]
    marked = [stepped[at] for at in evenly(len(stepped), _MARKED)]
    kept_ids = {each.id for each in standings.on_line}
    return Checkpoints(rows, listed, best, kept_ids, scores, marked, len(marked) < len(stepped))
