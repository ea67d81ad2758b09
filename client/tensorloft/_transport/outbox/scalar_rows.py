"""Packing logged scalars as rows of values, beside lists of tags that are compressed once."""

import functools
import struct
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

import zstandard

from tensorloft._core.limits import MIB
from tensorloft.proto.v1.runs_pb2 import ScalarRows

Scalars = tuple[int, float, dict[str, float]]
"""A step, a wall time, and values by tag."""

_VALUES_AT_ONCE: Final = 1 << 17
_TAG_BYTES_AT_ONCE: Final = 4 * MIB
_LISTS_KEPT: Final = 64


class _TagList(NamedTuple):
    """Some of a row's tags."""

    compressed: bytes
    tag_count: int
    plain_bytes: int


class _Rows:
    """The rows of one message."""

    def __init__(self) -> None:
        self.lists: dict[_TagList, int] = {}
        self.tag_bytes = 0
        self.indices: list[int] = []
        self.steps: list[int] = []
        self.wall_times: list[float] = []
        self.values = bytearray()

    def message(self) -> ScalarRows:
        return ScalarRows(
            tag_lists=[
                ScalarRows.TagList(compressed=e.compressed, tag_count=e.tag_count)
                for e in self.lists
            ],
            tag_list_indices=self.indices,
            steps=self.steps,
            wall_times=self.wall_times,
            values=bytes(self.values),
        )


def pack_rows(items: Iterable[Scalars]) -> Iterator[ScalarRows]:
    """Yield messages that are each far below the limit on a request, however wide a row is."""
    rows = _Rows()
    for step, wall_time, scalars in items:
        values, start = struct.pack(f"<{len(scalars)}d", *scalars.values()), 0
        for tags in _tag_lists(tuple(scalars)):
            if len(rows.values) >= 8 * _VALUES_AT_ONCE or rows.tag_bytes > 2 * _TAG_BYTES_AT_ONCE:
                yield rows.message()
                rows = _Rows()
            if (index := rows.lists.get(tags)) is None:
                index = rows.lists[tags] = len(rows.lists)
                rows.tag_bytes += tags.plain_bytes
            rows.indices.append(index)
            rows.steps.append(step)
            rows.wall_times.append(wall_time)
            rows.values += values[start : (start := start + 8 * tags.tag_count)]
    if rows.steps:
        yield rows.message()


@functools.lru_cache(_LISTS_KEPT)
def _tag_lists(tags: tuple[str, ...]) -> list[_TagList]:
    return list(_compressed(tags)) if tags else []


def _compressed(tags: tuple[str, ...]) -> Iterator[_TagList]:
    plain = ScalarRows.Tags(tags=tags).SerializeToString()
    if len(plain) <= _TAG_BYTES_AT_ONCE and len(tags) <= _VALUES_AT_ONCE:
        yield _TagList(zstandard.compress(plain, 1), len(tags), len(plain))
    else:
        yield from _compressed(tags[: len(tags) // 2])
        yield from _compressed(tags[len(tags) // 2 :])
