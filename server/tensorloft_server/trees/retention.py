"""Ranking versions by their scores, and deleting the ancestors that a save's rule has expired."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft_server.runs.series.scores import logged_scores
from tensorloft_server.runs.tables import attempts as attempt_rows
from tensorloft_server.runs.tables import trials
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.ancestry import Ancestry
from tensorloft_server.runs.trials.attempts import ALL_ATTEMPTS, Attempt, Notice, State
from tensorloft_server.storage.catalog import batches
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees import tables, trash, versions
from tensorloft_server.trees.versions import Metric, Retention, StoredVersion

_REFS_NAMED: Final = 20
_ROW: Final = tables.versions.c
_MARKED: Final = sa.select(*_ROW["id", "retention_exempt", "warned_unscored"]).where(
    _ROW.trial_id == sa.bindparam("trial_id"), _ROW.retention_exempt | _ROW.warned_unscored
)
_SAVED_SINCE: Final = attempt_rows.alias()
_YET_TO_SAVE: Final = ALL_ATTEMPTS.where(
    attempt_rows.c.resumed_version_id.in_(sa.bindparam("ids", expanding=True)),
    attempt_rows.c.saver_id.is_(None),
).add_columns(
    sa.exists().where(
        _SAVED_SINCE.c.trial_id == attempt_rows.c.trial_id,
        _SAVED_SINCE.c.last_write_time > attempt_rows.c.begin_time,
        _SAVED_SINCE.c.last_save_time > attempt_rows.c.begin_time - _SAVED_SINCE.c.clock_offset_s,
    )
)


@dataclass(frozen=True)
class Expired:
    """The versions that a rule does not keep."""

    scored: list[StoredVersion]
    """These have been ranked, or the rule ranks nothing."""
    unscored: list[StoredVersion]


def check(rule: Retention) -> Retention:
    if rule.keep_last < 1 or (rule.keep_best and not rule.metric.tag):
        raise InvalidInput("keep_last must be at least 1, and keep_best needs a metric")
    return rule


def scores_of(
    connection: sa.Connection, candidates: Sequence[StoredVersion], tag: str
) -> dict[int, float]:
    """Return, by id, the score of each version that has one. It may be NaN."""
    by_trial = defaultdict(list)
    given = {each.id: each.given_metrics[tag] for each in candidates if tag in each.given_metrics}
    for each in candidates if len(given) < len(candidates) else ():
        if each.trial_id is not None:
            by_trial[each.trial_id].append(each)
    found: dict[int, float] = {}
    for trial_id, own in by_trial.items():
        found |= logged_scores(connection, trial_id, own, tag)
    return found | given


def best_first(
    oldest_first: Sequence[StoredVersion], scores: dict[int, float], metric: Metric
) -> list[StoredVersion]:
    """Return the versions whose score is a number, the first of equals first."""
    ranked = [each for each in oldest_first if not math.isnan(scores.get(each.id, math.nan))]
    return sorted(ranked, key=lambda each: scores[each.id] * (-1 if metric.maximize else 1))


def unranked(candidates: Sequence[StoredVersion], metric: Metric) -> NotFound:
    if not candidates:
        return NotFound(
            f"the current run has no checkpoint to rank by {metric.tag!r}; `trial.versions()` "
            "also lists the checkpoints that were abandoned"
        )
    return NotFound(
        f"none of the {len(candidates)} versions was saved at a step that has a value of "
        f"{metric.tag!r}; log that metric at the steps where you save, or pass it to `save` in "
        "`metrics=`"
    )


def expired(
    connection: sa.Connection,
    oldest_first: Sequence[StoredVersion],
    rule: Retention,
    protected: Collection[int] = (),
    saver: Attempt | None = None,
) -> Expired:
    """Apply the rule, or raise `NotFound` if it ranks by a metric that no version has."""
    older = [e for e in oldest_first[: -rule.keep_last] if not e.aliases and e.id not in protected]
    in_use = _in_use(connection, older, saver)
    older = [each for each in older if each.id not in in_use]
    if not (older and rule.keep_best):
        return Expired(older, [])
    scores = scores_of(connection, oldest_first, rule.metric.tag)
    if not (best := best_first(oldest_first, scores, rule.metric)[: rule.keep_best]):
        raise unranked(oldest_first, rule.metric)
    return Expired(
        [each for each in older if each.id in scores and each not in best],
        [each for each in older if each.id not in scores],
    )


def last_metric(connection: sa.Connection, which: sa.ColumnElement[bool]) -> Metric | None:
    """Return what retention ranks by in the `trials` chosen. If they differ, the newest choice."""
    own = tables.retention_metrics.c
    query = sa.select(own.tag, own.maximize).join(trials).where(which)
    row = connection.execute(query.order_by(own.changed_us.desc()).limit(1)).first()
    return Metric(row.tag.decode(), row.maximize) if row else None


def as_kept(connection: sa.Connection, trial_id: int, metric: Metric) -> Metric:
    """Return the metric with the direction of the trial's retention, unless one was chosen."""
    kept_by = last_metric(connection, trials.c.id == trial_id) if metric.by_name else None
    return kept_by if kept_by and kept_by.tag == metric.tag else metric


