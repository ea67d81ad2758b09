"""Waiting for entries to be sent, and deciding when to give up on an unreachable server."""

import logging
import time
from collections.abc import Sequence

from tensorloft._transport.outbox.entries import Entry
from tensorloft._transport.outbox.link import Link
from tensorloft._transport.outbox.saves import SaveEntry

log = logging.getLogger("tensorloft")


class Drain:
    """One caller's wait for a set of entries, as in `flush` or `close`.

    The wait has no limit while the server is reachable. Blocked entries get one more try.
    """

    def __init__(
        self,
        link: Link,
        entries: Sequence[Entry],
        wait_s: float,
        checkpoint_wait_s: float | None = None,
    ) -> None:
        """`checkpoint_wait_s` is passed at the end of a job, and applies while a save is unsent."""
        self.since = self._working_at = time.monotonic()
        self.unsettled = list(entries)
        self.has_given_up = False
        self._link = link
        self._wait_s = wait_s
        self._checkpoint_wait_s = checkpoint_wait_s
        self._has_warned = False
        link.calls.retry_at = link.saves.retry_at = 0

    @property
    def own_saves(self) -> list[SaveEntry]:
        """The unsent saves of this launch, without those left over from an earlier launch."""
        saves = (each for each in self.unsettled if isinstance(each, SaveEntry))
        return [each for each in saves if not each.journal.is_taken_over]

    def is_done(self) -> bool:
        self.unsettled = [each for each in self.unsettled if not each.is_settled(self.since)]
        for entry in self.unsettled:
            if entry.blocked_by and entry.blocked_by.tried_at < self.since:
                entry.blocked_by.retry_at = 0
        self.has_given_up = bool(self.unsettled) and (
            self._is_out_of_patience() and not any(save.can_be_spooled for save in self.own_saves)
        )
        return self.has_given_up or not self.unsettled

    def _is_out_of_patience(self) -> bool:
        link, now = self._link, time.monotonic()
        if not link.outage:
            self._working_at = now
        if link.only_spools or not link.outage or link.failed_at < self.since:
            return link.only_spools
        if self._checkpoint_wait_s is None:
            return now - self._working_at >= self._wait_s
        # A trial, its connection and the program may all close during one outage. Only the first of
        # them waits.
        wait_s = self._checkpoint_wait_s if self.own_saves else self._wait_s
        if now - self._working_at >= wait_s or link.waited_s >= wait_s:
            link.waited_s = max(link.waited_s, wait_s)
            return True
        if self.own_saves and not self._has_warned:
            self._has_warned = True
            log.warning(
                "waiting up to %g s for the server, which does not have %s yet. Ctrl-C stops "
                "waiting, and leaves the rest in the spool %s",
                wait_s,
                self.own_saves[-1].label,
                link.spool.path,
            )
        return False
