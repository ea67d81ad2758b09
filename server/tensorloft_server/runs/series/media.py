"""Reading images, text, tables and histograms back, as they were logged or found in event files."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_ndarray

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._values.table_rows import decode_rows
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft_server.runs.series.batch import InContent, Item
from tensorloft_server.runs.series.curves import Curve
from tensorloft_server.runs.series.items import ItemStore, item_batches
from tensorloft_server.runs.series.queries import PointQuery
from tensorloft_server.runs.series.source import SeriesKind
from tensorloft_server.storage import paging

_KINDS: Final = {
    "images": SeriesKind.BLOBS,
    "tables": SeriesKind.BLOBS,
    "text": SeriesKind.TENSOR,
    "histograms": SeriesKind.TENSOR,
}
_PAGE_BYTES: Final = 3 * MIB


def kind_of(plugin: str) -> SeriesKind:
    if plugin not in _KINDS:
        raise InvalidInput(f"the plugin is {plugin[:80]!r}; pass one of {', '.join(_KINDS)}")
    return _KINDS[plugin]


class _Planned(NamedTuple):
    """A point, with the token of a page that begins with it."""

    step: int
    wall_time: float
    parts: list[Item]
    token: str


class Page(NamedTuple):
    """The points that a page may have, and the next page's token."""

    series_id: int
    points: list[_Planned]
    next_token: str


def plan_page(connection: sa.Connection, curve: Curve, tag: str, query: PointQuery) -> Page:
    """Choose points up to the page's size or a few megabytes."""
    first, skipped = paging.after_key(query.page_token, int, int) or (query.min_step, 0)
    most, size_bytes = paging.page_size(query.page_size), 0
    planned: list[_Planned] = []
    seen: Counter[int] = Counter()
    for block in curve.blocks(max(first, query.min_step), query.max_step):
        for points, values in item_batches(connection, curve.series_id, block):
            for step, at, parts in zip(
                points.steps.tolist(), points.wall_times, values, strict=True
            ):
                token = paging.page_token(step, seen[step])
                seen[step] += 1
                if step == first and seen[step] <= skipped:
                    continue
                sizes = (e.size_bytes if isinstance(e, InContent) else len(e) for e in parts)
                size_bytes += sum(sizes) + len(parts) * len(tag.encode())
                if planned and (len(planned) >= most or size_bytes > _PAGE_BYTES):
                    return Page(curve.series_id, planned, token)
                planned.append(_Planned(step, at, parts, token))
    return Page(curve.series_id, planned, "")


def read_page(
    store: ItemStore, planned: Page, tag: str, plugin: str, query: PointQuery
) -> tuple[list[pb.MediaPoint], str]:
    """Return the values of as many of the points as the page holds, and the next page's token."""
    loaded = iter(store.load(planned.series_id, [e for each in planned.points for e in each.parts]))
    most = paging.page_size(query.page_size)
    page: list[pb.MediaPoint] = []
    for step, at, parts, token in planned.points:
        if len(page) >= most:
            return page, token
        for point in _decoded(plugin, list(itertools.islice(loaded, len(parts)))):
            point.tag, point.step, point.wall_time = tag, step, at
            page.append(point)
    return page, planned.next_token


def _decoded(plugin: str, parts: Sequence[bytes]) -> Iterator[pb.MediaPoint]:
    """Yield one step's values. An event file may hold what no board can draw, which is skipped."""
    try:
        if plugin == "images":
            width, described, *images = parts
            height, _, caption = bytes(described).partition(b"\n")
            for encoded in images:
                image = pb.MediaPoint.Image(width=int(width), height=int(height), encoded=encoded)
                image.caption = caption.decode(errors="replace")
                yield pb.MediaPoint(image=image)
        elif plugin == "tables":
            table = pb.MediaPoint.Table.FromString(parts[0])
            decode_rows(table.rows_json)
            yield pb.MediaPoint(table=table)
        elif plugin == "text":
            for text in TensorProto.FromString(parts[0]).string_val:
                yield pb.MediaPoint(text=text.decode(errors="replace"))
        else:
            tensor = TensorProto.FromString(parts[0])
            sizes = [each.size for each in tensor.tensor_shape.dim]
            if len(sizes) == 2 and sizes[1] == 3 and 0 <= sizes[0] <= len(parts[0]):
                rows = np.asarray(make_ndarray(tensor), np.float64)
                edges = [*rows[:, 0].tolist(), *rows[-1:, 1].tolist()]
                yield pb.MediaPoint(
                    histogram=pb.MediaPoint.Histogram(edges=edges, counts=rows[:, 2].tolist())
                )
    except (DecodeError, ValueError, TypeError, KeyError, IndexError, InvalidInput):
        return
