"""A background save, from when it is accepted until the server has it."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from tensorloft._core.errors import TensorloftError
from tensorloft._transport.outbox.status import Refusal, SaveFuture
from tensorloft._transport.outbox.writer import Mark, Writer
from tensorloft._transport.spool import saves as files
from tensorloft._transport.upload import Outgoing, Route, Upload, describe_save
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft.proto.v1.trees_pb2 import CommitHeader


@dataclass(eq=False)
class PendingSave:
    """A save whose bytes are in memory (`encoded`) or in the spool (`path`)."""

    writer: Writer
    header: CommitHeader
    ranks_timeout_s: float
    after: Mark
    """The points before it go first, since retention ranks by them."""
    encoded: EncodedTree | None = None
    path: Path | None = None
    future: SaveFuture = field(default_factory=SaveFuture)
    route: Route = field(default_factory=Route)
    hashed: Outgoing | None = None
    """Keeps what has been hashed of `encoded`, from one try to the next."""
    upload: Upload | None = None
    """Set while it waits for other ranks."""
    spool_error: TensorloftError | None = None
    accepted_at: float = field(default_factory=time.monotonic)
    tried_at: float = 0.0
    """When `upload` began."""
    refusal: Refusal | None = None
    """Of its own last try."""
    held_by: Refusal | None = None
    """That, or the refusal of points or of a save that must go before it."""
    is_superseded: bool = False

    def __post_init__(self) -> None:
        self.future.set_running_or_notify_cancel()

    @property
    def label(self) -> str:
        what = describe_save(self.header)
        return what if self.header.version.name else f"{what} of {self.writer.destination.label}"

    @property
    def action(self) -> str:
        return f"saving {self.label} in the background"

    @property
    def was_held(self) -> bool:
        """Its future has told of a refusal. It is sent all the same, when it can be."""
        return self.future.done()

    def is_settled(self, since: float) -> bool:
        """Say whether it has left the queue, or has been refused since then."""
        refusal = self.held_by
        return self not in self.writer.saves or bool(
            refusal and refusal.confirm(since) and self.was_held
        )

    def follows(self, other: "PendingSave") -> bool:
        """Say whether both are of one trial or tree, and of one rank."""
        return (
            self.header.version.name == other.header.version.name
            and self.header.rank.index == other.header.rank.index
            and self.writer.destination.is_same_trial(other.writer.destination)
        )

    def joins(self, other: "PendingSave") -> bool:
        """Say whether both are ranks' parts of one version."""
        ours, theirs = self.header, other.header
        return (
            ours.HasField("rank")
            and (ours.rank.save_id, ours.version.name, ours.version.step)
            == (theirs.rank.save_id, theirs.version.name, theirs.version.step)
            and self.writer.destination.name_key == other.writer.destination.name_key
        )

    def outgoing(self) -> Outgoing:
        if self.path:
            return Outgoing.of_prepared(files.read_save(self.path))
        assert self.encoded
        self.hashed = self.hashed or Outgoing.of_tree(self.header, self.encoded)
        return self.hashed

    def bound(self, header: CommitHeader) -> CommitHeader:
        """Give a header the id of its trial, which may not have been known when it was made."""
        if trial_id := self.writer.destination.trial_id:
            header.version.trial_id = trial_id
        return header

    def start_upload(self) -> Upload:
        self.tried_at, outgoing = time.monotonic(), self.outgoing()
        self.bound(outgoing.header)
        return Upload(self.writer.connection, outgoing, self.route, self.ranks_timeout_s)

    def release_memory(self) -> None:
        encoded, self.encoded, self.hashed = self.encoded, None, None
        if encoded:
            encoded.release()
