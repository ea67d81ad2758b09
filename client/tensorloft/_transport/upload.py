"""Saving an encoded tree: hash its pieces, send those that the server lacks, and commit."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Final, Self

from tensorloft._core.errors import Conflict, DeadlineExceeded, TensorloftError, Unavailable
from tensorloft._core.limits import MANIFEST_BYTES, MIB
from tensorloft._core.parallel import run_in_parallel
from tensorloft._core.progress import Progress
from tensorloft._transport.connection import Connection, was_retried
from tensorloft._transport.digests import Digests
from tensorloft._values.blocks import DIGESTS_PER_CALL, PACK_BYTES
from tensorloft._values.framing import MESSAGE_BYTES, framed
from tensorloft._values.manifests.sources import ByteSource, EncodedTree
from tensorloft._values.structure.folders import all_leaves
from tensorloft._values.versions import Version, decode_version
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub

log = logging.getLogger("tensorloft")

_SERVICE: Final = "/tensorloft.v1.TreeService"
_STREAMS: Final = 4
_SMALLEST_PACK_BYTES: Final = 8 * MIB
_TRIES: Final = 3
_ABORT_TIMEOUT_S: Final = 2.0
_DIGESTS: Final = Digests()


@dataclass(frozen=True)
class PreparedSave:
    """All that a save sends. Sending it again, from any process, makes no second version."""

    header: pb.CommitHeader
    manifest: bytes
    pieces: Mapping[bytes, ByteSource]
    """By digest."""

    @classmethod
    def of(cls, header: pb.CommitHeader, encoded: EncodedTree) -> Self:
        """Hash the tree's pieces."""
        manifest, digests = encoded.manifest, _DIGESTS.of(encoded.sources)
        pieces = (piece for leaf in all_leaves(manifest) for piece in leaf.tensor.pieces[:])
        for piece, digest in zip(pieces, digests, strict=True):
            piece.digest = digest
        MANIFEST_BYTES.check(manifest.ByteSize(), "the tree")
        distinct = dict(zip(digests, encoded.sources, strict=True))
        return cls(header, manifest.SerializeToString(), distinct)


class RanksMissing(DeadlineExceeded):
    """Other ranks did not save their parts in time. The server itself is well."""


class Upload:
    """One save. It survives a lost reply, a restart of the server and an expired lease."""

    def __init__(
        self,
        connection: Connection,
        save: PreparedSave,
        ranks_timeout_s: float,
        progress: Progress | None = None,
    ) -> None:
        self._connection = connection
        self._stub = connection.stub(TreeServiceStub)
        self._save = save
        self._header = save.header
        self._ranks_timeout_s = ranks_timeout_s
        self._progress = progress
        self._counting = threading.Lock()
        self._done_bytes = self._total_bytes = 0
        self._tries_left = _TRIES
        self._receipt: bytes | None = None
        self._waiting_since: float | None = None

    def run(self) -> Version:
        began = time.monotonic()
        while (version := self.advance()) is None:
            time.sleep(min(0.02 + (time.monotonic() - began) / 10, 1))
        return version

    def advance(self) -> Version | None:
        """Send and commit, or ask after the other ranks. None means that they are not done."""
        try:
            while True:
                try:
                    return self._send_all() if self._receipt is None else self._ask_after_ranks()
                except Conflict as error:  # The lease ran out, or a piece was found damaged.
                    self._tries_left -= not was_retried(error)  # An outage need not come again.
                    self._receipt = None
                    if not self._tries_left:
                        raise
        except BaseException as error:
            if isinstance(error, RanksMissing) or not isinstance(error, Unavailable):
                self._abort()
            raise

    def _send_all(self) -> Version | None:
        sources = self._save.pieces
        self._header.upload_id = ""
        missing = self._plan(list(sources))
        self._done_bytes, self._total_bytes = 0, sum(sources[d].size_bytes for d in missing)
        run_in_parallel(
            lambda pack: self._connection.retrying(lambda: self._send(pack)),
            _packs([(digest, sources[digest]) for digest in missing], self._total_bytes),
            _STREAMS,
        )
        response = self._commit()
        if response.HasField("version"):
            return decode_version(response.version)
        self._receipt = response.receipt
        self._waiting_since = self._waiting_since or time.monotonic()
        return None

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

    def _commit(self) -> pb.CommitSaveResponse:
        manifest = self._save.manifest
        self._header.manifest_size_bytes = len(manifest)
        first = pb.CommitSaveRequest(header=self._header)
        reply = self._connection.retrying(
            lambda: self._call("CommitSave", first, framed([manifest]))
        )
        response = pb.CommitSaveResponse.FromString(reply)
        for warning in response.warnings:
            log.warning("%s", warning)
        return response

    def _call(self, method: str, first: Any, rest: Iterable[bytes]) -> bytes:
        call = self._connection.stream_unary(f"{_SERVICE}/{method}")
        reply: bytes = call(chain([first.SerializeToString()], rest))
        return reply

    def _ask_after_ranks(self) -> Version | None:
        assert self._waiting_since is not None
        header = self._header
        response = self._stub.AwaitRanks(
            pb.AwaitRanksRequest(
                upload_id=header.upload_id,
                version=header.version,
                rank=header.rank,
                receipt=self._receipt or b"",
            )
        )
        if response.HasField("version"):
            return decode_version(response.version)
        waited_s = time.monotonic() - self._waiting_since
        if waited_s > self._ranks_timeout_s:
            raise RanksMissing(
                f"after {waited_s:.0f} s, ranks {response.missing_ranks[:20]} have not saved their "
                f"part of {describe_save(header)}; check that they run, with the same name, step "
                "and save_id"
            )
        if not response.missing_ranks and waited_s > 10:
            self._commit()  # The last rank may have died before it joined the parts.
        return None

    def _abort(self) -> None:
        if self._header.upload_id:
            with suppress(TensorloftError):  # It expires by itself.
                request = pb.AbortSaveRequest(upload_id=self._header.upload_id)
                self._stub.AbortSave(request, timeout=_ABORT_TIMEOUT_S)


def describe_save(header: pb.CommitHeader) -> str:
    new = header.version
    return repr(new.name) if new.name else f"the checkpoint at step {new.step}"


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
