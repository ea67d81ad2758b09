"""Logging a browser in and out."""

import asyncio
from typing import Final
from urllib.parse import quote

from aiohttp import web

from tensorloft._core.errors import TensorloftError, Unauthenticated, wire_error
from tensorloft_server.access.service import Login, is_local_path
from tensorloft_server.web import auth
from tensorloft_server.web.pages import check_form, page, read_form, render

routes: Final = web.RouteTableDef()


@routes.get("/login")
@page
async def _form(request: web.Request) -> web.Response:
    return _login_page(request, request.query.get("next", ""))


@routes.post("/login")
@page
async def _by_password(request: web.Request) -> web.Response:
    form = await read_form(request)
    username, wanted = form.get("username", ""), form.get("next", "")
    access = request.app[auth.DOMAINS].access
    try:
        login = await asyncio.to_thread(access.login, username, form.get("password", ""), "browser")
    except TensorloftError as error:
        return _login_page(request, wanted, error, username)
    return _start_session(request, login, wanted)


# A HEAD request, as from a program that previews links, must not spend the code.
@routes.get("/login/once", allow_head=False)
@page
async def _by_link(request: web.Request) -> web.Response:
    wanted = request.query.get("next", "")
    access = request.app[auth.DOMAINS].access
    try:
        login = await asyncio.to_thread(access.redeem, request.query.get("code", ""))
    except Unauthenticated as spent:
        try:
            await auth.caller_of(request)
        except Unauthenticated:
            return _login_page(request, wanted, spent)
        return auth.redirect(request, _destination(wanted))  # A second click, in the same browser.
    return _start_session(request, login, wanted)


@routes.post("/logout")
@page
async def _logout(request: web.Request) -> web.Response:
    caller = await auth.caller_of(request)
    await check_form(request)
    await asyncio.to_thread(request.app[auth.DOMAINS].access.logout, caller)
    response = auth.redirect(request, "/login")
    auth.end_session(request, response)
    return response


def _login_page(
    request: web.Request, wanted: str, problem: TensorloftError | None = None, username: str = ""
) -> web.Response:
    status = wire_error(problem).http_status if problem else 200
    values: dict[str, object] = {
        "next": _destination(wanted),
        "problem": problem,
        "username": username,
        "is_own_address": request.path == "/login",
        "has_sign_on": request.app[auth.DOMAINS].access.sign_on is not None,
    }
    return render(request, "console/login.html", status, **values)


def _start_session(request: web.Request, login: Login, wanted: str) -> web.Response:
    response = auth.redirect(request, _destination(wanted))
    auth.begin_session(request, response, login.token)
    return response


def _destination(wanted: str) -> str:
    return quote(wanted, safe="/%?&=#+:@,") if is_local_path(wanted) else "/"
