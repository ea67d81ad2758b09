"""A trial's page, which follows the trial as it runs, and the forms on it."""

from typing import Any, Final

from aiohttp import web

from tensorloft._core.errors import Conflict, InvalidInput
from tensorloft._core.refs import alias_name
from tensorloft._values.labels import checked_labels, checked_note
from tensorloft_server.access.caller import Role
from tensorloft_server.runs import histories, media_browsing
from tensorloft_server.runs.trials.annotations import Annotation
from tensorloft_server.runs.trials.registry import Trial
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees.standings import Standings
from tensorloft_server.web.console import findings
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number
from tensorloft_server.web.console.trial_page import attempts, checkpoints, curves, hparams, records

routes: Final = web.RouteTableDef()

_COMPARED_TRIALS: Final = 50
# A job's last output and its findings may come a little after its end.
_SETTLING_US: Final = 20_000_000
_MINUTE_US: Final = 60_000_000


@routes.get("/w/{workspace}/trials/{trial_id}")
@view
def _show(page: PageRequest) -> web.Response:
    trial = _trial(page)
    if trial.workspace_id != page.caller.workspace_id:
        return page.in_workspace(trial.workspace_id)
    stamp = _stamp(page, trial)
    if stamp and page.request.headers.get("If-None-Match") == stamp:
        return web.Response(status=304)
    return page.render("trial", stamp=stamp, **_contents(page, trial))


@routes.get("/w/{workspace}/trials/{trial_id}/output")
@view
def _output(page: PageRequest) -> web.Response:
    """Answer with plain text, which a browser can search and save whatever its length."""
    attempt_id = whole_number(page.query("attempt") or "0")
    output = page.domains.records.output(page.caller, _trial(page).id, attempt_id)
    headers = {
        "Content-Security-Policy": "default-src 'none'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return web.Response(text=output.text + output.unfinished, headers=headers)


@routes.post("/w/{workspace}/trials/{trial_id}")
@view
def _annotate(page: PageRequest) -> web.Response:
    """Apply what the reader changed, and keep what others changed since the form was shown."""
    page.caller.require(Role.EDITOR)
    trial, form = _trial(page), page.form
    removed = set(form.getall("had", [])) - set(form.getall("label", []))
    added = [each for each in form.get("labels", "").split(",") if each.strip()]
    note, old_note = ("\n".join(form.get(e, "").splitlines()).strip() for e in ("note", "old_note"))
    labels, errors = [each for each in trial.labels if each not in removed] + added, {}
    try:
        labels = checked_labels(labels)
    except InvalidInput as error:
        errors["labels"] = error
    try:
        note = checked_note(note)
    except InvalidInput as error:
        errors["note"] = error
    if errors:
        return page.render("trial", 400, stamp="", errors=errors, **_contents(page, trial))
    change = Annotation(labels if removed or added else None, note if note != old_note else None)
    page.domains.runs.annotate_trial(page.caller, trial.id, change)
    return page.redirect(page.address)


@routes.post("/w/{workspace}/trials/{trial_id}/aliases")
@view
def _set_alias(page: PageRequest) -> web.Response:
    """Set an alias. If it names another version now, ask before moving it."""
    page.caller.require(Role.EDITOR)
    trial, trees = _trial(page), page.domains.trees
    version = trees.resolve(page.caller, page.form.get("version", ""))
    alias = alias_name(page.form.get("alias", "").strip())
    if alias not in version.aliases:
        was = whole_number(page.form.get("was") or "0")
        try:
            trees.aliases.set(page.caller, version.ref, alias, was, page.request_id)
        except Conflict:
            holder = trees.resolve(page.caller, f"{version.name}@{alias}")
            values = {"trial": trial, "alias": alias, "version": version, "holder": holder}
            return page.render("trial/move_alias", **values)
    return page.redirect(f"trials/{trial.id}#checkpoints")


def _trial(page: PageRequest) -> Trial:
    return page.domains.runs.trial(page.caller, whole_number(page.request.match_info["trial_id"]))


def _stamp(page: PageRequest, trial: Trial) -> str:
    """Return what stays the same while the page need not be made again, or "" if it is changing.

    It includes the minute, for relative times and for what changes without the trial, as an alias.
    """
    with page.domains.runtime.catalog.read() as connection:
        active_us = max(trial.updated_us, histories.last_alive_us(connection, trial.id))
    now = now_us()
    return f'"{active_us}-{now // _MINUTE_US}"' if active_us + _SETTLING_US < now else ""


def _contents(page: PageRequest, trial: Trial) -> dict[str, Any]:
    browser, caller = page.browsers.trials, page.caller
    summary = browser.summary(caller, trial.id)
    scalars = {each.tag: each for each in summary.scalars}
    with page.domains.runtime.catalog.read() as connection:
        history = histories.History(connection, trial.id)
        chosen = attempts.chosen(page, history)
        values = history.hparams(chosen) if chosen else summary.hparams
        attempt_rows = attempts.newest_first(page, history)
        samples = curves.sample(page, history, scalars, chosen)
        resumes = curves.resume_marks(page, history)
        saved = checkpoints.describe(page, Standings(connection, history.line), scalars)
        media = media_browsing.series_of(connection, caller, trial.id)
    weights = findings.on_trial_page(page, trial)
    nonfinite = page.browsers.nonfinite.among(caller, [*saved.listed, *saved.marked])
    marks = [*resumes, *curves.checkpoint_marks(page, saved.marked, nonfinite)]
    varied = []
    if len(values) > hparams.MOST_LEADING:
        varied = list(browser.names(caller, trial.experiment_id, _COMPARED_TRIALS).varied)
    forks = browser.forks(caller, trial.id)
    causes = page.domains.records.causes(caller, trial.id)
    return {
        "trial": summary.trial,
        "chosen": chosen,
        "numbers": history.numbers,
        "attempts": attempt_rows,
        "causes": causes,
        "record": records.read(page, trial.id, chosen, causes),
        "weights": weights,
        "hparams": values,
        "leading_hparams": hparams.leading(values, varied),
        "scalars": scalars,
        "rows": samples.rows,
        "charts": curves.draw(page, history, samples, chosen, marks),
        "has_resumed": bool(resumes),
        "checkpoints": saved,
        "nonfinite": nonfinite,
        "media": media,
        "parents": [each for each in forks if each.child.id == trial.id],
        "forks": [each for each in forks if each.child.id != trial.id],
    }
