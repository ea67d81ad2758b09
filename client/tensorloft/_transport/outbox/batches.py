"""Packing what a trial logs into batches, and joining or splitting those.

A batch takes one sequence number for each of its parts (a column of scalars, a media point or a
hyperparameter) and carries the last. So its parts can also be sent one by one, each exactly once.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

from tensorloft._core.limits import MIB
from tensorloft.proto.v1 import runs_pb2 as pb

Scalars = tuple[int, float, Sequence[tuple[str, float]]]
"""A step, a wall time, and values by tag."""
Entry = Scalars | pb.MediaPoint | Mapping[str, pb.HparamValue]

BATCH_BYTES: Final = 2 * MIB
_COLUMN_POINTS: Final = 1 << 15


def pack(entries: Iterable[Entry]) -> Iterator[pb.LogRequest]:
    """Yield batches that do not yet say whose they are."""
    columns: dict[str, list[Any]] = {}
    media: list[pb.MediaPoint] = []
    for entry in entries:
        if isinstance(entry, tuple):
            step, wall_time, values = entry
            for tag, value in values:
                columns.setdefault(tag, []).extend((step, wall_time, value))
        elif isinstance(entry, pb.MediaPoint):
            media.append(entry)
        else:
            yield pb.LogRequest(hparams=entry)
    batch, size_bytes = pb.LogRequest(), 0
    parts: list[pb.ScalarPoints | pb.MediaPoint] = [*_scalar_parts(columns), *media]
    for part in parts:
        if size_bytes >= BATCH_BYTES:
            yield batch
            batch, size_bytes = pb.LogRequest(), 0
        if isinstance(part, pb.ScalarPoints):
            batch.scalars.append(part)
        else:
            batch.media.append(part)
        size_bytes += part.ByteSize()
    if parts:
        yield batch


def part_count(batch: pb.LogRequest) -> int:
    return len(batch.scalars) + len(batch.media) + len(batch.hparams)


def point_count(batch: pb.LogRequest) -> int:
    return sum(len(each.steps) for each in batch.scalars) + len(batch.media) + len(batch.hparams)


def merge(batches: Sequence[pb.LogRequest]) -> pb.LogRequest:
    """Return consecutive batches as one."""
    merged = pb.LogRequest()
    for batch in batches:
        merged.MergeFrom(batch)
    return merged


def split(batch: pb.LogRequest) -> list[pb.LogRequest]:
    """Return a batch for each part."""
    parts = [
        *(pb.LogRequest(scalars=[each]) for each in batch.scalars),
        *(pb.LogRequest(media=[each]) for each in batch.media),
        *(pb.LogRequest(hparams={name: batch.hparams[name]}) for name in sorted(batch.hparams)),
    ]
    for sequence, part in enumerate(parts, batch.sequence - len(parts) + 1):
        part.writer_id, part.attempt_key = batch.writer_id, batch.attempt_key
        part.begin_time, part.sequence = batch.begin_time, sequence
    return parts


def _scalar_parts(columns: Mapping[str, list[Any]]) -> Iterator[pb.ScalarPoints]:
    for tag, column in columns.items():
        for start in range(0, len(column), 3 * _COLUMN_POINTS):
            part = column[start : start + 3 * _COLUMN_POINTS]
            yield pb.ScalarPoints(
                tag=tag, steps=part[::3], wall_times=part[1::3], values=part[2::3]
            )
