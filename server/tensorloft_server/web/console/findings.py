"""Pages of a trial's weights: its findings, the map of its updates, and where two runs differ."""

from typing import Final, NamedTuple
from urllib.parse import urlencode

import numpy as np
from aiohttp import web

from tensorloft._core.errors import InvalidInput, NotFound, wire_error
from tensorloft._values.structure.paths import dotted
from tensorloft_server.programs.findings.service import Overview
from tensorloft_server.runs.trials.registry import Trial
from tensorloft_server.web.console import update_map
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()

_BANDS: Final = 40
_SUGGESTIONS: Final = 200


class Weights(NamedTuple):
    """What the templates of a trial's weights are given."""

    overview: Overview
    map: update_map.UpdateMap | None


def on_trial_page(page: PageRequest, trial: Trial) -> Weights:
    """Return what `findings/list.html` and `findings/section.html` need as `weights`."""
    overview = page.domains.programs.findings.overview(page.caller, trial.id)
    if (history := overview.history) is None:
        return Weights(overview, None)
    tensors = np.flatnonzero(history.tensors.is_weight)
    return Weights(overview, update_map.lay_out(history, overview.findings, tensors, _BANDS))


@routes.get("/w/{workspace}/trials/{trial_id}/updates")
@view
def _updates(page: PageRequest) -> web.Response:
    trial = _trial(page)
    if trial.workspace_id != page.caller.workspace_id:
        return page.in_workspace(trial.workspace_id)
    overview = page.domains.programs.findings.overview(page.caller, trial.id)
    rows, drawn = page.sliced(_matching(page, overview)), None
    if overview.history:
        tensors = np.array(rows.shown, np.intp)
        drawn = update_map.lay_out(overview.history, overview.findings, tensors, len(tensors))
    weights = Weights(overview, drawn)
    return page.render("findings/updates", trial=trial, weights=weights, rows=rows)


@routes.get("/w/{workspace}/trials/{trial_id}/update")
@view
def _update(page: PageRequest) -> web.Response:
    """Lead to the comparison of a checkpoint with its parent, or else show what is kept of it."""
    trial = _trial(page)
    if trial.workspace_id != page.caller.workspace_id:
        return page.in_workspace(trial.workspace_id)
    overview = page.domains.programs.findings.overview(page.caller, trial.id)
    line = overview.line.measured
    if not page.query("at"):
        return page.redirect(f"trials/{trial.id}/updates")
    wanted = whole_number(page.query("at"))
    place = next((at for at, each in enumerate(line) if each.id == wanted), None)
    if place is None or (history := overview.history) is None:
        raise NotFound("that checkpoint has been abandoned; reload the trial's page")
    child, parent, names = line[place], line[place - 1] if place else None, history.tensors.names
    tensor = whole_number(page.query("tensor")) if page.query("tensor") else len(names)
    find = names[tensor] if tensor < len(names) else ""
    after, before = (each and overview.line.stored.get(each.id) for each in (child, parent))
    if after and before:
        query = {"ref": after.ref, "against": before.ref} | ({"find": find} if find else {})
        return page.redirect(f"diff?{urlencode(query, errors='replace')}")
    if after and parent is None:
        return page.redirect(f"stats?{urlencode({'ref': after.ref})}")
    found = []
    if (row := place - history.omitted_count) >= 0:
        relative, flaws = history.relative_updates[row], history.flaws[row]
        order = np.lexsort((-np.nan_to_num(relative), ~(flaws > 0), history.tensors.parts))
        order = order[np.argsort(order != tensor, kind="stable")]
        found = [
            (names[at], float(relative[at]), bool(flaws[at]), at == tensor)
            for at in order[~np.isnan(flaws[order])].tolist()
        ]
    return page.render(
        "findings/update",
        trial=trial,
        child=child,
        parent=parent,
        stored=after or before,
        rows=page.sliced(found),
    )


@routes.get("/w/{workspace}/difference")
@view
def _difference(page: PageRequest) -> web.Response:
    a, b = page.query("a").strip(), page.query("b").strip()
    found, errors, status = None, {}, 200
    if a and b:
        try:
            found = page.domains.programs.first_difference(page.caller, a, b, page.waiting)
        except (InvalidInput, NotFound) as error:
            errors["b"], status = error, wire_error(error).http_status
    beside = f"{a.rpartition('/')[0]}/"
    names = page.browsers.trees.names(page.caller, "")
    names.sort(key=lambda name: not name.startswith(beside))
    tensors = zip(map(dotted, found.paths), found.relative_norms, strict=True) if found else ()
    return page.render(
        "findings/difference",
        status,
        a=a,
        b=b,
        errors=errors,
        found=found,
        rows=page.sliced(list(tensors)),
        suggestions=names[:_SUGGESTIONS],
    )


def _trial(page: PageRequest) -> Trial:
    return page.domains.runs.trial(page.caller, whole_number(page.request.match_info["trial_id"]))


def _matching(page: PageRequest, overview: Overview) -> list[int]:
    if overview.history is None:
        return []
    tensors, find = overview.history.tensors, page.search_text
    weights = np.flatnonzero(tensors.is_weight).tolist()
    return [at for at in weights if find in tensors.names[at].casefold()]
