"""This process's writing to one trial: opening it, and beginning and ending its attempts."""

import logging
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit

from tensorloft._api import unreached
from tensorloft._api.session import Session
from tensorloft._core.errors import (
    AlreadyExists,
    CorruptData,
    InvalidInput,
    NotFound,
    Unavailable,
)
from tensorloft._core.exit_status import system_exit
from tensorloft._transport.connection import Connection, new_request_id
from tensorloft._transport.outbox import exits
from tensorloft._transport.outbox.outbox import Outbox
from tensorloft._transport.outbox.writer import Patience, Writer
from tensorloft._transport.recording.taps import Tap
from tensorloft._transport.spool import lease
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.journal import Description, Journal, journals_of
from tensorloft._transport.spool.saves import save_files
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

RESUME_POLICIES: Final = {
    "allow": pb.RESUME_POLICY_UNSPECIFIED,
    "never": pb.RESUME_POLICY_NEVER,
    "must": pb.RESUME_POLICY_MUST,
    "new": pb.RESUME_POLICY_NEW,
}
_LOOPBACK: Final = "127.0.0.1", "::1", "localhost"

log = logging.getLogger("tensorloft")

_shown_links: Final[set[str]] = set()


@dataclass
class Progress:
    """What the attempt under way has done."""

    is_declared: bool = False
    has_saved: bool = False
    last_step: int | None = None
    """That of its last point."""
    counts_steps: bool = False
    """It has logged with no step."""


