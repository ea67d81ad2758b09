"""How a trial's checkpoints stand: which are abandoned, their scores, and which is the best."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from tensorloft_server.runs.tables import trials
from tensorloft_server.runs.trials.lineage import Line
from tensorloft_server.trees import retention, versions
from tensorloft_server.trees.versions import Metric, StoredVersion


class Best(NamedTuple):
    """The best checkpoint of a run, and the metric that says so."""

    version: StoredVersion
    metric: Metric


class Standings:
    """One trial's checkpoints, in one snapshot. The caller has checked who may see the trial."""

    def __init__(self, connection: sa.Connection, line: Line) -> None:
        self._connection = connection
        self._line = line
        self.oldest_first = line.in_order(versions.of_trial(connection, line.trial_id))
        self.on_line = line.on_line(self.oldest_first)

    def best(self, otherwise: Sequence[Metric]) -> Best | None:
        """Rank by retention's metric, or else by the first of `otherwise` that gives any score."""
        kept_by = retention.last_metric(self._connection, trials.c.id == self._line.trial_id)
        run = self._line.in_order(self._line.of_run(self.oldest_first))
        for metric in [kept_by] if kept_by else otherwise:
            scores = retention.scores_of(self._connection, self.oldest_first, metric.tag)
            if ranked := retention.best_first(run, scores, metric):
                return Best(ranked[0], metric)
        return None

    def scores(self, some: Sequence[StoredVersion], tag: str) -> dict[int, float]:
        """Return, by id, the score of each of these checkpoints that has one."""
        steps = {each.step for each in some}
        rivals = [each for each in self.oldest_first if each.step in steps]
        found = retention.scores_of(self._connection, rivals, tag)
        return {each.id: found[each.id] for each in some if each.id in found}
