"""Files that are described and not written: a header, and then tensors of a version."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from tensorloft._values.table import TensorRow
from tensorloft._values.weights.export import Export

Shards = Sequence[Sequence[TensorRow]]


@dataclass(frozen=True)
class FileLayout:
    """Says what each byte of a file is, so that any range of it can be read by itself."""

    head: bytes
    tensors: Sequence[tuple[int, TensorRow]] = ()
    """The leaf number and the row of each tensor that follows the head."""
    alignment: int = 1
    """The head and each tensor are padded with zeros to a multiple of this."""

    @cached_property
    def size_bytes(self) -> int:
        sizes = len(self.head), *(row.size_bytes for _, row in self.tensors)
        return sum(round_up(size, self.alignment) for size in sizes)


def round_up(size_bytes: int, alignment: int) -> int:
    return size_bytes + -size_bytes % alignment


def shard_name(stem: str, number: int, total: int, suffix: str) -> str:
    return f"{stem}-{number:05}-of-{total:05}{suffix}"


def split_by_size(rows: Sequence[TensorRow], shard_bytes: int) -> Shards:
    parts: list[list[TensorRow]] = [[]]
    filled = 0
    for row in rows:
        if parts[-1] and filled + row.size_bytes > shard_bytes:
            parts.append([])
            filled = 0
        parts[-1].append(row)
        filled += row.size_bytes
    return parts


def split_as_pushed(export: Export) -> Shards:
    counts = export.origin.part_tensor_counts
    if not counts or sum(counts) != len(export.rows) or len(counts) > 99_999:
        return [export.rows]
    return [export.rows[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
