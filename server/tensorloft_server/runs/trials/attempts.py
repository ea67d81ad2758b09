"""Attempts: one for each process that writes to a trial, with its heartbeat and resume point."""

import enum
import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound, PermissionDenied
from tensorloft._core.names import check_name
from tensorloft_server.access.caller import Caller
from tensorloft_server.runs.tables import attempts, experiments, trials
from tensorloft_server.storage.schema import now_us

_DEFAULT_TIMEOUT_S: Final = 90
_LONGEST_TIMEOUT_S: Final = 30 * 86_400
_LATEST_TIME: Final = 253_402_300_799  # The last second that a protobuf Timestamp can hold.
_ORIGIN_CHARACTERS: Final = 4096
_TRUSTED_SKEW_S: Final = 5
_MOMENT_S: Final = 1e-4


class State(enum.IntEnum):
    """How an attempt or a trial stands. Numbered as `AttemptState`, and stored so."""

    UNKNOWN = 0
    RUNNING = 1
    FINISHED = 2
    FAILED = 3
    CRASHED = 4


@dataclass(frozen=True)
class Origin:
    """Where an attempt ran."""

    host: str = ""
    command: str = ""
    git_commit: str = ""
    git_dirty: bool | None = None


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that an attempt begins from, as far as it is known."""

    ref: str = ""
    step: int | None = None
    attempt_key: str = ""
    version_id: int | None = None
    trial_id: int | None = None
    save_time: float | None = None


@dataclass(frozen=True)
class Report:
    """What a process says of its attempt. A time of 0 means now."""

    trial_id: int
    key: str
    state: State
    timeout_s: float = 0
    begin_time: float = 0
    end_time: float = 0
    origin: Origin = field(default_factory=Origin)
    resumed: ResumePoint = field(default_factory=ResumePoint)
    send_time: float = 0
    """0 if it is not known."""

    def __post_init__(self) -> None:
        check_name(self.key, "attempt")
        if self.resumed.attempt_key:
            check_name(self.resumed.attempt_key, "attempt")
        if not 0 <= self.timeout_s <= _LONGEST_TIMEOUT_S:
            raise InvalidInput(f"timeout_s is {self.timeout_s}; give 0 to {_LONGEST_TIMEOUT_S:,}")
        check_time(self.begin_time, "begin_time")
        check_time(self.end_time, "end_time")
        check_time(self.send_time, "send_time")


@dataclass(frozen=True)
class Attempt:
    """A row of `attempts`, whose columns say what the fields mean."""

    id: int
    trial_id: int
    key: str
    user_id: int
    username: str
    state: int
    begin_time: float
    end_time: float | None
    clock_offset_s: float
    heard_us: int
    alive_until_us: int
    last_point_time: float | None
    last_save_time: float | None
    trains: bool
    warned: bool
    is_fork: bool
    resumed_ref: str
    resumed_version_id: int | None
    resumed_step: int | None
    resumed_attempt_key: str
    resumed_save_time: float | None
    origin_json: str

    @property
    def origin(self) -> Origin:
        return Origin(**json.loads(self.origin_json))

    @property
    def current_state(self) -> State:
        return state_now(self.state, self.alive_until_us)

    @property
    def has_saved(self) -> bool:
        return self.last_save_time is not None

    @property
    def last_write_time(self) -> float:
        saved = self.made_at(self.last_save_time or 0.0)
        logged = min(self.last_point_time or 0.0, self.end_time or math.inf)
        return max(self.begin_time, logged, saved)

    @property
    def is_idle(self) -> bool:
        """Whether it finished without having resumed, logged a point or saved."""
        wrote = self.has_saved or self.last_point_time is not None
        resumed = self.resumed_ref or self.resumed_step is not None
        return self.state == State.FINISHED and not (wrote or resumed)

    def made_at(self, save_time: float) -> float:
        """Return when a checkpoint of this attempt was made, though it may have arrived later."""
        return min(max(save_time + self.clock_offset_s, self.begin_time), self.end_time or math.inf)


_OF_TRIAL: Final = sa.select(attempts).where(attempts.c.trial_id == sa.bindparam("trial_id"))
_IN_ORDER: Final = _OF_TRIAL.order_by(attempts.c.begin_time, attempts.c.id)
_BY_KEY: Final = _OF_TRIAL.where(attempts.c.key == sa.bindparam("key"))
_UPDATE: Final = attempts.update().where(attempts.c.id == sa.bindparam("row"))


def check_time(seconds: float, name: str) -> None:
    if not 0 <= seconds <= _LATEST_TIME:
        raise InvalidInput(f"{name} is {seconds}; give seconds since the epoch, or 0 for now")


def state_now(stored: int, alive_until_us: int) -> State:
    if alive_until_us > now_us():
        return State.RUNNING
    return State.CRASHED if stored == State.RUNNING else State(stored)


def of_trial(connection: sa.Connection, trial_id: int) -> list[Attempt]:
    """Return a trial's attempts in the order that they began, whenever they were reported."""
    return [Attempt(*row) for row in connection.execute(_IN_ORDER, {"trial_id": trial_id})]


