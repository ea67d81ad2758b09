"""Reviewing a trial: giving each measured checkpoint its parent, and storing what is found."""

import logging
import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import Final

import numpy as np
import sqlalchemy as sa

from tensorloft._values.findings import Finding, decode_finding, encode_finding
from tensorloft._values.structure.paths import dotted
from tensorloft.proto.v1 import programs_pb2 as pb
from tensorloft_server.programs.blocks import Values
from tensorloft_server.programs.findings import records, spikes
from tensorloft_server.programs.findings.evidence import Verdict
from tensorloft_server.programs.findings.figures import Figures, updates_between
from tensorloft_server.programs.findings.history import History
from tensorloft_server.programs.findings.records import Checkpoints, Measured, Records
from tensorloft_server.programs.findings.rules import judge
from tensorloft_server.programs.tables import findings, measured_checkpoints
from tensorloft_server.runs.tables import trials
from tensorloft_server.runs.trials.registry import ALL_TRIALS, Trial
from tensorloft_server.storage.catalog import Catalog, batches
from tensorloft_server.webhooks.events import Event, announce

log = logging.getLogger(__name__)

_NO_PARENT: Final = 0
_PATHS_ANNOUNCED: Final = 20


def announce_alarm(connection: sa.Connection, trial: Trial, alarm: Finding, time_us: int) -> None:
    """Tell of a new alarm. This is called once for each, in the transaction that stores it.

    `time_us` is when the trial last saved, so that an old run is no news when it is first measured.
    """
    log.info("trial %d has a finding of kind %s at step %d", trial.id, alarm.kind, alarm.step)
    tensors = [dotted(path) for path in alarm.paths[:_PATHS_ANNOUNCED]]
    event = Event(
        "trial.finding",
        trial.workspace_id,
        f"Trial {trial.experiment_name}/{trial.name} has a problem in its weights: {alarm.message}",
        f"trials/{trial.id}",
        trial.experiment_name,
        trial.name,
        details={"kind": alarm.kind, "step": alarm.step, "tensors": tensors},
        time_us=time_us,
    )
    announce(connection, event)


def stored_findings(
    connection: sa.Connection, line: Sequence[Measured]
) -> list[tuple[Measured, Finding]]:
    """Return a line's findings, each with the checkpoint that shows it: alarms first, by step."""
    by_id = {each.id: each for each in line}
    query = (
        sa.select(findings.c.version_id, findings.c.data)
        .join(measured_checkpoints)
        .where(measured_checkpoints.c.trial_id == (line[0].trial_id if line else 0))
    )
    found = [
        (by_id[version_id], decode_finding(pb.Finding.FromString(data)))
        for version_id, data in connection.execute(query.order_by(findings.c.position))
        if version_id in by_id
    ]
    return sorted(found, key=lambda each: (not each[1].is_alarm, each[1].step))


class Reviewer:
    """Keeps trials' updates and findings in step with their lines."""

    def __init__(self, catalog: Catalog, kept: Records) -> None:
        self._catalog = catalog
        self._records = kept
        self._lock = threading.Lock()

    def review(self, trial_id: int) -> Checkpoints:
        """Return the trial's line. If it has checkpoints with new parents, judge it again first."""
        line = self._line(trial_id)
        if _with_new_parents(line.measured):
            with self._lock:  # Or an older view of the line might be stored last.
                line = self._line(trial_id)
                if pairs := _with_new_parents(line.measured):
                    self._judge(line.measured, pairs)
        return line

    def _line(self, trial_id: int) -> Checkpoints:
        with self._catalog.read() as connection:
            return records.on_lines(connection, [trial_id])[trial_id]

    def _judge(
        self, line: Sequence[Measured], pairs: Sequence[tuple[Measured | None, Measured]]
    ) -> None:
        with self._catalog.read() as connection:
            fresh = self._updates(connection, pairs)
            history = History(connection, self._records, line, fresh)
            norms = self._records.norms(connection, history.checkpoints)
        verdicts = judge(history, history.aligned(norms, np.float64))
        trial_id = line[0].trial_id
        with self._catalog.write() as connection:
            self._catalog.lock(connection, f"findings {trial_id}")
            are_news = [
                self._records.set_updates(connection, child, _id_of(parent), fresh[child.id])
                for parent, child in pairs
            ]
            if any(are_news):  # Otherwise another replica has done the same.
                self._replace_findings(connection, line, history, verdicts)
                self._records.drop_old_sketches(connection, line, len(history.tensors))

    def _updates(
        self, connection: sa.Connection, pairs: Sequence[tuple[Measured | None, Measured]]
    ) -> dict[int, Values]:
        found: dict[int, Values] = {}
        last: dict[int, Figures] = {}
        for parent, child in pairs:
            before = None
            if parent:
                before = last.get(parent.id) or self._records.figures(connection, parent)
            last = {child.id: self._records.figures(connection, child)}
            found[child.id] = updates_between(before, last[child.id])
        return found

    def _replace_findings(
        self,
        connection: sa.Connection,
        line: Sequence[Measured],
        history: History,
        verdicts: Sequence[Verdict],
    ) -> None:
        # If a history lacks the line's beginning, its first rows keep what they were found to have.
        first = spikes.WINDOW + 1 if history.omitted_count else 0
        verdicts = [each for each in verdicts if each.row >= first]
        told = {_news(each) for _, each in stored_findings(connection, line) if each.is_alarm}
        for ids in batches([each.id for each in history.checkpoints[first:]]):
            connection.execute(findings.delete().where(findings.c.version_id.in_(ids)))
        for position, (row, finding) in enumerate(verdicts):
            data = encode_finding(finding).SerializeToString()
            place = {"version_id": history.checkpoints[row].id, "position": position}
            connection.execute(findings.insert(), {**place, "data": data})
        new = [each for _, each in verdicts if each.is_alarm and _news(each) not in told]
        of_line = ALL_TRIALS.where(trials.c.id == line[0].trial_id)
        if new and (trial := connection.execute(of_line).first()):  # It may be in the trash.
            for alarm in new:
                announce_alarm(connection, Trial(*trial), alarm, line[-1].created_us)


def _with_new_parents(line: Sequence[Measured]) -> list[tuple[Measured | None, Measured]]:
    pairs: list[tuple[Measured | None, Measured]] = [(None, line[0])] if line else []
    pairs += pairwise(line)
    return [(parent, child) for parent, child in pairs if child.parent_id != _id_of(parent)]


def _id_of(parent: Measured | None) -> int:
    return parent.id if parent else _NO_PARENT


def _news(finding: Finding) -> tuple[str, int | None]:
    """Each spike is news. Any other fault lasts, and is told once, even if its step is refined."""
    return finding.kind, finding.step if finding.kind == "spike" else None
