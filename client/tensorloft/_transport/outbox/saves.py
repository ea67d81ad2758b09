"""Background saves: in their order, from memory while the server is well and else by the spool."""

import logging
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from tensorloft._core.errors import (
    AlreadyExists,
    CorruptData,
    InvalidInput,
    NotFound,
    PermissionDenied,
    StorageFull,
    TensorloftError,
    Unauthenticated,
    Unavailable,
)
from tensorloft._core.units import human_bytes
from tensorloft._transport.outbox.pending import PendingSave
from tensorloft._transport.outbox.status import Failure, Status, explained
from tensorloft._transport.spool import saves as files
from tensorloft._transport.upload import NO_ROOM, RanksMissing, report_no_room
from tensorloft._values.versions import Version, spooled_version
from tensorloft.proto.v1.manifest_pb2 import Manifest

log = logging.getLogger("tensorloft")

_MOST_IN_MEMORY: Final = 2
_RETRY_S: Final = 1.0
_POLL_S: Final = 0.05
_HOPELESS: Final = (InvalidInput, NotFound, AlreadyExists, CorruptData)
"""Sending the save again would change nothing, so it is not kept."""
_REFUSALS: Final = (*NO_ROOM, Unauthenticated, PermissionDenied)
"""The save keeps its place, and is tried again."""


