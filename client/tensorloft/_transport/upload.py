"""Saving an encoded tree: hash its pieces, send those that the server lacks, and commit."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Final

from tensorloft._core.errors import Conflict, DeadlineExceeded, TensorloftError, Unavailable
from tensorloft._core.limits import MANIFEST_BYTES, MIB
from tensorloft._core.parallel import run_in_parallel
from tensorloft._core.progress import Progress
from tensorloft._transport.connection import Connection, new_request_id, was_retried
from tensorloft._transport.digests import Digests
from tensorloft._values.blocks import DIGESTS_PER_CALL, PACK_BYTES
from tensorloft._values.framing import MESSAGE_BYTES, framed
from tensorloft._values.manifests.sources import ByteSource, EncodedTree
from tensorloft._values.versions import Version, decode_version
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub

_SERVICE: Final = "/tensorloft.v1.TreeService"
_STREAMS: Final = 4
_SMALLEST_PACK_BYTES: Final = 8 * MIB
_ATTEMPTS: Final = 3
_ABORT_TIMEOUT_S: Final = 2.0
_DIGESTS: Final = Digests()


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that save one version."""

    rank: pb.Rank
    timeout_s: float


class Upload:
    """One save. It survives a lost reply, a restart of the server and an expired lease."""

    def __init__(
        self,
        connection: Connection,
        new: pb.NewVersion,
        encoded: EncodedTree,
        *,
        ranks: Ranks | None = None,
        progress: Progress | None = None,
        unless_stored: bool = False,
    ) -> None:
        self._connection = connection
        self._stub = connection.stub(TreeServiceStub)
        self._encoded = encoded
        self._ranks = ranks
        self._progress = progress
        self._header = pb.CommitHeader(
            request_id=new_request_id(),
            version=new,
            rank=ranks.rank if ranks else None,
            unless_stored=unless_stored,
        )
        self._counting = threading.Lock()
        self._done_bytes = self._total_bytes = 0

    def run(self) -> Version:
        manifest, sources = self._encoded.manifest, self._encoded.sources
        digests = _DIGESTS.of(sources)
        pieces = (piece for leaf in manifest.leaves for piece in leaf.tensor.pieces[:])
        for piece, digest in zip(pieces, digests, strict=True):
            piece.digest = digest
        MANIFEST_BYTES.check(manifest.ByteSize(), "the tree")
        distinct = dict(zip(digests, sources, strict=True))
        data = manifest.SerializeToString()
        attempts = _ATTEMPTS
        try:
            while True:
                try:
                    return self._attempt(distinct, data)
                except Conflict as error:  # The lease ran out, or a piece was found damaged.
                    attempts -= not was_retried(error)  # An outage is no sign that it will again.
                    if not attempts:
                        raise
        except Unavailable:
            raise
        except BaseException:
            self._abort()
            raise

    def _attempt(self, sources: dict[bytes, ByteSource], manifest: bytes) -> Version:
        self._header.upload_id = ""
        missing = self._plan(list(sources))
        self._done_bytes, self._total_bytes = 0, sum(sources[d].size_bytes for d in missing)
        run_in_parallel(
            lambda pack: self._connection.retrying(lambda: self._send(pack)),
            _packs([(digest, sources[digest]) for digest in missing], self._total_bytes),
            _STREAMS,
        )
        response = self._commit(manifest)
        if response.HasField("version"):
            return decode_version(response.version)
        return self._await_ranks(manifest, response.receipt)

    def _plan(self, digests: Sequence[bytes]) -> list[bytes]:
        missing = []
        for at in range(0, len(digests) or 1, DIGESTS_PER_CALL):
            batch = digests[at : at + DIGESTS_PER_CALL]
            response = self._stub.PlanSave(
                pb.PlanSaveRequest(upload_id=self._header.upload_id, digests=b"".join(batch))
            )
            self._header.upload_id = response.upload_id
            missing += [batch[position] for position in response.missing]
        return missing

    def _send(self, pack: Sequence[tuple[bytes, ByteSource]]) -> None:
        header = pb.UploadHeader(
            upload_id=self._header.upload_id,
            digests=b"".join([digest for digest, _ in pack]),
            sizes_bytes=[source.size_bytes for _, source in pack],
        )
        messages = framed(chunk for _, source in pack for chunk in source.chunks())
        if self._progress:
            messages = self._reported(messages, self._progress)
        self._call("UploadPieces", pb.UploadPiecesRequest(header=header), messages)

    def _reported(self, messages: Iterator[bytes], progress: Progress) -> Iterator[bytes]:
        for message in messages:
            yield message
            with self._counting:
                self._done_bytes += min(len(message), MESSAGE_BYTES)
                progress(min(self._done_bytes, self._total_bytes), self._total_bytes)

    def _commit(self, manifest: bytes) -> pb.CommitSaveResponse:
        self._header.manifest_size_bytes = len(manifest)
        first = pb.CommitSaveRequest(header=self._header)
        reply = self._connection.retrying(
            lambda: self._call("CommitSave", first, framed([manifest]))
        )
        return pb.CommitSaveResponse.FromString(reply)

    def _call(self, method: str, first: Any, rest: Iterable[bytes]) -> bytes:
        call = self._connection.stream_unary(f"{_SERVICE}/{method}")
        reply: bytes = call(chain([first.SerializeToString()], rest))
        return reply

    def _await_ranks(self, manifest: bytes, receipt: bytes) -> Version:
        assert self._ranks
        header, began = self._header, time.monotonic()
        request = pb.AwaitRanksRequest(
            upload_id=header.upload_id, version=header.version, rank=header.rank, receipt=receipt
        )
        while not (response := self._stub.AwaitRanks(request)).HasField("version"):
            waited_s = time.monotonic() - began
            if waited_s > self._ranks.timeout_s:
                self._abort()
                raise DeadlineExceeded(
                    f"after {waited_s:.0f} s, ranks {response.missing_ranks[:20]} have not saved "
                    f"their part of {header.version.name!r}; check that they run, with the same "
                    "name, step and save_id"
                )
            time.sleep(min(0.02 + waited_s / 10, 1))
            if not response.missing_ranks and waited_s > 10:
                self._commit(manifest)  # The last rank may have died before it joined the parts.
        return decode_version(response.version)

    def _abort(self) -> None:
        if self._header.upload_id:
            with suppress(TensorloftError):  # It expires by itself.
                request = pb.AbortSaveRequest(upload_id=self._header.upload_id)
                self._stub.AbortSave(request, timeout=_ABORT_TIMEOUT_S)


def _packs(
    pieces: Iterable[tuple[bytes, ByteSource]], total_bytes: int
) -> list[list[tuple[bytes, ByteSource]]]:
    """Group pieces in their order, so that neighbours in the tree can be read together."""
    target_bytes = min(max(total_bytes // _STREAMS, _SMALLEST_PACK_BYTES), PACK_BYTES)
    packs: list[list[tuple[bytes, ByteSource]]] = []
    room = 0
    for piece in pieces:
        if piece[1].size_bytes > room or len(packs[-1]) == DIGESTS_PER_CALL:
            packs.append([])
            room = target_bytes
        packs[-1].append(piece)
        room -= piece[1].size_bytes
    return packs
