"""Chooses the next save to send, spools saves that must wait, and completes their futures."""

import logging
import time
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Final

from tensorloft._core.errors import AlreadyExists, StorageFull, TensorloftError
from tensorloft._transport.outbox import space
from tensorloft._transport.outbox.entries import State
from tensorloft._transport.outbox.failures import Failure, Failures, SaveFuture, explained
from tensorloft._transport.outbox.link import Link, Worker
from tensorloft._transport.outbox.queues import TrialQueue
from tensorloft._transport.outbox.saves import SaveEntry
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.receipts import Receipt
from tensorloft._transport.upload import NO_ROOM, RanksMissing, Upload, report_no_room
from tensorloft._values.versions import Version, spooled_version
from tensorloft.proto.v1.trees_pb2 import CommitHeader

log = logging.getLogger("tensorloft")

MOST_IN_MEMORY: Final = 2
RANKS_POLL_S: Final = 0.05


class SaveKeeper:
    """Tracks background saves, on the dispatcher's thread.

    A save goes straight from memory to the server when it can, and otherwise through the spool.
    """

    def __init__(self, link: Link, failures: Failures, futures: Worker) -> None:
        self.queued: dict[SaveEntry, TrialQueue] = {}
        """The unsent saves of every trial, in order."""
        self.in_memory: set[SaveEntry] = set()
        """The saves whose copy is still in memory. Callers' threads add to this set."""
        self.unanswered: set[SaveFuture] = set()
        """The futures whose outcome is queued for the futures thread, which also runs their
        callbacks.
        """
        self._link = link
        self._failures = failures
        self._futures = futures
        self._kept: dict[SaveEntry, TrialQueue] = {}
        """Saves that failed, and are left in the spool for `tensorloft upload`."""
        self._frees_memory_next = False

    def has_room_in_memory(self) -> bool:
        """Say whether another save may be copied into memory.

        One more is allowed if the spool has refused every save in memory, so that a newer save can
        replace them.
        """
        held = list(self.in_memory)
        return len(held) < MOST_IN_MEMORY + all(each.spool_error for each in held)

    def next_to_send(self) -> SaveEntry | None:
        """Return the next save to upload, if one is due.

        Saves are sent in order, even across trials. There are two exceptions: a blocked save can be
        overtaken, and a rank's part of a multi-rank save can go out of turn.
        """
        now, is_first = time.monotonic(), True
        for save in self.queued:
            if save.is_due(now) and (is_first or save.header.HasField("rank")):
                if not (save.upload and self._has_part_to_send(save)):
                    return save
                save.upload.wait_anew()
            is_first &= save.state is State.BLOCKED
        return None

    def tend(self) -> None:
        """Spool, fail or report the saves that cannot be sent now. The worker must be idle."""
        is_stuck = self._link.only_spools or self._link.outage
        for save in [each for each in self.queued if each.blocked_by]:
            # It would become the newest version.
            if save.is_overtaken and not save.destination.trial:
                self.fail(
                    save,
                    AlreadyExists("a later save of the same tree was stored first"),
                    stops_saves=False,
                )
            elif not (save.is_answered or save.can_be_spooled):
                self._tell_of_refusal(save)
        held = [each for each in self.queued if each.encoded]
        self._drop_unspooled([each for each in held if is_stuck or each.blocked_by])
        for save in held:
            if save.can_be_spooled and (is_stuck or save.blocked_by):
                return self._spool(save)
        if self._frees_memory_next and len(held) >= MOST_IN_MEMORY and not held[0].upload:
            self._frees_memory_next = False
            if held[0].can_be_spooled and next(iter(self.queued)).path:
                self._spool(held[0], may_evict=False)
        return None

    def note_sent(self, save: SaveEntry, outcome: Version | Upload) -> None:
        """Finish a committed save, or schedule a poll if it still waits for other ranks."""
        queue = self.queued[save]
        if isinstance(outcome, Upload):
            save.upload, save.due_at = outcome, time.monotonic() + RANKS_POLL_S
            return queue.note_change()
        # While a backlog is sent from the spool, every other turn spools a save from memory. The
        # caller then does not wait for the whole backlog, and the backlog still shrinks.
        self._frees_memory_next = save.path is not None and not self._frees_memory_next
        self.note_stored(queue, save.destination, save.header, save.name)
        save.discard()
        self._finish(save, State.SENT)
        return self._answer(save, outcome)

    def note_stored(
        self, queue: TrialQueue, to: Destination, header: CommitHeader, name: str
    ) -> None:
        """Record that the server has a save, and mark earlier saves of its series as overtaken."""
        if to.trial:
            Receipt(to, header.version.step, header.version.save_time).write(self._link.spool)
        for save, its_queue in (self._kept | self.queued).items():
            is_same = its_queue is queue and save.series == (header.version.name, header.rank.index)
            if is_same and save.name < name:
                save.is_overtaken = True
                if self._kept.pop(save, None):
                    save.discard()

    def fail_and_keep(self, save: SaveEntry, cause: Exception) -> None:
        """Fail a save, first writing it to the spool if `tensorloft upload` could still send it."""
        if save.can_be_spooled and not save.is_overtaken:
            return self._spool(save, failure=cause)
        return self.fail(save, cause, is_kept=bool(save.path) and not save.is_overtaken)

    def fail(
        self, save: SaveEntry, cause: Exception, *, is_kept: bool = False, stops_saves: bool = True
    ) -> None:
        what = f"{save.action} failed"
        is_orphan = save.journal.is_taken_over and isinstance(cause, RanksMissing)
        if is_orphan:
            what = f"an earlier launch left one rank's part of {save.label}"
            cause = RanksMissing(
                "the other parts have not arrived, so that version was not stored. If other "
                "machines have them, run `tensorloft upload` on all at once. The part is discarded "
                f"when a later version is stored, or you can remove {save.journal.path}"
            )
        elif is_kept:
            what += ", and it is kept in the spool for `tensorloft upload`"
        if is_kept:
            self._kept[save] = self.queued[save]
        else:
            save.discard()
        error, future = explained(what, cause), None if save.is_answered else save.future
        stops_saves &= not save.journal.is_taken_over  # An earlier launch made this save.
        self._failures.add(Failure(save.destination, error, future, stops_saves, is_orphan))
        self._finish(save, State.FAILED)
        self._answer(save, error)

    def leave(self, save: SaveEntry, reason: TensorloftError) -> None:
        """Leave a save for the next process that sends its journal. If not spooled, it is lost."""
        if not save.path:
            return self.fail(save, save.spool_error or reason, stops_saves=False)
        self._finish(save, State.FAILED)
        return self._answer(save, reason)

    def _finish(self, save: SaveEntry, state: State) -> None:
        self.in_memory.discard(save)
        self.queued.pop(save).finish(save, state)

    def _answer(self, save: SaveEntry, outcome: Version | TensorloftError) -> None:
        """Complete the save's future on the futures thread, unless it has an outcome already."""

        def tell(future: SaveFuture) -> None:
            try:
                if isinstance(outcome, Version):
                    future.set_result(outcome)
                else:
                    future.set_exception(outcome)
            finally:
                self.unanswered.discard(future)

        if not save.is_answered:
            self.unanswered.add(save.future)
            save.is_answered = True
            self._futures.post(partial(tell, save.future))

    def _tell_of_refusal(self, save: SaveEntry) -> None:
        assert save.blocked_by
        cause = save.blocked_by.cause
        if save.blocked_by is not save.refusal:
            log.warning("%s", save.kept(cause))
            if isinstance(cause, NO_ROOM):
                header = save.with_trial_id(save.header)
                self._link.saves.post(partial(report_no_room, save.connection, header, cause))
        self._answer(save, save.kept(cause))
        self.queued[save].note_change()

    def _has_part_to_send(self, save: SaveEntry) -> bool:
        """Say whether another rank's part of this save is queued, as in a shared spool."""
        others = (each for each in self.queued if not (each.upload or each.blocked_by))
        return any(map(save.joins, others))

    def _series(self, chosen: list[SaveEntry]) -> dict[Hashable, list[SaveEntry]]:
        queues, found = self._kept | self.queued, defaultdict[Hashable, list[SaveEntry]](list)
        for save in chosen:
            found[queues[save], save.series].append(save)
        return found

    def _spool(
        self, save: SaveEntry, *, may_evict: bool = True, failure: Exception | None = None
    ) -> None:
        """Have the worker write the save to its journal, and then fail it if `failure` is set."""
        series = self._series([*(each for each in self._kept | self.queued if each.path), save])
        ranking = space.rank([*series.values()] if may_evict else [])
        *earlier, _ = series[self.queued[save], save.series]
        evicted: list[SaveEntry] = []

        def then(outcome: Path | Exception) -> None:
            for each in evicted:
                self._note_evicted(each)
            if isinstance(outcome, Path):
                self._note_spooled(save, outcome)
            elif may_evict:
                save.spool_error = StorageFull(
                    f"the spool {self._link.spool.path} cannot hold the save ({outcome}); raise "
                    "TENSORLOFT_SPOOL_SIZE, or set TENSORLOFT_SPOOL to another folder"
                )
            if failure:
                self.fail_and_keep(save, failure)

        try:
            folder, previous = save.journal.folder(), earlier[-1] if earlier else None
        except OSError as error:
            return then(error)
        write = partial(space.write, save, folder, ranking, previous, evicted.append)
        return self._link.saves.begin(save, write, then)

    def _note_spooled(self, save: SaveEntry, path: Path) -> None:
        if self._link.connection.offline:
            new, manifest = save.header.version, save.outgoing().manifest
            name = new.name or save.destination.tree_name
            self._answer(save, spooled_version(new, name, manifest))
        save.path = path
        save.note_score(save.logged_score)
        save.release_memory()
        self.in_memory.discard(save)
        self.queued[save].note_change()

    def _note_evicted(self, save: SaveEntry) -> None:
        if not self._kept.pop(save, None) and save in self.queued:
            cause = StorageFull(
                f"it was dropped for a newer save, because the spool {self._link.spool.path} is "
                "full; raise TENSORLOFT_SPOOL_SIZE, or upload sooner"
            )
            self.fail(save, cause, stops_saves=False)

    def _drop_unspooled(self, stuck: list[SaveEntry]) -> None:
        """Drop saves that the spool has no space for, keeping the newest and the best in memory."""
        if not (unspooled := [each for each in stuck if each.spool_error]):
            return
        ranking = space.rank([*self._series([*self.queued]).values()])
        order = [each for each in ranking.spare + ranking.best if each in unspooled]
        order += [each for each in unspooled if each not in order]
        only_spools = self._link.only_spools
        for number, save in enumerate(order):
            assert save.spool_error
            if only_spools or save in ranking.spare or len(order) - number > MOST_IN_MEMORY:
                self.fail(save, save.spool_error, stops_saves=only_spools)
