"""The checkpoints that wait to be measured, and the one thread that works through them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Final

from cachetools import TTLCache

from tensorloft._core.errors import NotFound, TensorloftError, Unavailable
from tensorloft._core.limits import MIB
from tensorloft_server.trees.versions import StoredVersion

log = logging.getLogger(__name__)

Pause = Callable[[], None]
"""Called often during the work. It may wait, and it ends the work by raising."""

_BEHIND_BYTES: Final = 1024 * MIB
"""Once more than this waits of one trial's new checkpoints, the oldest are skipped."""
_MANIFEST_BYTES: Final = 32 * MIB
_MOST_WAITING: Final = 1000
_SLICE_S: Final = 0.005
_REST_FACTOR: Final = 40
"""While the server is busy, the thread rests this many times as long as it has worked."""
_LONGEST_REST_S: Final = 10
_POLL_S: Final = 0.1
_REVIEW_EVERY_S: Final = 10
_RETRY_S: Final = 300


@dataclass(eq=False)
class _Job:
    """One checkpoint to measure."""

    version: StoredVersion
    manifest_row: bytes = b""
    """Of one that has just been saved. With it, the version can be read after retention has
    deleted it, until the collector takes its bytes."""
    asked_at: float | None = None
    error: Exception | None = None
    done: threading.Event = field(default_factory=threading.Event)


