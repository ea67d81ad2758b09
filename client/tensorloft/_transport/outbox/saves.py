"""The entry that carries a background save."""

import time
from collections.abc import Hashable, Sequence
from pathlib import Path

from tensorloft._core.errors import TensorloftError
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox.batches import SCALARS
from tensorloft._transport.outbox.entries import Entry, State
from tensorloft._transport.outbox.failures import SaveFuture
from tensorloft._transport.outbox.reports import REPORTS
from tensorloft._transport.spool import saves as files
from tensorloft._transport.spool.journal import Journal
from tensorloft._transport.upload import Outgoing, RanksMissing, Route, Upload, describe_save
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.versions import Version
from tensorloft.proto.v1.trees_pb2 import CommitHeader

FAILED_JOB_WAIT_S = 20.0
"""How long a job that has failed waits for other ranks, which may be dead. Slurm and torchrun
send SIGKILL 30 seconds after SIGTERM."""


class SaveEntry(Entry):
    """A save whose bytes are in memory (`encoded`) or in the spool (`path`)."""

    may_fail = asks_for_retry = True

    def __init__(
        self,
        journal: Journal,
        connection: Connection,
        header: CommitHeader,
        ranks_timeout_s: float,
        source: EncodedTree | Path,
        route: Route | None = None,
    ) -> None:
        super().__init__(journal, connection, source if isinstance(source, Path) else None)
        self.header = header
        self.encoded = None if isinstance(source, Path) else source
        self.name = self.path.stem if self.path else ""
        """The name of the save's spool file. Names sort by save time, even across journals."""
        self.future = SaveFuture()
        self.future.set_running_or_notify_cancel()
        self.is_answered = False
        """Whether the future has been given an outcome, which may be a refusal."""
        self.upload: Upload | None = None
        """Set while the server has this rank's part, and waits for the others."""
        self.spool_error: TensorloftError | None = None
        self.logged_score = files.read_score(self.path) if self.path else None
        self.is_overtaken = False
        """Whether the server already has a later save of the same tree."""
        self.job_failed_at: float | None = None
        self._ranks_timeout_s = ranks_timeout_s
        self._route = route or Route()
        self._hashed: Outgoing | None = None

    @property
    def series(self) -> Hashable:
        """A key that is the same, within a queue, for all saves of one tree by one rank."""
        return self.header.version.name, self.header.rank.index

    @property
    def line(self) -> Hashable:
        # While this part waits for other ranks, it leaves its series' line. Another rank may have
        # skipped this save and sent the next, so the next save must not wait for this one.
        return self if self.upload and not self.refusal else self.series

    @property
    def waits_for(self) -> Sequence[Hashable]:
        return self.series, (self.journal, REPORTS), (self.journal, SCALARS)

    @property
    def label(self) -> str:
        what = describe_save(self.header)
        return what if self.header.version.name else f"{what} of {self.destination.label}"

    @property
    def action(self) -> str:
        return f"saving {self.label} in the background"

    @property
    def score(self) -> float | None:
        """The score that `keep_best` will rank the save by, if this process knows it."""
        new = self.header.version
        return new.metrics.get(new.retention.metric.tag, self.logged_score)

    @property
    def can_be_spooled(self) -> bool:
        return self.encoded is not None and not self.spool_error

    def is_settled(self, since: float) -> bool:
        return super().is_settled(since) and (self.state is not State.BLOCKED or self.is_answered)

    def joins(self, other: "SaveEntry") -> bool:
        """Say whether this save and `other` are different ranks' parts of the same version."""
        ours, theirs = (
            (each.header.rank.save_id, each.header.version.name, each.header.version.step)
            for each in (self, other)
        )
        return ours == theirs and self.destination.name_key == other.destination.name_key

    def send(self) -> Version | Upload:
        """Upload and commit the save, on the saves worker's thread.

        Returns the version, or the unfinished upload if other ranks have not sent their parts yet.
        """
        if not (upload := self.upload):
            outgoing = self.outgoing()
            self.with_trial_id(outgoing.header)
            upload = Upload(self.connection, outgoing, self._route, self._ranks_timeout_s)
        if version := upload.advance():
            return version
        if self.job_failed_at and (
            min(upload.waited_s, time.monotonic() - self.job_failed_at) > FAILED_JOB_WAIT_S
        ):
            raise RanksMissing(
                "the job is ending, and other ranks have not saved their parts. The server keeps "
                "this rank's part, so the version still appears if they do"
            )
        return upload

    def outgoing(self) -> Outgoing:
        if self.path:
            return Outgoing.of_prepared(files.read_save(self.path))
        assert self.encoded
        self._hashed = self._hashed or Outgoing.of_tree(self.header, self.encoded)
        return self._hashed

    def with_trial_id(self, header: CommitHeader) -> CommitHeader:
        """Give a header the id of its trial, which may not have been known when it was made."""
        if self.destination.trial_id:
            header.version.trial_id = self.destination.trial_id
        return header

    def note_score(self, score: float | None) -> None:
        self.logged_score = score
        if self.path and score is not None:
            files.write_score(self.path, score)

    def release_memory(self) -> None:
        encoded, self.encoded, self._hashed, self.upload = self.encoded, None, None, None
        if encoded:
            encoded.release()

    def discard(self) -> None:
        self.release_memory()
        if self.path:
            files.remove_save(self.path)
            self.path = None
