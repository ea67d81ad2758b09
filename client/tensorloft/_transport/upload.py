"""Saving an encoded tree: bring the pieces that the server lacks, and commit.

`Upload` is the one place that tries a save again. Below it, a transport only repeats a request that
got no answer, for the connection's `retry_s`, and raises everything else.
"""

import logging
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final, Self

from tensorloft._core.errors import (
    Conflict,
    DeadlineExceeded,
    QuotaExceeded,
    StorageFull,
    TensorloftError,
    Unavailable,
    wire_error,
)
from tensorloft._core.limits import MANIFEST_BYTES
from tensorloft._core.progress import Progress
from tensorloft._transport.connection import Connection, was_retried
from tensorloft._transport.deltas import Copies, Delta
from tensorloft._transport.digests import DIGESTS, Piece
from tensorloft._transport.lanes.choice import LaneChoice
from tensorloft._transport.packing import UrlExpired
from tensorloft._transport.pipeline import Pipeline
from tensorloft._transport.streams import send_stream
from tensorloft._values.manifests.sources import ByteSource, EncodedTree, StoredSource
from tensorloft._values.structure.folders import all_leaves
from tensorloft._values.versions import Version, decode_version
from tensorloft.proto.v1 import manifest_pb2
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub
from tensorloft.proto.v1.uploads_pb2 import WatchRanksRequest
from tensorloft.proto.v1.uploads_pb2_grpc import UploadServiceStub

log = logging.getLogger("tensorloft")

NO_ROOM: Final = (QuotaExceeded, StorageFull)
"""A write that meets one of these succeeds once there is room."""
_TRIES: Final = 3
_RANKS_APART_S: Final = 2.0
"""A rank that had no room has this long to say that it too is trying again."""
_ABORT_TIMEOUT_S: Final = 2.0
_FIRST_PAUSE_S: Final = 0.02
_LONGEST_PAUSE_S: Final = 1.0
_POLLS_A_SECOND: Final = 200
"""Of all the ranks of a background save together, however many they are."""
_QUIET_WAIT_S: Final = 60.0
"""A rank that has waited this long for the others says so."""
_JOIN_S: Final = 10.0
"""A join of the parts that takes longer may have died with its server."""


@dataclass(frozen=True)
class PreparedSave:
    """All that a save sends. Sending it again, from any process, makes no second version."""

    header: pb.CommitHeader
    manifest: bytes
    pieces: Mapping[bytes, ByteSource]
    """By digest."""


@dataclass(frozen=True)
class Outgoing:
    """A save whose pieces are hashed as they are needed, and once."""

    header: pb.CommitHeader
    manifest: manifest_pb2.Manifest
    pieces: list[Piece]
    """One for each of the manifest's. A weights file and its tensors share theirs."""

    @classmethod
    def of_tree(cls, header: pb.CommitHeader, encoded: EncodedTree) -> Self:
        MANIFEST_BYTES.check(encoded.manifest.ByteSize(), "the tree")
        distinct = {
            id(each): Piece(
                each, each.size_bytes, each.digest if type(each) is StoredSource else b""
            )
            for each in encoded.sources
        }
        return cls(header, encoded.manifest, [distinct[id(source)] for source in encoded.sources])

    @classmethod
    def of_prepared(cls, save: PreparedSave) -> Self:
        manifest = manifest_pb2.Manifest.FromString(save.manifest)
        distinct = {key: Piece(each, each.size_bytes, key) for key, each in save.pieces.items()}
        return cls(save.header, manifest, [distinct[each.digest] for each in _listed(manifest)])

    def prepare(self) -> PreparedSave:
        """Hash what has not been hashed yet."""
        DIGESTS.fill_all(self.pieces)
        for listed, piece in zip(_listed(self.manifest), self.pieces, strict=True):
            listed.digest = piece.digest
        MANIFEST_BYTES.check(self.manifest.ByteSize(), "the tree")
        sources = {piece.digest: piece.source for piece in self.pieces}
        return PreparedSave(self.header, self.manifest.SerializeToString(), sources)


def _listed(manifest: manifest_pb2.Manifest) -> Iterator[manifest_pb2.Piece]:
    return (piece for leaf in all_leaves(manifest) for piece in leaf.tensor.pieces[:])


