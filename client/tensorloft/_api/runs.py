"""Logging and reading runs."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorloft._api import run_records
from tensorloft._api.logdir import escape_name, is_event_file
from tensorloft._api.logged_values import as_number, as_step, as_tag
from tensorloft._api.run_records import Experiment, Scalars, SeriesInfo, TrialInfo, TrialSummary
from tensorloft._api.session import Session
from tensorloft._api.syncing import Sync
from tensorloft._api.trial import Trial
from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.names import check_name
from tensorloft._transport.paging import items, pages
from tensorloft._transport.sender import Sender
from tensorloft.proto.v1 import runs_pb2 as pb


def open_trial(session: Session, experiment: str, name: str, *, patience_s: float = 30.0) -> Trial:
    if not (patience_s := as_number(patience_s, "patience_s")) > 0:
        raise InvalidInput(f"patience_s is {patience_s}; give a number of seconds above 0")
    request = pb.OpenTrialRequest(**_names(experiment), name=check_name(name, "trial"))
    message = session.runs.OpenTrial(request).trial
    sender = Sender(session.connection, message.id, f"trial {name!r}", patience_s)
    session.senders.add(sender)
    return Trial(session, message, sender)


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
        raise NotFound(f"there is no folder {path}; give the one that holds the event files")
    if not (path.is_dir() or is_event_file(path.name)):
        raise InvalidInput(f"{path} is neither a folder nor an event file; give a log folder")
    if experiment is None:
        experiment = escape_name((path if path.is_dir() else path.parent).name)
    sync = Sync(
        session.connection,
        path,
        check_name(experiment, "experiment"),
        stop or threading.Event(),
        notice or logging.getLogger("tensorloft").warning,
        progress or (lambda done_bytes, total_bytes: None),
    )
    if follow:
        sync.follow()
        return sync.experiment()
    sync.send_changes()
    return get_experiment(session, experiment)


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
) -> Scalars:
    if samples is not None and not 0 < as_step(samples, "samples") < 2**31:
        raise InvalidInput(f"samples is {samples}; give a number of points, such as 1000")
    request = pb.ReadScalarsRequest(
        **_names(experiment, trial),
        tag=tag if tag == "" else as_tag(tag),  # An event file may have an empty one.
        raw=bool(raw),
        min_step=None if min_step is None else as_step(min_step, "min_step"),
        max_step=None if max_step is None else as_step(max_step, "max_step"),
        samples=int(samples or 0),
    )
    parts = [page.points for page in pages(session.runs.ReadScalars, request)]
    return Scalars(
        np.concatenate([np.array(part.steps, np.int64) for part in parts]),
        np.concatenate([np.array(part.values, np.float64) for part in parts]),
        np.concatenate([np.array(part.wall_times, np.float64) for part in parts]),
    )


def summarize(
    session: Session, experiment: str, tags: str | Iterable[str] = ()
) -> list[TrialSummary]:
    chosen = map(as_tag, [tags] if isinstance(tags, str) else tags)
    request = pb.SummarizeTrialsRequest(**_names(experiment), tags=list(chosen))
    return [
        run_records.decode_summary(each)
        for each in items(session.runs.SummarizeTrials, request, "summaries")
    ]


def rename_experiment(session: Session, name: str, new_name: str) -> Experiment:
    request = pb.RenameExperimentRequest(
        experiment_id=_experiment(session, name).id, name=check_name(new_name, "experiment")
    )
    return get_experiment(session, session.runs.RenameExperiment(request).experiment.name)


def rename_trial(session: Session, experiment: str, name: str, new_name: str) -> TrialInfo:
    request = pb.RenameTrialRequest(
        trial_id=_trial_id(session, experiment, name), name=check_name(new_name, "trial")
    )
    return run_records.decode_trial(session.runs.RenameTrial(request).trial)


def delete_experiment(session: Session, name: str) -> None:
    request = pb.DeleteExperimentRequest(experiment_id=_experiment(session, name).id)
    session.runs.DeleteExperiment(request)


def delete_trial(session: Session, experiment: str, name: str) -> None:
    session.runs.DeleteTrial(pb.DeleteTrialRequest(trial_id=_trial_id(session, experiment, name)))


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
