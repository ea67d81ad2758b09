"""Logging and reading runs."""

import logging
import os
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from tensorloft._api import run_records
from tensorloft._api.launch import RESUME_POLICIES, Launch
from tensorloft._api.logdir import escape_name, is_event_file
from tensorloft._api.logged_values import as_number, as_step, as_tag
from tensorloft._api.options import environment_flag
from tensorloft._api.origin import describe_origin
from tensorloft._api.run_records import (
    Attempt,
    Experiment,
    Scalars,
    SeriesInfo,
    TrialInfo,
    TrialSummary,
)
from tensorloft._api.session import Session
from tensorloft._api.syncing import Sync
from tensorloft._api.trackers.finding import is_tracker_file
from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.names import check_name, utf8, whole_number
from tensorloft._core.protocol import MOST_MORE_TAGS
from tensorloft._transport.connection import new_request_id
from tensorloft._transport.outbox.writer import Patience
from tensorloft._transport.paging import PAGE_SIZE, items, pages
from tensorloft.proto.v1 import runs_pb2 as pb


def open_trial(
    session: Session,
    experiment: str,
    name: str | os.PathLike[str] | None,
    resume: str,
    capture: bool,
    patience_s: float | None,
    *,
    is_the_run: bool = True,
) -> Launch:
    """Unless `is_the_run`, this process copies a run, and its own output is not the run's."""
    if patience_s is None:
        patience = session.options.patience
    elif (patience_s := as_number(patience_s, "patience_s")) > 0:
        patience = Patience(patience_s, patience_s)
    else:
        raise InvalidInput(f"patience_s is {patience_s}; pass a number of seconds above 0")
    if not (isinstance(resume, str) and resume in RESUME_POLICIES):
        raise InvalidInput(f'resume is {resume!r:.80}; use "allow", "new", "never" or "must"')
    folder = ""
    if isinstance(name, os.PathLike):
        name, folder = _named_after(Path(name))
    elif name is None:
        if resume == "must":
            raise InvalidInput(
                'resume="must" needs a trial name, because a trial with no name is always new'
            )
        name, resume = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}", "new"
    to = replace(session.outbox.destination(), **_trial_names(experiment, name), folder=folder)
    to.resume_policy, to.open_request_id = RESUME_POLICIES[resume], new_request_id()
    capture = capture and environment_flag("TENSORLOFT_CAPTURE", True)
    launch = Launch(
        session, to, patience, describe_origin(capture), captures=capture and is_the_run
    )
    launch.open()
    return launch


def get_trial(session: Session, experiment: str, name: str) -> Launch:
    to = replace(session.outbox.destination(), **_trial_names(experiment, name))
    found = session.runs.GetTrial(pb.GetTrialRequest(experiment=experiment, name=name)).trial
    to.store_id = session.outbox.store_id(session.connection)
    to.bind(found)
    return Launch(session, to, session.options.patience, origin=None, known=found)


