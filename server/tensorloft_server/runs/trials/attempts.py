"""Attempts: one for each process that writes to a trial, with what it has declared and done."""

import enum
import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound, PermissionDenied
from tensorloft._core.kept_output import SUMMARY_CHARACTERS, TRACEBACK_CHARACTERS, shortened
from tensorloft._core.names import check_name
from tensorloft_server.access.caller import Caller
from tensorloft_server.runs.record_tables import attempt_causes
from tensorloft_server.runs.tables import attempts, experiments, trials
from tensorloft_server.storage.catalog import AnySelect
from tensorloft_server.storage.schema import now_us
from tensorloft_server.webhooks.tables import watches

SCORING_KEY: Final = "score/"
"""How the keys begin of the attempts that the server makes to put scores on curves."""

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


class Kind(enum.IntEnum):
    """What an attempt has declared itself to be. Numbered as `AttemptKind`, and stored so."""

    SILENT = 0
    STARTS = 1
    CONTINUES = 2
    MEASURES = 3


class Notice(enum.IntFlag):
    """The warnings that an attempt gets once."""

    HIDES_POINTS = 1
    TAKEN_OVER = 2
    CHECKPOINTS_LEFT = 4
    OTHER_HPARAMS = 8
    NO_DIRECTION = 16


@dataclass(frozen=True)
class Origin:
    """Where an attempt ran."""

    host: str = ""
    command: str = ""
    git_commit: str = ""
    git_dirty: bool | None = None


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that an attempt goes on from or measures, as far as it is known."""

    ref: str = ""
    step: int | None = None
    attempt_key: str = ""
    version_id: int | None = None
    trial_id: int | None = None
    save_time: float | None = None
    is_chosen: bool = False


@dataclass(frozen=True)
class Cause:
    """Why an attempt failed or crashed."""

    summary: str
    traceback: str = ""
    exit_code: int | None = None

    @property
    def text(self) -> str:
        return f"{self.summary}\n\n{self.traceback}".strip()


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
    kind: Kind = Kind.SILENT
    cause: Cause | None = None

    def __post_init__(self) -> None:
        check_name(self.key, "attempt")
        if self.resumed.attempt_key:
            check_name(self.resumed.attempt_key, "attempt")
        if not 0 <= self.timeout_s <= _LONGEST_TIMEOUT_S:
            raise InvalidInput(
                f"timeout_s is {self.timeout_s}; pass a value from 0 to {_LONGEST_TIMEOUT_S:,}"
            )
        check_time(self.begin_time, "begin_time")
        check_time(self.end_time, "end_time")
        check_time(self.send_time, "send_time")
        check_time(self.resumed.save_time or 0, "the checkpoint's save_time")


@dataclass(slots=True)
class Attempt:
    """A row of `attempts`, whose columns say what the fields mean. Only `update` changes one."""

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
    kind: int
    is_fork: bool
    rolls_back: bool
    resumed_ref: str
    resumed_version_id: int | None
    resumed_step: int | None
    resumed_attempt_key: str
    resumed_save_time: float | None
    last_point_time: float | None
    last_save_time: float | None
    last_write_time: float
    last_step: int | None
    saver_id: int | None
    trains: bool
    restarted: bool
    notices: int
    origin_json: str

    @property
    def origin(self) -> Origin:
        return Origin(**json.loads(self.origin_json))

    @property
    def current_state(self) -> State:
        return state_now(self.state, self.alive_until_us)

    @property
    def has_saved(self) -> bool:
        return self.saver_id is not None

    @property
    def has_written(self) -> bool:
        return self.has_saved or self.last_point_time is not None

    @property
    def is_declared(self) -> bool:
        """Whether it has said that it starts or that it continues."""
        return self.kind in (Kind.STARTS, Kind.CONTINUES)

    @property
    def is_where_it_resumed(self) -> bool:
        """Whether it has got no further than its checkpoint, though it may have saved it again."""
        is_own = self.kind == Kind.CONTINUES and not self.is_fork
        return is_own and self.last_step == self.resumed_step

    @property
    def is_listed(self) -> bool:
        """False if it finished without having resumed, logged a point or saved."""
        is_idle = self.state == State.FINISHED and not (self.has_written or self.resumed_ref)
        return not (is_idle and self.resumed_step is None) and not self.key.startswith(SCORING_KEY)

    def made_at(self, save_time: float) -> float:
        """Return when a checkpoint of this attempt was made, though it may have arrived later."""
        return min(max(save_time + self.clock_offset_s, self.begin_time), self.end_time or math.inf)

    def is_beside(self, other: "Attempt") -> bool:
        """Say whether the two are ranks of one launch.

        They are if they save together. Otherwise they must have been writing at the same time,
        and neither may have declared anything that sets it apart from the other.
        """
        if self.has_saved and other.has_saved:
            return self.saver_id == other.saver_id
        if self.key == other.resumed_attempt_key or other.key == self.resumed_attempt_key:
            return False
        agree = Kind.SILENT in (self.kind, other.kind) or self.declaration == other.declaration
        earlier, later = (self, other) if self.place < other.place else (other, self)
        return agree and earlier.last_write_time > later.begin_time

    @property
    def declaration(self) -> tuple[int, str, int | None]:
        return self.kind, self.resumed_attempt_key, self.resumed_step

    @property
    def place(self) -> tuple[float, int]:
        """What attempts are ordered by."""
        return self.begin_time, self.id


ALL_ATTEMPTS: Final[AnySelect] = sa.select(*(attempts.c[each.name] for each in fields(Attempt)))
OF_TRIAL: Final = ALL_ATTEMPTS.where(attempts.c.trial_id == sa.bindparam("trial_id"))
_IN_ORDER: Final = OF_TRIAL.order_by(attempts.c.begin_time, attempts.c.id)
_BY_KEY: Final = OF_TRIAL.where(attempts.c.key == sa.bindparam("key"))
_BY_IDS: Final = ALL_ATTEMPTS.where(attempts.c.id.in_(sa.bindparam("ids", expanding=True)))
_UPDATE: Final = attempts.update().where(attempts.c.id == sa.bindparam("row"))
_WATCH: Final = watches.update().where(watches.c.attempt_id == sa.bindparam("row"))
_LAUNCHED_SINCE: Final = _IN_ORDER.where(
    attempts.c.begin_time > sa.bindparam("begin_time"),
    attempts.c.trains,
    attempts.c.kind != Kind.SILENT,
    attempts.c.saver_id.is_distinct_from(sa.bindparam("saver_id", type_=sa.BigInteger)),
)
_LAST_WRITE: Final = (
    sa.select(attempts.c.last_write_time)
    .where(attempts.c.trial_id == sa.bindparam("trial_id"))
    .where(attempts.c.heard_us < sa.bindparam("before_us"), attempts.c.key != sa.bindparam("key"))
    .order_by(attempts.c.last_write_time.desc())
    .limit(1)
)


def check_time(seconds: float, name: str) -> None:
    if not 0 <= seconds <= _LATEST_TIME:
        raise InvalidInput(f"{name} is {seconds}; pass seconds since the epoch, or 0 for now")


def state_now(stored: int, alive_until_us: int) -> State:
    if alive_until_us > now_us():
        return State.RUNNING
    return State.CRASHED if stored == State.RUNNING else State(stored)


def select(connection: sa.Connection, query: AnySelect, **values: Any) -> list[Attempt]:
    """Run a query that was built from `ALL_ATTEMPTS`."""
    return [Attempt(*row) for row in connection.execute(query, values)]


def of_trial(connection: sa.Connection, trial_id: int) -> list[Attempt]:
    """Return a trial's attempts in the order that they began, whenever they were reported."""
    return select(connection, _IN_ORDER, trial_id=trial_id)


