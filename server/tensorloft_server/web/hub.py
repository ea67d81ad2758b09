"""The read side of the Hugging Face Hub's protocol, under `/hub/WORKSPACE`.

The routes for commits and discussions must stay absent: if they answer, transformers posts a
repo's id and token to a service of Hugging Face's that converts pickles.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, Final

from aiohttp import web
from aiohttp.typedefs import Handler
from blake3 import blake3

from tensorloft._core.errors import (
    InvalidInput,
    NotFound,
    PermissionDenied,
    TensorloftError,
    Unauthenticated,
    wire_error,
)
from tensorloft_server.access.caller import Caller
from tensorloft_server.domains import Domains
from tensorloft_server.trees.repo_ids import VERBS
from tensorloft_server.trees.repos import MAIN, RevisionNotFound, Snapshot
from tensorloft_server.web import auth
from tensorloft_server.web.streaming import OPAQUE_HEADERS, Senders

ROUTE: Final = "/hub"

_SENDERS: Final = web.AppKey("hub senders", Senders)
_BASE: Final = ROUTE + "/{workspace}"
_REPO: Final = f"{{repo:[^/]+(?:/(?!(?:{VERBS})(?:/|$))[^/]+)?}}"
_MODEL: Final = f"{_BASE}/api/models/{_REPO}"


class _EntryNotFound(NotFound):
    """The revision has no such path. Clients remember that under its commit."""

    def __init__(self, snapshot: Snapshot, path: str) -> None:
        super().__init__(f"the repo of {snapshot.version.ref} has no {path[:200]!r}")
        self.commit = snapshot.commit


def install(app: web.Application, domains: Domains) -> None:
    app[_SENDERS] = Senders(domains.runtime.settings)
    for path, handler in {
        _MODEL: _model,
        _MODEL + "/revision/{revision}": _model,
        _MODEL + "/auth-check": _model,
        _MODEL + "/refs": _refs,
        _MODEL + "/tree/{revision}": _tree,
        _MODEL + "/tree/{revision}/{folder:(?s:.*)}": _tree,
        f"{_BASE}/{_REPO}/resolve/{{revision}}/{{file:(?s:.*)}}": _file,
    }.items():
        app.router.add_get(path, _with_caller(handler))
    app.router.add_post(_MODEL + "/paths-info/{revision}", _with_caller(_paths))
    app.router.add_route("*", _BASE + "/{rest:.*}", _anything_else)


def _with_caller(
    handler: Callable[[web.Request, Caller], Awaitable[web.StreamResponse]],
) -> Handler:
    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request, await _caller_of(request))
        except TensorloftError as error:
            return _refusal(error)

    return answer


async def _caller_of(request: web.Request) -> Caller:
    auth.refuse_forgery(request)
    # llama.cpp sends a token only if it looks like one of Hugging Face's.
    token = re.sub("^hf_", "tl_", auth.token_of(request) or "")
    access, workspace = request.app[auth.DOMAINS].access, request.match_info["workspace"]
    try:
        return await asyncio.to_thread(access.authenticate, token, workspace)
    except Unauthenticated:
        raise Unauthenticated(
            "the token is missing, wrong or expired; set HF_TOKEN to a Tensorloft token"
        ) from None


def _refusal(error: TensorloftError, status: int | None = None) -> web.Response:
    """Clients choose their exception by the code, and show the header's text after a HEAD."""
    message = str(error)[:1000].encode("unicode_escape").decode()
    headers = {"X-Error-Message": message, "X-Content-Type-Options": "nosniff"}
    if isinstance(error, _EntryNotFound):
        headers |= {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": error.commit}
    elif isinstance(error, RevisionNotFound):
        headers["X-Error-Code"] = "RevisionNotFound"
    elif isinstance(error, NotFound | Unauthenticated | PermissionDenied):
        headers["X-Error-Code"] = "RepoNotFound"
    status = status or wire_error(error).http_status
    return web.json_response({"error": str(error)}, status=status, headers=headers)


async def _anything_else(request: web.Request) -> web.Response:
    if request.method in ("GET", "HEAD"):
        return _refusal(
            NotFound("this endpoint serves only the files of models that are stored in Tensorloft")
        )
    return _refusal(InvalidInput("this endpoint is read-only; use `tensorloft push`"), 405)


async def _snapshot(request: web.Request, caller: Caller) -> Snapshot:
    repo, revision = request.match_info["repo"], request.match_info.get("revision", MAIN)
    return await asyncio.to_thread(request.app[auth.DOMAINS].repos.snapshot, caller, repo, revision)


async def _json(make: Callable[[], object]) -> web.Response:
    """A repo may have many thousands of files, so the loop does not list them."""
    return await asyncio.to_thread(lambda: web.json_response(make()))


async def _model(request: web.Request, caller: Caller) -> web.Response:
    snapshot, repo = await _snapshot(request, caller), request.match_info["repo"]
    return await _json(
        lambda: {
            "id": repo,
            "modelId": repo,
            "sha": snapshot.commit,
            "private": True,
            "gated": False,
            "tags": [],
            "lastModified": _date(snapshot),
            "siblings": [
                {"rfilename": path, "size": file.size_bytes, "blobId": snapshot.etag(path)}
                for path, file in snapshot.files.items()
            ],
        }
    )


async def _refs(request: web.Request, caller: Caller) -> web.Response:
    def listed(kind: str, commits: dict[str, str]) -> list[dict[str, str]]:
        return [
            {"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": commit}
            for name, commit in commits.items()
        ]

    def refs() -> dict[str, object]:
        aliases, numbers = request.app[auth.DOMAINS].repos.refs(caller, request.match_info["repo"])
        named = {"branches": listed("heads", aliases), "tags": listed("tags", numbers)}
        return {**named, "converts": [], "pullRequests": []}

    return await _json(refs)


async def _tree(request: web.Request, caller: Caller) -> web.Response:
    snapshot = await _snapshot(request, caller)
    folder = request.match_info.get("folder", "").strip("/")
    is_recursive = request.query.get("recursive", "").lower() in ("true", "1")

    def entries() -> list[dict[str, Any]]:
        if folder and folder not in snapshot.folders:
            raise _EntryNotFound(snapshot, folder)
        prefix = folder and f"{folder}/"
        return [
            _entry(snapshot, path)
            for path in (*sorted(snapshot.folders), *snapshot.files)
            if path.startswith(prefix) and (is_recursive or "/" not in path[len(prefix) :])
        ]

    return await _json(entries)


async def _paths(request: web.Request, caller: Caller) -> web.Response:
    snapshot = await _snapshot(request, caller)
    try:
        is_json = request.content_type == "application/json"
        asked = (
            (await request.json())["paths"] if is_json else (await request.post()).getall("paths")
        )
        paths = dict.fromkeys([asked] if isinstance(asked, str) else map(str, asked))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InvalidInput(
            "the request needs a `paths` field, in a form or in a JSON object"
        ) from None
    return await _json(
        lambda: [_entry(snapshot, e) for e in paths if e in snapshot.files or e in snapshot.folders]
    )


def _entry(snapshot: Snapshot, path: str) -> dict[str, Any]:
    commit = {"id": snapshot.commit, "title": snapshot.version.ref, "date": _date(snapshot)}
    if file := snapshot.files.get(path):
        own = {"type": "file", "size": file.size_bytes, "oid": snapshot.etag(path)}
    else:
        oid = blake3(f"{snapshot.commit}/{path}".encode()).hexdigest(20)
        own = {"type": "directory", "size": 0, "oid": oid}
    return {"path": path, **own, "lastCommit": commit}


def _date(snapshot: Snapshot) -> str:
    made = datetime.fromtimestamp(snapshot.version.created_us / 1e6, UTC)
    return made.isoformat(timespec="milliseconds").replace("+00:00", "Z")


async def _file(request: web.Request, caller: Caller) -> web.StreamResponse:
    snapshot, path = await _snapshot(request, caller), request.match_info["file"]
    if path not in snapshot.files:
        raise _EntryNotFound(snapshot, path)
    size_bytes, etag = await asyncio.to_thread(
        lambda: (snapshot.files[path].size_bytes, f'"{snapshot.etag(path)}"')
    )
    headers = {"ETag": etag, "X-Repo-Commit": snapshot.commit, "Accept-Ranges": "bytes"}
    response = web.StreamResponse(headers=OPAQUE_HEADERS | headers)
    wanted = range(size_bytes)
    # An alias may have moved since the download that is being resumed.
    if "Range" in request.headers and request.headers.get("If-Range", etag) == etag:
        try:
            wanted = wanted[request.http_range]
        except ValueError:
            wanted = range(0)
        if not wanted:
            return web.Response(status=416, headers={"Content-Range": f"bytes */{size_bytes}"})
        response.set_status(206)
        response.headers["Content-Range"] = f"bytes {wanted[0]}-{wanted[-1]}/{size_bytes}"
    response.content_length = len(wanted)
    if request.method == "GET":
        chunks = request.app[auth.DOMAINS].ranges.read(
            snapshot.version, snapshot.files[path], wanted
        )
        await request.app[_SENDERS].stream(request, response, chunks)
    return response
