"""Pages of the space that is used, and collecting garbage."""

from dataclasses import replace
from typing import Final

from aiohttp import web

from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()


@routes.get("/admin/usage")
@view
def _of_server(page: PageRequest) -> web.Response:
    usage, by = page.domains.admin.usage, page.query("by")
    disk = usage.of_disk(page.caller)
    workspaces = sorted(usage.of_workspaces(page.caller), key=lambda each: -each.used_bytes)
    return page.render(
        "admin/usage",
        disk=disk,
        workspaces=workspaces,
        by=by,
        rows=page.sliced(usage.breakdown(page.caller, by)) if by else page.sliced(workspaces),
    )


@routes.get("/w/{workspace}/usage")
@view
def _of_workspace(page: PageRequest) -> web.Response:
    usage, by = page.domains.admin.usage, page.query("by") or "tree"
    viewer = _as_viewer(page.caller)
    [used] = usage.of_workspaces(viewer)
    rows = page.sliced(usage.breakdown(viewer, by))
    return page.render("workspace/usage", used=used, by=by, rows=rows)


@routes.get("/admin/gc")
@view
def _confirm_collecting(page: PageRequest) -> web.Response:
    return _confirmation(page)


@routes.post("/admin/gc")
@view
def _collect(page: PageRequest) -> web.Response:
    empty_trash = bool(page.form.get("empty_trash"))
    # A form that was left open, or is sent again, must not empty what has been deleted since.
    asked_us = whole_number(page.form.get("last_deletion_us", "0"))
    if empty_trash and _last_deletion_us(page) > asked_us:
        return _confirmation(page, 409)
    return page.render("admin/collected", done=page.domains.admin.collect(page.caller, empty_trash))


def _as_viewer(caller: Caller) -> Caller:
    """Return a caller who is told of this workspace alone, as a server admin is told of all."""
    return replace(caller, is_admin=False, roles={caller.require(Role.VIEWER): Role.VIEWER})


def _last_deletion_us(page: PageRequest) -> int:
    page.caller.require_admin()
    return max(page.domains.admin.trash.deletion_times(), default=0)


def _confirmation(page: PageRequest, status: int = 200) -> web.Response:
    return page.render(
        "admin/collect",
        status,
        last_deletion_us=_last_deletion_us(page),
        workspaces=page.domains.admin.usage.of_workspaces(page.caller),
        is_stale=status != 200,
    )
