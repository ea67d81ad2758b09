"""A user's own page: their tokens and their password."""

from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.errors import InvalidInput, PermissionDenied, QuotaExceeded, wire_error
from tensorloft._core.units import duration_s
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()


@routes.get("/account")
@view
def _show(page: PageRequest) -> web.Response:
    return _account_page(page)


@routes.post("/account/tokens")
@view
def _create_token(page: PageRequest) -> web.Response:
    form = page.form
    issued = page.domains.access.tokens.create(
        page.caller,
        username="",
        description=form.get("description", ""),
        lifetime_s=duration_s(form["expires_in"]) if form.get("expires_in") else None,
        request_id=form.get("request_id", ""),
    )
    return _account_page(page, secret=issued.secret)


@routes.post("/account/tokens/{token_id}/revoke")
@view
def _revoke_token(page: PageRequest) -> web.Response:
    token_id = whole_number(page.request.match_info["token_id"])
    page.domains.access.tokens.revoke(page.caller, token_id)
    return page.redirect("/account")


@routes.post("/account/password")
@view
def _set_password(page: PageRequest) -> web.Response:
    password, current = page.form.get("password", ""), page.form.get("current", "")
    try:
        if password != page.form.get("again"):
            raise InvalidInput("the two new passwords differ; type them again")
        page.domains.access.users.set_password(page.caller, "", password, current)
    except (InvalidInput, PermissionDenied, QuotaExceeded) as error:
        return _account_page(page, wire_error(error).http_status, problem=str(error))
    return page.redirect("/account?changed=1")


def _account_page(
    page: PageRequest, status: int = 200, secret: str = "", problem: str = ""
) -> web.Response:
    access = page.domains.access
    return page.render(
        "account",
        status,
        user=access.users.me(page.caller),
        rows=page.paged(partial(access.tokens.page, page.caller, "")),
        secret=secret,
        problem=problem,
    )
