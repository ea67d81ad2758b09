"""Scores that are added to a version after it was saved."""

import json
import time
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import METADATA_BYTES
from tensorloft_server.access.caller import Caller
from tensorloft_server.runs.series import appending, summaries
from tensorloft_server.runs.series.batch_builder import BatchBuilder
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.scores import scores_by_tag
from tensorloft_server.runs.trials import attempts
from tensorloft_server.runs.trials.attempts import SCORING_KEY, Kind, Report, ResumePoint, State
from tensorloft_server.trees import tables, versions
from tensorloft_server.trees.versions import StoredVersion

_MOST_EVALUATED_TAGS = 1000


def resume_point_of(version: StoredVersion) -> ResumePoint:
    saved_by = version.attempt_key or "", version.id, version.trial_id, version.saved_at
    return ResumePoint(version.ref, version.step, *saved_by)


def add(
    connection: sa.Connection, caller: Caller, version: StoredVersion, scores: Mapping[str, float]
) -> None:
    """Put scores in a version's metrics, and on its trial's curves at its step."""
    if not scores or "" in scores:
        raise InvalidInput(
            'pass at least one score, and a name for each score, as in {"accuracy": 0.9}'
        )
    if version.trial_id is not None:
        appending.lock_trial(connection, version.trial_id)
    row = tables.versions.c.id == version.id
    given = sa.select(tables.versions.c.metrics_json).where(row).with_for_update(key_share=True)
    text = json.dumps(json.loads(connection.scalar(given) or "{}") | dict(scores), sort_keys=True)
    METADATA_BYTES.check(len(text), "the dict of metrics")
    connection.execute(tables.versions.update().where(row).values(metrics_json=text))
    if version.trial_id is None or version.step is None:
        return
    now, key = time.time(), f"{SCORING_KEY}{version.id}/{caller.user_id}"
    if (attempt := attempts.find(connection, caller, version.trial_id, key)) is None:
        report = Report(version.trial_id, key, State.FINISHED, kind=Kind.MEASURES)
        attempt = attempts.begin(connection, caller, report, resume_point_of(version))
        attempts.record_report(connection, attempt, report)
    points = BatchBuilder()
    for place, (tag, value) in enumerate(scores.items()):
        point = Columns.of([version.step], [now], [value])
        points.add_scalars(summaries.scalar(tag, 0.0), point, np.full(1, place))
    writer = appending.take_writer(connection, version.trial_id, False, key, attempt=attempt)
    appending.append(connection, writer, points.batch(now), attempt)


def rescore(
    connection: sa.Connection, trial_id: int, tags: Collection[str], steps: Sequence[int]
) -> None:
    """Copy what evaluators logged into `Version.metrics`; with no tags, check what is there.

    The copy is only shown. Ranking reads the points, so a copy that is stale deletes nothing.
    """
    every, at = versions.of_trial(connection, trial_id), set(steps)
    changed = [each for each in every if (each.step in at if tags else each.evaluated_metrics)]
    if not changed:
        return
    tags = list(tags or {tag for each in changed for tag in each.evaluated_metrics})
    at = {each.step or 0 for each in changed}
    rivals = [each for each in every if each.step in at]
    found = scores_by_tag(connection, trial_id, rivals, tags[:_MOST_EVALUATED_TAGS])
    for each in changed:
        kept = {tag: value for tag, value in each.evaluated_metrics.items() if tag not in found}
        new = {tag: scores[each.id] for tag, scores in found.items() if each.id in scores}
        if not steps:
            new = {tag: value for tag, value in new.items() if tag in each.evaluated_metrics}
        text = json.dumps(kept | new, sort_keys=True)
        if text != each.evaluated_json and len(text) <= METADATA_BYTES.maximum:
            row = tables.versions.update().filter_by(id=each.id)
            connection.execute(row.values(evaluated_json=text))
