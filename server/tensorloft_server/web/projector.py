"""The data routes of TensorBoard's projector.

The server answers them itself, so that no weights reach a worker, which would hold a whole matrix
in memory and may serve other boards too.
"""

import asyncio
import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from aiohttp import web

from tensorloft._core.errors import InvalidInput, NotFound, TensorloftError
from tensorloft._core.limits import MIB
from tensorloft_server.boards.projector import Matrix
from tensorloft_server.boards.records import Board
from tensorloft_server.boards.service import Boards

log = logging.getLogger(__name__)

_TYPES: Final = {
    "runs": "application/json",
    "info": "application/json",
    "tensor": "application/octet-stream",
    "metadata": "text/plain; charset=utf-8",
    "sprite_image": "image/png",  # Browsers tell the kinds of image apart themselves.
    "bookmarks": "application/json",
}
ROUTES: Final = {f"data/plugin/projector/{route}": route for route in _TYPES}


async def answer(
    request: web.Request,
    route: str,
    boards: Boards,
    board: Board,
    weights: bool,
    headers: Mapping[str, str],
) -> web.StreamResponse:
    """Answer one of `ROUTES`. Without `weights`, the board has nothing to project."""
    size_bytes, chunks = await asyncio.to_thread(
        _body, request.query, route, boards, board, weights
    )
    data = await asyncio.to_thread(_gathered, chunks)  # While an error can still be a status.
    response = web.StreamResponse(headers={**headers, "Content-Type": _TYPES[route]})
    response.content_length = size_bytes
    try:
        await response.prepare(request)
        while data and request.method != "HEAD":
            await response.write(data)
            data = await asyncio.to_thread(_gathered, chunks)
    except (TensorloftError, ConnectionError) as error:
        log.info("the projector of board %s got only part of an answer: %s", board.id, error)
        if request.transport:
            request.transport.abort()  # So that the browser does not take the part for the whole.
    return response


def _body(
    query: Mapping[str, str], route: str, boards: Boards, board: Board, weights: bool
) -> tuple[int | None, Iterator[bytes]]:
    view = boards.view_of(board, weights)
    if route == "runs":
        return _json(list(boards.projector.runs(view)))
    run, name = query.get("run", ""), query.get("name", "")
    if not (matrices := boards.projector.runs(view, run).get(run)):
        raise NotFound(f"this board has no embeddings for the run {run[:200]!r}; reload the board")
    if route == "info":
        ref = max(each.ref for each in matrices.values())
        return _json(
            {"embeddings": list(map(_info, matrices.values())), "modelCheckpointPath": ref}
        )
    if (matrix := matrices.get(name)) is None:
        raise NotFound(f"the run {run!r} has no embedding {name[:200]!r}; reload the board")
    if route == "tensor":
        if not re.fullmatch("([1-9][0-9]{0,17})?", rows := query.get("num_rows", "")):
            raise InvalidInput(f"num_rows is {rows[:80]!r}; pass a positive whole number")
        return matrix.first_rows(int(rows) if rows else None)
    if route not in matrix.files:
        raise NotFound(f"the embedding {name!r} has no {route}")
    return None, matrix.files[route]()


def _info(matrix: Matrix) -> dict[str, Any]:
    """The page shows the paths, and asks for a file only if it has one."""
    info: dict[str, Any] = {"tensorName": matrix.name, "tensorShape": matrix.shape}
    if "metadata" in matrix.files:
        info["metadataPath"] = "metadata.tsv"
    if "bookmarks" in matrix.files:
        info["bookmarksPath"] = "bookmarks.json"
    if "sprite_image" in matrix.files:
        info["sprite"] = {"imagePath": "sprite.png", "singleImageDim": matrix.image_size}
    return info


def _json(value: object) -> tuple[int, Iterator[bytes]]:
    data = json.dumps(value).encode()
    return len(data), iter([data])


def _gathered(chunks: Iterator[bytes]) -> bytearray:
    """Return about the next megabyte, and nothing at the end."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) >= MIB:
            break
    return data
