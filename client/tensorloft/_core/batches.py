"""Grouping work so that each group fits in bounded memory."""

from collections.abc import Iterator, Sequence
from typing import Final, TypeVar

from tensorloft._core.limits import MIB

T = TypeVar("T")

BATCH_BYTES: Final = 64 * MIB


def size_batches(
    items: Sequence[T],
    sizes: Sequence[int],
    most_bytes: int = BATCH_BYTES,
    most_items: int | None = None,
) -> Iterator[list[T]]:
    """Group items in their order, up to both limits a group. A larger item is alone in one."""
    batch: list[T] = []
    room = most_bytes
    for item, size_bytes in zip(items, sizes, strict=True):
        if batch and (size_bytes > room or len(batch) == most_items):
            yield batch
            batch, room = [], most_bytes
        batch.append(item)
        room -= size_bytes
    if batch:
        yield batch
