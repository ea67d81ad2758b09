"""Pages of experiments, where trials are compared and boards are launched."""

from collections.abc import Sequence
from typing import Final

from aiohttp import web

from tensorloft._core.errors import InvalidInput
from tensorloft_server.runs import overviews
from tensorloft_server.runs.series.columns import joined
from tensorloft_server.runs.series.queries import TrialSummary
from tensorloft_server.runs.tables import trials as trial_rows
from tensorloft_server.runs.trials.registry import Trial
from tensorloft_server.trees import retention
from tensorloft_server.web.console import charts, columns
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()

# Default columns come from this many trials. The list to choose from has every trial's.
_SAMPLED_TRIALS: Final = 200
_LEADING: Final = 5
_MOST_CHARTED: Final = 10
_SHOWN_STATES: Final = {"running": ["running"], "failed": ["failed", "crashed"]}


@routes.get("/w/{workspace}/experiments")
@view
def _list(page: PageRequest) -> web.Response:
    every = overviews.newest_first(page.domains.runtime.catalog, page.caller)
    words, states = page.search_text.split(), _SHOWN_STATES.get(page.query("show"), [])
    matching = [
        each
        for each in every
        if all(word in each.name.casefold() for word in words)
        and (not states or any(each.states[state] for state in states))
    ]
    ids = set(_ticked(page, "experiment"))
    ticked = {each.id: each.name for each in every if each.id in ids}
    return page.render("experiments", rows=page.sliced(matching), total=len(every), ticked=ticked)


@routes.get("/w/{workspace}/experiments/{experiment_id}")
@view
def _show(page: PageRequest) -> web.Response:
    runs, browser, caller = page.domains.runs, page.browsers.trials, page.caller
    experiment = runs.experiment(caller, whole_number(page.request.match_info["experiment_id"]))
    if experiment.workspace_id != caller.workspace_id:
        return page.in_workspace(experiment.workspace_id)
    errors = _mistakes(page, experiment.id)
    where, sort = ("" if name in errors else page.query(name).strip() for name in ("where", "sort"))
    names = browser.names(caller, experiment.id, None if page.query("pick") else _SAMPLED_TRIALS)
    with page.domains.runtime.catalog.read() as connection:
        kept_by = retention.last_metric(connection, trial_rows.c.experiment_id == experiment.id)
    sort = sort or columns.default_sort(names, kept_by)
    sorted_by = columns.used_by(sort, names)
    chosen = [columns.parse(each) for each in page.query_all("column")] or [
        *columns.used_by(where, names),
        *columns.defaults(names, experiment.trial_count),
    ]
    # What decides the order comes first, where a narrow screen has it beside the name.
    shown = list(dict.fromkeys([*sorted_by, *chosen]))
    tags = list(dict.fromkeys(each.name for each in shown if not each.is_hparam))

    def listing(start: int, size: int) -> tuple[list[TrialSummary], int]:
        return browser.page(caller, experiment, tags, where, sort, start, size)

    rows = page.positioned(listing)
    known = runs.trials_of(caller.workspace_id, (), _ticked(page, "trial"))
    charted = [each for each in known if each.experiment_id == experiment.id]
    ticked = {each.id: each.name for each in charted}
    if not (ticked and rows.shown):
        leading = listing(0, _LEADING)[0] if rows.previous else rows.shown[:_LEADING]
        charted = [row.trial for row in leading]
    metric = page.query("metric") or next(iter([*tags, *columns.by_interest(names.tags)]), "")
    newest = page.browsers.trees.newest_of_trials(caller, [row.trial.id for row in rows.shown])
    every = {(True, name) for name in names.hparams} | {(False, tag) for tag in names.tags}
    return page.render(
        "experiment",
        400 if errors else 200,
        errors=errors,
        experiment=experiment,
        rows=rows,
        sort=sort,
        columns=shown,
        left_out=len(every - {(each.is_hparam, each.name) for each in shown}),
        names=names,
        column=columns.Column,
        ticked=ticked,
        metric=metric,
        metrics=sorted({metric, *tags, *names.tags}),
        charted=[each.id for each in charted[:_MOST_CHARTED]],
        chart=_chart(page, charted[:_MOST_CHARTED], metric) if metric and charted else None,
        newest=newest,
    )


def _mistakes(page: PageRequest, experiment_id: int) -> dict[str, str]:
    errors: dict[str, str] = {}
    for field in filter(page.query, ("where", "sort")):
        where = "" if errors else page.query("where")
        sort = page.query("sort") if field == "sort" else ""
        try:
            page.browsers.trials.check_search(page.caller, experiment_id, where, sort)
        except InvalidInput as error:
            errors[field] = f"this {str(error).partition(' ')[2]}"
    return errors


def _ticked(page: PageRequest, name: str) -> list[int]:
    numbers = dict.fromkeys(map(whole_number, page.query_all(name)))
    return [each for each in numbers if each < 2**31]


def _chart(page: PageRequest, trials: Sequence[Trial], tag: str) -> charts.Chart:
    ids = [each.id for each in trials]
    found = page.browsers.trials.curves(page.caller, ids, [tag], charts.MOST_POINTS)
    curves = [
        charts.Curve(
            each.name, found.get((each.id, tag), joined([])), page.url(f"trials/{each.id}")
        )
        for each in trials
    ]
    return charts.lay_out(curves, scale=page.query("scale"))
