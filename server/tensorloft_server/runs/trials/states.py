"""A trial's state, which is that of its newest launch. Scoring and annotating leave it alone."""

from typing import Final

import sqlalchemy as sa

from tensorloft_server.runs.tables import IS_ALIVE, trials
from tensorloft_server.runs.tables import attempts as table
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.attempts import OF_TRIAL, Attempt, Kind, State

_WORST_FIRST: Final = State.FAILED, State.CRASHED, State.RUNNING, State.FINISHED

_row: Final = table.c
_HAS_NO_POINTS: Final = _row.last_point_time.is_(None)
_MAY_TRAIN: Final = sa.and_(
    _row.kind != Kind.MEASURES, _row.trains | (_row.kind != Kind.SILENT) | _HAS_NO_POINTS
)
# One that stopped before its first point counts if it failed, as when it could not load its data.
_IS_LAUNCH: Final = _row.trains | (_MAY_TRAIN & _HAS_NO_POINTS & (_row.state != State.FINISHED))
_NEWEST: Final = OF_TRIAL.order_by(_row.begin_time.desc(), _row.id.desc()).limit(1)
_NEWEST_LAUNCH: Final = _NEWEST.where(_IS_LAUNCH)
_NEWEST_OTHER: Final = _NEWEST.where(_row.kind != Kind.MEASURES)
_WRITING_SINCE: Final = OF_TRIAL.where(_row.trains, _row.last_write_time > sa.bindparam("time"))
_IS_ALIVE: Final = sa.and_(_row.trial_id == sa.bindparam("trial"), IS_ALIVE)
_ALIVE_UNTIL: Final = sa.select(sa.func.max(_row.alive_until_us)).where(_IS_ALIVE, _MAY_TRAIN)
_GIVE_UP_ON_SILENT: Final = (
    table.update()
    .where(_IS_ALIVE, _row.trains)
    .where(_row.begin_time < sa.bindparam("began_before"), _row.heard_us < sa.bindparam("since_us"))
    .values(alive_until_us=0)
)
_SET: Final = trials.update().where(trials.c.id == sa.bindparam("trial"))
_SET_IF_RUNNING: Final = _SET.where(trials.c.state == State.RUNNING)


def refresh(connection: sa.Connection, changed: Attempt) -> bool:
    """Store the trial's state after a change to an attempt, and say whether any other runs."""
    trial_id = changed.trial_id
    _give_up_on_silent(connection, changed)
    alive_until_us = connection.scalar(_ALIVE_UNTIL, {"trial": trial_id}) or 0
    if ranks := _newest_launch(connection, trial_id):
        state = min((State(each.state) for each in ranks), key=_WORST_FIRST.index)
        values = {"state": state, "username": ranks[0].username, "alive_until_us": alive_until_us}
        connection.execute(_SET, {"trial": trial_id, **values})
    else:  # Its only attempt was running before it said that it measures.
        values = {"state": changed.state, "alive_until_us": changed.alive_until_us}
        connection.execute(_SET_IF_RUNNING, {"trial": trial_id, **values})
    return attempts.state_now(State.FINISHED, alive_until_us) == State.RUNNING


def _newest_launch(connection: sa.Connection, trial_id: int) -> list[Attempt]:
    if not (found := attempts.select(connection, _NEWEST_LAUNCH, trial_id=trial_id)):
        return attempts.select(connection, _NEWEST_OTHER, trial_id=trial_id)
    [newest] = found
    others = attempts.select(connection, _WRITING_SINCE, trial_id=trial_id, time=newest.begin_time)
    if others and not newest.trains:  # It has written nothing beside a launch that went on.
        newest = max(others, key=lambda each: each.place)
    return [newest, *(each for each in others if each.is_beside(newest))]


def _give_up_on_silent(connection: sa.Connection, launch: Attempt) -> None:
    """The launch that this one took over from has crashed if it is silent. A heartbeat undoes it.

    Without a checkpoint to tell that launch from this one's own ranks, this waits for the end.
    """
    began_before = launch.begin_time if launch.end_time else launch.resumed_save_time
    if launch.trains and launch.is_declared and began_before:
        began_before = min(began_before, launch.begin_time)
        times = {"began_before": began_before, "since_us": int(launch.begin_time * 1e6)}
        connection.execute(_GIVE_UP_ON_SILENT, {"trial": launch.trial_id, **times})
