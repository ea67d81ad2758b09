"""Whose hyperparameters a trial shows. Each writer's are kept, and those of the line are merged."""

import json
import time
from collections.abc import Mapping
from typing import Final

import sqlalchemy as sa

from tensorloft._core.limits import HPARAMS_BYTES
from tensorloft._values.hparams import Hparam
from tensorloft_server.runs.series import appending, hparams
from tensorloft_server.runs.tables import writers
from tensorloft_server.runs.trials.attempts import Attempt, Kind, State
from tensorloft_server.runs.trials.lineage import FORK_WRITER, NOTHING_SHOWN, Line
from tensorloft_server.storage.catalog import AnyRow

Values = dict[str, Hparam]

_INHERITED_WRITER: Final = "hyperparameters"
"""Holds those that a trial had from an event file, or from before each writer's were kept."""

_STORED: Final = sa.select(*writers.c["id", "attempt_id", "hparams_json"]).where(
    writers.c.trial_id == sa.bindparam("trial_id"), writers.c.hparams_json.is_not(None)
)


def record(connection: sa.Connection, writer: AnyRow, values: Mapping[str, Hparam]) -> None:
    """Add to the hyperparameters of a locked trial's writer, and show what follows from that."""
    trial = {"trial_id": writer.trial_id}
    is_first = connection.execute(_STORED.limit(1), trial).first() is None
    if is_first and (older := hparams.read(connection, writer.trial_id)):
        holder = appending.take_writer(connection, writer.trial_id, False, _INHERITED_WRITER, -1)
        _store(connection, holder.id, older)
    own = connection.scalar(sa.select(writers.c.hparams_json).filter_by(id=writer.id))
    _store(connection, writer.id, {**json.loads(own or "{}"), **values})
    begin_time = writer.begin_time or time.time()
    values = shown(connection, writer.trial_id)
    marker = hparams.replace(connection, writer.trial_id, values, begin_time)
    appending.add_points(connection, writer, marker)


def refresh(connection: sa.Connection, trial_id: int) -> None:
    """Bring what searches and boards read up to date, after the line may have changed."""
    if connection.execute(_STORED.limit(1), {"trial_id": trial_id}).first() is None:
        hparams.index(connection, trial_id, hparams.read(connection, trial_id))
    else:
        hparams.replace(connection, trial_id, shown(connection, trial_id))


def shown(connection: sa.Connection, trial_id: int, line: Line | None = None) -> Values:
    """Return the hyperparameters of the run that the trial shows, or that led to `line`."""
    rows = connection.execute(_STORED, {"trial_id": trial_id})
    if not (stored := {row.id: row.hparams_json for row in rows}):
        return hparams.read(connection, trial_id)
    line = line or Line(connection, trial_id)
    has_trained = any(each.trains for each in line.attempts.values())
    merged: Values = {}
    noted: Values = {}
    for writer in sorted(line.writers, key=lambda each: each.name != FORK_WRITER):
        if writer.id not in stored:
            continue
        attempt = None if writer.name == FORK_WRITER else line.attempts.get(writer.attempt_id)
        is_note = attempt and attempt.kind == Kind.SILENT and not attempt.has_written
        is_inherited = writer.generation < 0 and not line.has_earlier_run
        if attempt and is_note:  # As from a sweep's driver, which outlasts its worker's restarts.
            if attempt.state != State.FAILED or not has_trained:
                noted |= (values := json.loads(stored[writer.id]))
                merged |= values
        elif (writer.last_shown == NOTHING_SHOWN and not is_inherited) or writer.yields:
            continue
        elif attempt is None or (attempt.trains and not attempt.is_where_it_resumed):
            values = json.loads(stored[writer.id])
            merged = (noted if attempt and attempt.restarted else merged) | values
        elif attempt.kind == Kind.SILENT or attempt.trains:
            # An evaluator, or a launch that only saves its checkpoint again, changes no value.
            merged = json.loads(stored[writer.id]) | merged
        elif not has_trained:
            merged |= json.loads(stored[writer.id])
    return merged


class AttemptHparams:
    """The hyperparameters that each attempt of a trial ran with: its own, over its parent's."""

    def __init__(self, connection: sa.Connection, trial_id: int, every: list[Attempt]) -> None:
        self._by_key = {each.key: each for each in every}
        self._own: dict[int | None, list[str]] = {}
        self._parsed: dict[int | None, Values] = {}
        for row in connection.execute(_STORED.order_by(writers.c.id), {"trial_id": trial_id}):
            self._own.setdefault(row.attempt_id, []).append(row.hparams_json)
        self._common = self._merged(None) if self._own else hparams.read(connection, trial_id)

    def of(self, attempt: Attempt, *, as_trained: bool = False) -> Values:
        """With `as_trained`, return those that its checkpoints were trained with."""
        chain, own_id = {attempt.id: attempt}, None if as_trained else attempt.id
        while not attempt.is_fork and (parent := self._by_key.get(attempt.resumed_attempt_key)):
            if parent.id in chain:
                break
            attempt = chain[parent.id] = parent
        is_anew = attempt.kind == Kind.STARTS or attempt.is_fork or attempt.restarted
        values = {} if is_anew else dict(self._common)
        for each in reversed(chain.values()):
            is_idle = each.is_where_it_resumed and each.id != own_id
            values = self._merged(each.id) | values if is_idle else values | self._merged(each.id)
        return dict(sorted(values.items()))

    def of_parent(self, attempt: Attempt) -> Values:
        parent = self._by_key.get(attempt.resumed_attempt_key)
        return self.of(parent, as_trained=True) if parent else self._common

    def _merged(self, attempt_id: int | None) -> Values:
        if attempt_id not in self._parsed:  # Every later attempt of its chain asks again.
            texts = self._own.get(attempt_id, ())
            self._parsed[attempt_id] = {k: v for e in texts for k, v in json.loads(e).items()}
        return self._parsed[attempt_id]


def _store(connection: sa.Connection, writer_id: int, values: Values) -> None:
    text = json.dumps(values, ensure_ascii=False).encode(errors="backslashreplace").decode()
    HPARAMS_BYTES.check(len(text.encode()), "this launch's set of hyperparameters")
    connection.execute(writers.update().filter_by(id=writer_id).values(hparams_json=text))
