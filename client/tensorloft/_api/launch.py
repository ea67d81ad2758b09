"""This process's writing to one trial: opening it, and beginning and ending its attempts."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

from tensorloft._api.session import Session
from tensorloft._core.errors import (
    AlreadyExists,
    CorruptData,
    InvalidInput,
    Unavailable,
)
from tensorloft._transport.connection import new_request_id
from tensorloft._transport.outbox import exits
from tensorloft._transport.outbox.outbox import wait_for_other_senders
from tensorloft._transport.outbox.writer import Writer
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.journal import Description, Journal, journals_of
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

RESUME_POLICIES: Final = {
    "allow": pb.RESUME_POLICY_UNSPECIFIED,
    "never": pb.RESUME_POLICY_NEVER,
    "must": pb.RESUME_POLICY_MUST,
}


@dataclass(eq=False)
class Launch:
    """An attempt begins with the first write, so that opening a trial to read leaves no trace."""

    session: Session
    destination: Destination
    wait_s: float
    origin: pb.AttemptOrigin | None
    """None for a trial that was opened for reading."""
    is_new: bool = False
    """The server is known to have no checkpoint of the trial."""
    attempt: pb.ReportAttemptRequest | None = None
    """The one under way. In a forked or unpickled copy, the parent's, which it writes under."""
    writer: Writer | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "writer": None}

    @property
    def attempt_key(self) -> str:
        return self.attempt.attempt_key if self.attempt else ""

    def open(self) -> pb.Trial | None:
        """Find or make the trial, and take over what its earlier launches left in the spool.

        Returns None if the server is away but is known from before, or the client is offline.
        """
        outbox, to, found = self.session.outbox, self.destination, None
        can_go_on = to.store_id and to.resume_policy != pb.RESUME_POLICY_MUST
        connection = outbox.connection if can_go_on else self.session.connection
        if not outbox.offline:
            try:
                to.store_id = outbox.store_id(connection)
                stub = connection.stub(RunServiceStub)
                for earlier in self._unopened():  # It would find its name taken, after this.
                    with suppress(AlreadyExists):
                        stub.OpenTrial(earlier.open_request())
                response = stub.OpenTrial(to.open_request())
            except Unavailable as error:
                if not can_go_on:
                    raise
                outbox.status.note_outage("points", error)
            else:
                to.bind(found := response.trial)
                self.is_new = response.created and not journals_of(outbox.spool, to)
        if found is None:
            self._open_unchecked()
        outbox.start()
        self._take_over_leftovers()
        exits.guard_against_sigterm(self)
        if self.is_new:
            self.open_writer()
        if found is None:
            outbox.spool_points(outbox.writers_of(to))  # Other ranks may look for its journal.
        return found

    def open_writer(self, resumed: pb.ResumePoint | None = None) -> Writer:
        if self.writer and self.writer.is_open:
            return self.writer
        if self.origin is None:
            raise InvalidInput(
                f"{self.destination.label} was opened for reading; use `loft.trial` to write to it"
            )
        outbox = self.session.outbox
        if self.writer and self.writer.is_ending:
            self.attempt = None
        if owns_attempt := self.attempt is None:
            self.attempt = pb.ReportAttemptRequest(
                attempt_key=new_request_id(),
                state=pb.ATTEMPT_STATE_RUNNING,
                begin_time=time.time(),
                origin=self.origin,
                resumed=resumed,
            )
            exits.guard_against_sigterm(self)
        description = Description(self.destination, self.attempt, owns_attempt)
        self.writer = outbox.add_writer(description, self.wait_s)
        return self.writer

    def note_resumed(self, point: pb.ResumePoint) -> None:
        """Go on from a checkpoint in a new attempt. The server lists none that wrote nothing."""
        if self.origin is None:
            return
        if self.writer and self.writer.is_open:
            self.writer.end(failed=False)
        self.attempt = None
        self.open_writer(point)
        if point.ref:  # A fork copies its parent's curves, and retention must spare the checkpoint.
            with suppress(Unavailable):
                self.settle()

    def settle(self, *, every_save: bool = False) -> None:
        self.session.outbox.settle(self.destination, self.wait_s, every_save=every_save)

    def settle_for_reading(self) -> None:
        """Wait for this client's writes to the trial, and for leftovers that others are sending."""
        outbox = self.session.outbox
        self.settle(every_save=True)
        if not outbox.offline:
            paths = journals_of(outbox.spool, self.destination)
            own = outbox.writers_of(self.destination)
            wait_for_other_senders(paths, self.wait_s, outbox.status, own)

    def trial_id(self) -> int:
        """Return the id, or raise why it cannot be known yet."""
        if not self.destination.trial_id:
            self.session.outbox.store_id(self.session.connection)
            self.destination.bind(
                self.session.runs.OpenTrial(self.destination.open_request()).trial
            )
        return self.destination.trial_id

    def flush(self) -> None:
        if self.session.is_closed:
            return
        self.settle()
        self.session.outbox.raise_failures(self.destination)

    def close(self, failed: bool) -> None:
        try:
            if not self.session.is_closed:
                outbox = self.session.outbox
                outbox.end(outbox.writers_of(self.destination), failed=failed)
                outbox.raise_failures(self.destination)
        finally:
            exits.stop_guarding(self)

    def abandon(self) -> None:
        """End the attempt without waiting, as its `Trial` has been dropped."""
        if self.writer and self.writer.is_open:
            exits.guard_against_sigterm(self.writer)  # Until the sender has done with it.
            self.writer.end(failed=exits.is_failure(sys.exception()))
        exits.stop_guarding(self)

    def _open_unchecked(self) -> None:
        """Take the caller's word that the trial is new. The server checks it when it is sent."""
        spool, to = self.session.options.spool, self.destination
        is_never = to.resume_policy == pb.RESUME_POLICY_NEVER
        self.is_new = is_never or bool(self._unopened())
        if is_never and journals_of(spool, to):
            raise AlreadyExists(
                f"{to.label} has data in the spool {spool.path}; choose another name, or resume "
                'it with resume="allow"'
            )

    def _unopened(self) -> list[Destination]:
        """Return the spooled launches that said the trial was new, and have not been sent."""
        found = []
        for path in journals_of(self.session.options.spool, self.destination):
            with suppress(OSError, CorruptData):
                found.append(Description.read(path).destination)
        return [e for e in found if e.resume_policy == pb.RESUME_POLICY_NEVER and not e.trial_id]

    def _take_over_leftovers(self) -> None:
        outbox, journals = self.session.outbox, []
        for path in journals_of(outbox.spool, self.destination):
            with suppress(OSError, CorruptData):  # `tensorloft upload` reports those.
                if journal := Journal.take_over(outbox.spool, path):
                    journals.append(journal)
        if journals:
            outbox.take_over(journals, self.wait_s)
