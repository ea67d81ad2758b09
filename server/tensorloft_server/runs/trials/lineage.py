"""A trial's line: which of its points and checkpoints led to the newest attempt.

Everything follows from the attempts' own times, so the order of arrival changes nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple, Protocol, TypeVar

import sqlalchemy as sa

from tensorloft_server.runs.tables import writers
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.attempts import Attempt
from tensorloft_server.storage.catalog import AnySelect

LEAST_STEP: Final = -(2**63)
GREATEST_STEP: Final = 2**63 - 1
NOTHING_SHOWN: Final = LEAST_STEP - 1
FORK_WRITER: Final = ""
"""The name of the writer that holds what a fork copied from its parent. No client can take it."""


class Checkpoint(Protocol):
    """What the line needs to know of a version."""

    @property
    def id(self) -> int: ...
    @property
    def step(self) -> int | None: ...
    @property
    def attempt_id(self) -> int | None: ...
    @property
    def saved_at(self) -> float: ...


C = TypeVar("C", bound=Checkpoint)


class Writer(NamedTuple):
    """An event file or a logging client, and how its points are shown. Sorts in writers' order."""

    begin_time: float
    attempt_id: int
    """0 if it has no attempt."""
    name: str
    generation: int
    id: int
    last_write_time: float
    start_step: int | None
    last_shown: int = GREATEST_STEP
    may_hide: bool = True
    """Whether it hides earlier writers' points in a series by repeating one of their steps."""
    yields: bool = False
    """Whether it is shown only in the series that no earlier writer has."""
    saved_at: float = 0.0
    """When the checkpoint at `last_shown` was saved, if that is known."""
    outdated: tuple[tuple[int, float], ...] = ()
    """For an evaluator that ran through rollbacks, the step and the time of each. What it had
    logged by then, after that step, is of abandoned checkpoints."""


@dataclass
class _Cut:
    """What later resumes leave of an attempt, or of a writer that has none."""

    begin_time: float
    last_write_time: float
    attempt: Attempt | None = None
    last_shown: int = GREATEST_STEP
    yields: bool = False
    saved_at: float = 0.0
    outdated: tuple[tuple[int, float], ...] = ()


_WRITERS: Final[AnySelect] = sa.select(
    sa.func.coalesce(writers.c.begin_time, 0.0),
    sa.func.coalesce(writers.c.attempt_id, 0),
    *writers.c["name", "generation", "id"],
    sa.func.coalesce(writers.c.last_point_time, 0.0),
    writers.c.start_step,
).where(writers.c.trial_id == sa.bindparam("trial_id"))


