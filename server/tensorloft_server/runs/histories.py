"""A trial's history, as its page shows it: the attempts, and what they logged that is abandoned."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft._values.hparams import Hparam
from tensorloft_server.runs.series.batch import SCALARS_PLUGIN
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.curves import Curve
from tensorloft_server.runs.series.run_hparams import AttemptHparams
from tensorloft_server.runs.series.source import Selection, SeriesKind
from tensorloft_server.runs.series.stored import selected
from tensorloft_server.runs.series.stored_points import Finder, StoredPoints
from tensorloft_server.runs.tables import attempts as attempt_rows
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.attempts import Attempt, Kind
from tensorloft_server.runs.trials.lineage import FORK_WRITER, LEAST_STEP, Line, Writer

_MOST_BRANCHES: Final = 5


class Branch(NamedTuple):
    """Points that are drawn beside a trial's curve."""

    attempt_id: int
    """0 if they came from an event file."""
    points: Columns


class Branched(NamedTuple):
    """A sample of a trial's curve, and of its branches."""

    shown: Columns
    branches: Sequence[Branch]


class History:
    """One trial, in one snapshot of the catalog. The caller has checked who may see the trial."""

    def __init__(self, connection: sa.Connection, trial_id: int) -> None:
        self._connection = connection
        self.line = Line(connection, trial_id)
        self.attempts = attempts.listed(list(self.line.attempts.values()))
        self.numbers = {each.id: number for number, each in enumerate(self.attempts, 1)}

    def tags(self) -> list[str]:
        """Return the tag of every curve, including those that only abandoned attempts have."""
        selection = Selection([self.line.trial_id], SCALARS_PLUGIN)
        return [e.tag.decode() for e in selected(self._connection, SeriesKind.SCALAR, selection)]

    def curves(
        self, tags: Collection[str], most_points: int, attempt: Attempt | None = None
    ) -> dict[str, Branched]:
        """Return each tag's curve, with all that `attempt` logged or else with abandoned points."""
        finder, found = Finder(self._connection), {}
        selection = Selection([self.line.trial_id], SCALARS_PLUGIN, tags)
        for row in selected(self._connection, SeriesKind.SCALAR, selection):
            stored = finder.of(row)
            curve = Curve(stored, self.line.writers)
            if attempt:
                own = [each.as_stored() for each in self._writers if each.attempt_id == attempt.id]
                branches = [Branch(attempt.id, Curve(stored, own).sample(most_points))]
            else:
                longest = sorted(self._abandoned(curve, stored), reverse=True)[:_MOST_BRANCHES]
                branches = [
                    Branch(e.attempt_id, Curve(stored, [e.as_stored()]).sample(most_points, step))
                    for *_, e, step in longest
                ]
            found[row.tag.decode()] = Branched(curve.sample(most_points), branches)
        return found

    def hparams(self, attempt: Attempt) -> dict[str, Hparam]:
        return self._hparams.of(attempt)

    def changed_hparams(self, attempt: Attempt) -> dict[str, tuple[Hparam, Hparam]]:
        """Return the old and the new value of each that an attempt changed as it resumed."""
        if attempt.kind != Kind.CONTINUES or attempt.is_fork:
            return {}
        old, new = self._hparams.of_parent(attempt), self._hparams.of(attempt)
        # As text, a NaN equals itself.
        return {k: (old[k], v) for k, v in new.items() if k in old and str(old[k]) != str(v)}

    def _abandoned(
        self, curve: Curve, stored: StoredPoints
    ) -> Iterator[tuple[bool, int, Writer, int]]:
        """Yield the writers of this run whose last points are hidden, and the step they branch at.

        The first two items rank them. A rollback that somebody chose matters more than the steps
        that a preemption lost.
        """
        every = self.line.attempts
        chosen = {each.resumed_step for each in every.values() if each.rolls_back}
        starts = [
            each for each in self.line.launches[:1] if each.kind == Kind.STARTS or each.is_fork
        ]
        starts += [each for each in every.values() if each.restarted]
        run_began = max((each.begin_time for each in starts), default=0.0)
        for writer in self._writers:
            chunks, attempt = stored.written.get(writer.id), every.get(writer.attempt_id)
            if not chunks or (attempt and not attempt.trains) or writer.last_write_time < run_began:
                continue
            share = curve.share_of(writer.id)
            step = max(share.last_shown if share else LEAST_STEP, min(e.min_step for e in chunks))
            if (lost := max(each.max_step for each in chunks) - step) > 0:
                yield share is None or step in chosen, lost, writer, step

    @cached_property
    def _writers(self) -> list[Writer]:
        return [each for each in self.line.writers if each.name != FORK_WRITER]

    @cached_property
    def _hparams(self) -> AttemptHparams:
        every = list(self.line.attempts.values())
        return AttemptHparams(self._connection, self.line.trial_id, every)


def last_alive_us(connection: sa.Connection, trial_id: int) -> int:
    """Return when an attempt of the trial last reported, or until when one counts as running."""
    times = map(sa.func.max, attempt_rows.c["heard_us", "alive_until_us"])
    query = sa.select(*times).where(attempt_rows.c.trial_id == trial_id)
    return max(each or 0 for each in connection.execute(query).one())