class SaveQueue:
    """Callers add saves and wait. One thread calls `work`, and alone changes what is queued."""

    def __init__(self, status: Status, offline: bool) -> None:
        self._arrivals: deque[PendingSave] = deque()
        self.spools_everything = offline
        self.lacks_threads = False
        """gRPC needs a thread for an upload, and Python 3.12.0 to 3.12.2 start none at exit."""
        self._status = status
        self._offline = offline
        self._queue: list[PendingSave] = []
        self._kept: list[PendingSave] = []
        """Failed, and left in the spool for `tensorloft upload`."""
        self._retry_at = 0.0
        self._spools_next = False

    def add(self, save: PendingSave) -> None:
        save.writer.saves.add(save)
        self._arrivals.append(save)

    def pending(self) -> list[PendingSave]:
        return list(dict.fromkeys([*self._arrivals.copy(), *self._queue]))

    def has_room_in_memory(self) -> bool:
        """Saves that fit neither the spool nor a server make way for a newer one."""
        held = [each for each in self.pending() if each.encoded]
        return len(held) < _MOST_IN_MEMORY + all(each.spool_error for each in held)

    def work(self) -> None:
        """Do one step, or sleep until there may be one."""
        request_count = self._status.request_count
        while self._arrivals:
            self._queue.append(self._arrivals[0])
            self._arrivals.popleft()
        if self.spools_everything or self._status.outage:
            self._spool_all(self._queue)
        is_sending = not self.spools_everything and self._status.is_connected
        if is_sending and time.monotonic() >= self._retry_at and self._send_next():
            return
        is_idle = self._offline or all(each.held_by for each in self._queue)
        self._status.sleep(
            _RETRY_S if is_idle else _POLL_S,
            lambda: (
                self._arrivals
                or self._is_ready()
                or (is_idle and self._status.request_count != request_count)
            ),
        )

    def remove_superseded(self, by: PendingSave) -> None:
        """Drop the failed saves that `by` follows. Sent later, they would pass for newer."""
        for save in [each for each in list(self._kept) if by.follows(each)]:
            with suppress(ValueError):
                self._kept.remove(save)
                self._finish(save)

    def note_overtaken(self, by: PendingSave) -> None:
        """A save has passed those that are refused. A trial's fall into place by their times."""
        self.remove_superseded(by)
        for save in self.pending():
            if save.held_by and by.follows(save) and not save.writer.destination.trial:
                save.is_superseded = True

    def _is_ready(self) -> bool:
        if not self._status.is_connected or self.spools_everything:
            return False
        if time.monotonic() < self._retry_at:
            return False
        first = next((each for each in self._queue if not _is_waiting(each)), None)
        return bool(first and not first.upload and first.writer.has_stored(first.after))

    def _send_next(self) -> bool:
        """Ask after the saves that wait for ranks, and begin the next. True if one has ended."""
        self._hold_refused()
        ready = [each for each in self._queue if not _is_waiting(each)]
        for number, save in enumerate(ready):
            is_new = save.upload is None
            # One rank may lack a save that another has, so ranked saves do not wait in line.
            if is_new and number and not save.header.HasField("rank"):
                return False
            if is_new and not save.writer.has_stored(save.after):
                return False
            # A spool may have several ranks' parts, which this one thread sends in turn.
            if save.upload and any(save.joins(each) for each in ready if not each.upload):
                save.upload.wait_anew()
            try:
                save.upload = save.upload or save.start_upload()
                version = save.upload.advance()
            except Exception as error:
                self._handle(save, error)
                return True
            self._status.note_success("saves")
            if version:
                self._succeed(save, version)
                return True
        return False

    def _hold_refused(self) -> None:
        """Spool what is refused and all that must follow it, and let go of what has ended."""
        for save in [each for each in self._queue if each.is_superseded]:
            self._fail(save, AlreadyExists("a later one was stored first"), stops_saves=False)
        foremost: list[PendingSave] = []
        for save in self._queue:
            if earlier := next(filter(save.follows, foremost), None):
                save.held_by = earlier.held_by
                continue
            points = None if save.writer.has_stored(save.after) else save.writer.scalars_refusal
            save.held_by = points or save.refusal
            foremost += [save] if save.held_by else []
        held = [e for e in self._queue if e.held_by and e.held_by.confirm(e.accepted_at)]
        if not held:
            return
        self._status.note_success("saves")
        leaving = [each for each in held if each.writer.gives_up(each.held_by)]
        # A spool's files sort by age, so those before them that wait for ranks are written too.
        begun = [e for e in self._queue if e.upload and any(map(e.follows, held))]
        self._spool_all([each for each in self._queue if each in held or each in begun])
        for save in [each for each in held if not each.was_held]:
            self._tell_of_hold(save)
        for save in [each for each in leaving if each in self._queue]:
            if save.refusal:
                save.refusal.is_final = True
            if save.spool_error and not save.path:
                self._fail(save, save.spool_error, stops_saves=False)
            else:
                self._leave_queue(save)

    def _tell_of_hold(self, save: PendingSave) -> None:
        assert save.held_by
        error = self._status.kept(save.action, save.held_by.cause)
        if save.held_by is not save.refusal:
            log.warning("%s", error)
            if isinstance(save.held_by.cause, NO_ROOM):
                report_no_room(save.writer.connection, save.bound(save.header), save.held_by.cause)
        save.future.set_exception(error)
        self._status.notify()

    def _handle(self, save: PendingSave, error: Exception) -> None:
        save.upload, status, to = None, self._status, save.writer.destination
        if isinstance(error, RuntimeError) and "interpreter shutdown" in str(error):
            self.spools_everything = self.lacks_threads = True
        elif isinstance(error, Unavailable) and not isinstance(error, RanksMissing):
            self._retry_at = time.monotonic() + _RETRY_S
            status.note_outage("saves", error)
        elif status.is_stopped:
            return
        elif isinstance(error, _REFUSALS) or (isinstance(error, NotFound) and to.trial):
            save.refusal = status.refuse(save.refusal, to, save.action, error, save.tried_at)
            save.refusal.stops_saves &= not save.writer.is_taken_over
            save.refusal.future = None if isinstance(error, NO_ROOM) else save.future
            status.hurry()
        else:
            self._fail(save, error)

    def _succeed(self, save: PendingSave, version: Version) -> None:
        was_spooled = save.path is not None
        self.remove_superseded(save)
        self._finish(save)
        if save.refusal:
            log.warning("the server has now taken %s", save.label)
        if not save.was_held:
            save.future.set_result(version)
        self._leave_queue(save)
        # While a backlog is sent, every other turn frees memory, so that the caller is not held
        # up for all of it and it still shrinks.
        self._spools_next = was_spooled and not self._spools_next
        held = [each for each in self._queue if each.encoded and not each.upload]
        if self._spools_next and len(held) >= _MOST_IN_MEMORY and self._queue[0].path:
            self._spool(held[0], may_evict=False)

    def _fail(self, save: PendingSave, cause: BaseException, *, stops_saves: bool = True) -> None:
        is_kept = not (isinstance(cause, _HOPELESS) or cause is save.spool_error)
        if is_kept and not save.path:
            self._spool(save, may_evict=True)
        what = f"{save.action} failed"
        if is_kept and save.path:
            self._kept.append(save)
            what += ", and it is kept in the spool for `tensorloft upload`"
        else:
            self._finish(save)
        error = explained(what, cause)
        future = None if save.future.done() else save.future
        stops_saves &= not save.writer.is_taken_over  # That was another launch's trouble.
        self._status.fail(Failure(save.writer.destination, error, future, stops_saves))
        if future:
            future.set_exception(error)
        self._leave_queue(save)

    def _finish(self, save: PendingSave) -> None:
        save.release_memory()
        if save.path:
            with suppress(OSError):
                save.path.unlink()
            save.path = None

    def _leave_queue(self, save: PendingSave) -> None:
        if save.refusal and not save.refusal.is_final:
            self._status.withdraw(save.refusal)
        self._queue.remove(save)
        save.writer.saves.discard(save)
        if not self._queue:
            self._status.note_success("saves")
        self._status.hurry()

    def _spool_all(self, saves: Sequence[PendingSave]) -> None:
        for save in [each for each in saves if each.encoded and not each.spool_error]:
            if save in self._queue:
                self._spool(save, may_evict=True)
                self._status.notify()
        saves = list(saves)
        unspooled = [each for each in saves if each.encoded]
        for number, save in enumerate(unspooled):
            assert save.spool_error
            has_newer = any(each.follows(save) for each in saves[saves.index(save) + 1 :])
            if self.spools_everything or has_newer or len(unspooled) - number > _MOST_IN_MEMORY:
                self._fail(save, save.spool_error, stops_saves=self._offline)

    def _spool(self, save: PendingSave, *, may_evict: bool) -> None:
        """Move the save from memory to its journal, or set its `spool_error`."""
        journal, save.upload = save.writer.journal, None
        try:
            prepared = save.outgoing().prepare()
            size_bytes = files.file_bytes(prepared)
            with journal.spool.reserving():
                evicted = self._to_evict(save, size_bytes - journal.spool.free_bytes())
                if evicted is None or (evicted and not may_evict):
                    raise OSError(
                        f"it has no room for {human_bytes(size_bytes)}; its limit is "
                        f"{human_bytes(journal.spool.most_bytes)}"
                    )
                # The one that this follows stays until this is whole, so one is always there.
                last = (
                    evicted.pop() if evicted and self._is_last_before(evicted[-1], save) else None
                )
                for each in evicted:
                    self._evict(each)
                reserved = files.reserve_file(journal.folder(), size_bytes)
            save.path = files.write_save(reserved, prepared)
        except (OSError, TensorloftError) as error:
            if may_evict:
                save.spool_error = StorageFull(
                    f"the spool {journal.spool.path} cannot take it ({error}); raise "
                    "TENSORLOFT_SPOOL_SIZE, or name another folder in TENSORLOFT_SPOOL"
                )
            return
        save.release_memory()
        if last:
            self._evict(last)
        if self._offline:
            new, manifest = save.header.version, Manifest.FromString(prepared.manifest)
            name = new.name or save.writer.destination.tree_name
            save.future.set_result(spooled_version(new, name, manifest))

    def _to_evict(self, new: PendingSave, missing_bytes: int) -> list[PendingSave] | None:
        """Return the oldest saves that have a newer one, enough to make room; or None."""
        candidates, chosen = [*self._kept, *self._queue], []
        for number, save in enumerate(candidates):
            if missing_bytes <= 0 or save is new:
                break
            newer = (each for each in candidates[number + 1 :] if each.path or each is new)
            if save.path and any(each.follows(save) for each in newer):
                chosen.append(save)
                missing_bytes -= os.path.getsize(save.path)
        return chosen if missing_bytes <= 0 else None

    def _is_last_before(self, save: PendingSave, new: PendingSave) -> bool:
        earlier = [each for each in (*self._kept, *self._queue) if each.path and new.follows(each)]
        return earlier[-1:] == [save]

    def _evict(self, save: PendingSave) -> None:
        if save in self._kept:
            self._kept.remove(save)
            self._finish(save)
            return
        spool = save.writer.journal.spool
        save.spool_error = StorageFull(
            f"it was dropped for a newer one, as the spool {spool.path} is full; raise "
            "TENSORLOFT_SPOOL_SIZE, or upload sooner"
        )
        self._fail(save, save.spool_error, stops_saves=False)


def _is_waiting(save: PendingSave) -> bool:
    """Say whether a refusal keeps the save from being tried now."""
    refusal = save.held_by
    return bool(refusal and (refusal is not save.refusal or refusal.is_resting))
