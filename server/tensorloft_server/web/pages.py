"""HTML pages: their templates, their headers, and the forms that come back from them."""

import functools
import hmac
import json
import re
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TYPE_CHECKING, Final
from urllib.parse import parse_qsl

from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import MultiDict

from tensorloft._core.errors import (
    InvalidInput,
    PermissionDenied,
    TensorloftError,
    Unauthenticated,
    wire_error,
)
from tensorloft._core.units import human_bytes
from tensorloft._core.version import VERSION
from tensorloft_server.access.caller import Role
from tensorloft_server.storage.schema import now_us
from tensorloft_server.web import auth

if TYPE_CHECKING:
    import jinja2

_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_SPANS_S: Final = (("day", 86_400), ("hour", 3600), ("minute", 60))


def render(
    request: web.Request, template: str, status: int = 200, **values: object
) -> web.Response:
    """Answer with a template, which extends `base.html`.

    Besides `values` it gets `root`, to put before each of our paths, `csrf`, for a form's hidden
    field of that name, and `me`, the `Caller` if `auth.caller_of` found one.
    """
    text = (
        _templates()
        .get_template(template)
        .render(
            root=auth.local_url(request, ""),
            csrf=auth.csrf_token(request),
            me=auth.known_caller(request),
            **values,
        )
    )
    body = text.encode(errors="replace")
    return web.Response(
        body=body, status=status, content_type="text/html", charset="utf-8", headers=_HEADERS
    )


def page(handler: Handler) -> Handler:
    """Wrap a route so that its typed errors are pages too, and a missing login is asked for."""

    @functools.wraps(handler)
    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except Unauthenticated:
            return auth.needs_login(request)
        except TensorloftError as error:
            status = HTTPStatus(wire_error(error).http_status)
            heading = status.phrase.capitalize()
            return render(request, "error.html", status, heading=heading, problem=error)

    return answer


@web.middleware
async def missing_pages(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Give a browser a page for an address that no route has, or none for its method."""
    try:
        return await handler(request)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as refusal:
        if "text/html" not in request.headers.get("Accept", ""):
            raise
        status = HTTPStatus(refusal.status)
        problem = "there is no page at this address; check it for a typing mistake"
        if allowed := refusal.headers.get("Allow"):
            problem = (
                f"this address accepts only {allowed} requests; use the button on the page that "
                "led here"
            )
        heading = status.phrase.capitalize()
        response = render(request, "error.html", status, heading=heading, problem=problem)
        response.headers.extend({"Allow": allowed} if allowed else {})
        return response


async def read_form(request: web.Request) -> MultiDict[str]:
    """Return a form's fields, unless another site's page sent it."""
    auth.refuse_other_sites(request)
    try:
        fields = await request.post()
    except (ValueError, LookupError):
        raise InvalidInput("the form is malformed; reload the page and send it again") from None
    return MultiDict((name, value) for name, value in fields.items() if isinstance(value, str))


async def check_form(request: web.Request) -> MultiDict[str]:
    """Like `read_form`, for a logged-in user, whose form must also carry the page's `csrf`."""
    form = await read_form(request)
    sent = form.get("csrf", "").encode(errors="replace")
    genuine = hmac.compare_digest(sent, auth.csrf_token(request).encode())
    if not (genuine or auth.bearer_token(request)):
        raise PermissionDenied("this form is from an earlier login; reload the page and try again")
    return form


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2  # A server that shows no page starts without it.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["release"] = VERSION
    templates.filters.update(
        bytes=human_bytes,
        counted=_counted,
        hparam=hparam_text,
        number=number_text,
        place=_place,
        python=repr,
        relative=_relative,
        role=_role,
        sentence=_sentence,
        utc=_utc,
    )
    return templates


def _counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def number_text(value: float | None) -> str:
    """Write a measurement: a whole number exactly, and any other to five digits."""
    if value is None:
        return ""
    if isinstance(value, int) or (value.is_integer() and abs(value) <= 2**53):
        return f"{int(value):,}"
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e9 else f"{value:.5g}".replace("nan", "NaN")


def hparam_text(value: object) -> str:
    """Write a hyperparameter in full, as a filter would have it."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace("nan", "NaN")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def _place(link: str) -> tuple[str, str]:
    """Return the field by which a pager's link names its page."""
    fields = parse_qsl(link.removeprefix("?"))
    return next((each for each in fields if each[0] in ("from", "after")), ("from", ""))


def _relative(time_us: int) -> str:
    ahead_s = (time_us - now_us()) / 1e6
    for unit, length_s in _SPANS_S:
        if abs(ahead_s) >= length_s:
            span = _counted(round(abs(ahead_s) / length_s), unit)
            return f"in {span}" if ahead_s > 0 else f"{span} ago"
    return "within a minute" if ahead_s > 0 else "just now"


def _role(role: Role) -> str:
    return f"{'a' if role is Role.VIEWER else 'an'} {role.name.lower()}"


def _sentence(error: object) -> str:
    """A first word that is a version's or a field's name keeps its case."""
    text = str(error).rstrip(".")
    is_name = re.match(r"\S*[@/_]", text)
    return f"{text if is_name else text[:1].upper() + text[1:]}."


def _utc(time_us: int) -> str:
    return datetime.fromtimestamp(time_us // 10**6, UTC).strftime("%Y-%m-%d %H:%M:%SZ")
