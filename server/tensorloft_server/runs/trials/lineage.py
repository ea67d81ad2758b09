"""A trial's line: which of its points and checkpoints led to its newest launch.

One pass follows the declarations back from that launch, so the order of arrival changes nothing.
What said nothing is placed by its times. The line decides what is shown, and deletes nothing.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft_server.runs.tables import trial_saves, writers
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.ancestry import Ancestry, C, Checkpoint
from tensorloft_server.runs.trials.attempts import Attempt, Kind, Notice
from tensorloft_server.storage.catalog import AnySelect

LEAST_STEP: Final = -(2**63)
GREATEST_STEP: Final = 2**63 - 1
NOTHING_SHOWN: Final = LEAST_STEP - 1
FORK_WRITER: Final = ""
"""The name of the writer that holds what a fork copied from its parent. No client can take it."""


class Cut(NamedTuple):
    """The checkpoint after which the line leaves a writer's points. Times are by its own clock."""

    step: int
    save_time: float | None = None
    """None if it says nothing of the points, as when the checkpoint was pushed afterwards."""
    next_save_time: float = math.inf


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
    own_begin_time: float
    """By the clock of its points."""
    last_shown: int = GREATEST_STEP
    cut: Cut | None = None
    may_hide: bool = False
    """Whether it hides earlier writers' points in a series by repeating one of their steps."""
    continues: bool = False
    yields: bool = False
    """Whether it is shown only in the series that no earlier writer has."""
    measures: bool = False
    """Whether any other writer's point at the same step takes the place of its own."""
    outdated: tuple[tuple[int, float], ...] = ()
    """For an evaluator that ran through rollbacks, the step and the time of each. What it had
    logged by then, after that step, is of abandoned checkpoints."""

    def as_stored(self) -> "Writer":
        """Return it with all of its points shown."""
        return Writer(*self[:8])


class _Place(NamedTuple):
    """Where the line leaves an attempt."""

    is_off: bool = False
    until: Attempt | None = None
    """The later launch at whose checkpoint it is cut."""
    yields: bool = False


_WHOLE: Final = _Place()
_OFF: Final = _Place(is_off=True)

_BEGAN: Final = sa.func.coalesce(writers.c.begin_time, 0.0)
WRITERS: Final[AnySelect] = sa.select(
    _BEGAN.label("begin_time"),
    sa.func.coalesce(writers.c.attempt_id, 0),
    *writers.c["name", "generation", "id"],
    sa.func.coalesce(writers.c.last_point_time, 0.0),
    writers.c.start_step,
    _BEGAN.label("own_begin_time"),
)
"""Gives the fields of `Writer` that are stored."""
_OF_TRIAL: Final = WRITERS.where(writers.c.trial_id == sa.bindparam("trial_id"))
_SAVES: Final = (
    sa.select(trial_saves.c.save_time, trial_saves.c.step)
    .where(trial_saves.c.trial_id == sa.bindparam("trial_id"))
    .order_by(trial_saves.c.save_time)
)


