"""Writing the packs of one save, each on the first lane that works. `Upload` owns the retries."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Final

from tensorloft._core.parallel import run_in_parallel
from tensorloft._transport.connection import Connection
from tensorloft._transport.digests import DIGESTS, Piece
from tensorloft._transport.lanes.base import LaneFailed, PartLane, StalePlan
from tensorloft._transport.lanes.choice import LaneChoice
from tensorloft._transport.lanes.parts import Layout
from tensorloft._transport.streams import send_stream
from tensorloft._values.blocks import View
from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft.proto.v1 import trees_pb2
from tensorloft.proto.v1 import uploads_pb2 as pb
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub
from tensorloft.proto.v1.uploads_pb2_grpc import UploadServiceStub

STREAMS: Final = 8
_GRPC_STREAMS: Final = 4  # Each takes a window of the server's memory.


class UrlExpired(Exception):
    """A signed URL ran out before its part was sent. Another try of the save gets new ones."""

    def __init__(self, lane: str, cause: StalePlan) -> None:
        self.lane = lane
        self.failure = LaneFailed(str(cause))


class PackWriter:
    """Stores pieces under one upload. Threads may share it, and wait their turn for a stream."""

    def __init__(
        self,
        connection: Connection,
        lanes: LaneChoice,
        upload_id: str,
        report: Callable[[int], None],
    ) -> None:
        """`report` is told of the bytes as they go."""
        self._connection = connection
        self._stub = connection.stub(UploadServiceStub)
        self._lanes = lanes
        self._upload_id = upload_id
        self._report = report
        self._choosing = threading.Lock()
        self._open: dict[str, PartLane] = {}
        self._streams = threading.Semaphore(STREAMS)
        self._grpc_streams = threading.Semaphore(_GRPC_STREAMS)
        self._renewed_at = time.monotonic()

    def write(self, pack: Layout) -> None:
        with self._choosing:
            kinds = self._lanes.for_save(self._connection, pack.size_bytes)
        failures = {}
        for name, kind in kinds.items():
            try:
                self._write_in_parts(name, kind, pack)
                break
            except LaneFailed as error:
                failures[name] = error
            except StalePlan as error:
                raise UrlExpired(name, error) from None
        else:
            self._send_whole(pack.pieces)
        with self._choosing:  # Only now is it known that the fault was the lane's.
            for name, failure in failures.items():
                self._lanes.give_up("save", name, failure)

    def write_patches(self, patches: Mapping[Piece, tuple[bytes, list[bytes]]]) -> list[Piece]:
        """Send pieces as their bases' digests and patches. Return those that must go whole."""
        pieces = list(patches)
        header = pb.PatchesHeader(
            upload_id=self._upload_id,
            digests=b"".join([piece.digest for piece in pieces]),
            sizes_bytes=[piece.size_bytes for piece in pieces],
            base_digests=b"".join([base for base, _ in patches.values()]),
        )
        with self._grpc_streams:
            reply = send_stream(
                self._connection,
                "UploadService/UploadPatches",
                pb.UploadPatchesRequest(header=header),
                lambda: (chunk for _, patch in patches.values() for chunk in patch),
            )
        refused = [pieces[at] for at in pb.UploadPatchesResponse.FromString(reply).refused]
        self._report(sum(each.size_bytes for each in set(pieces) - set(refused)))
        return refused

    def close(self) -> None:
        for lane in self._open.values():
            lane.close()

    def _send_whole(self, pieces: Sequence[Piece]) -> None:
        header = trees_pb2.UploadHeader(
            upload_id=self._upload_id,
            digests=b"".join([piece.digest for piece in pieces]),
            sizes_bytes=[piece.size_bytes for piece in pieces],
        )
        with self._grpc_streams:
            send_stream(
                self._connection,
                "TreeService/UploadPieces",
                trees_pb2.UploadPiecesRequest(header=header),
                lambda: self._reported(chunk for each in pieces for chunk in each.source.chunks()),
            )

    def _write_in_parts(self, name: str, kind: "pb.WriteLane.ValueType", pack: Layout) -> None:
        with self._choosing:
            if name not in self._open:
                self._open[name] = self._lanes.open_for_save(self._connection, name)
        for piece in pack.pieces:
            if not piece.checksums:
                DIGESTS.fill(piece)
        blob = self._stub.BeginBlob(
            pb.BeginBlobRequest(
                upload_id=self._upload_id,
                lane=kind,
                size_bytes=pack.size_bytes,
                part_bytes=pack.part_bytes,
            )
        )
        parts, reading, receipts = pack.parts(), threading.Lock(), [""] * pack.part_count

        def watch(chunks: Iterable[View]) -> Iterator[View]:
            for chunk in self._reported(chunks):
                yield chunk
                self._keep_alive(blob.renew_s)

        def write_next(_: int) -> None:
            with self._streams:
                with reading:
                    part = next(parts, None)
                if part:  # Or another thread has failed to read, and raises that.
                    receipts[part.number] = self._open[name].write(blob, part, watch)

        run_in_parallel(write_next, range(pack.part_count), STREAMS)
        request = pb.FinishBlobRequest(
            ticket=blob.ticket,
            digests=b"".join([piece.digest for piece in pack.pieces]),
            sizes_bytes=[piece.size_bytes for piece in pack.pieces],
            checksums=b"".join([piece.checksums for piece in pack.pieces]),
            receipts=receipts,
        )
        self._stub.FinishBlob(request, timeout=None)

    def _reported(self, chunks: Iterable[View]) -> Iterator[View]:
        for chunk in chunks:
            for at in range(0, len(chunk), MESSAGE_BYTES):
                yield (span := memoryview(chunk)[at : at + MESSAGE_BYTES])
                self._report(len(span))

    def _keep_alive(self, renew_s: float) -> None:
        """The server may see nothing of these bytes, and would take the upload for abandoned."""
        if time.monotonic() - self._renewed_at > renew_s:
            self._renewed_at = time.monotonic()
            request = trees_pb2.PlanSaveRequest(upload_id=self._upload_id)
            self._connection.stub(TreeServiceStub).PlanSave(request)
