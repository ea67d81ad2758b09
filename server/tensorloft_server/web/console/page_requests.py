"""What every page of a logged-in user starts from."""

import asyncio
import functools
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final, Generic, TypeVar
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import MultiDict

from tensorloft._core.errors import InvalidInput
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.workspaces import Workspace
from tensorloft_server.domains import Domains
from tensorloft_server.web import auth, pages

T = TypeVar("T")

PAGE_ROWS: Final = 100


@dataclass(frozen=True)
class Rows(Generic[T]):
    """One page of a listing, and the queries of its neighbours."""

    shown: Sequence[T]
    next: str | None = None
    previous: str | None = None
    first: str | None = None
    place: str = ""


@dataclass(frozen=True)
class PageRequest:
    """A logged-in user's request for a page, and the means to answer it."""

    request: web.Request
    caller: Caller
    workspaces: Sequence[Workspace]
    form: MultiDict[str]
    """Empty unless the request is a POST, which has passed the check for forgery."""
    waiting: Callable[[], bool]
    """Turns false when the browser has gone."""

    @property
    def domains(self) -> Domains:
        return self.request.app[auth.DOMAINS]

    @property
    def workspace(self) -> Workspace | None:
        return next((w for w in self.workspaces if w.id == self.caller.workspace_id), None)

    def query(self, name: str) -> str:
        return self.request.query.get(name, "")

    def link(self, **changes: object) -> str:
        """Return this page's query with `changes`, from its first page unless they say another."""
        kept = {
            key: value for key, value in self.request.query.items() if key not in ("after", "from")
        }
        return (
            f"?{urlencode({k: v for k, v in {**kept, **changes}.items() if v}, errors='replace')}"
        )

    def paged(self, listing: Callable[[int, str], tuple[Sequence[T], str]]) -> Rows[T]:
        """Return the page asked for of `listing(page_size, page_token)`."""
        shown, token = listing(PAGE_ROWS, self.query("after"))
        first = self.link() if self.query("after") else None
        return Rows(shown, next=self.link(after=token) if token else None, first=first)

    def sliced(self, rows: Sequence[T]) -> Rows[T]:
        start = min(whole_number(self.query("from") or "0"), max(len(rows) - 1, 0))
        end = min(start + PAGE_ROWS, len(rows))
        return Rows(
            rows[start:end],
            next=self.link(**{"from": end}) if end < len(rows) else None,
            previous=self.link(**{"from": max(start - PAGE_ROWS, 0)}) if start else None,
            place=f"{start + 1:,} to {end:,} of {len(rows):,}",
        )

    def render(self, template: str, status: int = 200, /, **values: object) -> web.Response:
        return pages.render(
            self.request,
            f"console/{template}.html",
            status,
            page_request=self,
            here=auth.local_url(self.request, f"/w/{self.caller.workspace_id}"),
            may_edit=self.caller.has(Role.EDITOR),
            request_id=uuid.uuid4().hex,
            **values,
        )

    def redirect(self, path: str) -> web.Response:
        """`path` is within the workspace's pages, unless it begins with a slash."""
        base = "" if path.startswith("/") else f"/w/{self.caller.workspace_id}/"
        return auth.redirect(self.request, base + path)


def view(answer: Callable[[PageRequest], web.Response]) -> Handler:
    """Make a route of a function that blocks.

    The route checks the login, the role in the `{workspace}` of its path, and a POST's origin.
    """

    @pages.page
    @functools.wraps(answer)
    async def route(request: web.Request) -> web.Response:
        named = request.match_info.get("workspace")
        caller = await auth.caller_of(request, named)
        if named:
            caller.require(Role.VIEWER)
        form = await pages.check_form(request) if request.method == "POST" else MultiDict[str]()
        gone = threading.Event()

        def respond() -> web.Response:
            workspaces = request.app[auth.DOMAINS].access.workspaces.visible(caller)
            home = (
                caller
                if named or not workspaces
                else replace(caller, workspace_id=workspaces[0].id)
            )
            return answer(PageRequest(request, home, workspaces, form, lambda: not gone.is_set()))

        try:
            return await asyncio.to_thread(respond)
        finally:
            gone.set()

    return route


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidInput(f"{text[:40]!r} is not a whole number; go back and reload the page")
    return int(text)