def _remember(connection: sa.Connection, trial_id: int, metric: Metric) -> None:
    if last_metric(connection, trials.c.id == trial_id) != metric:
        row = {"tag": metric.tag.encode(), "maximize": metric.maximize, "changed_us": now_us()}
        connection.execute(tables.retention_metrics.delete().filter_by(trial_id=trial_id))
        connection.execute(tables.retention_metrics.insert(), {"trial_id": trial_id, **row})


def apply(
    connection: sa.Connection, saved: StoredVersion, saver: Attempt | None, rule: Retention
) -> list[str]:
    """Apply the rule of a save to the new checkpoint's ancestors, and return any warnings."""
    assert saved.trial_id is not None
    every = versions.of_trial(connection, saved.trial_id)
    if saver is None:
        return _left_alone(saved, [each for each in every if each != saved])
    own = sorted((e for e in every if e.attempt_id == saver.id), key=lambda e: (e.saved_at, e.id))
    if own[-1] != saved:
        return []  # It came late, and newer versions may have been saved with another rule.
    warnings = []
    if rule.keep_best and rule.metric.has_direction:
        _remember(connection, saved.trial_id, replace(rule.metric, by_name=False))
    elif rule.keep_best and attempts.is_news(connection, saver, Notice.NO_DIRECTION):
        warnings.append(
            f"the metric name {rule.metric.tag!r} does not say whether lower or higher is better, "
            'so keep_best keeps the lowest values; pass mode="min" or "max"'
        )
    line, rolled_back, others = own, [], []
    newer = attempts.successors(connection, saver)
    if newer or len(own) < len(every):
        ancestry = Ancestry(connection, saved.trial_id)
        line = ancestry.inherited(saver, [each for each in every if each.attempt_id != saver.id])
        line += own
        for each in {each.declaration: each for each in newer}.values():
            theirs = {version.id for version in ancestry.inherited(each, line)}
            line = [version for version in line if version.id not in theirs]
        if not newer:
            ours = {each.id for each in line}
            others = [each for each in every if each.id not in ours and not each.aliases]
            rolled_back = ancestry.rolled_back(saver, others)
    marked = connection.execute(_MARKED, {"trial_id": saved.trial_id}).all()
    exempt = {row.id for row in marked if row.retention_exempt}
    warned = {row.id for row in marked if row.warned_unscored}
    _trash(connection, saved, saver, rule, line, [e for e in rolled_back if e.id not in exempt])
    warnings += _expire(connection, saved, saver, rule, line, exempt, warned)
    left = [each for each in others if each not in rolled_back and each.id not in exempt]
    if left and attempts.is_news(connection, saver, Notice.CHECKPOINTS_LEFT):
        warnings += _left_alone(saved, left)
    return warnings


