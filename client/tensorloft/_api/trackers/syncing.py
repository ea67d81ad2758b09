"""Sending the runs of other trackers that a log folder has, once or again and again."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final

from tensorloft._api.trackers.copying import Copy, as_name
from tensorloft._api.trackers.finding import Found, TrackerFiles
from tensorloft._api.trackers.tracked_runs import Remarks
from tensorloft._core.errors import Conflict, InvalidInput, NotFound, PermissionDenied
from tensorloft._transport.connection import Connection
from tensorloft.proto.v1 import runs_pb2 as pb

_TRIES: Final = 20


class TrackerSync:
    """Keeps each running run open between passes, and remembers which others are up to date.

    Args:
        experiment: Where every run goes. With None, each goes to one that is named as its project.
        sent: Called with a trial to which points were added.
    """

    def __init__(
        self,
        connection: Connection,
        experiment: str | None,
        notice: Callable[[str], object],
        sent: Callable[[pb.Trial], object],
        is_cut_short: Callable[[], bool],
    ) -> None:
        self.trials: dict[int, pb.Trial] = {}
        """Those that have been opened, by id, in that order."""
        self._connection = connection
        self._experiment = experiment
        self._remarks = Remarks(notice)
        self._sent = sent
        self._is_cut_short = is_cut_short
        self._running: dict[object, Copy] = {}
        self._versions: dict[object, object] = {}
        self._counted: set[str] = set()

    def send_changes(self, files: TrackerFiles) -> Sequence[str]:
        """Send what is new, and return why each file or run that could not be read was not."""
        problems: list[str] = []
        for found in list(files.runs(self._remarks, problems.append)):
            if self._is_cut_short():
                break
            if found.key in self._running or self._versions.get(found.key, self) != found.version:
                problems += filter(None, [self._send(found)])
        left_out = +self._remarks.left_out
        if left_out.keys() - self._counted:  # Not at every pass, while a run is followed.
            self._counted |= left_out.keys()
            counts = "; ".join(f"{what}: {count:,}" for what, count in sorted(left_out.items()))
            self._remarks.notice(f"some data is not imported ({counts})")
        return problems

    def _send(self, found: Found) -> str | None:
        # If the trial was deleted, or another process has sent some of the run, begin again.
        for _ in range(_TRIES):
            with suppress(NotFound, Conflict):
                return self._try(found)
        return self._try(found)

    def _try(self, found: Found) -> str | None:
        path = found.key[0]
        if (copy := self._running.pop(found.key, None)) is None:
            if (run := found.open()) is None:
                self._remarks.left_out["runs that were deleted"] += 1
                self._versions[found.key] = found.version
                return None
            copy = Copy(self._connection, run, self._remarks)
        try:
            copy.run.read_facts()
            if not copy.run.facts.identity:
                self._versions[found.key] = found.version
                is_new = path.stat().st_mtime + copy.run.silence_s > time.time()
                return None if is_new else f"{path} is not sent: it has no record of a run"
            is_running = copy.run.is_running
            if not copy.trial.id:
                copy.open_trial(self._experiment or as_name(copy.run.facts.project))
                self.trials[copy.trial.id] = copy.trial
            copy.send(self._is_cut_short)
        except (InvalidInput, OSError, PermissionDenied) as error:
            if isinstance(error, PermissionDenied) and not copy.trial.id:
                raise  # Otherwise, it is only that another user has sent this run.
            self._versions[found.key] = found.version
            return f"{path} is not sent: {error}"
        if not self._is_cut_short():
            self._versions[found.key] = found.version
            if is_running:
                self._running[found.key] = copy
            elif copy.has_added:
                self._sent(copy.trial)
        return None
