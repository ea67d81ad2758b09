"""What the calls about runs return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from tensorloft._values.hparams import decode_hparams
from tensorloft._values.table_rows import decode_rows
from tensorloft.proto.v1 import runs_pb2 as pb

State = Literal["running", "finished", "failed", "crashed", "unknown"]
STATES: Final[Mapping[int, State]] = {
    pb.ATTEMPT_STATE_UNSPECIFIED: "unknown",
    pb.ATTEMPT_STATE_RUNNING: "running",
    pb.ATTEMPT_STATE_FINISHED: "finished",
    pb.ATTEMPT_STATE_FAILED: "failed",
    pb.ATTEMPT_STATE_CRASHED: "crashed",
}
_KINDS: Final[Mapping[int, Literal["starts", "continues", "measures"]]] = {
    pb.ATTEMPT_KIND_STARTS: "starts",
    pb.ATTEMPT_KIND_CONTINUES: "continues",
    pb.ATTEMPT_KIND_MEASURES: "measures",
}


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One process that wrote to a trial. Fields that were not captured are None."""

    id: int
    state: State
    """An attempt is "failed" after an exception, SIGTERM or Ctrl-C, and "crashed" if its heartbeat
    stopped, as after SIGKILL.
    """
    user: str
    host: str
    command: str | None
    git_commit: str | None
    git_dirty: bool | None
    """Whether a tracked file differed from that commit."""
    resumed_from: str | None
    """The ref of the checkpoint that the attempt resumed from, or that it measured."""
    resumed_step: int | None
    abandoned: bool
    """Whether all its points are hidden from the trial's curves. Pass `attempt=` to read them."""
    kind: Literal["starts", "continues", "measures"] | None = None
    """The kind of launch that the attempt declared, or None if it declared nothing."""
    hparams: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)
    """The hyperparameters that it logged, merged over those of the launches that it resumed."""
    began: datetime
    ended: datetime | None
    """For a crashed attempt, the time at which the server last heard from it."""
    error: str | None = field(default=None, repr=False)
    """Why the attempt failed or crashed. The first line names an exception, a signal, an exit
    status or the lost heartbeat. Any traceback follows.
    """
    exit_code: int | None = None
    """0 if the attempt finished, 1 after an exception, 128 plus the number of a signal, or the
    status that `sys.exit` gave. None while it runs, after a crash, or if it reported no code.
    """
    last_step: int | None = None
    """The highest step that the attempt logged or saved."""


@dataclass(frozen=True)
class TrialInfo:
    """The description of a trial that listings return."""

    id: int
    name: str
    experiment: str
    created: datetime
    updated: datetime
    """When the trial last received data."""
    state: State = "unknown"
    user: str = ""
    """The user who last launched the trial. Empty if that is not known."""
    forked_from: str | None = None
    """For a fork, the ref of the other trial's checkpoint that it started from."""
    labels: list[str] = field(default_factory=list, hash=False)
    note: str = ""


@dataclass(frozen=True)
class Experiment:
    """A named group of trials."""

    id: int
    name: str
    created: datetime
    trials: list[TrialInfo]
    """Oldest first."""


@dataclass(frozen=True)
class SeriesInfo:
    """Describes a series: the values that one trial logged under one tag."""

    trial: str
    tag: str
    plugin: str
    """The TensorBoard plugin that draws it, such as "scalars" or "images"."""
    point_count: int
    """The number of points written, including hidden points."""