class Backlog:
    """Measures trials' checkpoints in turn, and gives way while the server is busy.

    Args:
        measure: Measures a version, given its manifest's row if that is known.
        review: Is called with a trial's id after some of its checkpoints have been measured.
        is_busy: Says whether a save or a load is under way.
    """

    def __init__(
        self,
        stopping: threading.Event,
        measure: Callable[[StoredVersion, bytes, Pause], None],
        review: Callable[[int], object],
        is_busy: Callable[[], bool],
    ) -> None:
        self._stopping = stopping
        self._measure = measure
        self._review = review
        self._is_busy = is_busy
        self._changed = threading.Condition()
        self._waiting: dict[int, dict[int, _Job]] = {}
        """By trial, in the order of their turns, and then by version."""
        self._running: set[_Job] = set()
        self._failed: MutableMapping[int, bool] = TTLCache(10_000, _RETRY_S)
        self._reviewed: MutableMapping[int, bool] = TTLCache(10_000, _REVIEW_EVERY_S)
        self._manifest_bytes = 0
        self._waiter_count = 0
        self._is_stopped = False
        self._resumed_at = 0.0
        self._thread: threading.Thread | None = None

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        if self._thread:
            self._thread.join()

    def add_saved(self, version: StoredVersion, manifest_row: bytes) -> None:
        """Queue a new checkpoint, and skip older ones of its trial if too much is waiting."""
        with self._changed:
            self._add(_Job(version, manifest_row))
            own = self._waiting.get(version.trial_id or 0, {}).values()
            saved = [job for job in own if job.manifest_row]
            behind_bytes = sum(job.version.size_bytes for job in saved)
            for count, job in enumerate(saved[:-1]):
                is_short = behind_bytes <= _BEHIND_BYTES and len(saved) - count <= _MOST_WAITING
                if is_short and self._manifest_bytes <= _MANIFEST_BYTES:
                    break
                behind_bytes -= job.version.size_bytes
                self._remove(job)
                job.done.set()

    def wait_briefly(
        self, trial_ids: Sequence[int], unmeasured: Sequence[StoredVersion], patience_s: float
    ) -> None:
        """Queue checkpoints, and wait for the trials' until `patience_s` after the first asking."""
        now = time.monotonic()
        with self._changed:
            for version in reversed(unmeasured):  # The newest says most about how a run is doing.
                if version.id not in self._failed:
                    self._add(_Job(version))
            jobs = self._jobs_of(trial_ids)
            for job in jobs:
                job.asked_at = job.asked_at or now
        self._await(jobs, max((job.asked_at or now for job in jobs), default=0) + patience_s)

    def hurry(self, patience_s: float) -> None:
        """Wait a moment for the new checkpoints, some of whose bytes may be about to go."""
        with self._changed:
            jobs = [job for job in self._jobs_of(None) if job.manifest_row]
        self._await(jobs, time.monotonic() + patience_s)

    def finish(
        self,
        trial_id: int,
        unmeasured: Sequence[StoredVersion],
        check: Pause,
        wanted: Callable[[StoredVersion], bool] = lambda _: True,
    ) -> None:
        """Measure these checkpoints and the trial's waiting ones now, in the caller's thread.

        Raises what the first failure was, unless that is only that a checkpoint has gone.
        """
        with self._changed:
            for version in unmeasured:
                self._add(_Job(version))
            jobs = [job for job in self._jobs_of([trial_id]) if wanted(job.version)]
        for job in jobs:
            check()
            with self._changed:
                is_ours = self._take(job)
            if is_ours:
                self._run(job, check)
        for job in jobs:
            while not job.done.is_set():
                check()
                self._await([job], time.monotonic() + _POLL_S)
            if isinstance(job.error, TensorloftError) and not isinstance(job.error, NotFound):
                raise job.error

    def _add(self, job: _Job) -> None:
        trial_id, version_id = job.version.trial_id or 0, job.version.id
        is_running = any(each.version.id == version_id for each in self._running)
        if self._is_stopped or is_running or version_id in self._waiting.get(trial_id, ()):
            return
        self._waiting.setdefault(trial_id, {})[version_id] = job
        self._manifest_bytes += len(job.manifest_row)
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="measuring", daemon=True)
            self._thread.start()
        self._changed.notify_all()

    def _remove(self, job: _Job) -> None:
        own = self._waiting[job.version.trial_id or 0]
        del own[job.version.id]
        self._manifest_bytes -= len(job.manifest_row)
        if not own:
            del self._waiting[job.version.trial_id or 0]

    def _take(self, job: _Job) -> bool:
        """Move a job from the waiting to the running, and say whether it was still waiting."""
        if self._waiting.get(job.version.trial_id or 0, {}).get(job.version.id) is not job:
            return False
        self._remove(job)
        self._running.add(job)
        return True

    def _jobs_of(self, trial_ids: Sequence[int] | None) -> list[_Job]:
        every = [*self._running, *(job for own in self._waiting.values() for job in own.values())]
        chosen = None if trial_ids is None else set(trial_ids)
        return [job for job in every if chosen is None or job.version.trial_id in chosen]

    def _await(self, jobs: Sequence[_Job], deadline: float) -> None:
        if jobs and time.monotonic() < deadline:
            with self._hurrying():
                for job in jobs:
                    job.done.wait(max(0, deadline - time.monotonic()))

    @contextmanager
    def _hurrying(self) -> Iterator[None]:
        with self._changed:
            self._waiter_count += 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._waiter_count -= 1

    def _work(self) -> None:
        while not (self._is_stopped or self._stopping.is_set()):
            try:
                if job := self._next():
                    self._run(job, self._give_way)
                    self._review_if_due(job.version.trial_id or 0)
            except TensorloftError as error:
                log.debug("measuring checkpoints for findings was interrupted: %s", error)
                self._stopping.wait(_POLL_S)
            except Exception:
                log.exception("a trial's checkpoints could not be checked for findings")

    def _next(self) -> _Job | None:
        """Wait for a job and for its turn, and take it. New checkpoints go before old ones."""
        with self._changed:
            if not self._waiting:
                self._changed.wait_for(lambda: self._waiting or self._is_stopped)
                self._resumed_at = time.monotonic() - 2 * _SLICE_S  # Another save may follow.
        self._give_way()
        with self._changed:
            if (trial_id := next(iter(self._waiting), None)) is None:
                return None
            own = self._waiting[trial_id] = self._waiting.pop(trial_id)
            job = min(own.values(), key=lambda each: not each.manifest_row)
            self._take(job)
            return job

    def _run(self, job: _Job, pause: Pause) -> None:
        try:
            self._measure(job.version, job.manifest_row, pause)
        except TensorloftError as error:
            job.error = error
            if not isinstance(error, NotFound | Unavailable):
                log.warning(
                    "%s could not be measured for findings, and is skipped for now: %s",
                    job.version.ref,
                    error,
                )
        except Exception as error:
            job.error = error
            raise
        finally:
            with self._changed:
                self._running.remove(job)
                if job.error and not isinstance(job.error, Unavailable):
                    self._failed[job.version.id] = True
            job.done.set()

    def _review_if_due(self, trial_id: int) -> None:
        with self._changed:
            has_more = trial_id in self._waiting
        if not (has_more and trial_id in self._reviewed):
            self._reviewed[trial_id] = True
            self._review(trial_id)

    def _give_way(self) -> None:
        if self._is_stopped or self._stopping.is_set():
            raise Unavailable("the server is stopping; try again")
        now = time.monotonic()
        if (worked_s := now - self._resumed_at) < _SLICE_S:
            return
        until = now + min(worked_s * _REST_FACTOR, _LONGEST_REST_S)
        while (left_s := until - time.monotonic()) > 0 and not self._is_due() and self._is_busy():
            with self._changed:
                self._changed.wait_for(self._is_due, min(left_s, _POLL_S))
        self._resumed_at = time.monotonic()

    def _is_due(self) -> bool:
        return self._waiter_count > 0 or self._is_stopped
