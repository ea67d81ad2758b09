"""Which checkpoints descend from which, by what attempts have declared and by nothing else.

This is all that retention may act on. What is shown also follows guesses, in `lineage`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple, Protocol, TypeVar

import sqlalchemy as sa

from tensorloft_server.runs.tables import IS_SAVER, attempts
from tensorloft_server.runs.trials.attempts import Attempt


class Checkpoint(Protocol):
    """What lineage needs to know of a version."""

    @property
    def id(self) -> int: ...
    @property
    def step(self) -> int | None: ...
    @property
    def attempt_id(self) -> int | None: ...
    @property
    def saved_at(self) -> float: ...


C = TypeVar("C", bound=Checkpoint)


class _Link(NamedTuple):
    """An attempt, and the checkpoint that it went on from."""

    id: int
    key: str
    begin_time: float
    is_fork: bool
    rolls_back: bool
    resumed_attempt_key: str
    resumed_version_id: int | None
    resumed_save_time: float | None


_SAVERS: Final = sa.select(*attempts.c[_Link._fields]).where(
    attempts.c.trial_id == sa.bindparam("trial_id"), IS_SAVER
)


class Ancestry:
    """The attempts of one trial that own checkpoints, each linked to its parent."""

    def __init__(self, connection: sa.Connection, trial_id: int) -> None:
        rows = connection.execute(_SAVERS, {"trial_id": trial_id}).all()
        self._by_id = {row[0]: _Link._make(row) for row in rows}
        self._by_key = {each.key: each for each in self._by_id.values()}

    def inherited(self, attempt: Attempt, checkpoints: Iterable[C]) -> list[C]:
        """Return the checkpoint that an attempt went on from, and all that led to that one."""
        links = [each for each in self._chain(attempt) if not each.is_fork]
        resumed = {each.resumed_version_id for each in links}
        saved_until = {
            parent.id: each.resumed_save_time or 0.0
            for each in links
            if (parent := self._by_key.get(each.resumed_attempt_key))
        }
        return [
            each
            for each in checkpoints
            if each.id in resumed or each.saved_at <= saved_until.get(each.attempt_id or 0, -1)
        ]

    def rolled_back(self, attempt: Attempt, others: Sequence[C]) -> list[C]:
        """Of checkpoints that are not its ancestors, return those that its line chose to leave.

        Such a one branches off where a launch went back to a checkpoint that it had named, and
        was there before that launch began.
        """
        child_of = {
            each.resumed_attempt_key: each for each in self._chain(attempt) if not each.is_fork
        }
        left_by: dict[int, _Link | None] = {}
        for saver_id in {each.attempt_id or 0 for each in others} & self._by_id.keys():
            theirs = self._chain(self._by_id[saver_id])
            left_by[saver_id] = next((child_of[e.key] for e in theirs if e.key in child_of), None)
        return [
            each
            for each in others
            if (child := left_by.get(each.attempt_id or 0))
            and child.rolls_back
            and each.saved_at < child.begin_time
        ]

    def first_launch_time(self, checkpoint: Checkpoint) -> float:
        """Return when the launch began that the checkpoint's whole descent goes back to."""
        if (saver := self._by_id.get(checkpoint.attempt_id or 0)) is None:
            return checkpoint.saved_at
        *_, root = self._chain(saver)
        is_from_pushed = root.resumed_save_time and not root.is_fork
        return (root.resumed_save_time or 0.0) if is_from_pushed else root.begin_time

    def _chain(self, first: Attempt | _Link) -> Iterator[_Link]:
        """Yield an attempt and its forebears. Clients choose the keys, so they may form a loop."""
        link: _Link | None = _Link._make(getattr(first, name) for name in _Link._fields)
        seen = set()
        while link and link.id not in seen:
            seen.add(link.id)
            yield link
            link = None if link.is_fork else self._by_key.get(link.resumed_attempt_key)
