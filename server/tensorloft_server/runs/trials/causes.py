"""Why an attempt died, and which of a launch's ranks died first."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Final

import sqlalchemy as sa

from tensorloft_server.runs.record_tables import attempt_causes as table
from tensorloft_server.runs.trials.attempts import Attempt, Cause, Kind, State, listed
from tensorloft_server.storage.catalog import batches

HEARTBEAT_S: Final = 15
LOST_HEARTBEAT: Final = (
    "Its heartbeat stopped, which usually means that the process was killed or its machine was "
    "lost."
)
NOT_GIVEN: Final = Cause("It failed without reporting a reason.")

_RANKS_APART_S: Final = 2
_OUTLIVES_S: Final = 60  # What writes for this long after another's death did not die with it.


@dataclass(frozen=True)
class Launch:
    """The attempts that ran together, and the one among them to look at first."""

    attempt: Attempt
    """The rank that failed first, or else the one that saves or logs."""
    ranks: Sequence[Attempt]
    cause: Cause | None

    @property
    def last_step(self) -> int | None:
        return last_step(self.ranks)


def of(connection: sa.Connection, attempts: Iterable[Attempt]) -> dict[int, Cause]:
    """Return, by id, the cause of each of these attempts that has failed or crashed."""
    found, failed = {}, []
    for attempt in attempts:
        if (state := attempt.current_state) == State.CRASHED:
            heard = datetime.fromtimestamp(last_alive(attempt), UTC)
            when = f"It was last heard from at {heard:%Y-%m-%d %H:%M:%S} UTC."
            found[attempt.id] = Cause(f"{LOST_HEARTBEAT} {when}")
        elif state == State.FAILED:
            found[attempt.id] = NOT_GIVEN
            failed.append(attempt.id)
    query = sa.select(*table.c["attempt_id", "summary", "traceback", "exit_code"])
    for ids in batches(failed):
        rows = connection.execute(query.where(table.c.attempt_id.in_(ids)))
        found |= {attempt_id: Cause(*cause) for attempt_id, *cause in rows}
    return found


def newest_launch(connection: sa.Connection, every: Sequence[Attempt]) -> Launch | None:
    """Return the launch of the last of a trial's attempts. An evaluator's is the last resort."""
    every = listed(every)
    if not (every := [each for each in every if each.kind != Kind.MEASURES] or every):
        return None
    newest = every[-1]
    # A job that is started again right after it was killed must not be taken for a further rank.
    ranks = [each for each in every[:-1] if ran_together(each, newest, surely=True)] + [newest]
    writers = [each for each in ranks if each.has_written]
    leader = next((e for e in writers if e.saver_id == e.id), writers[0] if writers else newest)
    shown = min(died_with(leader, ranks), key=last_alive, default=leader)
    return Launch(shown, ranks, of(connection, [shown]).get(shown.id))


def died_with(attempt: Attempt, ranks: Iterable[Attempt]) -> list[Attempt]:
    """Return the ranks that are dead, but for those that this attempt has long outlived."""
    dead = (each for each in ranks if each.current_state in (State.FAILED, State.CRASHED))
    return [each for each in dead if not outlived(attempt, last_alive(each))]


def outlived(attempt: Attempt, death_time: float) -> bool:
    return attempt.last_write_time >= death_time + _OUTLIVES_S


def last_step(ranks: Iterable[Attempt]) -> int | None:
    return max((each.last_step for each in ranks if each.last_step is not None), default=None)


def last_alive(attempt: Attempt) -> float:
    return attempt.end_time or max(attempt.heard_us / 1e6, attempt.last_write_time)


def ran_together(one: Attempt, other: Attempt, *, surely: bool = False) -> bool:
    """Say whether the two are ranks of one launch.

    Unlike `Attempt.is_beside`, this goes by when they were alive, since a rank may write nothing.
    Unless `surely`, an attempt that has not said how it ended may have outlived its last word.
    """
    earlier, later = sorted((one, other), key=lambda each: each.place)
    if earlier.has_saved and later.has_saved:
        return earlier.saver_id == later.saver_id
    differ = Kind.SILENT not in (one.kind, other.kind) and one.declaration != other.declaration
    if differ or later.resumed_attempt_key == earlier.key:
        return False
    unheard_s = 0
    if earlier.state in (State.RUNNING, State.CRASHED) and not surely:
        unheard_s = _RANKS_APART_S if one.has_written and other.has_written else HEARTBEAT_S
    return later.begin_time < last_alive(earlier) + unheard_s
