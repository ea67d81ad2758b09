"""A user's own page: their tokens and their password."""

from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.errors import InvalidInput, PermissionDenied, QuotaExceeded, wire_error
from tensorloft._core.units import duration_s
from tensorloft_server.web.console.visits import Visit, view, whole_number

routes: Final = web.RouteTableDef()


@routes.get("/account")
@view
def _show(visit: Visit) -> web.Response:
    return _page(visit)


@routes.post("/account/tokens")
@view
def _create_token(visit: Visit) -> web.Response:
    form = visit.form
    issued = visit.domains.access.tokens.create(
        visit.caller,
        username="",
        description=form.get("description", ""),
        lifetime_s=duration_s(form["expires_in"]) if form.get("expires_in") else None,
        request_id=form.get("request_id", ""),
    )
    return _page(visit, secret=issued.secret)


@routes.post("/account/tokens/{token_id}/revoke")
@view
def _revoke_token(visit: Visit) -> web.Response:
    token_id = whole_number(visit.request.match_info["token_id"])
    visit.domains.access.tokens.revoke(visit.caller, token_id)
    return visit.redirect("/account")


@routes.post("/account/password")
@view
def _set_password(visit: Visit) -> web.Response:
    password, current = visit.form.get("password", ""), visit.form.get("current", "")
    try:
        if password != visit.form.get("again"):
            raise InvalidInput("the two new passwords differ; type them again")
        visit.domains.access.users.set_password(visit.caller, "", password, current)
    except (InvalidInput, PermissionDenied, QuotaExceeded) as error:
        return _page(visit, wire_error(error).http_status, problem=str(error))
    return visit.redirect("/account?changed=1")


def _page(visit: Visit, status: int = 200, secret: str = "", problem: str = "") -> web.Response:
    access = visit.domains.access
    return visit.render(
        "account",
        status,
        user=access.users.me(visit.caller),
        rows=visit.paged(partial(access.tokens.page, visit.caller, "")),
        secret=secret,
        problem=problem,
    )