def by_id(connection: sa.Connection, ids: Sequence[int]) -> dict[int, Attempt]:
    return {each.id: each for each in select(connection, _BY_IDS, ids=ids)}


def by_key(connection: sa.Connection, trial_id: int, key: str) -> Attempt | None:
    return next(iter(select(connection, _BY_KEY, trial_id=trial_id, key=key)), None)


def listed(every: Sequence[Attempt]) -> list[Attempt]:
    """Leave out those that finished without writing, unless there are no others."""
    return [each for each in every if each.is_listed] or list(every[:1])


def successors(connection: sa.Connection, attempt: Attempt) -> list[Attempt]:
    """Return the attempts of newer launches that have taken the trial over from this one."""
    since = {"begin_time": attempt.begin_time, "saver_id": attempt.saver_id or 0}
    newer = select(connection, _LAUNCHED_SINCE, trial_id=attempt.trial_id, **since)
    return [each for each in newer if not each.is_beside(attempt)]


def find(connection: sa.Connection, caller: Caller, trial_id: int, key: str) -> Attempt | None:
    """Return the caller's attempt if it has been reported, or raise `PermissionDenied`."""
    found = by_key(connection, trial_id, check_name(key, "attempt"))
    if found and found.user_id != caller.user_id:
        raise PermissionDenied(
            f"the attempt {key!r} belongs to {found.username}; begin your own attempt with a new "
            "key"
        )
    return found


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
    declared = _declared(connection, report, resumed)
    row = {
        **declared,
        "trial_id": report.trial_id,
        "key": report.key,
        "user_id": caller.user_id,
        "username": caller.username,
        "state": State.RUNNING,
        "heard_us": 0,
        "alive_until_us": 0,
        "last_write_time": declared["begin_time"],
        "trains": False,
        "origin_json": json.dumps(origin),
    }
    made = attempts.insert().returning(*ALL_ATTEMPTS.selected_columns)
    return Attempt(*connection.execute(made, row).one())


