"""One trial's entries: their order, and every change of their states."""

import logging
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Final

from tensorloft._core.errors import TensorloftError
from tensorloft._transport.outbox.entries import Entry, State
from tensorloft._transport.outbox.failures import Failures, Refusal
from tensorloft._transport.spool.journal import Journal
from tensorloft._transport.upload import NO_ROOM

log = logging.getLogger("tensorloft")

_FIRST_REST_S: Final = 1.0
_LONGEST_REST_S: Final = 15.0


class TrialQueue:
    """The unsent entries of one trial, from all its journals. Saves with no trial share a queue."""

    def __init__(self, failures: Failures) -> None:
        self.entries: list[Entry] = []
        self.ready: list[Entry] = []
        """The entries that had no entry ahead of them at the last `review`."""
        self._failures = failures
        self._by_journal: dict[Journal, list[Entry]] = {}
        self._has_changed = False

    def of_journal(self, journal: Journal) -> Sequence[Entry]:
        self.review()
        return self._by_journal.get(journal, ())

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.note_change()

    def note_change(self) -> None:
        self._has_changed = True

    def refuse(self, entry: Entry, cause: TensorloftError) -> Refusal:
        """Block an entry, with a longer retry delay each time. Only the first refusal is logged."""
        if not (refusal := entry.refusal):
            # Training should continue through a lack of space, and through errors in an earlier
            # launch's data.
            stops_saves = not (isinstance(cause, NO_ROOM) or entry.journal.is_taken_over)
            refusal = Refusal(entry.destination, entry.kept(cause), None, stops_saves, cause=cause)
            self._failures.add(refusal)
        refusal.error, refusal.cause, refusal.tried_at = entry.kept(cause), cause, entry.tried_at
        refusal.rest_s = min(2 * refusal.rest_s or _FIRST_REST_S, _LONGEST_REST_S)
        refusal.retry_at = time.monotonic() + refusal.rest_s
        entry.refusal, entry.due_at = refusal, None
        self.note_change()
        return refusal

    def finish(self, entry: Entry, state: State) -> None:
        """Remove an entry that has been sent or has failed."""
        if entry.refusal and not entry.refusal.is_final:
            self._failures.withdraw(entry.refusal)
            if state is State.SENT:
                log.warning("%s works again, and the spooled data is being sent", entry.action)
        entry.state, entry.refusal, entry.blocked_by = state, None, None
        self.entries.remove(entry)
        self.note_change()

    def review(self) -> None:
        """After a change, work out which entries may be sent and which are blocked."""
        if not self._has_changed:
            return
        self._has_changed, self.ready = False, []
        self._by_journal = by_journal = defaultdict[Journal, list[Entry]](list)
        first_in_line: dict[Hashable, Entry] = {}
        for entry in self.entries:
            ahead = [first_in_line[line] for line in entry.waits_for if line in first_in_line]
            if entry.comes_last:
                ahead += (e for e in by_journal[entry.journal] if not e.is_settled(entry.added_at))
            first_in_line.setdefault(entry.line, entry)
            by_journal[entry.journal].append(entry)
            entry.blocked_by = _refusal_ahead(entry, ahead) or entry.refusal
            entry.state = State.BLOCKED if entry.blocked_by else entry.unblocked_state
            entry.due_at = None if ahead else entry.due_at or time.monotonic()
            if not ahead:
                self.ready.append(entry)


def _refusal_ahead(entry: Entry, ahead: Sequence[Entry]) -> Refusal | None:
    """Return the refusal of an earlier entry that blocks `entry`, if there is one.

    Only a try made after `entry` was added counts, because there may be space again.
    """
    for refusal in filter(None, (each.blocked_by for each in ahead)):
        if refusal.tried_at >= entry.added_at:
            return refusal
        if entry.asks_for_retry:
            refusal.retry_at = 0
    return None
