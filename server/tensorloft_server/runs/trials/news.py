"""Telling webhooks how a launch ended: one message, however many ranks it has."""

import time
from collections.abc import Mapping
from typing import Final

import sqlalchemy as sa

from tensorloft_server.runs.tables import attempts as table
from tensorloft_server.runs.trials import attempts, causes
from tensorloft_server.runs.trials.attempts import OF_TRIAL, Attempt, Cause, Kind, State
from tensorloft_server.runs.trials.causes import HEARTBEAT_S, last_alive, ran_together
from tensorloft_server.runs.trials.registry import Trial
from tensorloft_server.webhooks.events import Event, announce
from tensorloft_server.webhooks.tables import watches

_QUOTED_CHARACTERS: Final = 1200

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
    since_us = int((attempt.begin_time - 2 * HEARTBEAT_S) * 1e6)
    heard = attempts.select(connection, _HEARD_SINCE, trial_id=trial.id, since_us=since_us)
    ranks = [attempt, *(e for e in heard if e.id != attempt.id and ran_together(e, attempt))]
    step = causes.last_step(ranks)
    if attempt.state != State.FINISHED:
        first = min([attempt, *causes.died_with(attempt, ranks)], key=last_alive)
        cause = causes.of(connection, [first]).get(first.id, Cause(causes.LOST_HEARTBEAT))
        event = _death(trial, first, cause, step, last_alive(attempt))
    elif attempt.trains and all(each.state == State.FINISHED for each in ranks if each.trains):
        event = trial_event(trial, attempt, "finished", step, happened=last_alive(attempt))
    else:
        return
    announce(connection, event)
    announced = {"announced_time": max(time.time(), last_alive(attempt))}
    connection.execute(watches.update().filter_by(attempt_id=attempt.id), announced)


def end_was_announced(connection: sa.Connection, attempt: Attempt) -> bool:
    """Say whether a message has told of the end of this attempt, or of one of its ranks."""
    for row in connection.execute(_ANNOUNCED, {"trial_id": attempt.trial_id}).all():
        other = Attempt(*row[:-1])
        came_back = other.state != State.CRASHED and last_alive(other) > row.announced_time
        outlived = causes.outlived(attempt, row.announced_time)
        is_worse = other.state == State.FINISHED and attempt.state != State.FINISHED
        is_same_launch = other.id == attempt.id or ran_together(other, attempt)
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


def _death(trial: Trial, first: Attempt, cause: Cause, step: int | None, ended: float) -> Event:
    """Describe a launch's death by the rank that died first."""
    has_failed = first.state == State.FAILED
    last_lines = cause.traceback[-_QUOTED_CHARACTERS:]
    if last_lines != cause.traceback:
        last_lines = last_lines.partition("\n")[2] or last_lines
    return trial_event(
        trial,
        first,
        "failed" if has_failed else "crashed",
        step,
        why="" if cause is causes.NOT_GIVEN else cause.summary,
        quote=last_lines.rstrip(),
        details={"error": cause.summary, "exit_code": cause.exit_code},
        happened=ended if has_failed else ended + 4 * HEARTBEAT_S,
    )


def _is_of_launch(connection: sa.Connection, attempt: Attempt) -> bool:
    """Say whether its end bears on the trial's state, as an evaluator's or a reader's does not."""
    if attempt.trains:
        return True
    if attempt.kind == Kind.MEASURES or attempt.last_point_time is not None:
        return attempt.is_declared
    since = {"trial_id": attempt.trial_id, "time": attempt.begin_time}
    trainers = attempts.select(connection, _TRAINED_SINCE, **since)
    return all(each.begin_time > last_alive(attempt) for each in trainers)