def listed(every: Sequence[Attempt]) -> list[Attempt]:
    """Leave out those that finished without writing, unless there are no others."""
    return [each for each in every if not each.is_idle] or list(every[:1])


def find(connection: sa.Connection, caller: Caller, trial_id: int, key: str) -> Attempt | None:
    """Return the caller's attempt if it has been reported, or raise `PermissionDenied`."""
    values = {"trial_id": trial_id, "key": check_name(key, "attempt")}
    if (row := connection.execute(_BY_KEY, values).first()) is None:
        return None
    if row.user_id != caller.user_id:
        raise PermissionDenied(f"the attempt {key!r} is {row.username}'s; begin one of your own")
    return Attempt(*row)


def require(connection: sa.Connection, caller: Caller, trial_id: int, key: str) -> Attempt:
    if attempt := find(connection, caller, trial_id, key):
        return attempt
    raise NotFound(f"trial {trial_id} has no attempt {key!r}; call ReportAttempt first")


def begin(
    connection: sa.Connection, caller: Caller, report: Report, resumed: ResumePoint
) -> Attempt:
    origin = {
        name: value[:_ORIGIN_CHARACTERS] if isinstance(value, str) else value
        for name, value in asdict(report.origin).items()
    }
    offset_s = _clock_offset_s(of_trial(connection, report.trial_id), report, resumed)
    row = {
        "trial_id": report.trial_id,
        "key": report.key,
        "user_id": caller.user_id,
        "username": caller.username,
        "state": State.RUNNING,
        "begin_time": (report.begin_time or time.time()) + offset_s,
        "clock_offset_s": offset_s,
        "heard_us": 0,
        "alive_until_us": 0,
        "trains": False,
        "warned": False,
        "is_fork": resumed.trial_id not in (None, report.trial_id),
        "resumed_ref": resumed.ref,
        "resumed_version_id": resumed.version_id,
        "resumed_step": resumed.step,
        "resumed_attempt_key": resumed.attempt_key,
        "resumed_save_time": resumed.save_time,
        "origin_json": json.dumps(origin),
    }
    return Attempt(**connection.execute(attempts.insert().returning(attempts), row).one()._asdict())


def _clock_offset_s(others: Sequence[Attempt], report: Report, resumed: ResumePoint) -> float:
    """Return what moves a new attempt's clock past all that is known to have come before it."""
    now, offset_s = time.time(), 0.0
    begin_time = report.begin_time or now
    parents = [each for each in others if each.key == resumed.attempt_key]
    before = [each.made_at(resumed.save_time or 0.0) for each in parents]
    if report.send_time and report.begin_time:
        if abs(now - report.send_time) > _TRUSTED_SKEW_S:
            offset_s = now - report.send_time
        began_here = now - (report.send_time - begin_time)
        before += [each.last_write_time for each in others if each.heard_us / 1e6 < began_here]
    return max([offset_s, *(each + _MOMENT_S - begin_time for each in before)])


