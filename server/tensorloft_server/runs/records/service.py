"""The rules of attempts' output and system metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.service import Contents
from tensorloft_server.runs.record_tables import attempt_records as table
from tensorloft_server.runs.records import output, samples
from tensorloft_server.runs.records.output import Part
from tensorloft_server.runs.records.samples import Curve, Sample
from tensorloft_server.runs.tables import trials
from tensorloft_server.runs.trials import attempts, causes, registry
from tensorloft_server.runs.trials.attempts import Attempt, Cause, State
from tensorloft_server.runs.trials.causes import Launch
from tensorloft_server.storage.catalog import Catalog

_VALUE_BYTES: Final = 40
_PROGRESS: Final = sa.select(table).where(table.c.attempt_id == sa.bindparam("attempt"))
_ADVANCE: Final = table.update().where(table.c.attempt_id == sa.bindparam("attempt"))
_LOCK: Final = (
    sa.select(trials.c.id)
    .where(trials.c.id == sa.bindparam("trial"))
    .with_for_update(key_share=True)
)


@dataclass(frozen=True)
class Output:
    """What an attempt has printed from some offset on."""

    attempt_id: int = 0
    text: str = ""
    """Whole lines."""
    unfinished: str = ""
    """What follows them for now, such as a progress bar."""
    next_offset: int = 0
    is_running: bool = False


class Records:
    """Why attempts died, what they printed, and how their machines were doing.

    An `attempt_id` of 0 means the attempt that `launch` names.
    """

    def __init__(self, catalog: Catalog, contents: Contents) -> None:
        self._catalog = catalog
        self._contents = contents

    def append(
        self,
        caller: Caller,
        trial_id: int,
        attempt_key: str,
        parts: Sequence[Part],
        sampled: Sequence[Sample],
    ) -> None:
        """Store what is new. Like scalars, it is accepted at a quota, which it may help explain."""
        size_bytes = sum(len(each.data) for each in parts)
        size_bytes += _VALUE_BYTES * sum(len(each.values) for each in sampled)
        self._contents.room.require_in_catalog(size_bytes, None)
        with self._catalog.write() as connection:
            connection.execute(_LOCK, {"trial": trial_id})
            trial = registry.trial_by_id(connection, caller, trial_id, Role.EDITOR)
            own = attempts.require(connection, caller, trial.id, attempt_key).id
            if not (row := connection.execute(_PROGRESS, {"attempt": own}).first()):
                first = table.insert().values(attempt_id=own, unfinished=b"")
                row = connection.execute(first.returning(table)).one()
            change = output.append(connection, own, row.output_end, parts)
            change |= samples.append(connection, own, row.sample_count, row.sampled_us, sampled)
            if change:
                connection.execute(_ADVANCE, {"attempt": own, **change})

    def launch(self, caller: Caller, trial_id: int) -> Launch | None:
        """Return the trial's newest launch, or None if it has no attempt."""
        with self._catalog.read() as connection:
            return causes.newest_launch(connection, _attempts(connection, caller, trial_id))

    def causes(self, caller: Caller, trial_id: int) -> dict[int, Cause]:
        """Return the cause of each attempt that has failed or crashed, by its id."""
        with self._catalog.read() as connection:
            return causes.of(connection, _attempts(connection, caller, trial_id))

    def output(
        self,
        caller: Caller,
        trial_id: int,
        attempt_id: int = 0,
        *,
        offset: int = 0,
        last_lines: int = 0,
    ) -> Output:
        output.check_offset(offset)
        if last_lines < 0:
            raise InvalidInput(
                f"last_lines is {last_lines}; pass a positive number, or 0 for all lines"
            )
        with self._catalog.read() as connection:
            if not (attempt := _chosen(connection, caller, trial_id, attempt_id)):
                return Output()
            is_running = attempt.current_state == State.RUNNING
            if not (row := connection.execute(_PROGRESS, {"attempt": attempt.id}).first()):
                return Output(attempt.id, is_running=is_running)
            text = output.read(connection, attempt.id, offset, row.output_end, last_lines)
        return Output(attempt.id, text, row.unfinished.decode(), row.output_end, is_running)

    def system_metrics(
        self, caller: Caller, trial_id: int, attempt_id: int = 0
    ) -> dict[str, Curve]:
        with self._catalog.read() as connection:
            attempt = _chosen(connection, caller, trial_id, attempt_id)
            return samples.read(connection, attempt) if attempt else {}


def _attempts(connection: sa.Connection, caller: Caller, trial_id: int) -> list[Attempt]:
    return attempts.of_trial(connection, registry.trial_by_id(connection, caller, trial_id).id)


def _chosen(
    connection: sa.Connection, caller: Caller, trial_id: int, attempt_id: int
) -> Attempt | None:
    if not attempt_id:
        launch = causes.newest_launch(connection, _attempts(connection, caller, trial_id))
        return launch.attempt if launch else None
    trial = registry.trial_by_id(connection, caller, trial_id)
    found = attempts.by_id(connection, [attempt_id]).get(attempt_id)
    if found and found.trial_id == trial.id:
        return found
    raise NotFound(
        f"trial {trial.name!r} has no attempt with id {attempt_id}; list the trial's attempts to "
        "see their ids"
    )
