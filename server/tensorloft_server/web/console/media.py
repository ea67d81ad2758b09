"""A trial's tables, images and text, one tag and one step at a time."""

import json
import re
from collections.abc import Sequence
from typing import Any, Final, NamedTuple
from urllib.parse import urlencode

import numpy as np
from aiohttp import web

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._values.table_rows import decode_rows
from tensorloft.proto.v1.runs_pb2 import MediaPoint
from tensorloft_server.runs import media_browsing
from tensorloft_server.runs.media_browsing import MediaSeries
from tensorloft_server.runs.series.queries import PointQuery
from tensorloft_server.runs.service import Trial
from tensorloft_server.web.console.page_requests import PageRequest, view, whole_number

routes: Final = web.RouteTableDef()

_IMAGES: Final = 48
_LISTED_TAGS: Final = 200
_SHOWN_COLUMNS: Final = 200
_IMAGE_TYPES: Final = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


class _Picture(NamedTuple):
    query: str
    caption: str


@routes.get("/w/{workspace}/trials/{trial_id}/media")
@view
def _show(page: PageRequest) -> web.Response:
    trial = _trial(page)
    if trial.workspace_id != page.caller.workspace_id:
        return page.in_workspace(trial.workspace_id)
    with page.domains.runtime.catalog.read() as connection:
        every = media_browsing.series_of(connection, page.caller, trial.id)
        if (chosen := _chosen(page, every)) is None:
            return page.render("media", trial=trial, chosen=None)
        steps = media_browsing.steps_of(connection, page.caller, trial.id, chosen)
    at = len(steps) - 1
    if page.query("step").strip():
        at = max(int(np.searchsorted(steps, _step(page), "right")) - 1, 0)
    listed = [each for each in every if page.query("tags").casefold() in each.tag.casefold()]
    return page.render(
        "media",
        trial=trial,
        chosen=chosen,
        listed=listed[:_LISTED_TAGS],
        tag_count=len(every),
        unlisted_count=len(listed[_LISTED_TAGS:]),
        steps=steps,
        at=at,
        **(_contents(page, trial, chosen, int(steps[at])) if len(steps) else {}),
    )


@routes.get("/w/{workspace}/trials/{trial_id}/image")
@view
def _image(page: PageRequest) -> web.Response:
    series = MediaSeries("images", page.query("tag"))
    points, _ = _read(page, _trial(page), series, _step(page), page.query("part"), 1)
    if (at := whole_number(page.query("at") or "0")) >= len(points):
        raise NotFound("that step has no such image; reload the page")
    encoded = points[at].image.encoded
    # An event file may hold anything, such as an SVG with a script. That is only a download.
    known = (name for magic, name in _IMAGE_TYPES.items() if encoded.startswith(magic))
    headers = {
        "Content-Type": next(known, "application/octet-stream"),
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return web.Response(body=encoded, headers=headers)


def _trial(page: PageRequest) -> Trial:
    return page.domains.runs.trial(page.caller, whole_number(page.request.match_info["trial_id"]))


def _step(page: PageRequest) -> int:
    text = page.query("step").strip().replace(",", "") or "0"
    if not (re.fullmatch("-?[0-9]{1,19}", text) and -(2**63) <= int(text) < 2**63):
        raise InvalidInput(f"{text[:40]!r} is not a step; enter a whole number")
    return int(text)


def _chosen(page: PageRequest, every: Sequence[MediaSeries]) -> MediaSeries | None:
    plugin, tag = page.query("kind"), page.query("tag")
    matching = (each for each in every if plugin in ("", each.plugin) and tag in ("", each.tag))
    if (found := next(matching, None)) is None and tag:
        raise NotFound(f"this trial has no table, image or text with the tag {tag[:200]!r}")
    return found


def _read(
    page: PageRequest, trial: Trial, series: MediaSeries, step: int, token: str, most: int = 0
) -> tuple[list[MediaPoint], str]:
    query = PointQuery(min_step=step, max_step=step, page_size=most, page_token=token)
    place = trial.experiment_name, trial.name, series.tag, series.plugin
    return page.domains.runs.read_media(page.caller, *place, query)


def _contents(page: PageRequest, trial: Trial, series: MediaSeries, step: int) -> dict[str, Any]:
    """Return what the template shows of one step. `more` is the token of the rest of it."""
    token = page.query("part")
    if series.plugin == "images":
        pictures: list[_Picture] = []
        for _ in range(_IMAGES):  # One at a time, for the token by which each is fetched.
            place = {"tag": series.tag, "step": step, "part": token}
            points, token = _read(page, trial, series, step, token, 1)
            pictures += [
                _Picture(urlencode({**place, "at": at}), point.image.caption)
                for at, point in enumerate(points)
            ]
            if not token:
                break
        return {"pictures": pictures, "more": token}
    points, token = _read(page, trial, series, step, token)
    if series.plugin == "text":
        return {"texts": [each.text for each in points], "more": token}
    rows = [row for each in points for row in decode_rows(each.table.rows_json)]
    if find := page.search_text:
        rows = [row for row in rows if any(find in _text(e).casefold() for e in row.values())]
    names = list(dict.fromkeys(name for each in points for name in each.table.columns))
    return {
        "columns": names[:_SHOWN_COLUMNS],
        "column_count": len(names),
        "rows": page.sliced(rows),
        "cell_text": _text,
        "more": token,
    }


def _text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False)
