"""Deleting versions, trials and experiments, and the trash that they are restored from."""

from functools import partial
from typing import Final
from urllib.parse import urlencode

from aiohttp import web

from tensorloft._core.errors import (
    AlreadyExists,
    Conflict,
    InvalidInput,
    NotFound,
    QuotaExceeded,
    wire_error,
)
from tensorloft._core.text import trimmed
from tensorloft_server.access.caller import Role
from tensorloft_server.admin.trash import TrashEntry
from tensorloft_server.runs.service import Trial
from tensorloft_server.storage.schema import now_us
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()


@routes.get("/w/{workspace}/trash")
@view
def _list(page: PageRequest) -> web.Response:
    return _trash_page(page)


@routes.post("/w/{workspace}/trash")
@view
def _restore(page: PageRequest) -> web.Response:
    entry, name = page.form.get("entry", ""), trimmed(page.form.get("new_name", ""))
    try:
        page.domains.admin.trash.restore(page.caller, entry, name, page.request_id)
    except AlreadyExists:
        taken = "that name is in use; enter another name"
        return page.render("workspace/restore_as", 409, errors={"new_name": taken} if name else {})
    except InvalidInput as error:
        return page.render("workspace/restore_as", 400, errors={"new_name": error})
    except NotFound:
        return _trash_page(page, 404, "the entry has been restored already, or deleted permanently")
    except (Conflict, QuotaExceeded) as error:
        return _trash_page(page, wire_error(error).http_status, error)
    return page.redirect(page.came_from("trash"), done="restore")


@routes.get("/w/{workspace}/experiments/{experiment_id}/delete")
@view
def _confirm_deleting_experiment(page: PageRequest) -> web.Response:
    experiment_id = _id_of(page, "experiment")
    experiment = page.domains.runs.experiment(page.caller, experiment_id)
    if experiment.workspace_id != page.caller.workspace_id:
        return page.in_workspace(experiment.workspace_id)
    trials = page.domains.runs.trials_of(experiment.workspace_id, [experiment.id], ())
    back = f"experiments/{experiment.id}"
    return _confirmation(page, "experiment", experiment.name, back, **_contents(page, trials))


@routes.post("/w/{workspace}/experiments/{experiment_id}/delete")
@view
def _delete_experiment(page: PageRequest) -> web.Response:
    experiment_id = _id_of(page, "experiment")
    page.domains.runs.delete_experiment(page.caller, experiment_id, "checkpoints" in page.form)
    return page.redirect("trash", done=f"experiment:{experiment_id}")


@routes.get("/w/{workspace}/trials/{trial_id}/delete")
@view
def _confirm_deleting_trial(page: PageRequest) -> web.Response:
    trial = page.domains.runs.trial(page.caller, _id_of(page, "trial"))
    if trial.workspace_id != page.caller.workspace_id:
        return page.in_workspace(trial.workspace_id)
    name = f"{trial.experiment_name}/{trial.name}"
    return _confirmation(page, "trial", name, f"trials/{trial.id}", **_contents(page, [trial]))


@routes.post("/w/{workspace}/trials/{trial_id}/delete")
@view
def _delete_trial(page: PageRequest) -> web.Response:
    trial_id = _id_of(page, "trial")
    page.domains.runs.delete_trial(page.caller, trial_id, "checkpoints" in page.form)
    return page.redirect("trash", done=f"trial:{trial_id}")


@routes.get("/w/{workspace}/versions/delete")
@view
def _confirm_deleting_version(page: PageRequest) -> web.Response:
    version = page.domains.trees.resolve(page.caller, page.query("ref"))
    back = f"tensors?{urlencode({'ref': version.ref})}"
    return _confirmation(page, "version", version.ref, back, version=version)


@routes.post("/w/{workspace}/versions/delete")
@view
def _delete_version(page: PageRequest) -> web.Response:
    page.caller.require(Role.EDITOR)
    trees, ref = page.domains.trees, page.form.get("ref", "")
    try:
        version = trees.resolve(page.caller, ref)
        trees.delete(page.caller, ref, all_versions=False)
    except NotFound:  # The form was sent twice.
        return page.redirect("trash")
    return page.redirect("trash", done=f"version:{version.id}")


def _id_of(page: PageRequest, noun: str) -> int:
    number = whole_number(page.request.match_info[f"{noun}_id"])
    if number >= 2**31:  # PostgreSQL would refuse to compare it with the column.
        raise NotFound(f"{noun} {number} not found; choose from the list")
    return number


def _contents(page: PageRequest, trials: list[Trial]) -> dict[str, object]:
    return {"trials": trials, "checkpoints": page.domains.trees.of_trials([e.id for e in trials])}


def _confirmation(
    page: PageRequest, kind: str, name: str, path: str, **values: object
) -> web.Response:
    """`path` is the page of what would be deleted."""
    back = f"/w/{page.caller.require(Role.EDITOR)}/{path}"
    return page.render("delete", 200, kind=kind, name=name, back=back, **values)


def _path_of(entry: TrashEntry) -> str:
    """Return the page that an entry has once it is restored."""
    if entry.kind == "version":
        return f"tensors?{urlencode({'ref': entry.name})}"
    return f"{entry.kind}s/{entry.id.partition(':')[2]}"


def _trash_page(page: PageRequest, status: int = 200, problem: object = None) -> web.Response:
    rows = page.paged(
        partial(page.domains.admin.trash.entries, page.caller, search=page.search_text)
    )
    latest = next((each for each in rows.shown if each.id == page.query("done")), None)
    return page.render(
        "workspace/trash",
        status,
        rows=rows,
        latest=latest,
        latest_path=latest and _path_of(latest),
        now_us=now_us(),
        problem=problem,
    )
