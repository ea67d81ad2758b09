"""Bringing pieces that are stored compressed or as patches, and decoding them in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple

from tensorloft._core.errors import CorruptData
from tensorloft._core.limits import KIB, MIB
from tensorloft._transport.lanes.base import Lane
from tensorloft._transport.plans import Layer, Location
from tensorloft._values.blocks import block_offsets, blocks_match
from tensorloft._values.codecs import decode_blocks
from tensorloft._values.tensors.memory import Bytes, aligned, aligned_empty
from tensorloft.proto.v1.trees_pb2 import Blob

_TASK_BYTES: Final = 16 * MIB
# Decoded through every layer and checked before the next, while it is in the processor's cache.
_STEP_BYTES: Final = 2 * MIB
_LARGEST_GAP_BYTES: Final = 64 * KIB

Task = tuple[int, Callable[[], None]]
"""How many bytes some work brings, and the work."""


class _Range(NamedTuple):
    """Bytes of a blob."""

    blob_number: int
    start: int
    end: int


@dataclass
class _Part:
    """Whole blocks of a piece, from `start` on, and where they go in a task's memory."""

    location: Location
    start: int
    size_bytes: int
    at: int

    def blocks(self, layer: Layer) -> list[int]:
        """Return where each block begins in the layer's blob, and then where the last ends."""
        block_bytes = self.location.block_bytes
        first, end = self.start // block_bytes, -(-(self.start + self.size_bytes) // block_bytes)
        return [layer.offset + at for at in block_offsets(layer.block_sizes)[first : end + 1]]


class EncodedPieces:
    """Cuts encoded pieces into tasks. What has come of a large one is kept from plan to plan."""

    def __init__(self) -> None:
        self.finished_range_count = 0
        self._large: dict[bytes, tuple[Bytes, set[int]]] = {}

    def tasks(
        self,
        lane: Lane,
        blobs: Sequence[Blob],
        wanted: Sequence[Location],
        arrived: dict[Location, Bytes],
    ) -> list[Task]:
        """Return the work that adds the pieces to `arrived`, but for those that are not right."""

        def fetch_group(parts: list[_Part], size_bytes: int) -> None:
            memory = aligned_empty(size_bytes)
            for part in _decode(lane, blobs, parts, memory.data):
                arrived[part.location] = memory[part.at : part.at + part.size_bytes]

        def fetch_range(part: _Part, memory: Bytes, missing: set[int]) -> None:
            if _decode(lane, blobs, [part], memory.data):
                missing.remove(part.start)
                self.finished_range_count += 1
                if not missing:
                    arrived[part.location] = memory

        tasks: list[Task] = []
        small = [each for each in wanted if each.size_bytes <= _TASK_BYTES]
        tasks += [(size, partial(fetch_group, parts, size)) for parts, size in _groups(small)]
        begun, self._large = self._large, {}
        for each in wanted:
            if each.size_bytes > _TASK_BYTES:
                step = max(_TASK_BYTES // each.block_bytes, 1) * each.block_bytes
                if (state := begun.pop(each.checksums, None)) is None:
                    state = aligned_empty(each.size_bytes), set(range(0, each.size_bytes, step))
                memory, missing = self._large[each.checksums] = state
                if not missing:  # It came whole in a fetch that then failed.
                    arrived[each] = memory
                for start in missing:
                    part = _Part(each, start, min(step, each.size_bytes - start), start)
                    tasks.append((part.size_bytes, partial(fetch_range, part, memory, missing)))
        return tasks


def _groups(pieces: Sequence[Location]) -> Iterator[tuple[list[_Part], int]]:
    """Yield each task's pieces, laid out in the order of their first layers, and their size."""
    parts: list[_Part] = []
    at = 0
    for each in sorted(pieces, key=lambda piece: piece.layers[0]):
        if parts and at + each.size_bytes > _TASK_BYTES:
            yield parts, at
            parts, at = [], 0
        parts.append(_Part(each, 0, each.size_bytes, at))
        at += aligned(each.size_bytes)
    if parts:
        yield parts, at


def _decode(
    lane: Lane, blobs: Sequence[Blob], parts: Sequence[_Part], memory: memoryview
) -> list[_Part]:
    """Fill the parts' places in `memory`, and return those that match their checksums."""
    _read_plain_layers(lane, blobs, parts, memory)
    layers = [
        [(each.blob_number, part.blocks(each)) for each in part.location.layers if each.block_sizes]
        for part in parts
    ]
    stored = _read(lane, blobs, [_Range(n, at[0], at[-1]) for own in layers for n, at in own])
    sound = []
    for part, own in zip(parts, layers, strict=True):
        sources = [(stored[_Range(blob, at[0], at[-1])], at) for blob, at in own]
        with suppress(CorruptData):
            if _decode_part(part, sources, memory[part.at : part.at + part.size_bytes]):
                sound.append(part)
    return sound


def _decode_part(
    part: _Part, sources: Sequence[tuple[memoryview, Sequence[int]]], data: memoryview
) -> bool:
    """Apply each layer's bytes, cut at its offsets, and say whether the result is right."""
    block_bytes, checksums = part.location.block_bytes, part.location.checksums
    step = max(_STEP_BYTES // block_bytes, 1) * block_bytes
    for start in range(0, len(data), step):
        some = data[start : start + step]
        blocks = [some[at : at + block_bytes] for at in range(0, len(some), block_bytes)]
        decode_blocks(
            (source[at[number] - at[0] : at[number + 1] - at[0]], block, block)
            for source, at in sources
            for number, block in enumerate(blocks, start // block_bytes)
        )
        if not blocks_match(some, block_bytes, checksums, part.start + start):
            return False
    return True


def _read_plain_layers(
    lane: Lane, blobs: Sequence[Blob], parts: Sequence[_Part], memory: memoryview
) -> None:
    """Read plain bases straight into place, with one request for those that are neighbours."""
    reads: list[tuple[_Range, int]] = []
    for part in parts:
        if (first := part.location.layers[0]).block_sizes:
            continue
        start = first.offset + part.start
        wanted, at = _Range(first.blob_number, start, start + part.size_bytes), part.at
        for last, last_at in reads[-1:]:
            follows = last.blob_number == wanted.blob_number and aligned(last.end) == start
            if follows and at - last_at == start - last.start:
                wanted, at = last._replace(end=wanted.end), reads.pop()[1]
        reads.append((wanted, at))
    for (blob_number, start, end), at in reads:
        lane.read(blobs[blob_number], start, memory[at : at + end - start])


def _read(lane: Lane, blobs: Sequence[Blob], ranges: Sequence[_Range]) -> dict[_Range, memoryview]:
    """Return the bytes of each range, with one request for those that lie close together."""
    spans: list[list[_Range]] = []
    for each in sorted(set(ranges)):
        last = spans[-1][-1] if spans else None
        if (
            not last
            or last.blob_number != each.blob_number
            or each.start - last.end > _LARGEST_GAP_BYTES
        ):
            spans.append([])
        spans[-1].append(each)
    found: dict[_Range, memoryview] = {}
    for span in spans:
        start = span[0].start
        data = aligned_empty(span[-1].end - start).data
        lane.read(blobs[span[0].blob_number], start, data)
        found |= {each: data[each.start - start : each.end - start] for each in span}
    return found