@dataclass(frozen=True)
class Route:
    """How a save travels. With `copies`, it is a delta against the one that is under `key`."""

    lanes: LaneChoice = field(default_factory=LaneChoice)
    copies: Copies | None = None
    key: Hashable = None


class RanksMissing(DeadlineExceeded):
    """Other ranks did not save their parts in time. The server itself is well."""


class Upload:
    """One save. It survives a lost reply, a restart of the server and an expired lease."""

    def __init__(
        self,
        connection: Connection,
        save: Outgoing,
        route: Route,
        ranks_timeout_s: float,
        progress: Progress | None = None,
    ) -> None:
        self._connection = connection
        self._stub = connection.stub(TreeServiceStub)
        self._save = save
        self._header = save.header
        self._ranks_timeout_s = ranks_timeout_s
        self._progress = progress
        self._route = route
        self._conflict_count = 0
        self._backoff = connection.backoff()
        self._has_had_expiry = False
        self._receipt: bytes | None = None
        self._waiting_since: float | None = None
        self._ask_at = 0.0
        self._complete_since: float | None = None
        """When every rank's part was first seen to be there."""
        self._join_s = _JOIN_S
        self._heard_of_no_room_at: float | None = None
        self._has_warned = False

    def run(self) -> Version:
        try:
            while (version := self._advance_through_outages()) is None:
                time.sleep(_FIRST_PAUSE_S)
                self._wait_for_news()
        except NO_ROOM:
            if self._heard_of_no_room_at:
                self._abort()
            raise
        return version

    def advance(self) -> Version | None:
        """Send and commit, or ask after the other ranks. None means that they are not done.

        It may be called often, and asks the server more rarely as the wait goes on. If another rank
        had no room, this one's part stays, for that rank's next try to complete.
        """
        if time.monotonic() < self._ask_at:
            return None
        try:
            while True:
                try:
                    return self._send_all() if self._receipt is None else self._ask_after_ranks()
                except Conflict as error:
                    self._prepare_to_begin_again(error)
                except UrlExpired as expiry:
                    if self._has_had_expiry:  # New URLs do no better.
                        self._route.lanes.give_up("save", expiry.lane, expiry.failure)
                    self._has_had_expiry = True
        except NO_ROOM as error:
            if not self._heard_of_no_room_at:
                self._abort()
                report_no_room(self._connection, self._header, error)
            raise
        except BaseException as error:
            if isinstance(error, RanksMissing) or not isinstance(error, Unavailable):
                self._abort()
            raise

    def _advance_through_outages(self) -> Version | None:
        """Once the server has this rank's part, an outage only uses up the time for the others."""
        try:
            return self.advance()
        except Unavailable as error:
            is_waiting = self._receipt is not None and self.waited_s < self._ranks_timeout_s
            if isinstance(error, RanksMissing) or not is_waiting:
                raise
            return None

    @property
    def waited_s(self) -> float:
        """How long this rank has waited for the others."""
        return time.monotonic() - self._waiting_since if self._waiting_since else 0.0

    def wait_anew(self) -> None:
        """Do not count the wait so far against the other ranks."""
        now = time.monotonic()
        self._waiting_since = self._waiting_since and now
        self._heard_of_no_room_at = self._heard_of_no_room_at and now

    def _prepare_to_begin_again(self, error: Conflict) -> None:
        """The lease ran out, or a blob or a piece was lost. Raise if that keeps happening."""
        self._receipt = self._heard_of_no_room_at = self._complete_since = None
        self._conflict_count += 1
        if self._conflict_count < _TRIES:
            return
        if not was_retried(error):
            raise error
        if not self._backoff.pause():  # It follows an outage, as when the server cannot sync.
            raise Unavailable("the server keeps losing the upload; see the server's log") from None

    def _send_all(self) -> Version | None:
        save, route, header = self._save, self._route, self._header
        if header.HasField("rank"):
            self._stub.ReportRank(pb.ReportRankRequest(version=header.version, rank=header.rank))
        delta = Delta(route.copies, route.key, save.manifest, save.pieces) if route.copies else None
        Pipeline(
            self._connection, route.lanes, self._header, save.pieces, delta, self._progress
        ).run()
        response = self._commit()
        if delta:  # After the commit, which is what followers wait for.
            delta.keep()
        if response.HasField("version"):
            return decode_version(response.version)
        self._receipt = response.receipt
        self._waiting_since = self._waiting_since or time.monotonic()
        return None

    def _commit(self) -> pb.CommitSaveResponse:
        manifest = self._save.prepare().manifest
        self._header.manifest_size_bytes = len(manifest)
        first = pb.CommitSaveRequest(header=self._header)
        reply = send_stream(self._connection, "TreeService/CommitSave", first, lambda: [manifest])
        response = pb.CommitSaveResponse.FromString(reply)
        for warning in response.warnings:
            log.warning("%s", warning)
        return response

    def _ask_after_ranks(self) -> Version | None:
        header = self._header
        request = pb.AwaitRanksRequest(
            upload_id=header.upload_id,
            version=header.version,
            rank=header.rank,
            receipt=self._receipt or b"",
        )
        try:
            response = self._stub.AwaitRanks(request)
        except NO_ROOM:
            self._heard_of_no_room_at = self._heard_of_no_room_at or time.monotonic()
            if time.monotonic() - self._heard_of_no_room_at < _RANKS_APART_S:
                return None
            raise
        if response.HasField("version"):
            return decode_version(response.version)
        waited_s, missing = self.waited_s, response.missing_ranks[:20]
        if waited_s > self._ranks_timeout_s:
            raise RanksMissing(
                f"after {waited_s:.0f} s, ranks {missing} have not saved their part of "
                f"{describe_save(header)}, or have already stopped waiting; check that every rank "
                "is running, and passes the same name, step, save_id and world_size"
            )
        if missing and waited_s > _QUIET_WAIT_S and not self._has_warned:
            self._has_warned = True
            log.warning(
                "rank %d is still waiting for ranks %s to save their part of %s, for up to %g s",
                header.rank.index,
                missing,
                describe_save(header),
                self._ranks_timeout_s,
            )
        now = time.monotonic()
        self._complete_since = None if response.missing_ranks else self._complete_since or now
        if self._complete_since and now - self._complete_since > self._join_s:
            self._join_s *= 2
            self._commit()  # The server then joins the parts, unless it is doing that.
        else:
            pause_s = min(waited_s / 10, _LONGEST_PAUSE_S)
            self._ask_at = now + max(pause_s, header.rank.count / _POLLS_A_SECOND)
        return None

    def _wait_for_news(self) -> None:
        """Wait until the server says that the other ranks are worth asking after, or time is up."""
        left_s = self._ranks_timeout_s - self.waited_s
        request = WatchRanksRequest(upload_id=self._header.upload_id)
        impatient = self._connection.with_options(self._connection.workspace, retry_s=0)
        watch: Any = impatient.stub(UploadServiceStub).WatchRanks
        try:
            list(watch(request, timeout=min(max(left_s, _FIRST_PAUSE_S), 2 * _JOIN_S)))
        except DeadlineExceeded:
            pass
        except TensorloftError:  # Polling works without it, and reports any fault that lasts.
            time.sleep(max(self._ask_at - time.monotonic(), 0))
        self._ask_at = 0

    def _abort(self) -> None:
        if self._header.upload_id:
            with suppress(TensorloftError):  # It expires by itself.
                request = pb.AbortSaveRequest(upload_id=self._header.upload_id)
                self._stub.AbortSave(request, timeout=_ABORT_TIMEOUT_S)


def report_no_room(connection: Connection, header: pb.CommitHeader, error: TensorloftError) -> None:
    """Tell a save's other ranks, if it has any, which would otherwise wait for this one."""
    if header.HasField("rank"):
        request = pb.ReportRankRequest(version=header.version, rank=header.rank)
        request.reason, request.message = wire_error(error).reason, str(error)
        with suppress(TensorloftError):
            connection.stub(TreeServiceStub).ReportRank(request, timeout=_ABORT_TIMEOUT_S)


def describe_save(header: pb.CommitHeader) -> str:
    new = header.version
    return repr(new.name) if new.name else f"the checkpoint at step {new.step}"
