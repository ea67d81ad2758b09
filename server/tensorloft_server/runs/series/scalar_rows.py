"""Reading `ScalarRows`. Their tags are not even decompressed if the trial has had the same."""

import hashlib
from collections.abc import Sequence
from itertools import repeat
from typing import Final

import numpy as np
import zstandard
from google.protobuf.message import DecodeError

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB, REQUEST_BYTES
from tensorloft.proto.v1.runs_pb2 import ScalarRows
from tensorloft_server.runs.series import summaries
from tensorloft_server.runs.series.batch import Batch, Key, Names, checked_tag
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.point_sets import Integers, PointSet, concatenated, spans

_MOST_TAG_BYTES: Final = 4 * REQUEST_BYTES.maximum
_SCALAR: Final = summaries.scalar("", 0.0)

_Slots = dict[tuple[bytes, int], int]
"""By a tag list's bytes and length, the slot of its first tag."""


def added_to(batch: Batch, messages: Sequence[ScalarRows], now: float) -> Batch:
    """Return the batch with the points of `messages` after its own. Raises `InvalidInput`."""
    slots: _Slots = {}
    own, parts, slot_count = batch.names, [], len(batch.names)
    for rows in messages:
        lists = [(each.compressed, each.tag_count) for each in rows.tag_lists]
        indices = np.array(rows.tag_list_indices, np.int64)
        if not ((indices >= 0) & (indices < len(lists))).all() or any(n < 1 for _, n in lists):
            raise InvalidInput("a row of scalars has no tags; every row needs at least one tag")
        # A list that no row uses makes no series.
        for each in (lists[index] for index in dict.fromkeys(indices.tolist())):
            if each not in slots:
                slots[each], slot_count = slot_count, slot_count + each[1]
        first_slots = np.array([slots.get(each, 0) for each in lists], np.int64)[indices]
        widths = np.array([count for _, count in lists], np.int64)[indices]
        parts.append(_points(rows, first_slots, widths, now))
    if not slots:
        return batch

    def read() -> tuple[list[Key], list[bytes]]:
        keys = [*own.keys, *zip(_tags(slots), *map(repeat, _SCALAR.key[1:]), strict=False)]
        described = [*own.summary_metadata, *[_SCALAR.summary_metadata] * (len(keys) - len(own))]
        return keys, described

    digest = hashlib.sha256()
    for compressed, count in slots:
        digest.update(b"%d %d " % (len(compressed), count) + compressed)
    names = Names(slot_count, read, b"" if len(own) else digest.digest())
    return Batch(names, concatenated([batch.points, *parts] if len(own) else parts), batch.items)


def _points(rows: ScalarRows, first_slots: Integers, widths: Integers, now: float) -> PointSet:
    count, data = len(widths), rows.values
    if len(rows.steps) != count or len(rows.wall_times) not in (0, count):
        raise InvalidInput(
            f"{count} rows of scalars have {len(rows.steps)} steps and {len(rows.wall_times)} wall "
            "times; pass one step and one wall time for every row"
        )
    if len(data) != 8 * (total := int(widths.sum())):
        raise InvalidInput(
            f"rows of {total:,} scalars have {len(data):,} bytes of values; pass 8 for each"
        )
    steps, values = np.array(rows.steps, np.int64), np.frombuffer(data, "<f8")
    wall_times = np.array(rows.wall_times or [now] * count, np.float64)
    if count and (first_slots == first_slots[0]).all():
        table = Columns(steps, wall_times, values.reshape(count, -1))
        return PointSet.of_table(np.arange(widths[0]) + first_slots[0], table)
    points = Columns(np.repeat(steps, widths), np.repeat(wall_times, widths), values)
    none = np.zeros(total, np.int64)
    return PointSet(spans(first_slots, widths), none, none + 1, points)


def _tags(lists: _Slots) -> list[str]:
    found: list[str] = []
    decompressor, left_bytes = zstandard.ZstdDecompressor(), _MOST_TAG_BYTES
    for compressed, count in lists:
        parts = []
        try:
            for part in decompressor.read_to_iter(compressed):
                parts.append(part)
                if (left_bytes := left_bytes - len(part)) < 0:
                    raise InvalidInput(
                        f"the tags of one batch take over {_MOST_TAG_BYTES // MIB} MiB; send them "
                        "in several batches"
                    )
            tags = ScalarRows.Tags.FromString(b"".join(parts)).tags
        except (zstandard.ZstdError, DecodeError):
            raise InvalidInput("a tag list is not a `Tags` message in a Zstandard frame") from None
        if len(tags) != count:
            raise InvalidInput(f"a tag list has {len(tags):,} tags, and its tag_count is {count:,}")
        found += map(checked_tag, tags)
    return found
