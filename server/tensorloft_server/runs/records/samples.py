"""Storing and reading an attempt's system metrics, which are thinned as they age."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft_server.runs.record_tables import attempt_samples as table
from tensorloft_server.runs.trials.attempts import Attempt, check_time
from tensorloft_server.storage.catalog import batches

_MOST_SAMPLES: Final = 2000
_NEWEST_KEPT: Final = 500
_OLDER_KEPT: Final = 1000
_MOST_NAMES: Final = 100
_NAME_CHARACTERS: Final = 100


@dataclass(frozen=True)
class Sample:
    """What was measured at one time."""

    wall_time: float
    values: Mapping[str, float]

    def __post_init__(self) -> None:
        check_time(self.wall_time, "a sample's wall_time")
        if not self.wall_time:
            raise InvalidInput("a sample has no wall_time; pass seconds since the epoch")
        if len(self.values) > _MOST_NAMES:
            raise InvalidInput(
                f"a sample has {len(self.values):,} values; pass at most {_MOST_NAMES}"
            )
        for name, value in self.values.items():
            if not (0 < len(name) <= _NAME_CHARACTERS and math.isfinite(value)):
                raise InvalidInput(
                    f"the system metric {name[:_NAME_CHARACTERS]!r} is {value}; a system metric "
                    f"needs a name of 1 to {_NAME_CHARACTERS} characters and a finite value"
                )


class Curve(NamedTuple):
    """One system metric, as columns of equal length."""

    wall_times: list[float]
    values: list[float]


def append(
    connection: sa.Connection, attempt_id: int, count: int, last_us: int, samples: Sequence[Sample]
) -> dict[str, object]:
    """Store those after `last_us`, and return the changes to the attempt's `attempt_records`."""
    rows = []
    for sample in samples:
        if (time_us := round(sample.wall_time * 1e6)) > last_us:
            data = json.dumps(sample.values, separators=(",", ":")).encode()
            rows.append({"attempt_id": attempt_id, "time_us": (last_us := time_us), "data": data})
    if not rows:
        return {}
    connection.execute(table.insert(), rows)
    if (count := count + len(rows)) > _MOST_SAMPLES:
        count -= _thin(connection, attempt_id)
    return {"sample_count": count, "sampled_us": last_us}


def read(connection: sa.Connection, attempt: Attempt) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    query = sa.select(table.c.time_us, table.c.data).filter_by(attempt_id=attempt.id)
    for time_us, data in connection.execute(query.order_by(table.c.time_us)):
        for name, value in json.loads(data).items():
            if name not in curves and len(curves) < _MOST_NAMES:
                curves[name] = Curve([], [])
            if curve := curves.get(name):
                curve.wall_times.append(time_us / 1e6 + attempt.clock_offset_s)
                curve.values.append(value)
    return dict(sorted(curves.items()))


def _thin(connection: sa.Connection, attempt_id: int) -> int:
    """Keep the newest samples, and the older ones evenly spaced. Return how many have gone."""
    own = table.c.attempt_id == attempt_id
    query = sa.select(table.c.time_us).where(own).order_by(table.c.time_us)
    older = connection.scalars(query).all()[:-_NEWEST_KEPT]
    first_us, span_us = older[0], older[-1] - older[0] + 1
    kept = {(each - first_us) * _OLDER_KEPT // span_us: each for each in reversed(older)}
    gone = sorted(set(older) - set(kept.values()))
    for times in batches(gone):
        connection.execute(table.delete().where(own, table.c.time_us.in_(times)))
    return len(gone)
