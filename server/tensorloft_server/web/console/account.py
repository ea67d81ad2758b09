"""A user's own page: their tokens and their password."""

from collections.abc import Mapping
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
    form, request_id = page.form, page.request_id
    # The page was reloaded. Making the token again would revoke the one just copied.
    if request_id and page.browsers.tokens.was_made_by(page.caller, request_id):
        return page.redirect("/account?made=1")
    field = "expires_in"
    try:
        lifetime_s = duration_s(form[field]) if form.get(field) else None
        field = "description"
        issued = page.domains.access.tokens.create(
            page.caller, "", form.get(field, ""), lifetime_s, request_id
        )
    except InvalidInput as error:
        return _account_page(page, 400, {field: error})
    return _account_page(page, secret=issued.secret)


@routes.get("/account/tokens/{token_id}/revoke")
@view
def _confirm_revoking(page: PageRequest) -> web.Response:
    token_id = whole_number(page.request.match_info["token_id"])
    return page.render("revoke_token", token=page.browsers.tokens.token(page.caller, token_id))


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
    if password != page.form.get("again"):
        return _account_page(page, 400, {"again": "the two new passwords differ; type them again"})
    try:
        page.domains.access.users.set_password(page.caller, "", password, current)
    except (InvalidInput, PermissionDenied, QuotaExceeded) as error:
        field = "password" if isinstance(error, InvalidInput) else "current"
        return _account_page(page, wire_error(error).http_status, {field: error})
    return page.redirect("/account?changed=1")


def _account_page(
    page: PageRequest, status: int = 200, errors: Mapping[str, object] = {}, secret: str = ""
) -> web.Response:
    access = page.domains.access
    return page.render(
        "account",
        status,
        user=access.users.me(page.caller),
        rows=page.paged(partial(access.tokens.page, page.caller, "")),
        secret=secret,
        errors=errors,
    )
