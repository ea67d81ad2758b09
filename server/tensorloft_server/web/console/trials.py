"""A trial's page: its curves, checkpoints, attempts and forks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Final, TypeVar
from urllib.parse import urlencode

from aiohttp import web

from tensorloft_server.runs.series.sampling import evenly
from tensorloft_server.runs.service import ListedAttempt
from tensorloft_server.trees.versions import StoredVersion
from tensorloft_server.web.console import charts, columns, findings
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

T = TypeVar("T")

routes: Final = web.RouteTableDef()

_CHARTS: Final = 6
_LISTED_CHECKPOINTS: Final = 10
_MARKED_CHECKPOINTS: Final = 60


@routes.get("/w/{workspace}/trials/{trial_id}")
@view
def _show(page: PageRequest) -> web.Response:
    browser, caller = page.browsers.trials, page.caller
    summary = browser.summary(caller, whole_number(page.request.match_info["trial_id"]))
    trial = summary.trial
    if trial.workspace_id != caller.workspace_id:
        return page.in_workspace(trial.workspace_id)
    weights = findings.on_trial_page(page, trial)
    attempts = _every(partial(page.domains.runs.list_attempts, caller, trial.id))
    checkpoints = _every(partial(page.domains.trees.list_of_trial, caller, trial.id))
    listed = checkpoints[::-1][:_LISTED_CHECKPOINTS]
    on_line = [each for each, abandoned in checkpoints if not abandoned and each.step is not None]
    marked = [on_line[at] for at in evenly(len(on_line), _MARKED_CHECKPOINTS)]
    nonfinite = page.browsers.nonfinite.among(caller, [*(each for each, _ in listed), *marked])
    marks = [*_attempt_marks(attempts), *_checkpoint_marks(page, marked, nonfinite)]

    scalars, find = {each.tag: each for each in summary.scalars}, page.search_text
    tags = columns.by_interest(sorted(tag for tag in scalars if find in tag.casefold()))
    rows = page.sliced(tags, _CHARTS)
    curves = browser.curves(caller, [trial.id], rows.shown, charts.MOST_POINTS)
    forks = browser.forks(caller, trial.id)
    return page.render(
        "trial",
        trial=trial,
        weights=weights,
        hparams=summary.hparams,
        scalars=scalars,
        rows=rows,
        charts={
            tag: charts.lay_out([charts.Curve(tag, points)], marks, page.query("scale"))
            for tag in rows.shown
            if (points := curves.get((trial.id, tag))) is not None
        },
        attempts=attempts,
        checkpoints=listed,
        checkpoint_count=len(checkpoints),
        unmarked_count=len(on_line) - len(marked),
        nonfinite=nonfinite,
        parents=[each for each in forks if each.child.id == trial.id],
        forks=[each for each in forks if each.child.id != trial.id],
    )


def _every(listing: Callable[[int, str], tuple[list[T], str]]) -> list[T]:
    found, token = listing(1000, "")
    while token:
        more, token = listing(1000, token)
        found += more
    return found


def _attempt_marks(attempts: Sequence[ListedAttempt]) -> Iterator[charts.Mark]:
    """One for each step that the line resumed at, however many ranks did."""
    seen = set()
    for number, (attempt, abandoned, _) in enumerate(attempts, 1):
        if (
            (step := attempt.resumed_step) is not None
            and attempt.is_declared
            and not abandoned
            and step not in seen
        ):
            seen.add(step)
            how = "forked" if attempt.is_fork else "resumed"
            label = f"Attempt {number} {how} at step {step:,}"
            yield charts.Mark("attempt", step, label, f"#attempt-{number}")


def _checkpoint_marks(
    page: PageRequest, versions: Sequence[StoredVersion], nonfinite: dict[int, bool]
) -> Iterator[charts.Mark]:
    for version in versions:
        step, is_bad = version.step or 0, nonfinite.get(version.id)
        label = f"Checkpoint @{version.number}, step {step:,}{', not finite' if is_bad else ''}"
        href = page.url(f"tensors?{urlencode({'ref': version.ref})}")
        yield charts.Mark("checkpoint bad" if is_bad else "checkpoint", step, label, href)
