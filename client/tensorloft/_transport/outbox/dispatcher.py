"""The thread that owns the state of every entry. Callers and workers only send it messages."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Final

from tensorloft._core.errors import NotFound, StorageFull, TensorloftError, Unavailable
from tensorloft._transport.connection import Connection
from tensorloft._transport.outbox import exits
from tensorloft._transport.outbox.entries import Entry, State, Transition
from tensorloft._transport.outbox.failures import Failure, Failures, explained
from tensorloft._transport.outbox.keeper import RANKS_POLL_S, SaveKeeper
from tensorloft._transport.outbox.link import Job, Link, Worker
from tensorloft._transport.outbox.points import Points
from tensorloft._transport.outbox.queues import TrialQueue
from tensorloft._transport.outbox.reports import Report
from tensorloft._transport.outbox.saves import SaveEntry
from tensorloft._transport.outbox.writer import Writer
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import Spool
from tensorloft._transport.spool.lease import Role
from tensorloft._transport.spool.saves import save_files
from tensorloft._transport.upload import NO_ROOM

log = logging.getLogger("tensorloft")

_TICK_S: Final = 0.4
"""How often inboxes are written to the spool. Points get there within a second even under load."""
_SYNC_S: Final = 5.0
_POLL_S: Final = 0.1


class Dispatcher:
    """Runs the loop that collects entries, hands them to workers, and handles the outcomes.

    Other threads only call `start`, `post`, `wait` and `stop`, and append to `writers`. None of
    these takes a lock, so a signal handler may flush or save in the middle of another call.
    """

    def __init__(self, connection: Connection, spool: Spool) -> None:
        self._mail: SimpleQueue[Job] = SimpleQueue()
        self.post = self._mail.put
        self.writers: list[Writer] = []
        self.failures = Failures()
        self.link = Link(connection, spool, self.post)
        self._futures = Worker("futures", self.post)
        self.keeper = SaveKeeper(self.link, self.failures, self._futures)
        self.is_stopped = False
        self.stops_when_idle = False
        self.has_left_data = False
        """Whether a journal was left in the spool without an error that tells the caller so."""
        self._thread = threading.Thread(target=self._run, name="tensorloft-outbox", daemon=True)
        self._queues: dict[Writer, TrialQueue] = {}
        self._waiting: dict[SimpleQueue[None], Callable[[], object]] = {}
        self._tick_at = self._sync_at = 0.0
        self._unstarted = [each.thread for each in self._workers] + [self._thread]

    def start(self) -> None:
        with suppress(IndexError):
            while True:
                self._unstarted.pop().start()

    def wait(self, is_done: Callable[[], object]) -> None:
        """Block until `is_done` returns true. The dispatcher calls it after each change."""
        own = self._thread, self.link.calls.thread, self.link.saves.thread
        if threading.current_thread() not in own:  # A log handler may call in from those.
            done: SimpleQueue[None] = SimpleQueue()
            self.post(partial(self._waiting.__setitem__, done, is_done))
            _wait_for(done, self._thread)

    def wait_for_futures(self) -> None:
        """Block until the futures have the outcomes known so far, and their callbacks have run."""
        if self.keeper.unanswered and threading.current_thread() is not self._futures.thread:
            done: SimpleQueue[None] = SimpleQueue()
            self._futures.post(partial(done.put, None))
            _wait_for(done, self._futures.thread)

    def stop(self) -> None:
        """End the threads, and leave what is unsent in the spool."""
        self.is_stopped = True
        self.post(lambda: None)
        for thread in self._thread, self._futures.thread:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    # The rest runs on the dispatcher's own thread.

    def queue_of(self, writer: Writer) -> TrialQueue:
        if writer not in self._queues:
            to = writer.destination
            same = (q for other, q in self._queues.items() if other.destination.is_same_trial(to))
            self._queues[writer] = next(same, None) or TrialQueue(self.failures)
        return self._queues[writer]

    def entries_of(self, writer: Writer) -> Sequence[Entry]:
        return self._queues[writer].of_journal(writer.journal) if writer in self._queues else ()

    def add(self, writer: Writer, entries: Iterable[Entry]) -> None:
        queue = self.queue_of(writer)
        for entry in entries:
            queue.add(entry)
            if isinstance(entry, SaveEntry):
                self.keeper.queued[entry] = queue

    def collect(self, writer: Writer) -> None:
        """Move the items in the writer's inbox to its trial's queue, as entries."""
        if writer not in self.writers:
            return
        if writer.journal.lease and not writer.journal.lease.renew():
            self._begin_journal_anew(writer)
        is_reporting = any(isinstance(each, Report) for each in self.entries_of(writer))
        self.add(writer, writer.take_entries(self.failures, is_reporting=is_reporting))

    @property
    def _workers(self) -> tuple[Worker, ...]:
        return self.link.calls, self.link.saves, self._futures

    def _run(self) -> None:
        while not self.is_stopped:
            try:
                self._turn()
            except Exception as error:  # A bug here must not leave callers waiting.
                log.exception("the outbox failed")
                self.failures.add(Failure(Destination("", ""), explained("sending failed", error)))
                while self._waiting:
                    self._waiting.popitem()[0].put(None)
                time.sleep(1)
        self._wind_up()

    def _turn(self) -> None:
        """Run one pass of the loop: handle messages, wake waiting callers, and start sends."""
        wait_s = self._tick_at - time.monotonic()
        if any(save.upload for save in self.keeper.queued):
            wait_s = min(wait_s, RANKS_POLL_S)
        with suppress(Empty):
            self._mail.get(timeout=max(wait_s, 0))()
            for _ in range(self._mail.qsize()):
                self._mail.get()()
        if time.monotonic() >= self._tick_at:
            self._tick()
        self._review()
        if not self.link.saves.entry:
            self.keeper.tend()
        self._retire_writers()
        self._review()
        for done, is_done in list(self._waiting.items()):
            if is_done():
                del self._waiting[done]
                done.put(None)
        if not self.link.connection.offline:
            self._dispatch()
        if self.stops_when_idle and not self.writers:
            self.is_stopped = True

    def _tick(self) -> None:
        now, link = time.monotonic(), self.link
        is_sync_due, self._tick_at = now >= self._sync_at, now + _TICK_S
        self._sync_at = now + _SYNC_S if is_sync_due else self._sync_at
        for writer in list(self.writers):
            self.collect(writer)
            entries = self.entries_of(writer)
            is_stuck = link.only_spools or link.outage or all(each.blocked_by for each in entries)
            if is_sync_due and is_stuck and entries:
                writer.sync()
            if writer.journal.is_taken_over and writer.journal.lease:
                writer.journal.lease.show(Role.HOLDING if is_stuck else Role.SENDING)

    def _review(self) -> None:
        for queue in self._queues.values():
            queue.review()

    def _ready_calls(self) -> dict[Entry, Writer]:
        return {
            entry: writer
            for writer, queue in self._queues.items()
            for entry in queue.ready
            if entry.journal is writer.journal and not isinstance(entry, SaveEntry)
        }

    def _dispatch(self) -> None:
        """Give each idle worker its next entry. Among points, the longest-waiting goes first."""
        now, calls, saves = time.monotonic(), self.link.calls, self.link.saves
        if not calls.entry and now >= calls.retry_at:
            due = {
                entry: writer for entry, writer in self._ready_calls().items() if entry.is_due(now)
            }
            if due:
                entry = min(due, key=lambda each: each.due_at or 0)
                self._send(calls, due[entry], entry)
        # During an outage, the points worker probes the server, so that the saves worker stays free
        # to write saves to the spool.
        is_held = self.link.only_spools or (calls.outage and (calls.entry or now < calls.retry_at))
        if not (saves.entry or is_held or now < saves.retry_at) and (
            save := self.keeper.next_to_send()
        ):
            self._send(saves, next(w for w in self._queues if w.journal is save.journal), save)

    def _send(self, worker: Worker, writer: Writer, entry: Entry) -> None:
        if isinstance(entry, SaveEntry):
            entry.job_failed_at = writer.failed_at
        if not (isinstance(entry, SaveEntry) and entry.upload):
            entry.tried_at = time.monotonic()
        then = partial(self._take_outcome, worker, writer, entry)
        worker.begin(entry, partial(self.link.send, entry), then)

    def _take_outcome(self, worker: Worker, writer: Writer, entry: Entry, outcome: Any) -> None:
        """Handle the result or the exception of an `Entry.send` that a worker has finished."""
        if entry.is_over:
            return None
        if isinstance(outcome, Exception):
            return self._take_error(worker, writer, entry, outcome)
        self._note_answer(worker)
        if isinstance(entry, SaveEntry):
            return self.keeper.note_sent(entry, outcome)
        for loss in outcome or ():
            self.failures.add(Failure(entry.destination, loss))
        if isinstance(entry, Points) and entry.path:
            entry.stream.segments.discard_before(entry.path)
        return self._queues[writer].finish(entry, State.SENT)

    def _take_error(self, worker: Worker, writer: Writer, entry: Entry, error: Exception) -> None:
        queue, transition = self._queues[writer], entry.transition_for(error)
        cause = error if isinstance(error, TensorloftError) else explained("sending failed", error)
        if isinstance(entry, SaveEntry):
            entry.upload = None
            queue.note_change()
        if isinstance(error, RuntimeError) and "interpreter shutdown" in str(error):
            self.link.lacks_threads = True
            return
        if transition is Transition.WAIT:
            self.link.note_outage(worker, cause)
            return
        self._note_answer(worker)
        if isinstance(entry, SaveEntry) and transition is Transition.FAIL:
            self.keeper.fail_and_keep(entry, error)
        elif isinstance(entry, SaveEntry) and transition is Transition.DROP:
            self.keeper.fail(entry, error)
        elif isinstance(error, NotFound) and self._has_no_data_left(writer):
            queue.finish(entry, State.FAILED)  # Its trial is deleted, and nothing is lost.
        else:
            refusal = queue.refuse(entry, cause)
            refusal.future = entry.future if isinstance(entry, SaveEntry) else None
            if writer.journal.is_taken_over and not isinstance(error, NO_ROOM):
                writer.closed_at = entry.tried_at  # This launch's data must not wait for it.

    def _note_answer(self, worker: Worker) -> None:
        """End this worker's outage, and also that of a worker with no entry to probe with."""
        link = self.link
        if link.outage:
            calls = [] if self._ready_calls() else [link.calls]
            saves = [link.saves] if all(each.blocked_by for each in self.keeper.queued) else []
            link.note_answer(worker, *calls, *saves)

    def _has_no_data_left(self, writer: Writer) -> bool:
        are_incidental = all(each.is_incidental for each in self.entries_of(writer))
        has_saves = writer.journal.path and save_files(writer.journal.path)
        return writer.is_complete and are_incidental and not has_saves

    def _retire_writers(self) -> None:
        """Retire finished writers.

        Writers that were closed together retire together, so that no save overtakes an earlier
        save.
        """
        ending = [each for each in self._queues if each.is_complete]
        unready = {
            (self._queues[each], each.closed_at) for each in ending if not self._is_done(each)
        }
        for writer in ending:
            has_to_stay = (self._queues[writer], writer.closed_at) in unready
            if self._is_done(writer) and not (has_to_stay and self.entries_of(writer)):
                self._retire(writer)

    def _is_done(self, writer: Writer) -> bool:
        entries, busy = self.entries_of(writer), [each.entry for each in self._workers]
        if writer.inbox or any(each and each.journal is writer.journal for each in busy):
            return False
        if writer.closed_at is None:
            return not entries
        if self.link.connection.offline:
            return not any(isinstance(each, SaveEntry) and each.encoded for each in entries)
        return all(each.is_settled(writer.closed_at) for each in entries)

    def _retire(self, writer: Writer) -> None:
        """Remove the journal if the server has all of it, or else leave it to another process."""
        journal, entries = writer.journal, list(self.entries_of(writer))
        if any(isinstance(each, Points) and not each.path for each in entries):
            error = StorageFull(
                f"gave up on points of {writer.destination.label}: the server has not accepted "
                f"them, and the spool {journal.spool.path} is full"
            )
            self.failures.add(Failure(writer.destination, error))
        for entry in entries:
            self.has_left_data |= not (entry.blocked_by or entry.is_incidental)
            if entry.refusal:
                entry.refusal.is_final = True
            self._leave(writer, entry, "run `tensorloft upload`")
        if entries or (journal.path and save_files(journal.path)):
            writer.sync()
            journal.release()
        else:
            journal.remove()
        writer.recorder.close()
        self._queues.pop(writer, None)
        self.writers.remove(writer)
        exits.stop_guarding(writer)

    def _leave(self, writer: Writer, entry: Entry, remedy: str) -> None:
        if isinstance(entry, SaveEntry):
            reason = Unavailable(f"{entry.label} is not on the server yet; {remedy}")
            self.keeper.leave(entry, reason)
        else:
            self._queues[writer].finish(entry, State.FAILED)

    def _begin_journal_anew(self, writer: Writer) -> None:
        """Start a new journal after losing the lease, as happens when the process is suspended."""
        journal = writer.journal
        log.warning(
            "another process has taken over or removed %s, so this process no longer sends the "
            "data in that folder, and continues in a new folder",
            journal.path,
        )
        for entry in list(self.entries_of(writer)):
            if entry.path or journal.is_taken_over:
                self._leave(writer, entry, "the process that took over its journal sends it")
        journal.release()
        writer.begin_streams()
        if journal.description.attempt and not writer.is_ending:
            writer.inbox.appendleft(journal.description.attempt)

    def _wind_up(self) -> None:
        self.link.connection.close()  # That ends the calls that are under way.
        for worker in self.link.calls, self.link.saves:
            worker.post(None)
            if worker.thread.is_alive():
                worker.thread.join()
        try:
            for writer in list(self.writers):
                self.collect(writer)
                self._retire(writer)
        finally:
            self._futures.post(None)


def _wait_for(done: SimpleQueue[None], thread: threading.Thread) -> None:
    while thread.is_alive():
        with suppress(Empty):
            return done.get(timeout=_POLL_S)
    return None
