"""Telling webhooks how a launch ended: one message, however many ranks it has."""

import time
from collections.abc import Mapping
from typing import Final

import sqlalchemy as sa

from tensorloft_server.runs.tables import attempts as table
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.attempts import OF_TRIAL, Attempt, Kind, State
from tensorloft_server.runs.trials.registry import Trial
from tensorloft_server.webhooks.events import Event, announce
from tensorloft_server.webhooks.tables import watches

_HEARTBEAT_S: Final = 15
_RANKS_APART_S: Final = 2
_OUTLIVES_S: Final = 60  # What writes for this long after another's death did not die with it.

_row: Final = table.c
_ANNOUNCED: Final = (
    OF_TRIAL.add_columns(watches.c.announced_time)
    .join(watches)
    .where(watches.c.announced_time.is_not(None))
)
_HEARD_SINCE: Final = OF_TRIAL.where(
    _row.heard_us > sa.bindparam("since_us"), _row.kind != Kind.MEASURES
)
_TRAINED_SINCE: Final = OF_TRIAL.where(_row.trains, _row.last_write_time > sa.bindparam("time"))


def announce_end(connection: sa.Connection, trial: Trial, attempt: Attempt) -> None:
    """Announce that an attempt has ended or fallen silent, unless its launch's end is known.

    The caller has locked the trial.
    """
    if end_was_announced(connection, attempt) or not _is_of_launch(connection, attempt):
        return
    since_us = int((attempt.begin_time - 2 * _HEARTBEAT_S) * 1e6)
    heard = attempts.select(connection, _HEARD_SINCE, trial_id=trial.id, since_us=since_us)
    ranks = [attempt, *(e for e in heard if e.id != attempt.id and _ran_together(e, attempt))]
    step = max((each.last_step for each in ranks if each.last_step is not None), default=None)
    if attempt.state != State.FINISHED:
        dead = [each for each in ranks if each.current_state in (State.FAILED, State.CRASHED)]
        dead = [each for each in dead if attempt.last_write_time < _last_alive(each) + _OUTLIVES_S]
        first = min([attempt, *dead], key=_last_alive)
        event = _death(trial, first, step, _last_alive(attempt))
    elif attempt.trains and all(each.state == State.FINISHED for each in ranks if each.trains):
        event = trial_event(trial, attempt, "finished", step, happened=_last_alive(attempt))
    else:
        return
    announce(connection, event)
    announced = {"announced_time": max(time.time(), _last_alive(attempt))}
    connection.execute(watches.update().filter_by(attempt_id=attempt.id), announced)


def end_was_announced(connection: sa.Connection, attempt: Attempt) -> bool:
    """Say whether a message has told of the end of this attempt, or of one of its ranks."""
    for row in connection.execute(_ANNOUNCED, {"trial_id": attempt.trial_id}).all():
        other = Attempt(*row[:-1])
        came_back = other.state != State.CRASHED and _last_alive(other) > row.announced_time
        outlived = attempt.last_write_time > row.announced_time + _OUTLIVES_S
        is_worse = other.state == State.FINISHED and attempt.state != State.FINISHED
        is_same_launch = other.id == attempt.id or _ran_together(other, attempt)
        if is_same_launch and not (came_back or outlived or is_worse):
            return True
    return False


def trial_event(
    trial: Trial,
    attempt: Attempt,
    verb: str,
    step: int | None,
    *,
    why: str = "",
    quote: str = "",
    details: Mapping[str, object] = {},
    happened: float | None = None,
) -> Event:
    """Return the event `trial.VERB`. `why` is a sentence, and `happened` a time in seconds."""
    host = attempt.origin.host
    when = "" if step is None else f" at step {step:,}"
    who = f"{attempt.username}, on {host}" if host else attempt.username
    return Event(
        f"trial.{verb}",
        trial.workspace_id,
        f"Trial {trial.experiment_name}/{trial.name} {verb}{when} ({who}). {why}".strip(),
        f"trials/{trial.id}",
        trial.experiment_name,
        trial.name,
        quote,
        {"step": step, "user": attempt.username, "host": host or None, **details},
        int(min(happened or time.time(), time.time()) * 1e6),
    )


def _death(trial: Trial, first: Attempt, step: int | None, last_alive: float) -> Event:
    """Describe a launch's death by the rank that died first."""
    if first.state == State.FAILED:
        return trial_event(trial, first, "failed", step, happened=last_alive)
    why = "Its heartbeat stopped, as when a process is killed or its machine is lost."
    noticed = last_alive + 4 * _HEARTBEAT_S
    return trial_event(trial, first, "crashed", step, why=why, happened=noticed)


def _is_of_launch(connection: sa.Connection, attempt: Attempt) -> bool:
    """Say whether its end bears on the trial's state, as an evaluator's or a reader's does not."""
    if attempt.trains:
        return True
    if attempt.kind == Kind.MEASURES or attempt.last_point_time is not None:
        return attempt.is_declared
    since = {"trial_id": attempt.trial_id, "time": attempt.begin_time}
    trainers = attempts.select(connection, _TRAINED_SINCE, **since)
    return all(each.begin_time > _last_alive(attempt) for each in trainers)


def _last_alive(attempt: Attempt) -> float:
    return attempt.end_time or max(attempt.heard_us / 1e6, attempt.last_write_time)


def _ran_together(one: Attempt, other: Attempt) -> bool:
    """Say whether the two are ranks of one launch.

    Unlike `Attempt.is_beside`, this goes by when they were alive, since a rank may write nothing.
    """
    earlier, later = sorted((one, other), key=lambda each: each.place)
    if earlier.has_saved and later.has_saved:
        return earlier.saver_id == later.saver_id
    differ = Kind.SILENT not in (one.kind, other.kind) and one.declaration != other.declaration
    if differ or later.resumed_attempt_key == earlier.key:
        return False
    unheard_s = 0  # How long it may have lived on without a word.
    if earlier.state in (State.RUNNING, State.CRASHED):
        unheard_s = _RANKS_APART_S if one.has_written and other.has_written else _HEARTBEAT_S
    return later.begin_time < _last_alive(earlier) + unheard_s