def with_parent_trial(
    connection: sa.Connection, workspace_id: int, resumed: ResumePoint
) -> ResumePoint:
    """Find the trial of a checkpoint that has been deleted, by the attempt that saved it."""
    if resumed.trial_id is not None or not (resumed.ref and resumed.attempt_key):
        return resumed
    query = sa.select(trials.c.id).join(experiments).join(attempts)
    query = query.where(experiments.c.workspace_id == workspace_id)
    found = connection.scalar(query.where(attempts.c.key == resumed.attempt_key).limit(1))
    return replace(resumed, trial_id=found)


def record_points(connection: sa.Connection, attempt: Attempt, wall_time: float) -> None:
    """Note when the attempt last logged. A caller may give any wall time, but none is later."""
    now = now_us()
    logged = min(wall_time + attempt.clock_offset_s, max(now / 1e6, attempt.begin_time))
    last_point_time = max(attempt.last_point_time or 0.0, logged)
    heard = {"heard_us": now} if attempt.current_state == State.RUNNING else {}
    update(connection, attempt, last_point_time=last_point_time, **heard)


def record_report(connection: sa.Connection, attempt: Attempt, report: Report) -> None:
    """Move the attempt to the reported state. A late report does not undo its end."""
    fails_late = (attempt.state, report.state) == (State.FINISHED, State.FAILED)
    if attempt.state in (State.FINISHED, State.FAILED) and not fails_late:
        return
    now, alive_until_us, end_time = now_us(), 0, None
    reported_end = report.end_time and report.end_time + attempt.clock_offset_s
    if report.state == State.RUNNING:
        alive_until_us = now + int((report.timeout_s or _DEFAULT_TIMEOUT_S) * 1e6)
    elif report.state == State.CRASHED:  # Whoever says so may come long after.
        last_point_time = min(attempt.last_point_time or 0.0, now / 1e6)
        end_time = max(attempt.begin_time, reported_end or last_point_time)
    else:
        end_time = max(attempt.begin_time, reported_end or now / 1e6)
    change = {"state": report.state, "heard_us": now, "alive_until_us": alive_until_us}
    update(connection, attempt, end_time=end_time, **change)
    if attempt.trains and attempt.resumed_save_time and not attempt.is_fork:
        # The launch that it took over from has crashed if it is silent. A heartbeat undoes this.
        silent = attempts.update().where(
            attempts.c.trial_id == attempt.trial_id,
            attempts.c.state == State.RUNNING,
            attempts.c.begin_time < attempt.resumed_save_time,
            attempts.c.heard_us < int(attempt.begin_time * 1e6),
            attempts.c.id != attempt.id,
        )
        connection.execute(silent.values(alive_until_us=0))


def update(connection: sa.Connection, attempt: Attempt, **values: Any) -> None:
    connection.execute(_UPDATE, {"row": attempt.id, **values})


def refresh_trial_state(connection: sa.Connection, trial_id: int) -> None:
    """Give the trial the user of its newest launch, and the worst state among that one's ranks."""
    every = of_trial(connection, trial_id)
    launches = [
        each
        for each in every
        if each.trains or (each.last_point_time is None and each.state != State.FINISHED)
    ]
    newest = (launches or listed(every))[-1]
    beside = [each for each in launches if each.trains and each.last_write_time > newest.begin_time]
    if beside and not newest.trains:  # It has written nothing beside a trainer that went on.
        newest = beside[-1]
    worst_first = State.FAILED, State.CRASHED, State.RUNNING, State.FINISHED
    connection.execute(
        trials.update()
        .where(trials.c.id == trial_id)
        .values(
            state=min((State(each.state) for each in (newest, *beside)), key=worst_first.index),
            username=newest.username,
            alive_until_us=max(each.alive_until_us for each in every),
        )
    )
