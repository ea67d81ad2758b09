"""What callers do with an outbox: add to it, wait for it, and end it."""

import logging
import os
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final

from tensorloft._core.errors import CorruptData, Unavailable
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox import exits
from tensorloft._transport.outbox.pending import PendingSave
from tensorloft._transport.outbox.sender import Sender
from tensorloft._transport.outbox.status import Failure, Refusal, SaveFuture, Status
from tensorloft._transport.outbox.writer import Mark, Writer
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import Spool
from tensorloft._transport.spool.journal import Description, Journal
from tensorloft._transport.spool.saves import read_save, save_files
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.tensors.buffers import BufferPool
from tensorloft.proto.v1 import runs_pb2
from tensorloft.proto.v1.trees_pb2 import CommitHeader

log = logging.getLogger("tensorloft")

_QUICK_RETRY_S: Final = 0.5
"""What is sent behind the caller soon turns to the spool, however long the caller would wait."""
_LEFTOVER_RANKS_S: Final = 30.0

_outboxes: Final["weakref.WeakSet[Outbox]"] = weakref.WeakSet()


class Outbox:
    """All that one client has accepted and the server has not acknowledged."""

    def __init__(self, connection: Connection, spool: Spool, wait_s: float) -> None:
        self.spool = spool
        self.offline = connection.offline
        own = Connection(
            connection.credentials, connection.workspace, connection.retry_s, connection.offline
        )
        self.connection = own.with_options(own.workspace, min(own.retry_s, _QUICK_RETRY_S))
        self.status = Status(spool.path)
        self.is_inherited = False
        """This is a forked child's copy, which has no threads and must be left alone."""
        self._sender = Sender(self.connection, spool, self.status)
        self._wait_s = wait_s
        self._pool = BufferPool()
        self._plain_writer: Writer | None = None
        _outboxes.add(self)

    def start(self) -> None:
        """Have the threads ready, since some Pythons start none once the program is ending."""
        self._sender.start()
        exits.call_at_exit(self._finish_at_exit)

    def store_id(self, connection: Connection) -> str:
        """Return the id of the server's store, and ask for it if need be."""
        if not self.status.is_connected:
            self._sender.connect(connection)
        return self._sender.store_id

    def destination(self) -> Destination:
        """Return this client's workspace, in the store that last answered at its address."""
        address = self._sender.address
        store_id = self._sender.store_id or (address and self.spool.known_store(address))
        return Destination(address, self.connection.workspace or "", store_id)

    def add_writer(self, description: Description, wait_s: float) -> Writer:
        return self._add(Journal(self.spool, description), wait_s)

    def plain_writer(self) -> Writer:
        """Return the writer of saves that belong to no trial."""
        if not (self._plain_writer and self._plain_writer.is_open):
            self._plain_writer = self.add_writer(Description(self.destination()), self._wait_s)
        return self._plain_writer

    def take_over(self, journals: Sequence[Journal], wait_s: float) -> list[Writer]:
        """Send the journals of processes that have ended, before anything that is added later."""
        writers, found = [], []
        for journal in journals:
            assert journal.path
            attempt = journal.description.attempt
            if attempt and attempt.state == runs_pb2.ATTEMPT_STATE_RUNNING:
                written = (each.stat().st_mtime for each in journal.path.glob("[jmp0-9]*"))
                attempt.state, attempt.end_time = runs_pb2.ATTEMPT_STATE_CRASHED, max(written)
            writers.append(writer := self._writer(journal, wait_s))
            found += [(path, writer) for path in save_files(journal.path)]
        for path, writer in sorted(found, key=lambda each: each[0].name):
            try:
                save = PendingSave(
                    writer, read_save(path).header, _LEFTOVER_RANKS_S, writer.mark(), path=path
                )
            except CorruptData as error:
                self.status.fail(Failure(writer.destination, error, stops_saves=False))
                path.rename(path.with_suffix(".damaged"))
            else:
                self._sender.saves.add(save)
        self._sender.writers += writers
        self.start()
        self.status.hurry()
        return writers

    def submit(
        self,
        writer: Writer,
        header: CommitHeader,
        ranks_timeout_s: float,
        encode: Callable[[BufferPool], EncodedTree],
        **options: Any,
    ) -> SaveFuture:
        """Call `encode` once there is room for what it holds, and queue the save."""
        saves = self._sender.saves
        self._wait_locally(saves.has_room_in_memory)
        save = PendingSave(
            writer, header, ranks_timeout_s, writer.mark(), encode(self._pool), **options
        )
        saves.add(save)
        self.status.hurry()
        return save.future

    def settle(self, of: Destination | None, wait_s: float, *, every_save: bool = False) -> None:
        """Return once the server has what was accepted so far for a trial, or offline the spool.

        What the server has refused is tried once more, and then stays in the spool.

        Raises:
            Unavailable: It has been away for `wait_s`.
        """
        writers = [each for each in list(self._sender.writers) if _is_for(each, of)]
        saves = [s for s in self._sender.saves.pending() if every_save or s.writer in writers]
        if self.offline:
            self.spool_points(writers)
            self._wait_locally(lambda: not any(save.encoded for save in saves))
            return
        marks = [(writer, writer.mark()) for writer in writers]
        saves, since = [] if self._sender.is_calling else saves, time.monotonic()

        def is_settled() -> bool:
            return all(save.is_settled(since) for save in saves) and all(
                writer.is_settled(mark, since) or writer not in self._sender.writers
                for writer, mark in marks
            )

        if not self.status.wait(is_settled, wait_s):
            raise self.status.still_away(wait_s)

    def spool_points(self, writers: Sequence[Writer]) -> None:
        """Return once the writers' journals have what was logged so far."""
        marks = [(writer, writer.mark()) for writer in writers]
        self._wait_locally(lambda: all(self._is_packed(*each) for each in marks))

    def note_saved(self, writer: Writer | None, header: CommitHeader) -> None:
        """Take note of a save that the caller has sent itself, for a trial's writer or for none."""
        if writer := writer or self._plain_writer:
            self._sender.saves.note_overtaken(PendingSave(writer, header, 0, Mark()))

    def raise_failures(
        self, of: Destination | None, *, at_save: bool = False, but: object = None
    ) -> None:
        """Raise what has gone wrong for a trial, or with None for anything, and is not yet seen."""

        def is_chosen(failure: Failure) -> bool:
            is_anyones = not (failure.destination.trial or isinstance(failure, Refusal))
            is_ours = of is None or is_anyones or _is_for(failure, of)
            is_later = at_save and (not failure.stops_saves or (but and failure.future is but))
            return is_ours and not is_later

        if error := self.status.take_failures(is_chosen):
            raise error.with_traceback(None)

    def writers_of(self, trial: Destination) -> list[Writer]:
        """Return those that one launch has begun, and the leftovers of its trial."""
        return [
            each
            for each in list(self._sender.writers)
            if each.destination is trial or (each.is_taken_over and _is_for(each, trial))
        ]

    def end(self, writers: Sequence[Writer], *, failed: bool = False) -> None:
        """End the writers, and wait until the server has all of theirs, or else the spool has."""
        now = time.monotonic()
        for writer in reversed(writers):  # No save may find the one before it gone, and pass it.
            writer.end(failed)
            writer.closed_at = now
        if self._sender.is_calling:
            return
        saves, wait_s = self._sender.saves, max((each.wait_s for each in writers), default=0)

        def unsent() -> list[Writer]:
            return [each for each in writers if each in self._sender.writers]

        self.status.wait(lambda: saves.spools_everything or not unsent(), wait_s, is_last=True)
        self.spool_points(unsent())
        self._wait_locally(
            lambda: all(
                s.spool_error or not s.encoded for s in saves.pending() if s.writer in writers
            )
        )

    def close(self) -> None:
        """Finish, disconnect, and raise what has failed or is lost."""
        if self.status.is_stopped:
            return
        self._finish(failed=exits.is_failure(sys.exception()))
        self._stop()
        self.raise_failures(None)

    def abandon(self) -> None:
        """Let the threads end once they are done, as nobody can add any more."""
        if not self.is_inherited:
            self._sender.stops_when_idle = True
            for writer in list(self._sender.writers):
                writer.end(failed=False)

    def _finish(self, failed: bool) -> None:
        saves = self._sender.saves
        self.end(list(self._sender.writers), failed=failed)
        if any(each.encoded for each in saves.pending()):
            saves.spools_everything = True
            self._wait_locally(lambda: not any(each.encoded for each in saves.pending()))

    def _stop(self) -> None:
        exits.cancel_at_exit(self._finish_at_exit)
        self.status.is_stopped = True
        self.status.notify()
        self.connection.close()
        self._sender.join()
        self._pool.clear()
        for save in self._sender.saves.pending():
            if not save.future.done():
                save.future.set_exception(
                    Unavailable(f"{save.label} is not on the server yet; run `tensorloft upload`")
                )
        self._leave_journals()

    def _leave_journals(self) -> None:
        has_left_any = False
        for writer in list(self._sender.writers):
            self._sender.retire(writer)
            has_left_any |= bool(writer.has_points or writer.saves)
        if has_left_any and not self._sender.saves.lacks_threads:
            log.warning(
                "what the server lacks is kept in %s; `tensorloft upload`, or the trial's next "
                "launch, sends it",
                self.spool.path,
            )

    def _finish_at_exit(self) -> None:
        """If all is sent, the threads stay, for an exit handler that comes after this one."""
        if not self.status.is_stopped:
            self._send_rest_at_exit()
        if error := self.status.take_failures(lambda failure: True):
            exits.fail_program(str(error))

    def _send_rest_at_exit(self) -> None:
        if exits.was_interrupted_at_exit():  # Do not wait for a server that is away.
            for writer in list(self._sender.writers):
                writer.wait_s = 0
        self._finish(failed=exits.is_failing())
        paths = [each.journal.path for each in list(self._sender.writers)]
        if paths:
            self._stop()
        if paths and self._sender.saves.lacks_threads:
            self._upload_in_another_process()
            if any(path.exists() for path in paths if path):
                exits.fail_program(f"what the server lacks is kept in {self.spool.path}")

    def _upload_in_another_process(self) -> None:
        credentials = self.connection.credentials
        settings = {
            "TENSORLOFT_ADDRESS": ",".join(
                "grpcs://" * credentials.tls + each for each in credentials.addresses
            ),
            "TENSORLOFT_TOKEN": credentials.token or "",
            "TENSORLOFT_CA_FILE": str(credentials.ca_file or ""),
            "TENSORLOFT_TLS_NAME": credentials.tls_name or "",
        }
        command = sys.executable, "-m", "tensorloft", "upload", str(self.spool.path)
        subprocess.run(command, env={**os.environ, **settings}, stdout=subprocess.DEVNULL)

    def finish_if_exiting(self) -> None:
        if exits.has_run():
            self._finish_at_exit()

    def _add(self, journal: Journal, wait_s: float) -> Writer:
        writer = self._writer(journal, wait_s)
        self._sender.writers.append(writer)
        self.start()
        self.status.hurry()
        return writer

    def _writer(self, journal: Journal, wait_s: float) -> Writer:
        workspace = journal.description.destination.workspace
        connection = self.connection.with_options(workspace, self.connection.retry_s)
        return Writer(connection, self.status, journal, wait_s)

    def _is_packed(self, writer: Writer, mark: Mark) -> bool:
        return mark.sequence is not None or writer not in self._sender.writers

    def _wait_locally(self, is_done: Callable[[], object]) -> None:
        """Wait for this process's own threads, which an outage does not hold up for long."""
        if not self._sender.is_calling:
            self.status.wait(is_done, float("inf"))


def wait_for_other_senders(
    paths: Sequence[Path], wait_s: float, status: Status, own: Sequence[Writer]
) -> None:
    """Wait while other processes, such as other ranks, send these journals."""
    paths = [each for each in paths if each not in {writer.journal.path for writer in own}]
    working_at = time.monotonic()
    while any(map(Journal.is_being_sent, paths)):
        if not status.outage:
            working_at = time.monotonic()
        elif time.monotonic() - working_at > wait_s:
            return
        time.sleep(0.1)


def _is_for(item: Writer | Failure, trial: Destination | None) -> bool:
    return trial is not None and item.destination.is_same_trial(trial)


def _after_fork_in_child() -> None:
    for outbox in list(_outboxes):
        outbox.is_inherited = True
        for writer in outbox._sender.writers:
            writer.is_open = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
