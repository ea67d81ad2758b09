"""Pages of experiments, from which boards are launched."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft_server.web.console.visits import Visit, view, whole_number

routes: Final = web.RouteTableDef()

_MOST_COLUMNS: Final = 6


@routes.get("/w/{workspace}/experiments")
@view
def _list(visit: Visit) -> web.Response:
    rows = visit.paged(partial(visit.domains.runs.list_experiments, visit.caller))
    return visit.render("experiments", rows=rows)


@routes.get("/w/{workspace}/experiments/{experiment_id}")
@view
def _show(visit: Visit) -> web.Response:
    runs, caller = visit.domains.runs, visit.caller
    experiment = runs.experiment(caller, whole_number(visit.request.match_info["experiment_id"]))
    if experiment.workspace_id != caller.workspace_id:
        return visit.redirect(f"/w/{experiment.workspace_id}/experiments/{experiment.id}")
    rows = visit.paged(partial(runs.summarize, caller, experiment.name, ()))
    last = {row.trial.id: {each.tag: each.last for each in row.scalars} for row in rows.shown}
    varied = (
        name
        for row in rows.shown
        for name, value in row.hparams.items()
        if len(rows.shown) == 1 or value != rows.shown[0].hparams.get(name)
    )
    saved = visit.domains.trees.of_trials(list(last))
    return visit.render(
        "experiment",
        experiment=experiment,
        rows=rows,
        last=last,
        tags=_commonest(tag for values in last.values() for tag in values),
        hparams=_commonest(varied),
        newest={version.trial_id: version for version in saved},
    )


def _commonest(names: Iterable[str]) -> list[str]:
    return sorted(name for name, _ in Counter(names).most_common(_MOST_COLUMNS))
