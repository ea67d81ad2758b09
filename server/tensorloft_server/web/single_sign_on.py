"""The routes of single sign-on, which a server has only if it is given an issuer."""

import asyncio
import re
from dataclasses import astuple
from typing import Final
from urllib.parse import quote, urlencode, urlsplit

from aiohttp import web

from tensorloft._core.errors import (
    InvalidInput,
    NotFound,
    PermissionDenied,
    Unauthenticated,
)
from tensorloft_server.access.service import is_local_path
from tensorloft_server.access.sign_on.provider import Attempt
from tensorloft_server.access.sign_on.service import CALLBACK_PATH, TERMINAL_PATH, SignOn
from tensorloft_server.domains import Domains
from tensorloft_server.web import auth
from tensorloft_server.web.pages import check_form, page, render

_SIGN_ON: Final = web.AppKey("sign_on", SignOn)
_START_PATH: Final = "/login/sso"
_CODE_PATH: Final = f"{TERMINAL_PATH}/code"
_PURPOSE: Final = "sign-in"
_ATTEMPT_S: Final = 15 * 60
_COOKIE_PREFIX: Final = "tensorloft_sso_"
_MOST_ATTEMPTS: Final = 4
_LONGEST_DESTINATION: Final = 1500  # With more, a browser might drop the cookie.

_routes: Final = web.RouteTableDef()


def install(app: web.Application, domains: Domains) -> None:
    if domains.access.sign_on:
        app[_SIGN_ON] = domains.access.sign_on
        app.add_routes(_routes)


@_routes.get(_START_PATH)
@page
async def _start(request: web.Request) -> web.Response:
    runtime = request.app[auth.DOMAINS].runtime
    wanted, public = request.query.get("next", ""), runtime.endpoints.public_http
    usable = is_local_path(wanted) and len(quote(wanted)) <= _LONGEST_DESTINATION
    destination = quote(wanted, safe="/%?&=#+:@,") if usable else "/"
    # The cookie must be set under the name to which the provider sends the browser back.
    if request.host != urlsplit(public).netloc and "moved" not in request.query:
        return _send_to(f"{public}{_START_PATH}?{urlencode({'next': destination, 'moved': 1})}")
    attempt = Attempt()
    response = _send_to(await request.app[_SIGN_ON].provider.authorization_url(attempt))
    # A cookie for each attempt lets several tabs sign in at once; browsers list the oldest first.
    earlier = [
        name for name in request.cookies if re.fullmatch(rf"{_COOKIE_PREFIX}[\w-]+", name, re.ASCII)
    ]
    for name in earlier[:-_MOST_ATTEMPTS]:
        response.del_cookie(name, path=auth.local_url(request, _START_PATH))
    response.set_cookie(
        _COOKIE_PREFIX + attempt.state,
        runtime.signer.sign(_PURPOSE, [destination, *astuple(attempt)], _ATTEMPT_S),
        max_age=_ATTEMPT_S,
        path=auth.local_url(request, _START_PATH),
        httponly=True,
        samesite="Lax",
        secure=public.lower().startswith("https:") or None,
    )
    return response


@_routes.get(CALLBACK_PATH, allow_head=False)
@page
async def _finish(request: web.Request) -> web.Response:
    sign_on, query = request.app[_SIGN_ON], request.query
    destination, attempt = _attempt_of(request)
    if "code" not in query:
        reason = query.get("error_description") or query.get("error", "no reason given")
        raise PermissionDenied(f"the identity provider did not sign you in: {reason[:300]}")
    identity = await sign_on.provider.identify(attempt, query["code"])
    login = await asyncio.to_thread(sign_on.login, identity)
    response = auth.redirect(request, destination)
    response.del_cookie(_COOKIE_PREFIX + attempt.state, path=auth.local_url(request, _START_PATH))
    auth.begin_session(request, response, login.token)
    return response


@_routes.get(TERMINAL_PATH)
async def _start_for_terminal(request: web.Request) -> web.Response:
    """Go by the provider even with a session, so that this login too updates the roles."""
    return auth.redirect(request, f"{_START_PATH}?next={_CODE_PATH}")


@_routes.get(_CODE_PATH)
@page
async def _ask_for_code(request: web.Request) -> web.Response:
    """No URL carries the code, so following a link can log nobody's terminal in."""
    await auth.caller_of(request)
    return render(request, "sign_on/code.html", code="", problem=None)


@_routes.post(_CODE_PATH)
@page
async def _take_code(request: web.Request) -> web.Response:
    caller = await auth.caller_of(request)
    form = await check_form(request)
    terminals, code = request.app[_SIGN_ON].terminals, form.get("code", "")
    try:
        if "answer" not in form:
            terminal = await asyncio.to_thread(terminals.find, code)
            return render(request, "sign_on/confirm.html", terminal=terminal)
        if approved := form["answer"] == "approve":
            await asyncio.to_thread(terminals.approve, caller, code)
        else:
            await asyncio.to_thread(terminals.refuse, code)
    except NotFound as unknown:
        return render(request, "sign_on/code.html", 404, code=code, problem=unknown)
    return render(request, "sign_on/done.html", approved=approved)


def _attempt_of(request: web.Request) -> tuple[str, Attempt]:
    """Return where this browser was going, and the attempt of its own that `state` names."""
    state = request.query.get("state", "")
    signer = request.app[auth.DOMAINS].runtime.signer
    try:
        destination, *secrets = signer.verify(
            _PURPOSE, request.cookies.get(_COOKIE_PREFIX + state, "")
        )
        if (attempt := Attempt(*secrets)).state == state:
            return destination, attempt
    except Unauthenticated:
        pass
    raise InvalidInput(
        "this sign-in has expired or finished, or was started in another browser; allow cookies "
        "and sign in again"
    )


def _send_to(url: str) -> web.Response:
    return web.Response(status=303, headers={"Location": url, "Cache-Control": "no-store"})
