"""A server admin's page of webhooks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.errors import AlreadyExists, InvalidInput, NotFound, wire_error
from tensorloft._core.units import duration_s
from tensorloft._core.webhook_events import DEFAULT_EVENTS, EVENTS
from tensorloft_server.access.names import clean_label
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number
from tensorloft_server.webhooks.posting import clean_url

routes: Final = web.RouteTableDef()


@routes.get("/admin/webhooks")
@view
def _list(page: PageRequest) -> web.Response:
    return _list_page(page)


@routes.post("/admin/webhooks")
@view
def _add(page: PageRequest) -> web.Response:
    page.caller.require_admin()
    form, caller, field = page.form, page.caller, "url"
    if scope := form.get("scope"):
        caller = replace(caller, workspace_id=whole_number(scope))
        if all(each.id != caller.workspace_id for each in page.workspaces):
            raise NotFound(f"there is no workspace {scope}; reload the page")
    try:
        url = clean_url(form.get(field, ""))
        field = "description"
        description = clean_label(form.get(field, ""), "webhook")
        field = "event"
        if not (events := form.getall(field, [])) or not set(events) <= EVENTS.keys():
            raise InvalidInput("select at least one event")
        field = "stall"
        _, secret = page.domains.webhooks.add(
            caller,
            url,
            all_workspaces=not scope,
            events=events,
            stall_s=duration_s(form[field]) if form.get(field) else 0,
            description=description,
            request_id=page.request_id,
        )
    except (InvalidInput, AlreadyExists) as error:
        field = "url" if isinstance(error, AlreadyExists) else field
        return _list_page(page, wire_error(error).http_status, {field: error})
    return _list_page(page, secret=secret)


@routes.post("/admin/webhooks/{webhook_id}/test")
@view
def _test(page: PageRequest) -> web.Response:
    error = page.domains.webhooks.test(page.caller, _id(page))
    return page.redirect("/admin/webhooks", done="refused" if error else "test")


@routes.get("/admin/webhooks/{webhook_id}/remove")
@view
def _confirm_removal(page: PageRequest) -> web.Response:
    webhook = page.domains.webhooks.get(page.caller, _id(page))
    return page.render("admin/remove_webhook", webhook=webhook)


@routes.post("/admin/webhooks/{webhook_id}/remove")
@view
def _remove(page: PageRequest) -> web.Response:
    page.domains.webhooks.remove(page.caller, _id(page))
    return page.redirect("/admin/webhooks", done="remove")


def _id(page: PageRequest) -> int:
    return whole_number(page.request.match_info["webhook_id"])


def _list_page(
    page: PageRequest, status: int = 200, errors: Mapping[str, object] = {}, secret: str = ""
) -> web.Response:
    return page.render(
        "admin/webhooks",
        status,
        rows=page.paged(partial(page.domains.webhooks.page, page.caller)),
        events=EVENTS,
        ticked=page.form.getall("event", []) if errors else DEFAULT_EVENTS,
        typed=page.form if errors else {},
        secret=secret,
        errors=errors,
    )
