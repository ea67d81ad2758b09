"""Ranking versions by their scores, and choosing which to keep."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft_server.runs.series.scores import logged_scores
from tensorloft_server.runs.tables import attempts
from tensorloft_server.runs.trials.attempts import State
from tensorloft_server.runs.trials.lineage import Line
from tensorloft_server.storage.catalog import batches
from tensorloft_server.trees import tables, trash, versions
from tensorloft_server.trees.versions import Metric, Retention, StoredVersion

_REFS_NAMED: Final = 20


@dataclass(frozen=True)
class Expired:
    """The versions that a rule does not keep."""

    scored: list[StoredVersion]
    """These have been ranked, or the rule ranks nothing."""
    unscored: list[StoredVersion]


class Ranking:
    """Some versions, in the order of their trials' lines, and their scores."""

    def __init__(self, connection: sa.Connection, candidates: Sequence[StoredVersion]) -> None:
        self._connection = connection
        self._by_trial: dict[int, list[StoredVersion]] = defaultdict(list)
        for version in candidates:
            if version.trial_id is not None:
                self._by_trial[version.trial_id].append(version)
        self._lines = {trial_id: Line(connection, trial_id) for trial_id in self._by_trial}
        self.oldest_first = sorted(candidates, key=lambda version: version.id)
        if self._lines:
            self.oldest_first.sort(key=self._made_at)

    def scores(self, tag: str) -> dict[int, float]:
        """Return, by id, the score of each version that has one. It may be NaN."""
        found = {}
        for trial_id, own in self._by_trial.items():
            found.update(logged_scores(self._connection, self._lines[trial_id], own, tag))
        return found | {e.id: e.metrics[tag] for e in self.oldest_first if tag in e.metrics}

    def best_first(self, scores: dict[int, float], metric: Metric) -> list[StoredVersion]:
        """Return the versions whose score is a number, or raise `NotFound` if there are none."""
        ranked = [
            e for e in reversed(self.oldest_first) if not math.isnan(scores.get(e.id, math.nan))
        ]
        if not ranked:
            raise NotFound(
                f"none of the {len(self.oldest_first)} versions was saved at a step that has a "
                f"value of {metric.tag!r}; log that metric at the steps that you save, or give it "
                "to `save` in `metrics`"
            )
        return sorted(ranked, key=lambda each: scores[each.id] * (-1 if metric.maximize else 1))

    def expired(self, rule: Retention, protected: Collection[int] = ()) -> Expired:
        """Apply the rule, or raise `NotFound` if it ranks by a metric that no version has.

        `keep_last` counts along the line, and then takes abandoned versions while it has room.
        """
        on_line = {
            version.id
            for trial_id, own in self._by_trial.items()
            for version in self._lines[trial_id].on_line(own)
        }
        order = sorted(self.oldest_first, key=lambda e: e.trial_id is None or e.id in on_line)
        older = [e for e in order[: -rule.keep_last] if not e.aliases and e.id not in protected]
        in_use = self._resume_points(older)
        older = [each for each in older if each.id not in in_use]
        if not (older and rule.keep_best):
            return Expired(older, [])
        scores = self.scores(rule.metric.tag)
        best = {each.id for each in self.best_first(scores, rule.metric)[: rule.keep_best]}
        return Expired(
            [each for each in older if each.id in scores and each.id not in best],
            [each for each in older if each.id not in scores],
        )

    def _made_at(self, version: StoredVersion) -> float:
        line = self._lines.get(version.trial_id or 0)
        return line.made_at(version) if line else version.saved_at

    def _resume_points(self, candidates: Sequence[StoredVersion]) -> set[int]:
        """Return the ids of those that an attempt resumed from, and that it may need again."""
        query = sa.select(attempts.c.trial_id).distinct()
        lines = dict(self._lines)
        for ids in batches([each.id for each in candidates]):
            forks = query.where(attempts.c.resumed_version_id.in_(ids))
            for trial_id in self._connection.scalars(forks).all():
                lines[trial_id] = lines.get(trial_id) or Line(self._connection, trial_id)
        found: set[int] = set()
        for line in lines.values():
            savers = [each for each in line.attempts.values() if each.has_saved]
            for attempt in line.attempts.values():
                if attempt.has_saved or attempt.resumed_step is None:
                    continue
                since = [e for e in savers if e.made_at(e.last_save_time or 0) > attempt.begin_time]
                # Another rank's checkpoint serves it too, and anyone's does once it has ended.
                if attempt.current_state == State.RUNNING:
                    since = [each for each in since if each.resumed_step == attempt.resumed_step]
                if not since:
                    found.update(each.id for each in candidates if line.resumed_from(attempt, each))
        return found


def check(rule: Retention) -> Retention:
    if rule.keep_last < 1 or (rule.keep_best and not rule.metric.tag):
        raise InvalidInput("keep_last must be at least 1, and keep_best needs a metric")
    return rule


def exempt_ids(connection: sa.Connection, trial_id: int) -> set[int]:
    """Return those of a trial's versions that were stored before retention could reach them."""
    rows = tables.versions.c
    query = sa.select(rows.id).where(rows.trial_id == trial_id, rows.retention_exempt)
    return set(connection.scalars(query))


def apply(connection: sa.Connection, saved: StoredVersion, rule: Retention) -> list[str]:
    """Delete what the rule of a save does not keep of its trial, and return any warnings.

    A version with no score is named in a warning by one save, and deleted only by a later one.
    """
    assert saved.trial_id is not None
    ranking = Ranking(connection, versions.of_trial(connection, saved.trial_id))
    if ranking.oldest_first[-1].id != saved.id:
        return []  # It came late, and newer versions may have been saved with another rule.
    try:
        expired = ranking.expired(rule, {saved.id, *exempt_ids(connection, saved.trial_id)})
    except NotFound as error:
        refs = _listed(ranking.oldest_first[:-1])
        return [f"{saved.ref} is saved, but no older version was deleted: {error}. Kept: {refs}"]
    rows = tables.versions.c
    query = sa.select(rows.id).where(rows.trial_id == saved.trial_id, rows.warned_unscored)
    warned = set(connection.scalars(query))
    dropped = expired.scored + [each for each in expired.unscored if each.id in warned]
    drop(connection, saved.created_by, dropped)
    if not (named := [each for each in expired.unscored if each.id not in warned][:_REFS_NAMED]):
        return []
    ours = tables.versions.update().where(rows.id.in_([each.id for each in named]))
    connection.execute(ours.values(warned_unscored=True))
    return [
        f"no value of {rule.metric.tag!r} was measured on {_listed(named)}, so keep_best cannot "
        "rank that, and the next save deletes it. Log the metric at the steps that you save, give "
        "it to `save` in `metrics`, or keep a version with an alias"
    ]


def drop(connection: sa.Connection, username: str, expired: Sequence[StoredVersion]) -> int:
    """Remove what a user's own rule has expired. What others saved goes to the trash."""
    own = [each for each in expired if each.created_by == username]
    versions.expire(connection, own)
    others = [each for each in expired if each.created_by != username]
    return len(own) + trash.discard(connection, username, others, permanent=False)


def _listed(found: Sequence[StoredVersion]) -> str:
    refs = ", ".join(f"{each.ref} (step {each.step})" for each in found[:_REFS_NAMED])
    return refs + (" and more" if len(found) > _REFS_NAMED else "")
