"""Pages of experiments, from which boards are launched."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()

_MOST_COLUMNS: Final = 6


@routes.get("/w/{workspace}/experiments")
@view
def _list(page: PageRequest) -> web.Response:
    rows = page.paged(partial(page.domains.runs.list_experiments, page.caller))
    return page.render("experiments", rows=rows)


@routes.get("/w/{workspace}/experiments/{experiment_id}")
@view
def _show(page: PageRequest) -> web.Response:
    runs, caller = page.domains.runs, page.caller
    experiment = runs.experiment(caller, whole_number(page.request.match_info["experiment_id"]))
    if experiment.workspace_id != caller.workspace_id:
        return page.redirect(f"/w/{experiment.workspace_id}/experiments/{experiment.id}")
    rows = page.paged(partial(runs.summarize, caller, experiment.name, ()))
    last = {row.trial.id: {each.tag: each.last for each in row.scalars} for row in rows.shown}
    varied = (
        name
        for row in rows.shown
        for name, value in row.hparams.items()
        if len(rows.shown) == 1 or value != rows.shown[0].hparams.get(name)
    )
    saved = page.domains.trees.of_trials(list(last))
    return page.render(
        "experiment",
        experiment=experiment,
        rows=rows,
        last=last,
        tags=_most_common(tag for values in last.values() for tag in values),
        hparams=_most_common(varied),
        newest={version.trial_id: version for version in saved},
    )


def _most_common(names: Iterable[str]) -> list[str]:
    return sorted(name for name, _ in Counter(names).most_common(_MOST_COLUMNS))
