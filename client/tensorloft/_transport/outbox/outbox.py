"""What callers do with an outbox: add to it, wait for it, and end it."""

import logging
import os
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from tensorloft._core.errors import CorruptData, Unavailable
from tensorloft._core.exit_status import system_exit
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox import exits
from tensorloft._transport.outbox.dispatcher import Dispatcher
from tensorloft._transport.outbox.drains import Drain
from tensorloft._transport.outbox.entries import Entry
from tensorloft._transport.outbox.failures import Failure
from tensorloft._transport.outbox.reports import Report
from tensorloft._transport.outbox.saves import SaveEntry
from tensorloft._transport.outbox.writer import Ending, Patience, Writer
from tensorloft._transport.recording.taps import Tap
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import Spool
from tensorloft._transport.spool.journal import Description, Journal
from tensorloft._transport.spool.saves import read_save, save_files
from tensorloft._values.tensors.buffers import BufferPool
from tensorloft.proto.v1.runs_pb2 import ATTEMPT_STATE_CRASHED
from tensorloft.proto.v1.trees_pb2 import CommitHeader

log = logging.getLogger("tensorloft")

_QUICK_RETRY_S: Final = 0.5
"""Background calls retry only this long before using the spool, whatever `retry_s` is."""
_LEFTOVER_RANKS_S = 30.0

_outboxes: Final["weakref.WeakSet[Outbox]"] = weakref.WeakSet()


