"""Packing what a trial logs into batches, and joining or splitting those.

A batch takes one sequence number for each of its parts (some rows or a column of scalars, a media
point or a hyperparameter) and carries the last. So its parts can be sent one by one, each once.
No other module knows what is in a batch. A new kind of points is a row of `KINDS`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from google.protobuf.message import Message

from tensorloft._core.limits import MIB
from tensorloft._transport.outbox.scalar_rows import Scalars as Scalars
from tensorloft._transport.outbox.scalar_rows import pack_rows
from tensorloft.proto.v1 import runs_pb2 as pb

Entry = Scalars | pb.MediaPoint | pb.Annotation | dict[str, pb.HparamValue]
M = TypeVar("M", bound=Message)

BATCH_BYTES: Final = 2 * MIB


@dataclass(frozen=True)
class Kind:
    """Points that travel in order. A kind that the server refuses holds up no other."""

    name: str
    """That of its files in a journal."""
    types: tuple[type, ...]
    """Of the items in a writer's inbox that belong to it."""
    pack: Callable[[list[Any]], Iterator[pb.LogRequest]]
    """Yields batches that do not yet say whose they are."""


def _pack_scalars(items: list[Any]) -> Iterator[pb.LogRequest]:
    yield from (pb.LogRequest(hparams=item) for item in items if isinstance(item, dict))
    for rows in pack_rows(item for item in items if not isinstance(item, dict)):
        yield pb.LogRequest(rows=[rows])


def _pack_media(items: list[pb.MediaPoint]) -> Iterator[pb.LogRequest]:
    return (pb.LogRequest(media=parts) for parts in grouped(items))


def _pack_annotations(items: list[pb.Annotation]) -> Iterator[pb.LogRequest]:
    return (pb.LogRequest(annotations=parts) for parts in grouped(items))


SCALARS: Final = Kind("points", (dict, tuple), _pack_scalars)
"""Saves wait for these, since retention ranks by them, and the spool's limit spares them."""
KINDS: Final = (
    SCALARS,
    Kind("media", (pb.MediaPoint,), _pack_media),
    Kind("annotations", (pb.Annotation,), _pack_annotations),
)


def last_value(items: Iterable[Scalars], tag: str, step: int) -> float | None:
    found = [values[tag] for at, _, values in items if at == step and tag in values]
    return found[-1] if found else None


def grouped(messages: Iterable[M]) -> Iterator[list[M]]:
    """Yield runs of at most `BATCH_BYTES`, or of one larger message."""
    group: list[M] = []
    size_bytes = 0
    for message in messages:
        if group and size_bytes + message.ByteSize() > BATCH_BYTES:
            yield group
            group, size_bytes = [], 0
        group.append(message)
        size_bytes += message.ByteSize()
    if group:
        yield group


def part_count(batch: pb.LogRequest) -> int:
    return (
        len(batch.scalars)
        + len(batch.rows)
        + len(batch.media)
        + len(batch.annotations)
        + len(batch.hparams)
    )


def point_count(batch: pb.LogRequest) -> int:
    in_rows = sum(len(each.values) // 8 for each in batch.rows)
    in_columns = sum(len(each.steps) for each in batch.scalars)
    return in_rows + in_columns + len(batch.media) + len(batch.annotations) + len(batch.hparams)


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
        *(pb.LogRequest(rows=[each]) for each in batch.rows),
        *(pb.LogRequest(media=[each]) for each in batch.media),
        *(pb.LogRequest(annotations=[each]) for each in batch.annotations),
        *(pb.LogRequest(hparams={name: batch.hparams[name]}) for name in sorted(batch.hparams)),
    ]
    for sequence, part in enumerate(parts, batch.sequence - len(parts) + 1):
        part.writer_id, part.attempt_key = batch.writer_id, batch.attempt_key
        part.begin_time, part.sequence = batch.begin_time, sequence
    return parts
