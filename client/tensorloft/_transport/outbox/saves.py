"""Background saves: in their order, from memory while the server is well and else by the spool."""

import os
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from tensorloft._core.errors import (
    AlreadyExists,
    CorruptData,
    InvalidInput,
    NotFound,
    StorageFull,
    TensorloftError,
    Unavailable,
)
from tensorloft._core.units import human_bytes
from tensorloft._transport.outbox.status import Failure, SaveFuture, Status, explained
from tensorloft._transport.outbox.writer import Mark, Writer
from tensorloft._transport.spool import saves as files
from tensorloft._transport.upload import Outgoing, RanksMissing, Route, Upload, describe_save
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.versions import Version, spooled_version
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft.proto.v1.trees_pb2 import CommitHeader

_MOST_IN_MEMORY: Final = 2
_RETRY_S: Final = 1.0
_POLL_S: Final = 0.05
_HOPELESS: Final = (InvalidInput, NotFound, AlreadyExists, CorruptData)
"""Sending the save again would change nothing, so it is not kept."""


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

    def __post_init__(self) -> None:
        self.future.set_running_or_notify_cancel()

    @property
    def label(self) -> str:
        what = describe_save(self.header)
        return what if self.header.version.name else f"{what} of {self.writer.destination.label}"

    def follows(self, other: "PendingSave") -> bool:
        """Say whether both are of one trial or tree, and of one rank."""
        return (
            self.header.version.name == other.header.version.name
            and self.header.rank.index == other.header.rank.index
            and self.writer.destination.is_same_trial(other.writer.destination)
        )

    def outgoing(self) -> Outgoing:
        if self.path:
            return Outgoing.of_prepared(files.read_save(self.path))
        assert self.encoded
        self.hashed = self.hashed or Outgoing.of_tree(self.header, self.encoded)
        return self.hashed

    def release_memory(self) -> None:
        encoded, self.encoded, self.hashed = self.encoded, None, None
        if encoded:
            encoded.release()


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
        while self._arrivals:
            self._queue.append(self._arrivals[0])
            self._arrivals.popleft()
        if self.spools_everything or self._status.outage:
            self._spool_all()
        is_sending = not self.spools_everything and self._status.is_connected
        if is_sending and time.monotonic() >= self._retry_at and self._send_next():
            return
        is_idle = self._offline or not self._queue
        self._status.sleep(
            _RETRY_S if is_idle else _POLL_S, lambda: self._arrivals or self._is_ready()
        )

    def remove_superseded(self, by: PendingSave) -> None:
        """Drop the failed saves that `by` follows. Sent later, they would pass for newer."""
        for save in [each for each in list(self._kept) if by.follows(each)]:
            with suppress(ValueError):
                self._kept.remove(save)
                self._finish(save)

    def _is_ready(self) -> bool:
        waiting = next((each for each in self._queue if not each.upload), None)
        return bool(
            waiting
            and waiting is self._queue[0]
            and self._status.is_connected
            and not self.spools_everything
            and time.monotonic() >= self._retry_at
            and waiting.writer.has_stored(waiting.after)
        )

    def _send_next(self) -> bool:
        """Ask after the saves that wait for ranks, and begin the next. True if one has ended."""
        for save in list(self._queue):
            is_new = save.upload is None
            if save.writer.refusal:
                self._fail(save, save.writer.refusal)
                return True
            # One rank may lack a save that another has, so ranked saves do not wait in line.
            is_first = save is self._queue[0]
            if is_new and not (is_first or save.header.HasField("rank")):
                return False
            if is_new and not save.writer.has_stored(save.after):
                return False
            try:
                version = self._advance(save)
            except Exception as error:
                self._handle(save, error)
                return True
            self._status.note_success("saves")
            if version:
                self._succeed(save, version)
                return True
        return False

    def _advance(self, save: PendingSave) -> Version | None:
        if save.upload is None:
            outgoing = save.outgoing()
            if trial_id := save.writer.destination.trial_id:
                outgoing.header.version.trial_id = trial_id
            save.upload = Upload(save.writer.connection, outgoing, save.route, save.ranks_timeout_s)
        return save.upload.advance()

    def _handle(self, save: PendingSave, error: Exception) -> None:
        save.upload = None
        if isinstance(error, RuntimeError) and "interpreter shutdown" in str(error):
            self.spools_everything = self.lacks_threads = True
        elif isinstance(error, Unavailable) and not isinstance(error, RanksMissing):
            self._retry_at = time.monotonic() + _RETRY_S
            self._status.note_outage("saves", error)
        elif not self._status.is_stopped:
            self._fail(save, error)

    def _succeed(self, save: PendingSave, version: Version) -> None:
        was_spooled = save.path is not None
        self.remove_superseded(save)
        self._finish(save)
        save.future.set_result(version)
        self._leave_queue(save)
        # While a backlog is sent, every other turn frees memory, so that the caller is not held
        # up for all of it and it still shrinks.
        self._spools_next = was_spooled and not self._spools_next
        held = [each for each in self._queue if each.encoded and not each.upload]
        if self._spools_next and len(held) >= _MOST_IN_MEMORY and self._queue[0].path:
            self._spool(held[0], may_evict=False)

    def _fail(self, save: PendingSave, cause: BaseException, *, stops_saves: bool = True) -> None:
        is_refused = cause is save.writer.refusal
        is_kept = is_refused or not (isinstance(cause, _HOPELESS) or cause is save.spool_error)
        if is_kept and not save.path:
            self._spool(save, may_evict=True)
        what = f"saving {save.label} in the background failed"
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
        self._queue.remove(save)
        save.writer.saves.discard(save)
        if not self._queue:
            self._status.note_success("saves")
        self._status.hurry()

    def _spool_all(self) -> None:
        for save in [each for each in self._queue if each.encoded and not each.spool_error]:
            if save in self._queue:
                self._spool(save, may_evict=True)
        held = [each for each in self._queue if each.encoded]
        for number, save in enumerate(held):
            assert save.spool_error
            is_superseded = any(each.follows(save) for each in self._after(save))
            if self.spools_everything or is_superseded or len(held) - number > _MOST_IN_MEMORY:
                self._fail(save, save.spool_error, stops_saves=self._offline)
        self._status.notify()

    def _after(self, save: PendingSave) -> list[PendingSave]:
        return self._queue[self._queue.index(save) + 1 :]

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
