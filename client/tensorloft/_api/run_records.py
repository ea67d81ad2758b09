"""What the calls about runs return."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from tensorloft._values.hparams import decode_hparams
from tensorloft.proto.v1 import runs_pb2 as pb


@dataclass(frozen=True)
class TrialInfo:
    id: int
    name: str
    experiment: str
    created: datetime
    updated: datetime
    """When it last received data."""


@dataclass(frozen=True)
class Experiment:
    id: int
    name: str
    created: datetime
    trials: list[TrialInfo]
    """Oldest first."""


@dataclass(frozen=True)
class SeriesInfo:
    trial: str
    tag: str
    plugin: str
    """The TensorBoard plugin that draws it, such as "scalars" or "images"."""
    point_count: int
    """Every point written, hidden ones too."""


@dataclass(frozen=True, eq=False)
class Scalars:
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    wall_times: NDArray[np.float64]
    """Seconds since the epoch."""

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(frozen=True)
class ScalarSummary:
    """`least` and `greatest` pass over NaN, unless there is nothing else."""

    count: int
    last: float
    last_step: int
    least: float
    least_step: int
    greatest: float
    greatest_step: int


@dataclass(frozen=True)
class TrialSummary:
    id: int
    name: str
    hparams: Mapping[str, bool | int | float | str]
    scalars: Mapping[str, ScalarSummary]
    """By tag."""


def decode_trial(message: pb.Trial) -> TrialInfo:
    created, updated = message.create_time.ToDatetime(UTC), message.update_time.ToDatetime(UTC)
    return TrialInfo(message.id, message.name, message.experiment_name, created, updated)


def decode_experiment(message: pb.Experiment, trials: list[TrialInfo]) -> Experiment:
    return Experiment(message.id, message.name, message.create_time.ToDatetime(UTC), trials)


def decode_summary(message: pb.TrialSummary) -> TrialSummary:
    # TensorBoard keeps every number as a float, and `range(layers)` wants its integer back.
    hparams = {
        name: int(value)
        if type(value) is float and value % 1 == 0 and abs(value) < 2**53
        else value
        for name, value in decode_hparams(message.hparams).items()
    }
    scalars = {
        each.tag: ScalarSummary(*(getattr(each, name) for name in ScalarSummary.__match_args__))
        for each in message.scalars
    }
    return TrialSummary(message.trial.id, message.trial.name, hparams, scalars)
