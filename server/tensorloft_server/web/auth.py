"""Who an HTTP request is from: a bearer token, or a browser's session cookie."""

import asyncio
import hmac
from typing import Final
from urllib.parse import urlencode, urlsplit

from aiohttp import web

from tensorloft._core.errors import PermissionDenied, Unauthenticated
from tensorloft_server.access.caller import Caller
from tensorloft_server.domains import Domains

DOMAINS: Final = web.AppKey("domains", Domains)
_CALLER: Final = web.RequestKey("caller", Caller)
# Where scripts written for Determined put their token.
_DETERMINED_COOKIE: Final = "auth"
_YEAR_S: Final = 365 * 86_400


def install(app: web.Application, domains: Domains) -> None:
    app[DOMAINS] = domains


async def caller_of(request: web.Request, workspace: str | None = None) -> Caller:
    """Return who sent `request`, or raise `Unauthenticated`, or as `refuse_forgery` does."""
    access = request.app[DOMAINS].access
    caller = await asyncio.to_thread(access.authenticate, token_of(request), workspace)
    request[_CALLER] = caller
    refuse_forgery(request)
    return caller


def known_caller(request: web.Request) -> Caller | None:
    """Return what `caller_of` found, if it has."""
    return request.get(_CALLER)


def token_of(request: web.Request) -> str | None:
    return bearer_token(request) or _session(request)


def bearer_token(request: web.Request) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def refuse_forgery(request: web.Request) -> None:
    """Browsers attach cookies to other sites' requests too, so those may change nothing."""
    if request.method not in ("GET", "HEAD") and not bearer_token(request):
        refuse_other_sites(request)


def refuse_other_sites(request: web.Request) -> None:
    """Raise `PermissionDenied` if a browser says that another origin's page made `request`."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site is not None:  # Browsers send it only over HTTPS and to loopback.
        ours = site in ("same-origin", "none")
    else:
        hosts = request.host.lower(), urlsplit(_public_http(request)).netloc.lower()
        ours = origin is None or origin.lower().partition("://")[2] in hosts
    if not ours:
        raise PermissionDenied("this request came from another site; use the server's own pages")


def csrf_token(request: web.Request) -> str:
    """Return what this browser's forms must carry. Only the session's holder can work it out."""
    session = (_session(request) or "").encode(errors="replace")
    return hmac.digest(session, b"form", "sha256").hex()


def begin_session(request: web.Request, response: web.StreamResponse, token: str) -> None:
    response.set_cookie(
        _cookie_name(request),
        token,
        max_age=round(request.app[DOMAINS].access.login_lifetime_s),
        httponly=True,
        samesite="Lax",
        secure=request.secure or _public_http(request).lower().startswith("https:") or None,
    )


def end_session(request: web.Request, response: web.StreamResponse) -> None:
    response.del_cookie(_cookie_name(request))


def remember_workspace(request: web.Request, response: web.StreamResponse, chosen: int) -> None:
    """Have pages that name no workspace, and the next login, stay in this one."""
    if last_workspace(request) != str(chosen) and not bearer_token(request):
        name = f"{_cookie_name(request)}_workspace"
        response.set_cookie(name, str(chosen), max_age=_YEAR_S, httponly=True, samesite="Lax")


def last_workspace(request: web.Request) -> str:
    return request.cookies.get(f"{_cookie_name(request)}_workspace", "")


def local_url(request: web.Request, path: str) -> str:
    """Return one of our paths as a browser must ask for it, behind a reverse proxy too."""
    return urlsplit(_public_http(request)).path + path


def redirect(request: web.Request, path: str) -> web.Response:
    headers = {"Location": local_url(request, path), "Cache-Control": "no-store"}
    return web.Response(status=303, headers=headers)


def needs_login(request: web.Request) -> web.Response:
    """Send a browser to the login page and back. For any other client, raise `Unauthenticated`."""
    if bearer_token(request) or "text/html" not in request.headers.get("Accept", ""):
        raise Unauthenticated(
            "the token is missing, wrong or expired; send `Authorization: Bearer TOKEN`, or log in "
            "at /login"
        )
    back = request.rel_url.raw_path_qs if request.method == "GET" else _referring_page(request)
    return redirect(request, f"/login?{urlencode({'next': back}, safe='/')}")


def _referring_page(request: web.Request) -> str:
    """Return the page that a form was on. The login checks that it is one of ours."""
    address = request.headers.get("Referer", "").partition("://")[2]
    return f"/{address.partition('/')[2]}".removeprefix(local_url(request, "")) or "/"


def _session(request: web.Request) -> str | None:
    return request.cookies.get(_cookie_name(request)) or request.cookies.get(_DETERMINED_COOKIE)


def _cookie_name(request: web.Request) -> str:
    # Cookies ignore ports, so two servers on one host would otherwise log each other out.
    return f"tensorloft_{request.app[DOMAINS].runtime.store.id[:8]}"


def _public_http(request: web.Request) -> str:
    return request.app[DOMAINS].runtime.endpoints.public_http
