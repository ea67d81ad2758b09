"""Bringing a save's pieces to the server: while some are written, the next are hashed."""

import operator
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Final, TypeVar

from tensorloft._core.batches import size_batches
from tensorloft._core.limits import MIB
from tensorloft._core.parallel import run_in_parallel
from tensorloft._core.progress import Progress
from tensorloft._transport.connection import Connection
from tensorloft._transport.deltas import Delta
from tensorloft._transport.digests import DIGESTS, HASHING_THREADS, Piece, digest_of
from tensorloft._transport.lanes.choice import LaneChoice
from tensorloft._transport.lanes.parts import Layout
from tensorloft._transport.packing import STREAMS, PackWriter
from tensorloft._values.blocks import DIGESTS_PER_CALL, PACK_BYTES
from tensorloft.proto.v1.trees_pb2 import CommitHeader, PlanSaveRequest
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub

T = TypeVar("T")

_SMALLEST_PACK_BYTES: Final = 8 * MIB
_PACKS: Final = 4  # Each costs several syncs, during which the disk takes nothing else.
_DELTA_PACKS: Final = 8  # The server begins to apply patches sooner.
_OPENING_SHARE: Final = 0.6  # Of a pack. Less than half of one would wait for more pieces.
_MOST_PIECES: Final = DIGESTS_PER_CALL // 2  # A piece's base is asked after with it.


