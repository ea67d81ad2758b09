"""A user's own page: their tokens and their password."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.errors import InvalidInput, PermissionDenied, QuotaExceeded, wire_error
from tensorloft._core.text import trimmed
from tensorloft._core.units import duration_s
from tensorloft_server.access.users import User
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()


@routes.get("/account")
@view
def _show(page: PageRequest) -> web.Response:
    return _account_page(page)


@routes.post("/account/tokens")
@view
def _create_token(page: PageRequest) -> web.Response:
    return create_token(page, page.domains.access.users.me(page.caller), "/account", _account_page)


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
    return page.redirect(page.came_from("/account"))


@routes.post("/account/password")
@view
def _set_password(page: PageRequest) -> web.Response:
    current, field = page.form.get("current", ""), "again"
    try:
        password = new_password(page)
        field = "password"
        page.domains.access.users.set_password(page.caller, "", password, current)
    except (InvalidInput, PermissionDenied, QuotaExceeded) as error:
        field = field if isinstance(error, InvalidInput) else "current"
        return _account_page(page, wire_error(error).http_status, {field: error})
    return page.redirect("/account", done="password")


def new_password(page: PageRequest) -> str:
    """Return the form's `password`, or raise `InvalidInput` if its `again` differs."""
    password = page.form.get("password", "")
    if trimmed(password) != trimmed(page.form.get("again", "")):
        raise InvalidInput("the two new passwords differ; type them again")
    return password


def create_token(
    page: PageRequest, owner: User, path: str, show: Callable[..., web.Response]
) -> web.Response:
    """Answer the form that makes a token, on the page that is at `path` and that `show` renders."""
    form, request_id = page.form, page.request_id
    # The page was reloaded. Making the token again would revoke the one just copied.
    if request_id and page.browsers.tokens.was_made_for(owner.id, request_id):
        return page.redirect(path, done="token")
    field = "expires_in"
    try:
        lifetime_s = duration_s(form[field]) if form.get(field) else None
        field = "description"
        issued = page.domains.access.tokens.create(
            page.caller, owner.name, form.get(field, ""), lifetime_s, request_id
        )
    except InvalidInput as error:
        return show(page, 400, {field: error})
    return show(page, secret=issued.secret)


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
