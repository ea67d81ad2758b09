"""Messages of `RunService` to and from the service's values."""

import time
from dataclasses import asdict

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._values.hparams import decode_hparams, encode_hparams
from tensorloft._values.labels import checked_labels, checked_note
from tensorloft._values.table_rows import decode_rows
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft_server.access.handlers import timestamp
from tensorloft_server.runs.event_files.files import EventFile
from tensorloft_server.runs.event_files.records import Damage
from tensorloft_server.runs.logged import LoggedBatch
from tensorloft_server.runs.series import scalar_rows, summaries
from tensorloft_server.runs.series.batch import checked_tag
from tensorloft_server.runs.series.batch_builder import BatchBuilder
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.queries import PointQuery, TrialSummary
from tensorloft_server.runs.service import Experiment, ListedAttempt, Trial
from tensorloft_server.runs.trials.annotations import Annotation
from tensorloft_server.runs.trials.attempts import (
    Cause,
    Kind,
    Origin,
    Report,
    ResumePoint,
    State,
    check_time,
)
from tensorloft_server.runs.trials.causes import NOT_GIVEN
from tensorloft_server.runs.trials.lineage import GREATEST_STEP, LEAST_STEP
from tensorloft_server.runs.trials.registry import ResumePolicy


def encode_experiment(experiment: Experiment) -> pb.Experiment:
    return pb.Experiment(
        id=experiment.id,
        name=experiment.name,
        workspace_id=experiment.workspace_id,
        create_time=timestamp(experiment.created_us),
        trial_count=experiment.trial_count,
    )


def encode_trial(trial: Trial) -> pb.Trial:
    return pb.Trial(
        id=trial.id,
        name=trial.name,
        experiment_id=trial.experiment_id,
        experiment_name=trial.experiment_name,
        create_time=timestamp(trial.created_us),
        update_time=timestamp(trial.updated_us),
        state=pb.AttemptState.ValueType(trial.current_state),
        user=trial.username,
        tree_name=trial.tree_name,
        forked_from=trial.forked_from,
        labels=trial.labels,
        note=trial.note,
    )


def encode_attempt(listed: ListedAttempt, cause: Cause | None) -> pb.Attempt:
    attempt, abandoned, hparams = listed
    state = attempt.current_state
    end_us = int(attempt.end_time * 1e6) if attempt.end_time else attempt.heard_us
    return pb.Attempt(
        id=attempt.id,
        state=pb.AttemptState.ValueType(state),
        user=attempt.username,
        origin=pb.AttemptOrigin(**asdict(attempt.origin)),
        begin_time=timestamp(int(attempt.begin_time * 1e6)),
        end_time=None if state == State.RUNNING else timestamp(end_us),
        resumed_from=attempt.resumed_ref,
        resumed_step=attempt.resumed_step,
        abandoned=abandoned,
        kind=pb.AttemptKind.ValueType(attempt.kind),
        hparams=encode_hparams(hparams),
        cause=pb.Cause(**asdict(cause)) if cause else None,
        last_step=attempt.last_step,
    )


def decode_report(request: pb.ReportAttemptRequest) -> Report:
    if not State.RUNNING <= request.state <= State.CRASHED:
        raise InvalidInput("the attempt's state must be RUNNING, FINISHED, FAILED or CRASHED")
    if not min(Kind) <= request.kind <= max(Kind):
        raise InvalidInput(
            f"the attempt's kind is {request.kind}; pass STARTS, CONTINUES or MEASURES"
        )
    origin, resumed = request.origin, request.resumed
    is_dirty = origin.git_dirty if origin.HasField("git_dirty") else None
    step = resumed.step if resumed.HasField("step") else None
    return Report(
        request.trial_id,
        request.attempt_key,
        State(request.state),
        request.timeout_s,
        request.begin_time,
        request.end_time,
        Origin(origin.host, origin.command, origin.git_commit, is_dirty),
        ResumePoint(
            resumed.ref,
            step,
            resumed.attempt_key,
            save_time=resumed.save_time or None,
            is_chosen=resumed.chosen,
        ),
        request.send_time,
        Kind(request.kind),
        _decode_cause(request.cause) if request.HasField("cause") else None,
    )


def _decode_cause(cause: pb.Cause) -> Cause:
    exit_code = cause.exit_code if cause.HasField("exit_code") else None
    told = NOT_GIVEN.summary if exit_code is None else f"It exited with status {exit_code}."
    return Cause(cause.summary or told, cause.traceback, exit_code)


