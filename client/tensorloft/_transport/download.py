"""Reading one version: whole pieces by the fastest lane, and the rest cut by the server."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import accumulate
from typing import Final

from tensorloft._core.batches import BATCH_BYTES, size_batches
from tensorloft._core.limits import KIB
from tensorloft._core.parallel import run_in_parallel
from tensorloft._transport.connection import Connection
from tensorloft._transport.lanes.base import LaneFailed, RetriesSpent, Unreachable
from tensorloft._transport.lanes.choice import LaneChoice
from tensorloft._transport.plans import Location, Plan, fetch_plan
from tensorloft._transport.slices import read_slice, slices_of, stream_slice
from tensorloft._transport.transfer import Transfer
from tensorloft._values.manifests.pieces import box_of, whole
from tensorloft._values.manifests.sources import Box, LeafSelection
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Path
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.tensors.memory import Bytes, aligned_copy, aligned_empty
from tensorloft._values.versions import decode_version, ref_text
from tensorloft.proto.v1.manifest_pb2 import Manifest

_NOT_WORTH_A_CALL_BYTES: Final = 256 * KIB
_SLICE_THREADS: Final = 4


class Download:
    """A version, or the subtree of it at `path`, whose leaves are then numbered from 0."""

    def __init__(
        self, connection: Connection, lanes: LaneChoice, ref: str, path: Path = ()
    ) -> None:
        self._connection = connection
        self._lanes = lanes
        self._path = path
        self._plan = fetch_plan(connection, ref, path)
        self.version = decode_version(self._plan.header.version)
        self.manifest = Manifest.FromString(self._plan.manifest)
        counts = (len(leaf.tensor.pieces) for leaf in self.manifest.leaves)
        self._first_piece = [0, *accumulate(counts)]

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.manifest)

    def size_bytes(self, leaf_number: int) -> int:
        first, end = self._first_piece[leaf_number : leaf_number + 2]
        return sum(each.size_bytes for each in self._plan.locations[first:end])

    def fetch(self, wanted: Sequence[LeafSelection]) -> list[Bytes]:
        """Return each tensor or box as verified, aligned, writable memory of its own."""
        results: dict[int, Bytes] = {}
        as_stored: dict[int, int] = {}
        joins: list[tuple[int, tuple[Bytes, Box, Box]]] = []
        sliced: list[tuple[int, int, Box]] = []
        for place, (leaf, box) in enumerate(wanted):
            first = self._first_piece[leaf]
            if box is None and self._first_piece[leaf + 1] == first + 1:
                as_stored[place] = first
                continue
            cell_bytes, grid, boxes = self._layout(leaf)
            box = box or whole(grid)
            near = {first + n: each for n, each in enumerate(boxes) if overlap(each, box)}
            size_bytes = math.prod(box.shape) * cell_bytes
            near_bytes = sum(self._plan.locations[piece].size_bytes for piece in near)
            if list(near.values()) == [box]:
                [as_stored[place]] = near
            elif near_bytes <= max(size_bytes, _NOT_WORTH_A_CALL_BYTES):
                results[place] = aligned_empty(size_bytes)
                joins += [(piece, (results[place], box, each)) for piece, each in near.items()]
            else:
                sliced.append((place, leaf, box))

        taken: set[int] = set()
        for place, data in zip(as_stored, self._pieces(list(as_stored.values())), strict=True):
            results[place] = aligned_copy(data) if id(data) in taken else data
            taken.add(id(data))
        for batch in size_batches(
            joins, [self._plan.locations[piece].size_bytes for piece, _ in joins]
        ):
            arrived = self._pieces([piece for piece, _ in batch])
            for (_, destination), data in zip(batch, arrived, strict=True):
                copy_overlap(*destination, data)
        run_in_parallel(
            lambda cut: results.update({cut[0]: self._read_box(*cut[1:])}), sliced, _SLICE_THREADS
        )
        return [results[place] for place in range(len(wanted))]

    def chunks(self, leaf_numbers: Iterable[int]) -> Iterator[memoryview]:
        """Yield the tensors' bytes back to back, in bounded memory. No chunk spans two of them."""
        leaves = list(leaf_numbers)
        for batch in size_batches(leaves, list(map(self.size_bytes, leaves))):
            if (size_bytes := self.size_bytes(batch[0])) > BATCH_BYTES:
                yield from stream_slice(*self._address(batch[0]), (), size_bytes)
            else:
                yield from (
                    data.data for data in self.fetch(list(map(LeafSelection, batch))) if data.size
                )

    def _pieces(self, pieces: Sequence[int]) -> list[Bytes]:
        """Return the pieces' bytes. Those with the same content may be the same object."""
        found: dict[int, Bytes] = {}
        missing_pieces, failed_attempts, transfer = list(pieces), 0, Transfer()
        backoff = self._connection.backoff()
        while missing_pieces:
            plan, before, ranges = self._plan, len(missing_pieces), transfer.finished_range_count
            arrived: dict[Location, Bytes] = {}
            failure = None
            with closing(self._lanes.open_for_load(self._connection, plan.header)) as lane:
                try:
                    wanted = {plan.locations[each] for each in missing_pieces}
                    transfer.fetch(lane, plan.blobs, wanted, arrived)
                except LaneFailed as error:
                    failure = error
            for piece in missing_pieces:
                if (data := arrived.get(plan.locations[piece])) is not None:
                    found[piece] = data
            if not (missing_pieces := [piece for piece in missing_pieces if piece not in found]):
                break
            has_gained = len(missing_pieces) < before or transfer.finished_range_count > ranges
            failed_attempts = 1 if has_gained else failed_attempts + 1
            if has_gained:
                backoff = self._connection.backoff()
            is_awaited = isinstance(failure, Unreachable) and not self._lanes.is_automatic
            if is_awaited and (backoff.pause() or failed_attempts == 1):
                self._plan_again()
            elif failed_attempts > 1 or isinstance(failure, RetriesSpent):  # No plan does better.
                if failure is None:
                    # If the piece is damaged, the server records that and names the tensor.
                    found[missing_pieces[-1]] = self._read_box(*self._place_of(missing_pieces[-1]))
                    missing_pieces.pop()
                if failure or _places(self._plan_again()) == _places(plan):
                    failure = failure or LaneFailed(
                        transfer.refusal or "its data fails the checksums"
                    )
                    self._lanes.give_up("load", lane.name, failure)
                failed_attempts = 0
            else:
                self._plan_again()
        return [found[piece] for piece in pieces]

    def _plan_again(self) -> Plan:
        """Follow pieces that have moved. Raises `NotFound` if the version has been deleted."""
        self._plan = fetch_plan(self._connection, ref_text(self.version), self._path)
        return self._plan

    def _layout(self, leaf: int) -> tuple[int, tuple[int, ...], list[Box]]:
        """Return a tensor's cell size, its grid, and its pieces' boxes."""
        tensor = self.manifest.leaves[leaf].tensor
        dtype = dtype_named(tensor.dtype)
        grid = dtype.grid(tensor.shape)
        return dtype.cell_bytes, grid, [box_of(piece, grid) for piece in tensor.pieces]

    def _place_of(self, piece: int) -> tuple[int, Box]:
        leaf = bisect_right(self._first_piece, piece) - 1
        return leaf, self._layout(leaf)[2][piece - self._first_piece[leaf]]

    def _address(self, leaf: int) -> tuple[Connection, str, Path]:
        return self._connection, ref_text(self.version), (*self._path, *self.outline.paths[leaf])

    def _read_box(self, leaf: int, box: Box) -> Bytes:
        size_bytes = math.prod(box.shape) * self._layout(leaf)[0]
        return read_slice(*self._address(leaf), slices_of(box), size_bytes)


def _places(plan: Plan) -> list[tuple[str, int]]:
    stored = (each for piece in plan.locations for each in piece.layers or [piece])
    return [(plan.blobs[each.blob_number].key, each.offset) for each in stored]


def overlap(one: Box, other: Box) -> bool:
    return all(max(a, b) < min(a + m, b + n) for a, m, b, n in zip(*one, *other, strict=True))


def copy_overlap(into: Bytes, into_box: Box, box: Box, data: Bytes) -> None:
    def shared_part(flat: Bytes, own: Box, other: Box) -> Bytes:
        places = (
            slice(max(b - a, 0), min(m, b + n - a)) for a, m, b, n in zip(*own, *other, strict=True)
        )
        return flat.reshape(*own.shape, -1)[tuple(places)]

    shared_part(into, into_box, box)[...] = shared_part(data, box, into_box)
