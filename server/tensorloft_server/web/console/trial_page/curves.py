"""A trial's curves, with their abandoned branches and the marks of resumes and checkpoints."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final
from urllib.parse import urlencode

from tensorloft_server.runs.histories import Branched, History
from tensorloft_server.runs.trials.attempts import Attempt
from tensorloft_server.trees.versions import StoredVersion
from tensorloft_server.web.console import charts, columns
from tensorloft_server.web.console.page_requests import PageRequest, Rows

_CHARTS: Final = 6
_MARKED_RESUMES: Final = 12


@dataclass(frozen=True)
class Samples:
    """The points of one page of a trial's curves, by tag."""

    rows: Rows[str]
    curves: Mapping[str, Branched]


def sample(
    page: PageRequest, history: History, tags: Collection[str], chosen: Attempt | None
) -> Samples:
    every = history.tags() if chosen else tags
    matching = sorted(tag for tag in every if page.search_text in tag.casefold())
    rows = page.sliced(columns.by_interest(matching), _CHARTS)
    return Samples(rows, history.curves(rows.shown, charts.MOST_POINTS, chosen))


def draw(
    page: PageRequest,
    history: History,
    samples: Samples,
    chosen: Attempt | None,
    marks: Sequence[charts.Mark],
) -> dict[str, charts.Chart]:
    """The first line of each chart is the trial's curve, or else the chosen attempt's."""
    drawn = {}
    for tag in samples.rows.shown:
        if tag not in samples.curves:
            continue
        shown, branches = samples.curves[tag]
        if chosen:
            lines = [
                charts.Curve(tag, branches[0].points),
                charts.Curve("The trial", shown, "", True),
            ]
        else:
            lines = [charts.Curve(tag, shown)]
            for attempt_id, points in branches:
                number = history.numbers.get(attempt_id)
                name = f"Abandoned attempt {number}" if number else "Abandoned"
                href = page.link(attempt=attempt_id) if number else ""
                lines.append(charts.Curve(name, points, href, is_faint=True))
        drawn[tag] = charts.lay_out(lines, marks, page.query("scale"))
    return drawn


def resume_marks(page: PageRequest, history: History) -> list[charts.Mark]:
    """Return one for each of the last steps that the line resumed at, however many ranks did."""
    marks = {}
    for attempt in history.attempts:
        step = attempt.resumed_step
        if step is None or step in marks or not attempt.is_declared:
            continue
        if not history.line.is_abandoned(attempt):
            how = "forked" if attempt.is_fork else "resumed"
            label = f"Attempt {history.numbers[attempt.id]} {how} at step {step:,}"
            marks[step] = charts.Mark("attempt", step, label, page.link(attempt=attempt.id))
    return list(marks.values())[-_MARKED_RESUMES:]


def checkpoint_marks(
    page: PageRequest, versions: Sequence[StoredVersion], nonfinite: Mapping[int, bool]
) -> Iterator[charts.Mark]:
    for version in versions:
        step, is_bad = version.step or 0, nonfinite.get(version.id)
        label = f"Checkpoint @{version.number}, step {step:,}{', not finite' if is_bad else ''}"
        href = page.url(f"tensors?{urlencode({'ref': version.ref})}")
        yield charts.Mark("checkpoint bad" if is_bad else "checkpoint", step, label, href)
