"""Ranking versions by a metric, and choosing which to keep."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft_server.runs.service import Runs
from tensorloft_server.trees.versions import StoredVersion


@dataclass(frozen=True)
class Metric:
    tag: str
    maximize: bool


def ranked(
    runs: Runs, oldest_first: Sequence[StoredVersion], metric: Metric
) -> list[tuple[StoredVersion, float]]:
    """Return the versions whose step has the metric, best first, or raise `NotFound`.

    A step that was saved twice, as after a resume, has the value that was logged last. So only
    the newer of its versions is ranked.
    """
    by_trial: dict[int, dict[int, StoredVersion]] = defaultdict(dict)
    for version in oldest_first:
        if version.trial_id is not None and version.step is not None:
            by_trial[version.trial_id][version.step] = version
    scored = [
        (by_step[step], value)
        for trial_id, by_step in by_trial.items()
        for step, value in runs.values_at(trial_id, metric.tag, list(by_step)).items()
        if not math.isnan(value)
    ]
    if not scored:
        raise NotFound(
            f"none of the {len(oldest_first)} versions was saved at a step that has a value of "
            f"{metric.tag!r}; log that metric at the steps that you save"
        )
    sign = -1 if metric.maximize else 1
    return sorted(scored, key=lambda pair: (sign * pair[1], -pair[0].id))


def surplus(
    runs: Runs,
    oldest_first: Sequence[StoredVersion],
    keep_last: int,
    keep_best: int,
    metric: Metric,
) -> list[StoredVersion]:
    """Return the versions that are neither among the newest nor among the best."""
    if keep_last < 1 or (keep_best and not metric.tag):
        raise InvalidInput("keep_last must be at least 1, and keep_best needs a metric")
    older = oldest_first[:-keep_last]
    if not (older and keep_best):
        return list(older)
    best = {version.id for version, _ in ranked(runs, oldest_first, metric)[:keep_best]}
    return [version for version in older if version.id not in best]