class Outbox:
    """Holds everything that one client has accepted and the server has not yet acknowledged."""

    def __init__(self, connection: Connection, spool: Spool, patience: Patience) -> None:
        self.spool = spool
        self.offline = connection.offline
        own = Connection(
            connection.credentials, connection.workspace, connection.retry_s, connection.offline
        )
        own.identities = connection.identities
        self.connection = own.with_options(own.workspace, min(own.retry_s, _QUICK_RETRY_S))
        self.is_inherited = False
        """Whether this is a forked child's copy, which has no threads and must not be used."""
        self._dispatcher = Dispatcher(self.connection, spool)
        self.failures, self.link = self._dispatcher.failures, self._dispatcher.link
        self._patience = patience
        self._pool = BufferPool()
        self._plain_writer: Writer | None = None
        self._told_unsent: weakref.WeakSet[SaveEntry] = weakref.WeakSet()
        _outboxes.add(self)

    @property
    def is_stopped(self) -> bool:
        return self._dispatcher.is_stopped

    def start(self) -> None:
        """Start the threads now, because some Python versions cannot start threads at exit."""
        self._dispatcher.start()
        exits.call_at_exit(self._finish_at_exit)

    def store_id(self, connection: Connection) -> str:
        """Return the id of the server's store, and ask for it if need be."""
        return self.link.identify(connection)

    def note_outage(self, error: Unavailable) -> None:
        self._dispatcher.post(partial(self.link.note_outage, self.link.calls, error))

    def destination(self) -> Destination:
        """Return this client's workspace, in the store that last answered at its address."""
        address = self.link.address
        store_id = self.link.store_id or (address and self.spool.known_store(address))
        workspace, identity = self.connection.workspace or "", self.connection.identity
        return Destination(address, workspace, store_id, workspace_identity=identity)

    # Adding

    def add_writer(
        self, description: Description, patience: Patience, tap: Tap | None = None
    ) -> Writer:
        writer = self._writer(Journal(self.spool, description), patience, tap)
        self._dispatcher.writers.append(writer)
        self._dispatcher.post(partial(self._dispatcher.collect, writer))
        self.start()
        return writer

    def plain_writer(self) -> Writer:
        """Return the writer of saves that belong to no trial."""
        if not (self._plain_writer and self._plain_writer.is_open):
            self._plain_writer = self.add_writer(Description(self.destination()), self._patience)
        return self._plain_writer

    def take_over(self, journals: Sequence[Journal], patience: Patience) -> list[Writer]:
        """Send the journals of processes that have ended, before anything that is added later."""
        writers = [self._writer(journal, patience) for journal in journals]
        entries: list[tuple[Writer, Entry]] = []
        saves: list[tuple[Writer, SaveEntry]] = []
        for writer in writers:
            if writer.journal.description.attempt:
                entries.append((writer, Report(writer.journal, writer.connection)))
            entries += [(writer, each) for stream in writer.streams for each in stream.leftovers()]
            entries += [(writer, each) for each in writer.recorder.leftovers()]
            saves += [(writer, save) for save in self._leftover_saves(writer)]
        entries += sorted(saves, key=lambda each: each[1].name)
        endings = [Ending(ATTEMPT_STATE_CRASHED, each.last_write_time()) for each in journals]

        def add() -> None:
            for writer, entry in entries:
                self._dispatcher.add(writer, [entry])
            for writer, ending in zip(writers, endings, strict=True):
                self._dispatcher.add(writer, writer.complete(ending))

        self._dispatcher.writers += writers
        self._dispatcher.post(add)
        self.start()
        return writers

    def buffers(self) -> BufferPool:
        """Return the pool to copy a save into, first waiting if too many copies are in memory."""
        if not self._dispatcher.keeper.has_room_in_memory():
            self._dispatcher.wait(self._dispatcher.keeper.has_room_in_memory)
        return self._pool

    def submit(self, writer: Writer, save: SaveEntry) -> None:
        """Hand a background save to the dispatcher, and return without waiting."""
        self._dispatcher.keeper.in_memory.add(save)
        writer.inbox.append(save)
        self._dispatcher.post(partial(self._dispatcher.collect, writer))

    def note_saved(self, writer: Writer | None, header: CommitHeader) -> None:
        """Record a save that the caller sent synchronously. `writer` is None if it has no trial."""
        dispatcher, name = self._dispatcher, f"{time.time_ns():020}"

        def note(writer: Writer) -> None:
            if writer in dispatcher.writers:
                queue = dispatcher.queue_of(writer)
                dispatcher.keeper.note_stored(queue, writer.destination, header, name)

        if writer := writer or self._plain_writer:
            dispatcher.post(partial(note, writer))

    # Waiting

    def writers_of(self, trial: Destination | None) -> list[Writer]:
        writers = list(self._dispatcher.writers)
        return [each for each in writers if trial and each.destination.is_same_trial(trial)]

    def drain(
        self,
        writers: Sequence[Writer],
        wait_s: float,
        *,
        saves: Callable[[SaveEntry], bool] | None = None,
        checkpoint_wait_s: float | None = None,
    ) -> Drain | None:
        """Wait until the server has stored or refused everything in the writers so far.

        If the server is unreachable for `wait_s`, or the client is offline, wait only for the
        spool.

        Args:
            saves: Chooses saves of other writers to wait for as well.
            checkpoint_wait_s: Passed when the writers have ended. Refused entries are then left to
                another process, and the wait for an unsent save lasts this long.

        Returns:
            The drain if it gave up, and otherwise None.
        """
        dispatcher, ends = self._dispatcher, checkpoint_wait_s is not None
        if not (writers or (saves and (dispatcher.keeper.in_memory or dispatcher.keeper.queued))):
            dispatcher.wait_for_futures()
            return None
        begun: list[Drain] = []

        def begin() -> None:
            for writer in writers:
                dispatcher.collect(writer)
            entries = [entry for writer in writers for entry in dispatcher.entries_of(writer)]
            entries += [save for save in dispatcher.keeper.queued if saves and saves(save)]
            begun.append(Drain(self.link, entries, wait_s, checkpoint_wait_s))
            for writer in writers if ends else ():
                writer.closed_at = begun[0].since

        def is_done() -> bool:
            if not begun or not begun[0].is_done():
                return not begun
            are_leaving = ends and not (begun[0].has_given_up and not self.offline)
            return not (are_leaving and any(each in dispatcher.writers for each in writers))

        dispatcher.post(begin)
        dispatcher.wait(is_done)
        dispatcher.wait_for_futures()
        return begun[0] if begun and begun[0].has_given_up else None

    def settle(self, of: Destination | None, wait_s: float, *, every_save: bool = False) -> None:
        """Wait for a trial's entries, and raise `Unavailable` if the server stays unreachable."""
        saves = (lambda save: True) if every_save else None
        if self.drain(self.writers_of(of), wait_s, saves=saves) and not self.offline:
            raise Unavailable(
                "the server is still unreachable, and the unsent data is kept to be sent later: "
                f"{self.link.outage or 'the program is ending'}"
            )

    def wait_until_collected(self) -> None:
        """Return once the writers that have been added so far have their journals."""
        self._dispatcher.wait(lambda: True)

    # Ending

    def end(self, writers: Sequence[Writer], *, failed: bool = False) -> None:
        """End the writers and drain them. A save that the server still lacks is a failure."""
        for writer in writers:
            writer.end(failed)
        wait_s = max((each.patience.wait_s for each in writers), default=0)
        checkpoint_wait_s = max((each.patience.checkpoint_wait_s for each in writers), default=0)
        try:
            drain = self.drain(writers, wait_s, checkpoint_wait_s=checkpoint_wait_s)
        except KeyboardInterrupt:
            self.link.waited_s = float("inf")  # Whatever closes next must not wait all over again.
            raise
        if drain and not self.link.only_spools:
            self._tell_of_unsent([each for each in drain.own_saves if not each.is_over])

    def close(self) -> None:
        """Finish, disconnect, and raise what has failed or is lost."""
        if self.is_stopped:
            return
        failed = exits.is_failure(system_exit() or sys.exception())
        self.end(list(self._dispatcher.writers), failed=failed)
        self._stop()
        self.raise_failures(None)

    def raise_failures(self, of: Destination | None) -> None:
        """Raise the errors that the caller has not seen, of the trial `of` or of every trial."""
        if error := self.failures.take(of):
            raise error

    def abandon(self) -> None:
        """Let the threads end once they are idle, because the client has been garbage collected."""
        if not self.is_inherited:
            self._dispatcher.stops_when_idle = True
            for writer in list(self._dispatcher.writers):
                writer.end(exits.is_failure(system_exit()))

    def finish_if_exiting(self) -> None:
        if exits.has_run():
            self._finish_at_exit()

    def _writer(self, journal: Journal, patience: Patience, tap: Tap | None = None) -> Writer:
        to = journal.description.destination
        identity = to.workspace_identity if journal.is_taken_over else None
        connection = self.connection.with_options(to.workspace, self.connection.retry_s, identity)
        return Writer(connection, journal, patience, tap)

    def _leftover_saves(self, writer: Writer) -> list[SaveEntry]:
        journal, saves = writer.journal, []
        assert journal.path
        for path in save_files(journal.path):
            try:
                header = read_save(path).header
            except CorruptData as error:
                self.failures.add(Failure(writer.destination, error, stops_saves=False))
                path.rename(path.with_suffix(".damaged"))
            else:
                saves.append(SaveEntry(journal, writer.connection, header, _LEFTOVER_RANKS_S, path))
        return saves

    def _tell_of_unsent(self, saves: Sequence[SaveEntry]) -> None:
        """Record an error for saves that are unsent at the end of a job.

        The job must not look like a success, because its disk may be deleted with it.
        """
        newest = {id(each.destination): each for each in saves if each not in self._told_unsent}
        self._told_unsent.update(saves)
        for save in newest.values():
            fate = (
                f"is only in the spool {self.spool.path}. Keep that folder, and run `tensorloft "
                "upload` on it once the server is back"
                if save.path
                else f"did not fit in the spool {self.spool.path}, so it is lost when this process "
                "ends. Free some disk space there, or set TENSORLOFT_SPOOL to another folder"
            )
            error = Unavailable(
                f"{save.label} has not reached the server, and {fate}: {self.link.outage}"
            )
            self.failures.add(Failure(save.destination, error, stops_saves=False))

    def _stop(self) -> None:
        exits.cancel_at_exit(self._finish_at_exit)
        self._dispatcher.stop()
        self.connection.close()
        self._pool.clear()
        if self._dispatcher.has_left_data and not self.link.lacks_threads:
            log.warning(
                "the unsent data is kept in %s; run `tensorloft upload`, or launch the trial "
                "again, to send it",
                self.spool.path,
            )

    def _finish_at_exit(self) -> None:
        """Finish sending at exit. If all is sent, keep the threads for later exit handlers."""
        if not self.is_stopped:
            self.end(list(self._dispatcher.writers), failed=exits.is_failing())
            paths = [each.journal.path for each in list(self._dispatcher.writers)]
            if paths or self._dispatcher.has_left_data:
                self._stop()
            if paths and self.link.lacks_threads:
                self._upload_in_another_process()
                if any(path.exists() for path in paths if path):
                    exits.fail_program(f"the unsent data is kept in {self.spool.path}")
        if error := self.failures.take(None):
            exits.fail_program(str(error))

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


def _after_fork_in_child() -> None:
    for outbox in list(_outboxes):
        outbox.is_inherited = True
        for writer in outbox._dispatcher.writers:
            writer.is_open = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