def _expire(
    connection: sa.Connection,
    saved: StoredVersion,
    saver: Attempt,
    rule: Retention,
    line: Sequence[StoredVersion],
    exempt: Collection[int],
    warned: Collection[int],
) -> list[str]:
    """A version with no score is named in a warning by one save, and deleted by a later one."""
    try:
        protected = {saved.id, *exempt, *_newest_distinct(line, rule.keep_last)}
        found = expired(connection, line, rule, protected, saver)
    except NotFound as error:
        refs = _listed(line[:-1])
        return [f"{saved.ref} is saved, but no older version was deleted: {error}. Kept: {refs}"]
    dropped = found.scored + [each for each in found.unscored if each.id in warned]
    versions.expire(connection, [e for e in dropped if e.created_by == saved.created_by])
    others = [each for each in dropped if each.created_by != saved.created_by]
    trash.discard(connection, saved.created_by, others, permanent=False)
    if not (named := [each for each in found.unscored if each.id not in warned][:_REFS_NAMED]):
        return []
    _mark(connection, named, warned_unscored=True)
    return [
        f"no value of {rule.metric.tag!r} was measured on {_listed(named)}. keep_best cannot rank "
        "a checkpoint without a score, so the next save deletes each such checkpoint. Log the "
        "metric at the steps where you save, pass it to `save` in `metrics=`, or set an alias to "
        "keep a version"
    ]


def _newest_distinct(line: Sequence[StoredVersion], count: int) -> list[int]:
    """Return the ids of the newest checkpoints, counting a step's values once however often saved.

    Of such copies it gives the one that has the scores: the last by the launch that trained it.
    """
    originals: dict[tuple[int | None, bytes], StoredVersion] = {}
    for each in line:
        key = each.step, each.manifest_digest
        earlier = originals.pop(key, each)
        originals[key] = each if earlier.attempt_id == each.attempt_id else earlier
    return [each.id for each in originals.values()][-count:]


def _trash(
    connection: sa.Connection,
    saved: StoredVersion,
    saver: Attempt,
    rule: Retention,
    line: Sequence[StoredVersion],
    rolled_back: Sequence[StoredVersion],
) -> None:
    """Move what a rollback abandoned to the trash, unless it is among the run's best."""
    if not rolled_back:
        return
    kept = _in_use(connection, rolled_back, saver)
    if rule.keep_best:
        run = sorted([*line, *rolled_back], key=lambda each: each.id)
        ranked = best_first(run, scores_of(connection, run, rule.metric.tag), rule.metric)
        kept |= {each.id for each in ranked[: rule.keep_best] or rolled_back}
    going = [each for each in rolled_back if each.id not in kept]
    _mark(connection, going, retention_exempt=True)  # Whoever restores one wants it to stay.
    trash.discard(connection, saved.created_by, going, permanent=False)


def _in_use(
    connection: sa.Connection, candidates: Sequence[StoredVersion], saver: Attempt | None
) -> set[int]:
    """Return the ids of those that an attempt went on from or measures, and may need again."""
    found = set()
    for ids in batches([each.id for each in candidates]):
        for *row, has_trial_saved in connection.execute(_YET_TO_SAVE, {"ids": ids}):
            attempt = Attempt(*row)
            if attempt.current_state == State.RUNNING:
                is_rank = saver is not None and attempt.trial_id == saver.trial_id
                is_served = saver and is_rank and attempt.declaration == saver.declaration
            else:
                is_served = has_trial_saved or not attempt.is_declared
            if not is_served:
                found.add(attempt.resumed_version_id or 0)
    return found


def _mark(connection: sa.Connection, found: Sequence[StoredVersion], **flags: bool) -> None:
    for ids in batches([each.id for each in found]):
        connection.execute(tables.versions.update().where(_ROW.id.in_(ids)).values(flags))


def _left_alone(saved: StoredVersion, others: Sequence[StoredVersion]) -> list[str]:
    if not others:
        return []
    return [
        f"retention leaves {_listed(others)} alone, because retention deletes only this launch's "
        f"own checkpoints and the checkpoints that it resumed from, and {saved.ref} does not "
        "descend from those listed. Call `resume` to continue a run, or delete what you no longer "
        "need with `tensorloft rm`"
    ]


def _listed(found: Sequence[StoredVersion]) -> str:
    refs = ", ".join(f"{each.ref} (step {each.step})" for each in found[:_REFS_NAMED])
    return refs + (" and more" if len(found) > _REFS_NAMED else "")