class Line:
    """One trial's attempts and writers, each with its place.

    Args:
        asking_key: An attempt whose declaration counts even before it has trained.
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
        self._connection = connection
        self.attempts = {each.id: each for each in attempts.of_trial(connection, trial_id)}
        self._by_key = {each.key: each for each in self.attempts.values()}
        self._places: dict[int, _Place] = {}
        self.launches: list[Attempt] = []
        """One attempt of each declared launch on the line, oldest first."""
        linked = [
            each
            for each in self.attempts.values()
            if (each.trains or each.key == asking_key)
            and (each.is_declared or (each.has_saved and each.trains))
        ]
        if as_resumed_by:
            unrelated = {"id": 0, "is_fork": False, "saver_id": None, "begin_time": math.inf}
            linked.append(replace(as_resumed_by, **unrelated))  # type: ignore[arg-type]
        self._follow(linked)

    @cached_property
    def writers(self) -> list[Writer]:
        rows = [
            Writer(*row) for row in self._connection.execute(_OF_TRIAL, {"trial_id": self.trial_id})
        ]
        return sorted(self._as_shown(row, rows) for row in rows)

    @property
    def begins_anew(self) -> bool:
        """Whether the newest launch has declared that it starts."""
        return bool(self.launches) and self.launches[-1].kind == Kind.STARTS

    @property
    def has_earlier_run(self) -> bool:
        """Whether something had trained before the start that the line goes back to."""
        return bool(self.launches) and any(
            e.trains and self._place(e).is_off for e in self.attempts.values()
        )

    def is_abandoned(self, attempt: Attempt) -> bool:
        place = self._place(attempt)
        if attempt.trains and attempt.resumed_step is not None and not attempt.is_fork:
            return _last_step(place) <= attempt.resumed_step
        return place.is_off or (place.yields and bool(attempt.notices & Notice.HIDES_POINTS))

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
        restart_time = max((e.begin_time for e in self._shown() if e.restarted), default=0.0)
        line = self.to_resume(checkpoints, as_drawn)
        line += [each for each in checkpoints if self._is_aside(each) and self._is_kept(each)]
        return self.in_order([each for each in line if self.made_at(each) >= restart_time])

    def to_resume(self, checkpoints: Sequence[C], as_drawn: bool = False) -> list[C]:
        """Return the checkpoints that training led through, oldest first.

        A launch that only seems to have restarted takes none of them away until it saves.
        """
        line: list[C] = []
        for each in self.in_order(checkpoints):
            if self._is_aside(each) or not self._is_kept(each):
                continue
            # Whoever saves at an earlier step has gone back, with or without saying so.
            while line and _goes_back(line[-1], each):
                if as_drawn and line[-1].attempt_id == each.attempt_id:
                    break
                line.pop()
            line.append(each)
        return line

    def of_run(self, checkpoints: Sequence[C]) -> list[C]:
        """Return the checkpoints, abandoned or not, that do not belong to another start."""
        starts = [
            each.begin_time
            for each in self.attempts.values()
            if each.trains and (_has_no_parent(each) or each.restarted)
        ]
        if not starts:
            return list(checkpoints)
        ancestry = Ancestry(self._connection, self.trial_id)
        by_saver = {each.attempt_id or -each.id: each for each in checkpoints}
        runs = {
            saver: bisect_right(starts, ancestry.first_launch_time(each))
            for saver, each in by_saver.items()
        }
        shown = self.on_line(checkpoints) or self.to_resume(checkpoints)
        ours = {runs[each.attempt_id or -each.id] for each in shown}
        return [each for each in checkpoints if runs[each.attempt_id or -each.id] in ours]

    def _follow(self, linked: Sequence[Attempt]) -> None:
        later: Attempt | None = None
        for each in reversed(linked):
            is_rank = later is not None and each.is_beside(later)
            if later is None or is_rank:
                place = self._places[later.id] if later else _WHOLE
            else:
                place = self._before(later, each.begin_time, each)
            self._places[each.id] = place
            if each.is_declared and not place.is_off and (each.has_saved or not is_rank):
                if is_rank:  # A rank that saves tells its launch from another one best.
                    self.launches.pop()
                self.launches.append(later := each)
        self.launches.reverse()

    def _before(self, later: Attempt, begin_time: float, attempt: Attempt | None) -> _Place:
        """Return the place of a writer that came before a launch of the line."""
        if _has_no_parent(later):
            return _OFF
        inherited = self._places[later.id].until
        until = min(later, inherited or later, key=lambda each: each.resumed_step or 0)
        parent = self._by_key.get(later.resumed_attempt_key)
        if parent and attempt and (attempt is parent or attempt.is_beside(parent)):
            return _Place(until=until)
        parent_end = parent.last_write_time if parent else later.resumed_save_time or math.inf
        if attempt and (attempt.is_declared or attempt.has_saved):  # It had weights of its own.
            is_between = begin_time > (parent.begin_time if parent else parent_end)
            return _OFF if is_between else _Place(until=until)
        return _Place(until=until, yields=begin_time >= parent_end)

    def _place(self, attempt: Attempt) -> _Place:
        if attempt.id not in self._places:
            place = self._by_time(attempt.begin_time, attempt.last_write_time, attempt)
            if not attempt.trains:
                is_off = self._is_of_abandoned_weights(attempt) or (
                    place.is_off and not self._is_preface(attempt)
                )
                place = _OFF if is_off else _Place(until=place.until)
            self._places[attempt.id] = place
        return self._places[attempt.id]

    def _by_time(self, begin_time: float, last_time: float, attempt: Attempt | None) -> _Place:
        """Place a writer before the first launch that began once it had stopped writing."""
        at = bisect_right(self.launches, last_time, key=lambda each: each.begin_time)
        if at and begin_time < last_time == self.launches[at - 1].begin_time:
            at -= 1
        if at == len(self.launches):
            return _WHOLE
        return self._before(self.launches[at], begin_time, attempt if _trains(attempt) else None)

    def _is_of_abandoned_weights(self, attempt: Attempt) -> bool:
        parent = None if attempt.is_fork else self._by_key.get(attempt.resumed_attempt_key)
        if parent is None or not parent.trains or attempt.resumed_step is None:
            return False
        place = self._place(parent)
        return place.is_off or attempt.resumed_step > _last_step(place)

    def _is_preface(self, attempt: Attempt) -> bool:
        """What was noted before anything trained belongs to no earlier run."""
        return not any(e.trains and e.place < attempt.place for e in self.attempts.values())

    def _shown(self) -> list[Attempt]:
        trainers = (each for each in self.attempts.values() if each.trains)
        return [e for e in trainers if not (self._place(e).is_off or self._place(e).yields)]

    def _is_aside(self, checkpoint: Checkpoint) -> bool:
        saver = self.attempts.get(checkpoint.attempt_id or 0)
        return saver is not None and saver.kind == Kind.MEASURES

    def _is_kept(self, checkpoint: Checkpoint) -> bool:
        saver, saved_at = self.attempts.get(checkpoint.attempt_id or 0), checkpoint.saved_at
        place = self._place(saver) if saver else self._by_time(saved_at, saved_at, None)
        if place.is_off or (until := place.until) is None:
            return not place.is_off
        if checkpoint.id == until.resumed_version_id:
            return True
        is_later = saved_at > (until.resumed_save_time or math.inf)
        if saver and saver.key == until.resumed_attempt_key and until.resumed_save_time:
            return not is_later
        is_in_range = (checkpoint.step or 0) <= _last_step(place)
        return is_in_range and (not is_later or self._is_aside(checkpoint))

    def _as_shown(self, row: Writer, every: Sequence[Writer]) -> Writer:
        if (attempt := self.attempts.get(row.attempt_id)) is None:
            place = self._by_time(row.begin_time, row.last_write_time, None)
            return self._cut(row._replace(may_hide=True), place, None)
        row = row._replace(begin_time=attempt.begin_time, last_write_time=attempt.last_write_time)
        if row.name == FORK_WRITER:
            is_shown = self._shows_copy(attempt, any(not each.attempt_id for each in every))
            return row if is_shown else row._replace(last_shown=NOTHING_SHOWN)
        place = self._place(attempt)
        if attempt.trains:
            how = {"may_hide": not attempt.is_declared, "continues": attempt.kind == Kind.CONTINUES}
            return self._cut(row._replace(**how), place, attempt)  # type: ignore[arg-type]
        outdated = tuple(
            (_step_kept_by(each), each.begin_time - attempt.clock_offset_s)
            for each in self.launches
            if attempt.begin_time < each.begin_time < attempt.last_write_time
        )
        return row._replace(
            last_shown=_last_step(place), measures=attempt.kind == Kind.MEASURES, outdated=outdated
        )

    def _cut(self, row: Writer, place: _Place, attempt: Attempt | None) -> Writer:
        if place.is_off or (until := place.until) is None:
            return row._replace(last_shown=_last_step(place))
        row, step = row._replace(yields=place.yields), _last_step(place)
        if attempt and attempt.last_step is not None and attempt.last_step <= step:
            return row  # It never got past the checkpoint.
        if (save_time := until.resumed_save_time) is None:
            return row._replace(cut=Cut(step))
        saver = self._by_key.get(until.resumed_attempt_key)
        shift_s = saver.clock_offset_s if saver else 0.0
        last_point_time = (attempt.last_point_time if attempt else row.last_write_time) or 0.0
        was_last_act = saver and (saver.last_save_time or 0.0) <= save_time
        if last_point_time < (saver.begin_time if saver and was_last_act else save_time + shift_s):
            return row._replace(cut=Cut(step))
        shift_s -= attempt.clock_offset_s if attempt else 0.0
        later = self._saves[bisect_right(self._saves, (save_time, GREATEST_STEP)) :]
        next_time = next((at for at, other in later if other != step), math.inf)
        return row._replace(cut=Cut(step, save_time + shift_s, next_time + shift_s))

    def _shows_copy(self, fork: Attempt, has_other_writers: bool) -> bool:
        """A fork's copy of its parent's points serves every launch that began from there."""
        if not (has_other_writers or any(each.trains for each in self.attempts.values())):
            return True
        return any(e.is_fork and e.declaration == fork.declaration for e in self.launches)

    @cached_property
    def _saves(self) -> list[tuple[float, int]]:
        return [
            (at, step) for at, step in self._connection.execute(_SAVES, {"trial_id": self.trial_id})
        ]


def _trains(attempt: Attempt | None) -> bool:
    return attempt is not None and attempt.trains


def _has_no_parent(launch: Attempt) -> bool:
    return launch.kind == Kind.STARTS or launch.is_fork


def _step_kept_by(launch: Attempt) -> int:
    """Return the last step that a launch keeps of what came before it."""
    if _has_no_parent(launch) or launch.resumed_step is None:
        return LEAST_STEP
    return launch.resumed_step


def _last_step(place: _Place) -> int:
    if place.is_off:
        return NOTHING_SHOWN
    return _step_kept_by(place.until) if place.until else GREATEST_STEP


def _goes_back(earlier: Checkpoint, later: Checkpoint) -> bool:
    if earlier.step is None or later.step is None:
        return False
    repeats = later.step == earlier.step and later.attempt_id != earlier.attempt_id
    return repeats or later.step < earlier.step