@dataclass(eq=False)
class Launch:
    """An attempt begins with the first write, so that opening a trial to read leaves no trace."""

    session: Session
    destination: Destination
    patience: Patience
    origin: pb.AttemptOrigin | None
    """None for a trial that was opened for reading."""
    is_new: bool = False
    """The server is known to have no checkpoint of the trial."""
    attempt: pb.ReportAttemptRequest | None = None
    """The one under way. In a forked or unpickled copy, the parent's, which it writes under."""
    writer: Writer | None = field(default=None, repr=False)
    known: pb.Trial = field(default_factory=pb.Trial)
    """What the server last said of the trial, if it has been reached."""
    policy: int = pb.RESUME_POLICY_UNSPECIFIED
    """What the caller asked for. The destination may have an earlier launch's, from the spool."""
    first_step: int = 0
    """Where `log` with no step begins, unless the launch declares what it is."""
    has_attempted: bool = False
    has_waited_to_resume: bool = False
    found_spooled_saves: bool = False
    progress: Progress = field(default_factory=Progress)
    hparams: dict[str, pb.HparamValue] = field(default_factory=dict, repr=False)
    """All that it has logged, which an attempt that is declared later has as well."""
    captures: bool = False
    """Its attempts record their output and system metrics."""
    tap: Tap | None = field(default=None, repr=False)
    """What has been printed since the trial was opened, until an attempt begins and takes it."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "writer": None, "tap": None}

    @property
    def name(self) -> str:
        """The server chooses it for a trial that had to be new, or that is named after a folder."""
        return self.destination.trial

    @property
    def wait_s(self) -> float:
        return self.patience.wait_s

    @property
    def url(self) -> str | None:
        """A server that has no public address names itself by loopback, which only serves there."""
        url = urlsplit(self.known.url or self.refresh().url)
        host = urlsplit(f"//{self.session.connection.address.rpartition('://')[2]}").hostname
        if url.hostname in _LOOPBACK and host and host not in _LOOPBACK:
            url = url._replace(netloc=f"{f'[{host}]' if ':' in host else host}:{url.port}")
        return url.geturl() or None

    @property
    def attempt_key(self) -> str:
        return self.attempt.attempt_key if self.attempt else ""

    def open(self) -> pb.Trial | None:
        """Find or make the trial, and take over what its earlier launches left in the spool.

        Returns None if the server is away but is known from before, or the client is offline.
        """
        outbox, to, found = self.session.outbox, self.destination, None
        self.policy = to.resume_policy
        to.stem = to.trial if to.folder or self.policy == pb.RESUME_POLICY_NEW else ""
        can_go_on = to.store_id and self.policy != pb.RESUME_POLICY_MUST
        if not outbox.offline:
            try:
                found = self._open_on(outbox.connection if can_go_on else self.session.connection)
            except Unavailable as error:
                if not can_go_on:
                    raise
                outbox.note_outage(error)
        if found is None:
            self.is_new = unreached.choose_trial(outbox.spool, to)
        outbox.start()
        journals = journals_of(outbox.spool, to)
        self.found_spooled_saves = any(map(save_files, journals))
        _take_over(outbox, journals, self.patience)
        exits.guard_against_sigterm(self)
        self.tap = Tap() if self.captures else None
        if self.is_new or (found is None and to.stem):
            self.open_writer()
        if found is None:
            outbox.wait_until_collected()  # Other ranks may look for its journal.
        return found

    def open_writer(self, declared: pb.ReportAttemptRequest | None = None) -> Writer:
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
            )
            if self.policy in unreached.MAKES_TRIAL and not self.has_attempted:
                self.attempt.kind = pb.ATTEMPT_KIND_STARTS
            self.attempt.MergeFrom(declared or pb.ReportAttemptRequest())
            self.has_attempted, self.progress = True, Progress()
            exits.guard_against_sigterm(self)
        description = Description(self.destination, self.attempt, owns_attempt)
        tap, self.tap = self.tap, None
        if self.captures and owns_attempt and not (tap and tap.is_open):
            tap = Tap()
        # A forked worker leaves its points to its parent, which may be waiting for it to end.
        is_forked = self.writer and not owns_attempt
        patience = replace(self.patience, wait_s=0) if is_forked else self.patience
        self.writer = outbox.add_writer(description, patience, tap)
        return self.writer

    def declare(self, kind: pb.AttemptKind.ValueType, point: pb.ResumePoint | None = None) -> None:
        """Say what the launch is from here on. Once it has trained, that begins a new attempt."""
        if self.origin is None:
            return
        declared = pb.ReportAttemptRequest(kind=kind, resumed=point, begin_time=time.time())
        if self.writer and self.attempt and self._can_redeclare(point):
            key, self.attempt = self.attempt.attempt_key, declared
            declared.attempt_key, declared.state = key, pb.ATTEMPT_STATE_RUNNING
            declared.origin.CopyFrom(self.origin)
            self.writer.declare(declared)
        else:
            if self.writer and self.writer.is_open:
                self.writer.end(failed=False)
            self.attempt = None
        writer = self.open_writer(declared)
        self.progress.is_declared = True
        if self.hparams and kind != pb.ATTEMPT_KIND_MEASURES:
            writer.inbox.append(dict(self.hparams))
        if point and point.ref:  # A fork copies its parent's curves, and retention must spare it.
            with suppress(Unavailable):
                self.settle()

    def settle(self, *, every_save: bool = False) -> None:
        self.session.outbox.settle(self.destination, self.wait_s, every_save=every_save)

    def settle_for_reading(self, wait_s: float | None = None) -> None:
        """Wait for this client's writes to the trial, and for leftovers that others are sending."""
        outbox, to = self.session.outbox, self.destination
        outbox.settle(to, self.wait_s if wait_s is None else wait_s, every_save=True)
        if not outbox.offline:
            own = {writer.journal.path for writer in outbox.writers_of(to)}
            for path in set(journals_of(outbox.spool, to)) - own:
                while lease.holder_of(path).role is lease.Role.SENDING:
                    time.sleep(0.1)

    def trial_id(self) -> int:
        """Return the id, or raise why it cannot be known yet, or no longer means this trial."""
        to, runs = self.destination, self.session.runs
        if to.trial_id:
            to.check_bound(runs.GetTrial(pb.GetTrialRequest(trial_id=to.trial_id)).trial)
        else:
            self.session.outbox.store_id(self.session.connection)
            self._bind(runs.OpenTrial(to.open_request()).trial)
        return to.trial_id

    def flush(self) -> None:
        if self.session.is_closed:
            return
        self.settle()
        self.session.outbox.raise_failures(self.destination)

    def close(self, failed: bool, error: str = "") -> None:
        try:
            if not self.session.is_closed:
                if error and self.writer and self.writer.is_open:
                    self.writer.end(failed=True, error=error)
                outbox, to = self.session.outbox, self.destination
                self._take_over_from_workers()
                writers = outbox.writers_of(to)  # Another `Trial` may be writing to it as well.
                own = [e for e in writers if e.destination is to or e.journal.is_taken_over]
                outbox.end(own, failed=failed or exits.is_failure(system_exit()))
                outbox.raise_failures(to)
        finally:
            self._let_go()

    def abandon(self) -> None:
        """End the attempt without waiting, as its `Trial` has been dropped."""
        if self.writer and self.writer.is_open:
            exits.guard_against_sigterm(self.writer)  # Until the outbox has done with it.
            self.writer.end(failed=exits.is_failure(system_exit() or sys.exception()))
        self._let_go()

    def refresh(self) -> pb.Trial:
        """Ask the server about the trial again if it is there, and return what is known."""
        if self.destination.trial_id and not self.session.is_closed:
            stub = self.session.outbox.connection.stub(RunServiceStub)
            with suppress(Unavailable, NotFound):
                request = pb.GetTrialRequest(trial_id=self.destination.trial_id)
                self.destination.check_bound(found := stub.GetTrial(request).trial)
                self.known = found
        return self.known

    def _take_over_from_workers(self) -> None:
        """Send what this attempt's forked workers have left in the spool during an outage."""
        outbox, paths = self.session.outbox, []
        if outbox.offline or not (self.writer and self.writer.journal.description.owns_attempt):
            return
        for path in outbox.spool.journal_paths(self.destination):
            with suppress(OSError, CorruptData):
                found = Description.read(path)
                is_ours = found.attempt and found.attempt.attempt_key == self.attempt_key
                if is_ours and not found.owns_attempt:
                    paths.append(path)
        _take_over(outbox, paths, self.patience, looks_again=False)

    def _let_go(self) -> None:
        exits.stop_guarding(self)
        if tap := self.tap:
            self.tap = None
            tap.close()

    def _bind(self, trial: pb.Trial) -> None:
        self.destination.workspace_identity = self.session.connection.identity
        self.destination.bind(trial)
        self.known = trial
        if trial.url not in _shown_links and os.environ.get("RANK", "0") == "0":
            _shown_links.add(trial.url)
            with suppress(OSError, ValueError):
                name = f"{trial.experiment_name}/{trial.name}"
                print(f"Tensorloft: {name} is at {self.url}", file=sys.stderr)

    def _can_redeclare(self, point: pb.ResumePoint | None) -> bool:
        """Say whether all that the attempt has done so far is part of what it now declares."""
        done, writer = self.progress, self.writer
        if not (writer and writer.is_open and writer.journal.description.owns_attempt):
            return False
        if done.has_saved or done.last_step is None:
            return not done.has_saved
        return not done.is_declared and (point is None or done.last_step <= point.step)

    def _open_on(self, connection: Connection) -> pb.Trial:
        outbox, to = self.session.outbox, self.destination
        to.store_id, stub = outbox.store_id(connection), connection.stub(RunServiceStub)
        earlier = {}
        for each in unreached.unopened(outbox.spool, to):  # It would find its name taken later.
            with suppress(AlreadyExists):
                earlier[stub.OpenTrial(each.open_request()).trial.id] = each.open_request_id
        response = stub.OpenTrial(to.open_request())
        self._bind(response.trial)
        to.open_request_id = earlier.get(to.trial_id, to.open_request_id)
        for warning in response.warnings:
            log.warning("%s", warning)
        self.is_new = response.created and not journals_of(outbox.spool, to)
        return self.known


def _take_over(
    outbox: Outbox, paths: list[Path], patience: Patience, *, looks_again: bool = True
) -> None:
    """Send the journals of launches that have ended. On another machine that shows only later."""
    journals, in_doubt = [], []
    for path in paths if not outbox.is_stopped else ():
        with suppress(OSError, CorruptData):  # `tensorloft upload` reports those.
            if journal := Journal.take_over(outbox.spool, path):
                journals.append(journal)
            elif looks_again and not lease.holder_of(path).is_certain:
                in_doubt.append(path)
    if journals:
        outbox.take_over(journals, patience)
    if in_doubt:
        arguments = outbox, in_doubt, patience
        timer = threading.Timer(1.1 * lease.LEASE_S, _take_over, arguments, {"looks_again": False})
        timer.daemon = True
        timer.start()
