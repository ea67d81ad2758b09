"""A server admin's pages of users."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.errors import AlreadyExists, Conflict, InvalidInput, wire_error
from tensorloft_server.access.names import clean_label, clean_name
from tensorloft_server.access.users import FIRST_ADMIN_ID, User
from tensorloft_server.web.console import account
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()

_CHANGE_PATH: Final = "/admin/users/{user_id}/{change:enable|disable|promote|demote}"
# What each makes of `active` and `is_admin`.
_CHANGES: Final[Mapping[str, tuple[bool | None, bool | None]]] = {
    "enable": (True, None),
    "disable": (False, None),
    "promote": (None, True),
    "demote": (None, False),
}


@routes.get("/admin/users")
@view
def _list(page: PageRequest) -> web.Response:
    return _list_page(page)


@routes.post("/admin/users")
@view
def _add(page: PageRequest) -> web.Response:
    page.caller.require_admin()
    form, field = page.form, "name"
    try:
        name = clean_name(form.get(field, ""), "user")
        field = "display_name"
        display_name = clean_label(form.get(field, ""), "display")
        field = "again"
        password = account.new_password(page)
        field = "password"
        user = page.domains.access.users.create(
            page.caller,
            name,
            password=password or None,
            display_name=display_name,
            request_id=page.request_id,
        )
    except (InvalidInput, AlreadyExists) as error:
        field = "name" if isinstance(error, AlreadyExists) else field
        return _list_page(page, wire_error(error).http_status, {field: error})
    return page.redirect(f"/admin/users/{user.id}", done="add")


@routes.get("/admin/users/{user_id}")
@view
def _show(page: PageRequest) -> web.Response:
    return _user_page(page)


@routes.post("/admin/users/{user_id}/name")
@view
def _set_display_name(page: PageRequest) -> web.Response:
    user, wanted = _user(page), page.form.get("display_name", "")
    try:
        page.domains.access.users.update(page.caller, user.name, display_name=wanted)
    except InvalidInput as error:
        return _user_page(page, 400, {"display_name": error})
    return page.redirect(f"/admin/users/{user.id}", done="name")


@routes.post("/admin/users/{user_id}/password")
@view
def _set_password(page: PageRequest) -> web.Response:
    user, field = _user(page), "again"
    try:
        password = account.new_password(page)
        field = "password"
        page.domains.access.users.set_password(page.caller, user.name, password)
    except InvalidInput as error:
        return _user_page(page, 400, {field: error})
    return page.redirect(f"/admin/users/{user.id}", done="password")


@routes.post("/admin/users/{user_id}/tokens")
@view
def _create_token(page: PageRequest) -> web.Response:
    user = _user(page)
    return account.create_token(page, user, f"/admin/users/{user.id}", _user_page)


@routes.get(_CHANGE_PATH)
@view
def _confirm_change(page: PageRequest) -> web.Response:
    user, change = _changeable(page)
    return page.render("admin/change_user", user=user, change=change)


@routes.post(_CHANGE_PATH)
@view
def _change(page: PageRequest) -> web.Response:
    user, change = _changeable(page)
    active, is_admin = _CHANGES[change]
    page.domains.access.users.update(page.caller, user.name, active=active, is_admin=is_admin)
    return page.redirect(f"/admin/users/{user.id}", done=change)


def _user(page: PageRequest) -> User:
    """Return the user whom the path names, to a server admin."""
    page.caller.require_admin()
    return page.browsers.users.user(whole_number(page.request.match_info["user_id"]))


def _changeable(page: PageRequest) -> tuple[User, str]:
    user, change = _user(page), page.request.match_info["change"]
    if reason := _why_fixed(page, user):
        raise Conflict(reason)
    return user, change


def _why_fixed(page: PageRequest, user: User) -> str:
    """Say why the user must stay an active admin, if they must.

    Whoever makes a change stays one, so that somebody who can log in is left to undo it.
    """
    if user.id == FIRST_ADMIN_ID:
        return (
            "this user must stay an active admin, because the server's own token belongs to this "
            "user"
        )
    if user.id == page.caller.user_id:
        return (
            "only another admin can disable or demote you, so that an admin always remains who can "
            "undo the change"
        )
    return ""


def _list_page(
    page: PageRequest, status: int = 200, errors: Mapping[str, object] = {}
) -> web.Response:
    rows = page.sliced(page.browsers.users.matching(page.caller, page.search_text))
    return page.render("admin/users", status, rows=rows, errors=errors)


def _user_page(
    page: PageRequest, status: int = 200, errors: Mapping[str, object] = {}, secret: str = ""
) -> web.Response:
    user = _user(page)
    return page.render(
        "admin/user",
        status,
        user=user,
        why_fixed=_why_fixed(page, user),
        grants=page.browsers.users.grants_of(user.id),
        rows=page.paged(partial(page.domains.access.tokens.page, page.caller, user.name)),
        secret=secret,
        errors=errors,
    )