@dataclass(frozen=True, eq=False)
class Scalars:
    """A scalar curve, as arrays of equal length."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    wall_times: NDArray[np.float64]
    """Seconds since the epoch."""

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(frozen=True)
class ScalarSummary:
    """The summary of a curve. `least` and `greatest` ignore NaN, unless every value is NaN."""

    count: int
    last: float
    last_step: int
    least: float
    least_step: int
    greatest: float
    greatest_step: int


@dataclass(frozen=True)
class TrialSummary:
    """A trial with its hyperparameters and a summary of each curve."""

    id: int
    name: str
    hparams: Mapping[str, Any]
    scalars: Mapping[str, ScalarSummary]
    """The summary of each curve, by tag."""
    experiment: str = ""
    state: State = "unknown"
    user: str = ""
    labels: list[str] = field(default_factory=list, hash=False)
    note: str = ""
    created: datetime | None = None
    updated: datetime | None = None
    """When the trial last received data."""


@dataclass(frozen=True, kw_only=True)
class LoggedImage:
    """One image of a series."""

    step: int
    wall_time: float
    encoded: bytes = field(repr=False)
    """A PNG, JPEG or GIF file."""
    width: int
    height: int
    """Width and height are 0 if the writer did not record them."""
    caption: str = ""


@dataclass(frozen=True, kw_only=True)
class LoggedText:
    """One text of a series."""

    step: int
    wall_time: float
    text: str


@dataclass(frozen=True, kw_only=True)
class LoggedTable:
    """One table of a series."""

    step: int
    wall_time: float
    columns: list[str]
    rows: list[dict[str, Any]] = field(repr=False)
    """Each row is a dict from column name to cell, as `pandas.DataFrame` accepts."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LoggedHistogram:
    """One histogram of a series. It has one more edge than counts."""

    step: int
    wall_time: float
    edges: NDArray[np.float64]
    counts: NDArray[np.float64]


def decode_trial(message: pb.Trial) -> TrialInfo:
    created, updated = message.create_time.ToDatetime(UTC), message.update_time.ToDatetime(UTC)
    return TrialInfo(
        message.id,
        message.name,
        message.experiment_name,
        created,
        updated,
        STATES[message.state],
        message.user,
        message.forked_from or None,
        list(message.labels),
        message.note,
    )


def decode_experiment(message: pb.Experiment, trials: list[TrialInfo]) -> Experiment:
    return Experiment(message.id, message.name, message.create_time.ToDatetime(UTC), trials)


def decode_summary(message: pb.TrialSummary) -> TrialSummary:
    scalars = {
        each.tag: ScalarSummary(*(getattr(each, name) for name in ScalarSummary.__match_args__))
        for each in message.scalars
    }
    trial, hparams = message.trial, decode_hparams(message.hparams)
    return TrialSummary(
        trial.id,
        trial.name,
        hparams,
        scalars,
        trial.experiment_name,
        STATES[trial.state],
        trial.user,
        list(trial.labels),
        trial.note,
        trial.create_time.ToDatetime(UTC),
        trial.update_time.ToDatetime(UTC),
    )


def decode_attempt(message: pb.Attempt) -> Attempt:
    origin, cause = message.origin, message.cause
    exit_code = 0 if message.state == pb.ATTEMPT_STATE_FINISHED else None
    return Attempt(
        id=message.id,
        state=STATES[message.state],
        user=message.user,
        host=origin.host,
        command=origin.command or None,
        git_commit=origin.git_commit or None,
        git_dirty=origin.git_dirty if origin.HasField("git_dirty") else None,
        resumed_from=message.resumed_from or None,
        resumed_step=message.resumed_step if message.HasField("resumed_step") else None,
        abandoned=message.abandoned,
        kind=_KINDS.get(message.kind),
        hparams=decode_hparams(message.hparams),
        began=message.begin_time.ToDatetime(UTC),
        ended=message.end_time.ToDatetime(UTC) if message.HasField("end_time") else None,
        error=f"{cause.summary}\n\n{cause.traceback}".strip() or None,
        exit_code=cause.exit_code if cause.HasField("exit_code") else exit_code,
        last_step=message.last_step if message.HasField("last_step") else None,
    )


def decode_image(point: pb.MediaPoint) -> LoggedImage:
    image = point.image
    return LoggedImage(
        step=point.step,
        wall_time=point.wall_time,
        encoded=image.encoded,
        width=image.width,
        height=image.height,
        caption=image.caption,
    )


def decode_text(point: pb.MediaPoint) -> LoggedText:
    return LoggedText(step=point.step, wall_time=point.wall_time, text=point.text)


def decode_table(point: pb.MediaPoint) -> LoggedTable:
    columns, rows = list(point.table.columns), decode_rows(point.table.rows_json)
    return LoggedTable(step=point.step, wall_time=point.wall_time, columns=columns, rows=rows)


def decode_histogram(point: pb.MediaPoint) -> LoggedHistogram:
    edges, counts = np.array(point.histogram.edges), np.array(point.histogram.counts)
    return LoggedHistogram(step=point.step, wall_time=point.wall_time, edges=edges, counts=counts)
