"""Bringing pieces over one lane, in few requests, on several threads, each block verified."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Final

from tensorloft._core.limits import KIB, MIB
from tensorloft._core.parallel import run_in_parallel
from tensorloft._transport.encoded import EncodedPieces
from tensorloft._transport.lanes.base import Lane, StalePlan
from tensorloft._transport.plans import Location
from tensorloft._values.blocks import blocks_match
from tensorloft._values.tensors.memory import ALIGNMENT, Bytes, aligned_copy, aligned_empty
from tensorloft.proto.v1.trees_pb2 import Blob

# Neighbouring pieces arrive in one buffer, and stay there as views. That saves requests and a
# copy, but one array then keeps its neighbours' memory, so a small one among large ones is copied.
_SMALLEST_SPAN_BYTES: Final = 16 * MIB
_LARGEST_SPAN_BYTES: Final = 64 * MIB
_SMALL_BYTES: Final = 64 * KIB
_LARGEST_GAP_BYTES: Final = 64 * KIB


class Transfer:
    """A large piece may take longer than a plan lasts, so what has come of it is kept."""

    def __init__(self) -> None:
        self._large: dict[tuple[str, int], _LargePiece] = {}
        self._encoded = EncodedPieces()
        self.refusal = ""
        """Why a range of the last fetch was refused, if the lane could say."""

    @property
    def finished_range_count(self) -> int:
        """Of the large pieces that were last asked for."""
        plain = (piece.finished_count for piece in self._large.values() if not piece.is_mapped)
        return sum(plain) + self._encoded.finished_range_count

    def fetch(
        self,
        lane: Lane,
        blobs: Sequence[Blob],
        wanted: Collection[Location],
        arrived: dict[Location, Bytes],
    ) -> None:
        """Add the pieces to `arrived`, leaving out those that are gone or fail their checksums."""
        tasks = self._encoded.tasks(lane, blobs, [each for each in wanted if each.layers], arrived)
        large: dict[Location, _LargePiece] = {}
        begun, self._large = self._large, {}
        in_order = sorted(each for each in wanted if not each.layers)
        share_bytes = sum(each.size_bytes for each in in_order) // lane.threads
        span_bytes = min(max(share_bytes, _SMALLEST_SPAN_BYTES), _LARGEST_SPAN_BYTES)
        for span in _spans(in_order, span_bytes):
            first, blob = span[0], blobs[span[0].blob_number]
            size_bytes = span[-1].offset + span[-1].size_bytes - first.offset
            if size_bytes <= span_bytes:
                tasks.append((size_bytes, partial(_fetch_span, lane, blob, span, arrived)))
                continue
            piece = begun.pop((blob.key, first.offset), None)
            if piece is None or piece.is_mapped:
                piece = _LargePiece(lane, blob, first, span_bytes)
            large[first] = self._large[blob.key, first.offset] = piece
            tasks += [(span_bytes, partial(piece.fetch, lane, blob, at)) for at in piece.lacking]
        tasks.sort(key=lambda pair: -pair[0])  # So that the threads end together.
        self.refusal = ""
        run_in_parallel(self._run, [task for _, task in tasks], lane.threads)
        arrived.update({place: piece.data for place, piece in large.items() if not piece.lacking})

    def _run(self, task: Callable[[], None]) -> None:
        try:
            task()
        except StalePlan as error:
            self.refusal = str(error)


def _spans(in_order: Iterable[Location], span_bytes: int) -> Iterator[list[Location]]:
    span: list[Location] = []
    end = 0
    for each in in_order:
        if span and (
            each.blob_number != span[0].blob_number
            or each.offset - end > _LARGEST_GAP_BYTES
            or each.offset + each.size_bytes - span[0].offset > span_bytes
        ):
            yield span
            span = []
        span.append(each)
        end = each.offset + each.size_bytes
    if span:
        yield span


def _fetch_span(
    lane: Lane, blob: Blob, span: Sequence[Location], arrived: dict[Location, Bytes]
) -> None:
    start = span[0].offset
    size_bytes = span[-1].offset + span[-1].size_bytes - start
    buffer = lane.map(blob, start, size_bytes)
    if buffer is None:
        buffer = aligned_empty(size_bytes)
        lane.read(blob, start, buffer.data)
    has_gaps = size_bytes > 1.05 * sum(each.size_bytes + ALIGNMENT for each in span)
    largest_copied = _SMALL_BYTES if size_bytes > 4 * _SMALL_BYTES * len(span) else 0
    view = buffer.data
    for each in span:
        place = slice(each.offset - start, each.offset - start + each.size_bytes)
        if blocks_match(view[place], each.block_bytes, each.checksums):
            is_copied = has_gaps or each.size_bytes <= largest_copied
            arrived[each] = aligned_copy(buffer[place]) if is_copied else buffer[place]


class _LargePiece:
    """A piece with a buffer to itself, which several threads fill and check."""

    def __init__(self, lane: Lane, blob: Blob, location: Location, span_bytes: int) -> None:
        self._location = location
        mapped = None
        with suppress(StalePlan):  # Its tasks will then find the same.
            mapped = lane.map(blob, location.offset, location.size_bytes)
        self.is_mapped = mapped is not None
        self.data = aligned_empty(location.size_bytes) if mapped is None else mapped
        step = max(span_bytes // location.block_bytes, 1) * location.block_bytes
        self._starts = range(0, location.size_bytes, step)
        self.lacking = dict.fromkeys(self._starts)

    @property
    def finished_count(self) -> int:
        return len(self._starts) - len(self.lacking)

    def fetch(self, lane: Lane, blob: Blob, start: int) -> None:
        part, location = self.data.data[start : start + self._starts.step], self._location
        if not self.is_mapped:
            lane.read(blob, location.offset + start, part)
        if blocks_match(part, location.block_bytes, location.checksums, start):
            del self.lacking[start]