def declares_anew(attempt: Attempt, report: Report) -> bool:
    """Say whether a later report changes what an attempt is, which it may until it has saved."""
    is_later = report.begin_time > attempt.begin_time - attempt.clock_offset_s + _MOMENT_S / 10
    return is_later and not attempt.has_saved and report.kind != Kind.SILENT


def redeclare(
    connection: sa.Connection, attempt: Attempt, report: Report, resumed: ResumePoint
) -> None:
    """Make it begin now, as what the report says. What it has logged stays its own."""
    update(connection, attempt, **_declared(connection, report, resumed), restarted=False)
    trains = attempt.last_step is not None and shows_training(attempt, attempt.last_step)
    update(connection, attempt, trains=trains, notices=0)


def shows_training(attempt: Attempt, step: int) -> bool:
    """Say whether a point at this step shows that an attempt which declared itself trains."""
    return attempt.is_declared and (attempt.resumed_step is None or step > attempt.resumed_step)


def _declared(connection: sa.Connection, report: Report, resumed: ResumePoint) -> dict[str, Any]:
    kind, offset_s = report.kind, _clock_offset_s(connection, report, resumed)
    if kind != Kind.MEASURES and (resumed.ref or resumed.step is not None):
        # Weights that have no step, such as a base model's, are something to start from.
        kind = Kind.STARTS if resumed.step is None else Kind.CONTINUES
    elif kind == Kind.CONTINUES:
        raise InvalidInput(
            "an attempt of kind CONTINUES must say which checkpoint or step it resumed from; set "
            "`resumed`"
        )
    return {
        "kind": kind,
        "begin_time": (report.begin_time or time.time()) + offset_s,
        "clock_offset_s": offset_s,
        "is_fork": kind != Kind.MEASURES and resumed.trial_id not in (None, report.trial_id),
        "rolls_back": resumed.is_chosen,
        "resumed_ref": resumed.ref,
        "resumed_version_id": resumed.version_id,
        "resumed_step": resumed.step,
        "resumed_attempt_key": resumed.attempt_key,
        "resumed_save_time": resumed.save_time,
    }


