"""Saving trees, now or in the background, for a trial or under any name."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from tensorloft._api.launch import Launch
from tensorloft._api.logged_values import as_number
from tensorloft._api.session import Session
from tensorloft._core.errors import InvalidInput, TensorloftError
from tensorloft._core.limits import RANKS
from tensorloft._core.names import utf8, whole_number
from tensorloft._core.progress import Progress
from tensorloft._transport.connection import new_request_id
from tensorloft._transport.outbox.saves import SaveEntry
from tensorloft._transport.outbox.writer import Writer
from tensorloft._transport.upload import Outgoing, Route, Upload
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.tensors.buffers import BufferPool
from tensorloft._values.versions import Version
from tensorloft.proto.v1 import trees_pb2 as pb


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that save one version; no `rank` if it is alone."""

    rank: pb.Rank | None = None
    timeout_s: float = 0.0


def describe_ranks(
    rank: int, world_size: int, save_id: str | None, timeout_s: float, first_rank_wins: bool
) -> Ranks:
    count = whole_number(world_size, "world_size", range(1, RANKS.maximum + 1))
    index = whole_number(rank, "rank", range(count))
    if count == 1:
        return Ranks()
    if not save_id:
        raise InvalidInput(
            "a save by several ranks needs a save_id that they share, such as a random string that "
            "rank 0 sends to the others when the job starts"
        )
    utf8(save_id, "the save_id")
    message = pb.Rank(
        save_id=save_id, index=index, count=count, first_rank_wins=bool(first_rank_wins)
    )
    return Ranks(message, as_number(timeout_s, "timeout_s"))


class Save:
    """One call that saves. With a `launch`, the version is that trial's checkpoint."""

    def __init__(
        self,
        session: Session,
        new: pb.NewVersion,
        ranks: Ranks | None = None,
        launch: Launch | None = None,
        *,
        unless_stored: bool = False,
        delta: bool = False,
    ) -> None:
        self._session = session
        self._outbox = session.outbox
        self._launch = launch
        self._ranks = ranks = ranks or Ranks()
        self._writer: Writer | None = launch.open_writer() if launch else None
        self._header = header = pb.CommitHeader(
            request_id=new_request_id(), version=new, rank=ranks.rank, unless_stored=unless_stored
        )
        owner = launch.destination.name_key if launch else new.name
        copies = session.delta_copies if delta else None
        self._route = Route(session.lanes, copies, (owner, header.rank.index))
        self._counted: object = None
        if launch:
            header.version.attempt_key = launch.attempt_key
            header.version.save_time = time.time()
        if rank := ranks.rank:  # Every rank counts alike, so a second save at a step is told apart.
            self._counted = owner, new.step, rank.save_id, rank.index
            if count := session.ranked_save_counts[self._counted]:
                header.rank.save_id += f"/{count}"

    def now(self, encoded: EncodedTree, progress: Progress | None = None) -> Version:
        """Return once the version is durable, and then raise any earlier background failure."""
        launch, outbox = self._launch, self._outbox
        if outbox.offline:
            return self.later(lambda pool: encoded).result()
        # Or an earlier state could become the newest version.
        wait_s = launch.wait_s if launch else self._session.options.wait_s
        outbox.settle(launch.destination if launch else None, wait_s, every_save=True)
        if self._writer and (report := self._writer.declaration) and (refusal := report.refusal):
            raise refusal.cause  # The server must know what the attempt is before it saves.
        outgoing, connection = Outgoing.of_tree(self._header, encoded), self._session.connection
        if launch:
            self._header.version.trial_id = launch.destination.trial_id or launch.trial_id()
            # A restart of the server must not end the training.
            connection = connection.with_options(connection.workspace, wait_s)
        version = Upload(connection, outgoing, self._route, self._ranks.timeout_s, progress).run()
        self._note_accepted()
        outbox.note_saved(self._writer, self._header)
        outbox.finish_if_exiting()
        if error := self._take_failures():
            raise error
        return version

    def later(self, encode: Callable[[BufferPool], EncodedTree]) -> Future[Version]:
        """Queue what `encode` returns, and then raise any earlier background failure."""
        writer = self._writer or self._outbox.plain_writer()
        encoded, timeout_s = encode(self._outbox.buffers()), self._ranks.timeout_s
        save = SaveEntry(
            writer.journal, writer.connection, self._header, timeout_s, encoded, self._route
        )
        earlier_failure = self._take_failures()
        self._outbox.submit(writer, save)
        self._note_accepted()
        self._outbox.finish_if_exiting()
        if earlier_failure:
            raise earlier_failure
        return save.future

    def of_tree_later(self, tree: Any) -> Future[Version]:
        return self.later(lambda pool: encode_tree(tree, capture=True, pool=pool))

    def _note_accepted(self) -> None:
        if self._counted:
            self._session.ranked_save_counts[self._counted] += 1
        if self._launch:
            self._launch.is_new = False

    def _take_failures(self) -> TensorloftError | None:
        trial = self._launch.destination if self._launch else None
        return self._outbox.failures.take(trial, at_save=True)