def sync(
    session: Session,
    logdir: str | os.PathLike[str],
    experiment: str | None = None,
    *,
    follow: bool = False,
    stop: threading.Event | None = None,
    notice: Callable[[str], object] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Experiment:
    path = Path(os.path.abspath(os.path.expanduser(logdir)))
    if not path.exists():
        raise NotFound(f"there is no folder {path}; pass the folder that holds the logs")
    if not (path.is_dir() or is_event_file(path.name) or is_tracker_file(path)):
        raise InvalidInput(
            f"{path} is neither a folder nor an event file, a .wandb file or an mlflow.db; pass a "
            "log folder"
        )
    name, folder = _named_after(path if path.is_dir() else path.parent)
    sync = Sync(
        session.connection,
        path,
        pb.OpenExperimentRequest(name=check_name(name, "experiment"), folder=folder)
        if experiment is None
        else pb.OpenExperimentRequest(name=check_name(experiment, "experiment")),
        stop or threading.Event(),
        notice or logging.getLogger("tensorloft").warning,
        progress or (lambda done_bytes, total_bytes: None),
    )
    if follow:
        sync.follow()
        return sync.experiment()
    sync.send_changes()
    return get_experiment(session, sync.experiment().name)


def list_experiments(session: Session) -> list[Experiment]:
    listed = list(items(session.runs.ListExperiments, pb.ListExperimentsRequest(), "experiments"))
    trials = defaultdict(list)
    for trial in _trials(session):
        trials[trial.experiment_id].append(run_records.decode_trial(trial))
    return [run_records.decode_experiment(each, trials[each.id]) for each in listed]


def get_experiment(session: Session, name: str) -> Experiment:
    message = _experiment(session, name)
    trials = _trials(session, experiment=name)
    return run_records.decode_experiment(message, list(map(run_records.decode_trial, trials)))


def list_series(session: Session, experiment: str, trial: str | None = None) -> list[SeriesInfo]:
    request = pb.ListSeriesRequest(**_names(experiment, trial))
    return [
        SeriesInfo(each.trial_name, each.tag, each.plugin, each.point_count)
        for each in items(session.runs.ListSeries, request, "series")
    ]


def read_scalars(
    session: Session,
    experiment: str,
    trial: str,
    tag: str,
    raw: bool = False,
    *,
    min_step: int | None = None,
    max_step: int | None = None,
    samples: int | None = None,
    attempt: Attempt | int | None = None,
) -> Scalars:
    bounds: dict[str, Any] = {"min_step": min_step, "max_step": max_step, "attempt": attempt}
    return next(read_curves(session, experiment, [(trial, tag)], raw, samples=samples, **bounds))


def read_curves(
    session: Session,
    experiment: str,
    places: Sequence[tuple[str, str]],
    raw: bool = False,
    *,
    min_step: int | None = None,
    max_step: int | None = None,
    samples: int | None = None,
    attempt: Attempt | int | None = None,
) -> Iterator[Scalars]:
    """Yield the curve of each trial and tag. Short curves of one trial come many to a call."""
    if samples is not None and not 0 < as_step(samples, "samples") < 2**31:
        raise InvalidInput(f"samples is {samples}; pass a number of points, such as 1000")
    for trial, own in groupby(places, lambda place: place[0]):
        # An event file may have an empty tag.
        tags = deque(tag if tag == "" else as_tag(tag) for _, tag in own)
        while tags:
            request = pb.ReadScalarsRequest(
                **_names(experiment, trial),
                tag=tags.popleft(),
                more_tags=islice(tags, MOST_MORE_TAGS),
                raw=bool(raw),
                **_selection(min_step, max_step, attempt),
                samples=int(samples or 0),
            )
            read = list(pages(session.runs.ReadScalars, request))
            yield _joined([page.points for page in read])
            for points in read[-1].more_points:
                tags.popleft()
                yield _joined([points])


def _joined(parts: Sequence[pb.ScalarPoints]) -> Scalars:
    return Scalars(
        np.concatenate([np.array(part.steps, np.int64) for part in parts]),
        np.concatenate([np.array(part.values, np.float64) for part in parts]),
        np.concatenate([np.array(part.wall_times, np.float64) for part in parts]),
    )


def read_media(
    session: Session,
    experiment: str,
    trial: str,
    tag: str,
    plugin: str,
    min_step: int | None,
    max_step: int | None,
    attempt: Attempt | int | None,
) -> Iterator[pb.MediaPoint]:
    request = pb.ReadMediaRequest(
        **_names(experiment, trial),
        tag=tag if tag == "" else as_tag(tag),
        plugin=plugin,
        **_selection(min_step, max_step, attempt),
    )
    return items(session.runs.ReadMedia, request, "points")


def search_trials(
    session: Session,
    experiment: str | None,
    where: str | None,
    order_by: str | Iterable[str] | None,
    limit: int | None,
    tags: str | Iterable[str],
) -> list[TrialSummary]:
    if not (order_by is None or isinstance(order_by, str)):
        order_by = ", ".join(order_by)
    utf8(where or "", "`where`")
    utf8(order_by or "", "`order_by`")
    limit = None if limit is None else whole_number(limit, "the limit", range(2**31))
    request = pb.SummarizeTrialsRequest(
        experiment="" if experiment is None else check_name(experiment, "experiment"),
        all_experiments=experiment is None,
        where=where or "",
        order_by=order_by or "",
        tags=map(as_tag, [tags] if isinstance(tags, str) else tags),
        page_size=min(limit or 0, PAGE_SIZE),
    )
    found = islice(items(session.runs.SummarizeTrials, request, "summaries"), limit)
    return list(map(run_records.decode_summary, found))


def rename_experiment(session: Session, name: str, new_name: str) -> Experiment:
    request = pb.RenameExperimentRequest(
        experiment_id=_experiment(session, name).id, name=check_name(new_name, "experiment")
    )
    renamed = session.runs.RenameExperiment(request, timeout=None)  # It moves each trial's tree.
    return get_experiment(session, renamed.experiment.name)


def rename_trial(session: Session, experiment: str, name: str, new_name: str) -> TrialInfo:
    request = pb.RenameTrialRequest(
        trial_id=_trial_id(session, experiment, name), name=check_name(new_name, "trial")
    )
    return run_records.decode_trial(session.runs.RenameTrial(request).trial)


def delete_experiment(session: Session, name: str, checkpoints: bool) -> None:
    experiment_id = _experiment(session, name).id
    request = pb.DeleteExperimentRequest(experiment_id=experiment_id, checkpoints=checkpoints)
    session.runs.DeleteExperiment(request, timeout=None)


def delete_trial(session: Session, experiment: str, name: str, checkpoints: bool) -> None:
    trial_id = _trial_id(session, experiment, name)
    session.runs.DeleteTrial(pb.DeleteTrialRequest(trial_id=trial_id, checkpoints=checkpoints))


def _named_after(folder: Path) -> tuple[str, str]:
    """Return a folder's last name, and its full path, by which that name belongs to it."""
    folder = Path(os.path.abspath(folder.expanduser()))
    return escape_name(folder.name), escape_name(os.path.realpath(folder))


def _experiment(session: Session, name: str) -> pb.Experiment:
    request = pb.GetExperimentRequest(name=check_name(name, "experiment"))
    return session.runs.GetExperiment(request).experiment


def _trials(session: Session, experiment: str = "", trial: str = "") -> Iterator[pb.Trial]:
    request = pb.ListTrialsRequest(experiment=experiment, trial=trial)
    return items(session.runs.ListTrials, request, "trials")


def _trial_id(session: Session, experiment: str, name: str) -> int:
    return next(_trials(session, **_names(experiment), trial=check_name(name, "trial"))).id


def _names(experiment: str, trial: str | None = None) -> dict[str, Any]:
    names = {"experiment": check_name(experiment, "experiment")}
    return names if trial is None else {**names, "trial": check_name(trial, "trial")}


def _trial_names(experiment: str, trial: str) -> dict[str, Any]:
    return _names(experiment, check_name(trial, "trial"))


def _selection(
    min_step: int | None, max_step: int | None, attempt: Attempt | int | None
) -> dict[str, Any]:
    attempt = attempt.id if isinstance(attempt, Attempt) else attempt
    return {
        "min_step": None if min_step is None else as_step(min_step, "min_step"),
        "max_step": None if max_step is None else as_step(max_step, "max_step"),
        "attempt_id": 0 if attempt is None else whole_number(attempt, "attempt", range(1, 2**63)),
    }