def _clock_offset_s(connection: sa.Connection, report: Report, resumed: ResumePoint) -> float:
    """Return what moves a new attempt's clock past all that is known to have come before it."""
    now, offset_s, before = time.time(), 0.0, []
    begin_time = report.begin_time or now
    if resumed.attempt_key and (parent := by_key(connection, report.trial_id, resumed.attempt_key)):
        before.append(parent.made_at(resumed.save_time or 0.0))
    if report.send_time and report.begin_time:
        if abs(now - report.send_time) > _TRUSTED_SKEW_S:
            offset_s = now - report.send_time
        began_here_us = int((now - (report.send_time - begin_time)) * 1e6)
        others = {"trial_id": report.trial_id, "key": report.key, "before_us": began_here_us}
        before += connection.scalars(_LAST_WRITE, others)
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


def record_points(
    connection: sa.Connection, attempt: Attempt, wall_time: float, step: int | None
) -> None:
    """Note how far the attempt has logged. A caller may give any wall time, but none is later."""
    now = now_us()
    logged = min(wall_time + attempt.clock_offset_s, max(now / 1e6, attempt.begin_time))
    heard = {"heard_us": now} if attempt.current_state == State.RUNNING else {}
    last_point_time = max(attempt.last_point_time or 0.0, logged)
    update(connection, attempt, last_point_time=last_point_time, **_past(attempt, step), **heard)


def record_save(
    connection: sa.Connection, attempt: Attempt, saver_id: int, save_time: float, step: int | None
) -> None:
    """Note that it has saved, alone or as a rank, a checkpoint that is `saver_id`'s."""
    update(
        connection,
        attempt,
        trains=attempt.kind != Kind.MEASURES,
        saver_id=saver_id if attempt.saver_id != attempt.id else attempt.id,
        last_save_time=max(attempt.last_save_time or 0.0, save_time),
        **_past(attempt, step),
    )


def _past(attempt: Attempt, step: int | None) -> dict[str, int | None]:
    known = [each for each in (attempt.last_step, step) if each is not None]
    return {"last_step": max(known, default=None)}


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
    if report.state == State.FAILED and report.cause:
        _store_cause(connection, attempt, report.cause)
    watch = {"due_us": alive_until_us or now}
    if not connection.execute(_WATCH, {"row": attempt.id, **watch}).rowcount:
        connection.execute(watches.insert(), {"attempt_id": attempt.id, **watch})


def _store_cause(connection: sa.Connection, attempt: Attempt, cause: Cause) -> None:
    summary, traceback = (each.replace("\0", "") for each in (cause.summary, cause.traceback))
    row = {
        "attempt_id": attempt.id,
        "summary": shortened(summary, SUMMARY_CHARACTERS),
        "traceback": shortened(traceback, TRACEBACK_CHARACTERS),
        "exit_code": cause.exit_code,
    }
    connection.execute(attempt_causes.insert(), row)


def is_news(connection: sa.Connection, attempt: Attempt, notice: Notice) -> bool:
    """Note that the attempt gets a warning, and say whether this is the first time."""
    if is_first := not attempt.notices & notice:
        update(connection, attempt, notices=attempt.notices | int(notice))
    return is_first


def update(connection: sa.Connection, attempt: Attempt, **values: Any) -> None:
    """Change the row and the object alike. The caller has locked the trial."""
    for name, value in values.items():
        setattr(attempt, name, value)
    logged = min(attempt.last_point_time or 0.0, attempt.end_time or math.inf)
    attempt.last_write_time = max(logged, attempt.made_at(attempt.last_save_time or 0.0))
    row = {"row": attempt.id, "last_write_time": attempt.last_write_time}
    connection.execute(_UPDATE, {**row, **values})