class Pipeline:
    """One try at having the server hold every piece, under a new upload."""

    def __init__(
        self,
        connection: Connection,
        lanes: LaneChoice,
        header: CommitHeader,
        pieces: Sequence[Piece],
        delta: Delta | None,
        progress: Progress | None,
    ) -> None:
        """The upload's id is put in `header` as soon as there is one."""
        self._connection = connection
        self._lanes = lanes
        self._header = header
        self._pieces = list(dict.fromkeys(pieces))
        self._delta = delta
        self._base_digests = delta.base_digests if delta else {}
        self._progress = progress
        self._done_bytes, self._total_bytes = 0, sum(each.size_bytes for each in self._pieces)
        share_bytes = self._total_bytes // (_DELTA_PACKS if self._base_digests else _PACKS)
        self._pack_bytes = min(max(share_bytes, _SMALLEST_PACK_BYTES), PACK_BYTES)
        # The opening group has one core to itself, which is then left to writing if there is much.
        self._computing = threading.Semaphore(max(HASHING_THREADS - 1, 1))
        self._opening: list[Piece] = []
        self._lock = threading.Lock()
        self._writer: PackWriter | None = None
        self._claimed: set[bytes] = set()
        self._waiting: list[Piece] = []
        """Missing pieces that are too few for a pack so far."""
        self._groups_left = 0
        self._failure: BaseException | None = None

    def run(self) -> None:
        self._header.upload_id = ""
        try:
            self._opening = self._opening_group()
            rest = self._pieces[: len(self._pieces) - len(self._opening)]
            groups = [self._opening, *self._groups(rest)]
            self._groups_left = len(groups)
            self._each(self._bring, groups)
        finally:
            if self._writer:
                self._writer.close()

    def _each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        def noting_failure(item: T) -> None:
            try:
                self._stop_if_failed()
                work(item)
            except BaseException as error:
                self._failure = self._failure or error

        run_in_parallel(noting_failure, items, STREAMS)
        if self._failure:
            raise self._failure

    def _bring(self, group: list[Piece]) -> None:
        with nullcontext() if group is self._opening else self._computing:
            patches = {piece: patch for piece in group if (patch := self._compute(piece))}
        lacked = self._ask(group)
        with self._lock:
            new = {each.digest: each for each in group if each.digest in lacked}
            missing = [piece for digest, piece in new.items() if digest not in self._claimed]
            self._claimed.update(new)
        self._report(_size_bytes(group) - _size_bytes(missing))
        patched = {
            piece: (self._base_digests[piece], patches[piece])
            for piece in missing
            if piece in patches and self._base_digests[piece] not in lacked
        }
        packs = self._full_packs(missing, patched)
        if group is self._opening and not packs:
            self._computing.release()
        tasks = [partial(self._write, pack) for pack in packs]
        tasks += [partial(self._write_patches, patched)] if patched else []
        self._each(operator.call, tasks)

    def _compute(self, piece: Piece) -> list[bytes] | None:
        """Hash a piece. Return its patch, made while its bytes are in the cache, if it has one."""
        self._stop_if_failed()
        base = self._base_digests.get(piece)
        if not (base and self._delta):
            if not piece.digest:
                DIGESTS.fill(piece)
            return None
        piece.digest = piece.digest or digest_of(piece.source)
        return None if piece.digest == base else self._delta.patch(piece)

    def _full_packs(self, missing: list[Piece], patched: Container[Piece]) -> list[list[Piece]]:
        """Return the packs to write now. Too few pieces for one wait, unless no more will come."""
        whole = [piece for piece in missing if piece not in patched]
        with self._lock:
            self._groups_left -= 1
            if 2 * _size_bytes(whole) < self._pack_bytes:
                self._waiting += whole
                whole = []
            packs = self._groups(whole)
            if not self._groups_left or 2 * _size_bytes(self._waiting) >= self._pack_bytes:
                packs += self._groups(self._waiting)
                self._waiting = []
        return packs

    def _ask(self, group: Sequence[Piece]) -> set[bytes]:
        """Return the digests that the server lacks, of the pieces and of their bases."""
        bases = [self._base_digests[each] for each in group if each in self._base_digests]
        digests = list(dict.fromkeys([each.digest for each in group] + bases))
        request = PlanSaveRequest(digests=b"".join(digests))
        plan, response = self._connection.stub(TreeServiceStub).PlanSave, None
        with self._lock:  # The first to ask begins the upload.
            if not self._writer:
                self._stop_if_failed()
                response = plan(request)
                upload_id = self._header.upload_id = response.upload_id
                self._writer = PackWriter(self._connection, self._lanes, upload_id, self._report)
        request.upload_id = self._header.upload_id
        return {digests[position] for position in (response or plan(request)).missing}

    def _write_patches(self, patches: Mapping[Piece, tuple[bytes, list[bytes]]]) -> None:
        assert self._writer
        for pack in self._groups(self._writer.write_patches(patches)):
            self._write(pack)

    def _write(self, pack: list[Piece]) -> None:
        assert self._writer
        self._writer.write(Layout(pack, is_large=pack[0].size_bytes > self._pack_bytes))

    def _opening_group(self) -> list[Piece]:
        """Return the pieces to begin with. The disk is idle until they are hashed, so they are few.

        They are the last ones, since a model's first tensor is often its largest.
        """
        if self._total_bytes <= self._pack_bytes and len(self._pieces) <= _MOST_PIECES:
            return self._pieces
        backwards = self._pieces[::-1]
        sizes = [piece.size_bytes for piece in backwards]
        most_bytes = int(_OPENING_SHARE * self._pack_bytes)
        return next(size_batches(backwards, sizes, most_bytes, _MOST_PIECES))[::-1]

    def _groups(self, pieces: Sequence[Piece]) -> list[list[Piece]]:
        """Group pieces in their order, so that neighbours in the tree can be read together."""
        sizes = [piece.size_bytes for piece in pieces]
        return list(size_batches(pieces, sizes, self._pack_bytes, _MOST_PIECES))

    def _report(self, size_bytes: int) -> None:
        """Count bytes as done, and stop this thread if another has failed."""
        self._stop_if_failed()
        if not size_bytes:
            return
        with self._lock:
            self._done_bytes = min(self._done_bytes + size_bytes, self._total_bytes)
            if self._progress:
                self._progress(self._done_bytes, self._total_bytes)

    def _stop_if_failed(self) -> None:
        if self._failure:
            raise _Stopped


class _Stopped(Exception):
    """Another thread of the save has failed."""


def _size_bytes(pieces: Iterable[Piece]) -> int:
    return sum(piece.size_bytes for piece in pieces)