class Line:
    """One trial's attempts and writers, with the resumes among them applied.

    Args:
        asking_key: An attempt whose resume counts even before it has trained.
        as_resumed_by: A fork of this trial. The line is then the one that led to its checkpoint.
    """

    def __init__(
        self,
        connection: sa.Connection,
        trial_id: int,
        asking_key: str = "",
        as_resumed_by: Attempt | None = None,
    ) -> None:
        self.trial_id = trial_id
        self.attempts = {each.id: each for each in attempts.of_trial(connection, trial_id)}
        self._by_key = {each.key: each for each in self.attempts.values()}
        rows = [Writer(*row) for row in connection.execute(_WRITERS, {"trial_id": trial_id})]
        self._cuts = {
            each.id: _Cut(each.begin_time, each.last_write_time, each)
            for each in self.attempts.values()
        }
        self._loose = {
            row.id: _Cut(row.begin_time, row.last_write_time) for row in rows if not row.attempt_id
        }
        self.resumes: list[Attempt] = []
        """The attempts whose resumes shape the line, newest first."""
        if as_resumed_by:
            self._apply(replace(as_resumed_by, is_fork=False, begin_time=math.inf))
        applied = set()
        for each in reversed(self.attempts.values()):
            point = each.resumed_version_id, each.resumed_attempt_key, each.resumed_step
            if point in applied:  # It can cut nothing that the later rank or launch has not.
                continue
            in_effect = each.resumed_step is not None and (each.trains or each.key == asking_key)
            if in_effect and self._cuts[each.id].last_shown != NOTHING_SHOWN:
                applied.add(point)
                self.resumes.append(each)
                self._apply(each)
        for each in self.attempts.values():
            if not each.trains and self._resumed_off_the_line(each):
                self._cuts[each.id].last_shown = NOTHING_SHOWN
        self.writers = sorted(map(self._as_shown, rows))

    def is_abandoned(self, attempt: Attempt) -> bool:
        cut = self._cuts[attempt.id]
        began_after = NOTHING_SHOWN if attempt.resumed_step is None else attempt.resumed_step
        went_back = cut.last_shown < began_after + attempt.trains
        return went_back or cut.last_shown == NOTHING_SHOWN or (cut.yields and attempt.warned)

    def made_at(self, checkpoint: Checkpoint) -> float:
        attempt = self.attempts.get(checkpoint.attempt_id or 0)
        return attempt.made_at(checkpoint.saved_at) if attempt else checkpoint.saved_at

    def in_order(self, checkpoints: Sequence[C]) -> list[C]:
        """Sort checkpoints by when they were made."""
        return sorted(checkpoints, key=lambda each: (self.made_at(each), each.id))

    def on_line(self, checkpoints: Sequence[C], as_drawn: bool = False) -> list[C]:
        """Return those of the trial's checkpoints that are not abandoned, oldest first.

        With `as_drawn`, an attempt hides none of its own, as it hides none of its own points.
        """
        ordered = kept = self.in_order(checkpoints)
        for resume in self.resumes:
            places = [n for n, each in enumerate(ordered) if self.resumed_from(resume, each)]
            later = {each.id for each in ordered[places[-1] + 1 :]} if places else set()
            kept = [each for each in kept if not self._replaces(resume, each, each.id in later)]
        # Whoever saves at an earlier step has gone back, with or without a resume.
        line: list[C] = []
        for each in kept:
            while line and _goes_back(line[-1], each):
                if as_drawn and line[-1].attempt_id == each.attempt_id:
                    break
                line.pop()
            line.append(each)
        return line

    def resumed_from(self, attempt: Attempt, checkpoint: Checkpoint) -> bool:
        if attempt.resumed_version_id is not None:
            return attempt.resumed_version_id == checkpoint.id
        parent = self._parent(attempt)
        saved_by_parent = parent is not None and parent.id == checkpoint.attempt_id
        return saved_by_parent and attempt.resumed_step == checkpoint.step

    def _parent(self, attempt: Attempt) -> Attempt | None:
        return None if attempt.is_fork else self._by_key.get(attempt.resumed_attempt_key)

    def _apply(self, resume: Attempt) -> None:
        """Cut all that had stopped writing when `resume` began."""
        assert resume.resumed_step is not None
        parent = self._parent(resume)
        parent_end = parent.last_write_time if parent else resume.resumed_save_time or math.inf
        for cut in *self._cuts.values(), *self._loose.values():
            if not _stopped_before(cut, resume):
                if cut.attempt and not cut.attempt.trains and cut.begin_time < resume.begin_time:
                    own_time = resume.begin_time - cut.attempt.clock_offset_s
                    cut.outdated += ((resume.resumed_step, own_time),)
                continue
            if resume.resumed_step <= cut.last_shown:
                cut.last_shown, cut.saved_at = resume.resumed_step, resume.resumed_save_time or 0.0
            other = cut.attempt
            is_between = cut.begin_time >= parent_end and (other is None or other is not parent)
            if resume.is_fork or (
                is_between and other and other.trains and _has_own_weights(other)
            ):
                cut.last_shown = NOTHING_SHOWN
            elif is_between and (other is None or other.trains):
                cut.yields = True

    def _replaces(self, resume: Attempt, checkpoint: Checkpoint, is_later: bool) -> bool:
        cut = self._cuts.get(checkpoint.attempt_id or 0)
        if not _stopped_before(cut or _Cut(checkpoint.saved_at, checkpoint.saved_at), resume):
            return False
        assert resume.resumed_step is not None
        last_shown = min(resume.resumed_step, cut.last_shown if cut else GREATEST_STEP)
        return is_later or resume.is_fork or (checkpoint.step or 0) > last_shown

    def _resumed_off_the_line(self, attempt: Attempt) -> bool:
        parent = self._parent(attempt)
        if parent is None or attempt.resumed_step is None:
            return False
        return self._cuts[parent.id].last_shown < attempt.resumed_step

    def _shown_of_copy(self, fork: Attempt) -> int:
        """Return the last step shown of a fork's copy, which serves all who began from there."""
        trainers = [each for each in self.attempts.values() if each.trains]
        if not (trainers or self._loose):
            return GREATEST_STEP
        forks = [each for each in trainers if each.resumed_version_id == fork.resumed_version_id]
        return max((self._cuts[each.id].last_shown for each in forks), default=NOTHING_SHOWN)

    def _as_shown(self, row: Writer) -> Writer:
        cut = self._cuts[row.attempt_id] if row.attempt_id else self._loose[row.id]
        attempt, last_shown = cut.attempt, cut.last_shown
        if attempt and row.name == FORK_WRITER:
            last_shown = self._shown_of_copy(attempt)
        return row._replace(
            begin_time=cut.begin_time,
            last_write_time=cut.last_write_time,
            last_shown=last_shown,
            may_hide=attempt is None or (attempt.trains and attempt.resumed_step is None),
            yields=cut.yields,
            saved_at=cut.saved_at,
            outdated=cut.outdated,
        )


def _stopped_before(cut: _Cut, later: Attempt) -> bool:
    is_earlier = (cut.begin_time, cut.attempt.id if cut.attempt else 0) < (
        later.begin_time,
        later.id,
    )
    return is_earlier and cut.last_write_time <= later.begin_time


def _has_own_weights(attempt: Attempt) -> bool:
    return attempt.has_saved or attempt.resumed_step is not None


def _goes_back(earlier: Checkpoint, later: Checkpoint) -> bool:
    if earlier.step is None or later.step is None:
        return False
    repeats = later.step == earlier.step and later.attempt_id != earlier.attempt_id
    return repeats or later.step < earlier.step