def decode_annotation(message: pb.Annotation) -> Annotation:
    check_time(message.time, "the annotation's time")
    return Annotation(
        checked_labels(message.labels.values) if message.HasField("labels") else None,
        checked_note(message.note) if message.HasField("note") else None,
        message.time,
        message.from_launch,
    )


def decode_resume_policy(number: int) -> ResumePolicy:
    if number not in list(ResumePolicy):
        raise InvalidInput(f"resume is {number}; pass NEVER, MUST or NEW, or leave it unset")
    return ResumePolicy(number)


def decode_query(
    request: pb.ReadScalarsRequest | pb.ReadMediaRequest, raw: bool = False, samples: int = 0
) -> PointQuery:
    return PointQuery(
        raw,
        request.min_step if request.HasField("min_step") else LEAST_STEP,
        request.max_step if request.HasField("max_step") else GREATEST_STEP,
        samples,
        request.page_size,
        request.page_token,
        request.attempt_id,
    )


def encode_damage(damage: Damage) -> pb.EventDamage:
    return pb.EventDamage(offset=damage.offset, reason=damage.reason)


def encode_file(file: EventFile) -> pb.EventFile:
    return pb.EventFile(**{**vars(file), "damage": map(encode_damage, file.damage)})


def encode_points(tag: str, points: Columns) -> pb.ScalarPoints:
    return pb.ScalarPoints(
        tag=tag,
        steps=points.steps.tolist(),
        values=points.values.tolist(),
        wall_times=points.wall_times.tolist(),
    )


def encode_summary(summary: TrialSummary) -> pb.TrialSummary:
    return pb.TrialSummary(
        trial=encode_trial(summary.trial),
        hparams=encode_hparams(summary.hparams),
        scalars=[pb.ScalarSummary(**vars(each)) for each in summary.scalars],
    )


def decode_batch(request: pb.LogRequest) -> LoggedBatch:
    now, points = time.time(), BatchBuilder()
    tags: list[str] = []
    counts: list[int] = []
    steps: list[int] = []
    wall_times: list[float] = []
    values: list[float] = []
    for scalars in request.scalars:
        count = len(scalars.steps)
        if len(scalars.values) != count or len(scalars.wall_times) not in (0, count):
            raise InvalidInput(
                f"scalar {scalars.tag[:80]!r} has {count} steps, {len(scalars.values)} values and "
                f"{len(scalars.wall_times)} wall times; pass the same number of each"
            )
        tag = checked_tag(scalars.tag)
        if count:
            tags.append(tag)
            counts.append(count)
            steps += scalars.steps
            wall_times += scalars.wall_times or [now] * count
            values += scalars.values
    columns, places = Columns.of(steps, wall_times, values), np.arange(len(steps))
    points.add_stretches(summaries.scalar("", 0.0), tags, counts, columns, places)
    for place, media in enumerate(request.media, len(steps)):
        points.add(_decode_media(media), media.step, media.wall_time or now, place)
    return LoggedBatch(
        request.trial_id,
        request.writer_id,
        request.sequence,
        request.begin_time,
        scalar_rows.added_to(points.batch(), request.rows, now),
        decode_hparams(request.hparams),
        request.attempt_key,
        list(map(decode_annotation, request.annotations)),
        request.cursor if request.HasField("cursor") else None,
    )


def _decode_media(media: pb.MediaPoint) -> summaries.Datum:
    tag, form = checked_tag(media.tag), media.WhichOneof("value")
    if form == "text":
        return summaries.text(tag, media.text)
    if form == "image":
        image = media.image
        return summaries.image(tag, image.width, image.height, image.encoded, image.caption)
    if form == "table":
        decode_rows(media.table.rows_json)
        return summaries.table(tag, media.table.SerializeToString())
    if form is None:
        raise InvalidInput(
            f"the media point of {tag[:80]!r} has no value; set its text, image, table or histogram"
        )
    edges, counts = np.array(media.histogram.edges), np.array(media.histogram.counts)
    fits = len(edges) == len(counts) + bool(len(counts)) and (edges[:-1] <= edges[1:]).all()
    if not (fits and np.isfinite(edges).all() and np.isfinite(counts).all()):
        raise InvalidInput(
            f"histogram {tag[:80]!r} needs finite counts, and finite edges in ascending order, "
            "with one more edge than counts"
        )
    return summaries.histogram(tag, edges, counts)
