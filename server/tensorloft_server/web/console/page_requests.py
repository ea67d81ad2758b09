"""What every page of a logged-in user starts from."""

import asyncio
import functools
import hashlib
import json
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final, Generic, TypeVar
from urllib.parse import quote, urlencode

from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import MultiDict

from tensorloft._core.errors import InvalidInput
from tensorloft_server.access.browsing import TokenBrowser, UserBrowser
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.service import is_local_path
from tensorloft_server.access.workspaces import Workspace
from tensorloft_server.domains import Domains
from tensorloft_server.programs.browsing import NonfiniteVersions
from tensorloft_server.runs.browsing import TrialBrowser
from tensorloft_server.trees.browsing import TreeBrowser
from tensorloft_server.web import auth, pages

T = TypeVar("T")

PAGE_ROWS: Final = 100
# These say where in a page one is or what was just done, so a link to another view drops them.
_PLACES: Final = ("after", "from", "at", "pick", "done")


class Browsers:
    """The domains' read-only questions that only the console asks."""

    def __init__(self, domains: Domains) -> None:
        catalog = domains.runtime.catalog
        self.tokens = TokenBrowser(catalog)
        self.users = UserBrowser(catalog)
        self.trials = TrialBrowser(catalog, domains.runs)
        self.trees = TreeBrowser(catalog, domains.trees)
        self.nonfinite = NonfiniteVersions(domains.programs)


BROWSERS: Final = web.AppKey("browsers", Browsers)


@dataclass(frozen=True)
class Rows(Generic[T]):
    """One page of a listing, and the queries of its neighbours."""

    shown: Sequence[T]
    next: str | None = None
    previous: str | None = None
    first: str | None = None
    last: str | None = None
    place: str = ""
    total: int = 0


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

    @property
    def browsers(self) -> Browsers:
        return self.request.app[BROWSERS]

    @property
    def search_text(self) -> str:
        return self.query("find").strip().casefold()

    @property
    def address(self) -> str:
        """This page's path and query, without the word on what the last form did."""
        return self.request.rel_url.without_query_params("done").raw_path_qs

    @property
    def request_id(self) -> str:
        """The same when a form is sent twice, and another once any of its fields differs."""
        if not (own := self.form.get("request_id") or self.query("request_id")):
            return ""
        said = json.dumps([own, self.request.path, sorted(self.form.items())])
        return hashlib.sha256(said.encode()).hexdigest()[:32]

    def query(self, name: str) -> str:
        return self.request.query.get(name, "")

    def query_all(self, name: str) -> list[str]:
        return [each for each in self.request.query.getall(name, []) if each]

    def kept(self, *dropped: str) -> list[tuple[str, str]]:
        """Return what a form must send again to stay on this view, but for its own fields."""
        pairs = self.request.query.items()
        return [(key, value) for key, value in pairs if value and key not in (*_PLACES, *dropped)]

    def link(self, **changes: object) -> str:
        """Return this page's query with `changes`, from its first page unless they say another."""
        pairs = [*self.kept(*changes), *((key, value) for key, value in changes.items() if value)]
        return f"?{urlencode(pairs, errors='replace')}"

    def url(self, path: str) -> str:
        """Return the address of one of the workspace's pages."""
        return auth.local_url(self.request, f"/w/{self.caller.workspace_id}/{path}")

    def paged(self, listing: Callable[[int, str], tuple[Sequence[T], str]]) -> Rows[T]:
        """Return the page asked for of `listing(page_size, page_token)`."""
        shown, token = listing(PAGE_ROWS, self.query("after"))
        first = self.link() if self.query("after") else None
        return Rows(shown, next=self.link(after=token) if token else None, first=first)

    def positioned(
        self,
        listing: Callable[[int, int], tuple[Sequence[T], int]],
        size: int = PAGE_ROWS,
        start: int | None = None,
    ) -> Rows[T]:
        """Return the page asked for of `listing(start, size)`, which also gives the total."""
        start = whole_number(self.query("from") or "0") if start is None else start
        shown, total = listing(start, size)
        last = max(total - 1, 0) // size * size
        if start > last and not shown:
            shown, total = listing(start := last, size)
        end = start + len(shown)
        return Rows(
            shown,
            next=self.link(**{"from": end}) if end < total else None,
            previous=self.link(**{"from": max(start - size, 0)}) if start else None,
            first=self.link() if start > size else None,
            last=self.link(**{"from": last}) if end < last else None,
            place=f"{start + 1:,} to {end:,} of {total:,}",
            total=total,
        )

    def sliced(self, rows: Sequence[T], size: int = PAGE_ROWS) -> Rows[T]:
        return self.positioned(lambda start, most: (rows[start : start + most], len(rows)), size)

    def render(self, template: str, status: int = 200, /, **values: object) -> web.Response:
        """`errors`, among the values, has what to say beside each field of that name."""
        return pages.render(
            self.request,
            f"console/{template}.html",
            status,
            page_request=self,
            here=auth.local_url(self.request, f"/w/{self.caller.workspace_id}"),
            may_edit=self.caller.has(Role.EDITOR),
            may_administer=self.caller.has(Role.ADMIN),
            request_id=uuid.uuid4().hex,
            **{"errors": {}, **values},
        )

    def redirect(self, path: str, done: str = "") -> web.Response:
        """`path` is within the workspace's pages, unless it begins with a slash.

        `done` tells that page which notice to show.
        """
        if done:
            path += f"{'&' if '?' in path else '?'}done={done}"
        base = "" if path.startswith("/") else f"/w/{self.caller.workspace_id}/"
        return auth.redirect(self.request, base + path)

    def came_from(self, otherwise: str) -> str:
        """Return the path of the page, with its filter, whose button led here."""
        path = self.form.get("next") or self.query("next")
        return quote(path, safe="/%?&=+:@,") if is_local_path(path) else otherwise

    def in_workspace(self, workspace_id: int) -> web.Response:
        """Redirect to this page in the workspace that its subject is in."""
        rest = self.request.rel_url.raw_path_qs.split("/", 3)[3]
        return self.redirect(f"/w/{workspace_id}/{rest}")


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
            home = caller
            if workspaces and not named:
                last = auth.last_workspace(request)
                chosen = next((w for w in workspaces if str(w.id) == last), workspaces[0])
                home = replace(caller, workspace_id=chosen.id)
            return answer(PageRequest(request, home, workspaces, form, lambda: not gone.is_set()))

        try:
            response = await asyncio.to_thread(respond)
        finally:
            gone.set()
        if named:
            auth.remember_workspace(request, response, caller.workspace_id)
        return response

    return route


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidInput(f"{text[:40]!r} is not a whole number; go back and reload the page")
    return int(text)
