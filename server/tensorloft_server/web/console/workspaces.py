"""Pages of workspaces: their list, their members and their settings."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from aiohttp import web

from tensorloft._core.errors import AlreadyExists, Conflict, InvalidInput, NotFound, wire_error
from tensorloft._core.text import trimmed
from tensorloft._core.units import size_bytes
from tensorloft_server.access.browsing import Grant
from tensorloft_server.access.caller import Role
from tensorloft_server.access.names import folded
from tensorloft_server.access.users import User
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()

_ROLES: Final = {role.name.lower(): role for role in Role}


@routes.get("/admin/workspaces")
@view
def _list(page: PageRequest) -> web.Response:
    return _list_page(page)


@routes.post("/admin/workspaces")
@view
def _add(page: PageRequest) -> web.Response:
    workspaces = page.domains.access.workspaces
    try:
        made = workspaces.create(page.caller, page.form.get("name", ""), page.request_id)
    except (InvalidInput, AlreadyExists) as error:
        return _list_page(page, wire_error(error).http_status, {"name": error})
    return page.redirect(f"/w/{made.id}/members", done="add")


@routes.get("/w/{workspace}/members")
@view
def _members(page: PageRequest) -> web.Response:
    return _members_page(page)


@routes.post("/w/{workspace}/members")
@view
def _grant(page: PageRequest) -> web.Response:
    page.caller.require(Role.ADMIN)
    if not (role := _ROLES.get(page.form.get("role", ""))):
        return _members_page(page, 400, {"role": "choose viewer, editor or admin"})
    username = page.form.get("username", "")
    try:
        _check_not_own(page, username, role)
        if member := _member(page, username):
            user, grant = member
            if grant.role is role and not grant.by_group:
                return page.redirect(page.came_from("members"), done="same")
            # A form that shows the present role says so in `was`.
            if grant.role not in (role, _ROLES.get(page.form.get("was", ""))):
                return page.render("workspace/change_role", user=user, grant=grant, role=role)
        page.domains.access.workspaces.set_role(page.caller, "", username, role)
    except (InvalidInput, Conflict) as error:
        return _members_page(page, wire_error(error).http_status, {"username": error})
    except NotFound:
        problem = (
            "no user has this name; a user is created by a server admin, or at their first single "
            "sign-on"
        )
        return _members_page(page, 404, {"username": problem})
    return page.redirect(page.came_from("members"), done="grant")


@routes.get("/w/{workspace}/members/{user_id}/remove")
@view
def _confirm_removing(page: PageRequest) -> web.Response:
    user = _named_user(page)
    if not (grant := page.browsers.users.grants_in(page.caller).get(user.id)):
        raise NotFound(
            "that user has no role in this workspace; they may have been removed already"
        )
    return page.render("workspace/remove_member", user=user, grant=grant)


@routes.post("/w/{workspace}/members/{user_id}/remove")
@view
def _remove(page: PageRequest) -> web.Response:
    username = _named_user(page).name
    _check_not_own(page, username, None)
    page.domains.access.workspaces.set_role(page.caller, "", username, None)
    return page.redirect(page.came_from("members"), done="remove")


@routes.get("/w/{workspace}/settings")
@view
def _settings(page: PageRequest) -> web.Response:
    return _settings_page(page)


@routes.post("/w/{workspace}/name")
@view
def _rename(page: PageRequest) -> web.Response:
    try:
        page.domains.access.workspaces.rename(page.caller, "", page.form.get("name", ""))
    except (InvalidInput, AlreadyExists) as error:
        return _settings_page(page, wire_error(error).http_status, {"name": error})
    return page.redirect("settings", done="name")


@routes.post("/w/{workspace}/quota")
@view
def _set_quota(page: PageRequest) -> web.Response:
    page.caller.require_admin()
    try:
        limit = _quota_bytes(trimmed(page.form.get("quota", "")))
    except InvalidInput as error:
        return _settings_page(page, 400, {"quota": error})
    page.domains.access.workspaces.set_quota(page.caller, "", limit)
    return page.redirect("settings", done="quota")


def _quota_bytes(text: str) -> int | None:
    if text.lower() == "none":
        return None
    limit = size_bytes(text)
    if limit and text[-1].isdigit():  # Few who type 500 mean bytes.
        raise InvalidInput(f"add a unit, as in {text} GB")
    if limit >= 2**63:
        raise InvalidInput("that quota is too large; to remove the quota, enter none")
    return limit


def _named_user(page: PageRequest) -> User:
    page.caller.require(Role.ADMIN)
    return page.browsers.users.user(whole_number(page.request.match_info["user_id"]))


def _member(page: PageRequest, username: str) -> tuple[User, Grant] | None:
    grants, wanted = page.browsers.users.grants_in(page.caller), folded(username, "user")
    members = page.domains.access.users.by_ids(list(grants)).values()
    return next(((e, grants[e.id]) for e in members if folded(e.name, "user") == wanted), None)


def _check_not_own(page: PageRequest, username: str, role: Role | None) -> None:
    caller = page.caller
    is_own = folded(username, "user") == folded(caller.username, "user")
    if is_own and role is not Role.ADMIN and not caller.is_admin:
        raise Conflict(
            "only another admin can lower your role, so that an admin always remains who can undo "
            "the change"
        )


def _list_page(
    page: PageRequest, status: int = 200, errors: Mapping[str, object] = {}
) -> web.Response:
    return page.render(
        "admin/workspaces",
        status,
        member_counts=page.browsers.users.member_counts(page.caller),
        rows=page.sliced(page.workspaces),
        errors=errors,
    )


def _members_page(
    page: PageRequest, status: int = 200, errors: Mapping[str, object] = {}
) -> web.Response:
    access, browser, caller = page.domains.access, page.browsers.users, page.caller
    rows = page.paged(partial(access.workspaces.members, caller, ""))
    grants = browser.grants_in(caller)
    # Only a server admin may list the users.
    others = browser.matching(caller, "") if caller.is_admin else []
    return page.render(
        "workspace/members",
        status,
        rows=rows,
        users=access.users.by_ids([member.user_id for member in rows.shown]),
        by_group={user_id for user_id, grant in grants.items() if grant.by_group},
        suggested=[user.name for user in others if user.active and user.id not in grants],
        roles=_ROLES,
        errors=errors,
    )


def _settings_page(
    page: PageRequest, status: int = 200, errors: Mapping[str, object] = {}
) -> web.Response:
    page.caller.require(Role.ADMIN)
    return page.render("workspace/settings", status, errors=errors)
