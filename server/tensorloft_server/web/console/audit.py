"""Pages of the audit record: the whole server's, and one workspace's."""

from datetime import date
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.errors import InvalidInput
from tensorloft._core.text import trimmed
from tensorloft_server.access.audit_log import AuditFilter
from tensorloft_server.access.caller import Role
from tensorloft_server.access.names import clean_label
from tensorloft_server.web.console.page_requests import PageRequest, view

routes: Final = web.RouteTableDef()

_DAY_US: Final = 86_400 * 10**6


@routes.get("/admin/audit")
@view
def _of_server(page: PageRequest) -> web.Response:
    page.caller.require_admin()
    return _audit_page(page, "admin", page.query("workspace"))


@routes.get("/w/{workspace}/audit")
@view
def _of_workspace(page: PageRequest) -> web.Response:
    return _audit_page(page, "workspace", str(page.caller.require(Role.ADMIN)))


def _audit_page(page: PageRequest, area: str, workspace: str) -> web.Response:
    record = page.domains.access.audit
    render = partial(
        page.render, "audit", area=area, actions=record.actions(page.caller, workspace)
    )
    field = "user"
    try:
        username = clean_label(page.query(field), "user")
        field = "since"
        since_us = _midnight_us(page.query(field))
        field = "until"
        until_us = _midnight_us(page.query(field), days_later=1)
        if since_us is not None and until_us is not None and until_us <= since_us:
            raise InvalidInput("the last day is before the first day; swap the two dates")
    except InvalidInput as error:
        return render(400, rows=None, errors={field: error})
    action, target = page.query("action"), trimmed(page.query("target"))
    wanted = AuditFilter(workspace, username, action, target, since_us, until_us, by_parts=True)
    rows = page.paged(partial(record.page, page.caller, wanted))
    return render(rows=rows)


def _midnight_us(day: str, days_later: int = 0) -> int | None:
    """Return when a day begins in UTC, or None if none is given."""
    if not trimmed(day):
        return None
    try:
        return ((date.fromisoformat(trimmed(day)) - date(1970, 1, 1)).days + days_later) * _DAY_US
    except ValueError:
        raise InvalidInput(f"{day[:40]!r} is not a date; write the date like 2025-03-01") from None
