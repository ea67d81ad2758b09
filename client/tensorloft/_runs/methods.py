"""Logging and reading runs."""

import logging
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tensorloft._base import LoftBase
from tensorloft._errors import InvalidInput, NotFound
from tensorloft._limits import check_name
from tensorloft._runs import records
from tensorloft._runs.logdir import is_event_file, storable
from tensorloft._runs.records import Experiment, Scalars, SeriesInfo, TrialInfo, TrialSummary, pages
from tensorloft._runs.sender import Sender
from tensorloft._runs.syncing import Sync
from tensorloft._runs.trial import Trial
from tensorloft._runs.values import as_number, as_step, as_tag
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

if TYPE_CHECKING:
    from tensorloft._loft import Loft


class RunMethods(LoftBase):
    def trial(self, experiment: str, name: str, *, patience_s: float = 30.0) -> Trial:
        """Open a trial to log to. It and its experiment are made on first use.

        Args:
            patience_s: How long a flush, and the end of the program, wait for a server that
                stores nothing. While training goes on, points are kept however long it is away.
        """
        if not (patience_s := as_number(patience_s, "patience_s")) > 0:
            raise InvalidInput(f"patience_s is {patience_s}; give a number of seconds above 0")
        request = pb.OpenTrialRequest(**_names(experiment), name=check_name(name, "trial"))
        message = self._runs.OpenTrial(request).trial
        sender = Sender(self._connection, message.id, f"trial {name!r}", patience_s)
        self._senders.add(sender)
        return Trial(cast("Loft", self), message, sender)

    def sync(
        self,
        logdir: str | os.PathLike[str],
        experiment: str | None = None,
        *,
        follow: bool = False,
        stop: threading.Event | None = None,
        notice: Callable[[str], object] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Experiment:
        """Send what the server lacks of a folder's event files. Each run becomes a trial.

        Args:
            experiment: Its name. The default is the folder's.
            follow: Keep sending what is added, through outages, until `stop` is set.
            notice: Told of damage, with file and offset, and of files that are not sent. The
                default is a warning on the logger "tensorloft".
            progress: Called with the bytes done and the bytes in all.
        """
        path = Path(os.path.abspath(os.path.expanduser(logdir)))
        if not path.exists():
            raise NotFound(f"there is no folder {path}; give the one that holds the event files")
        if not (path.is_dir() or is_event_file(path.name)):
            raise InvalidInput(f"{path} is neither a folder nor an event file; give a log folder")
        if experiment is None:
            experiment = storable((path if path.is_dir() else path.parent).name)
        sync = Sync(
            self._connection,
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
        return self.experiment(experiment)

    def experiments(self) -> list[Experiment]:
        """Return the workspace's experiments with their trials, oldest first."""
        listed = list(pages(self._runs.ListExperiments, pb.ListExperimentsRequest(page_size=1000)))
        trials = defaultdict(list)
        for trial in self._trials():
            trials[trial.experiment_id].append(records.decode_trial(trial))
        return [
            records.decode_experiment(each, trials[each.id])
            for page in listed
            for each in page.experiments
        ]

    def experiment(self, name: str) -> Experiment:
        message = self._experiment(name)
        trials = self._trials(experiment=name)
        return records.decode_experiment(message, list(map(records.decode_trial, trials)))

    def series(self, experiment: str, trial: str | None = None) -> list[SeriesInfo]:
        """Return what an experiment, or one of its trials, has logged."""
        request = pb.ListSeriesRequest(**_names(experiment, trial), page_size=1000)
        return [
            SeriesInfo(each.trial_name, each.tag, each.plugin, each.point_count)
            for page in pages(self._runs.ListSeries, request)
            for each in page.series
        ]

    def scalars(
        self,
        experiment: str,
        trial: str,
        tag: str,
        raw: bool = False,
        *,
        min_step: int | None = None,
        max_step: int | None = None,
        samples: int | None = None,
    ) -> Scalars:
        """Return one curve, sorted by step, without what a resumed run replaced.

        Args:
            raw: Return every point instead, in the order written.
            min_step, max_step: Both ends are included.
            samples: Return at most this many points. They have the first and the last, each
                stretch's least and greatest, NaN and infinities.
        """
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
        parts = [page.points for page in pages(self._runs.ReadScalars, request)]
        return Scalars(
            np.concatenate([np.array(part.steps, np.int64) for part in parts]),
            np.concatenate([np.array(part.values, np.float64) for part in parts]),
            np.concatenate([np.array(part.wall_times, np.float64) for part in parts]),
        )

    def summary(self, experiment: str, tags: str | Iterable[str] = ()) -> list[TrialSummary]:
        """Return each trial's hyperparameters, and the last, least and greatest of its scalars.

        Args:
            tags: The scalars to summarise. The default is all.
        """
        chosen = map(as_tag, [tags] if isinstance(tags, str) else tags)
        request = pb.SummarizeTrialsRequest(**_names(experiment), tags=list(chosen))
        return [
            records.decode_summary(each)
            for page in pages(self._runs.SummarizeTrials, request)
            for each in page.summaries
        ]

    def rename_experiment(self, name: str, new_name: str) -> Experiment:
        """Rename an experiment. Its id, boards and checkpoints stay as they are."""
        request = pb.RenameExperimentRequest(
            experiment_id=self._experiment(name).id, name=check_name(new_name, "experiment")
        )
        return self.experiment(self._runs.RenameExperiment(request).experiment.name)

    def rename_trial(self, experiment: str, name: str, new_name: str) -> TrialInfo:
        """Rename a trial. Its id, boards and checkpoints stay as they are."""
        request = pb.RenameTrialRequest(
            trial_id=self._trial_id(experiment, name), name=check_name(new_name, "trial")
        )
        return records.decode_trial(self._runs.RenameTrial(request).trial)

    def delete_experiment(self, name: str) -> None:
        """Delete an experiment's trials and all that they logged. Their checkpoints stay."""
        request = pb.DeleteExperimentRequest(experiment_id=self._experiment(name).id)
        self._runs.DeleteExperiment(request)

    def delete_trial(self, experiment: str, name: str) -> None:
        """Delete a trial and all that it logged. Its checkpoints stay."""
        self._runs.DeleteTrial(pb.DeleteTrialRequest(trial_id=self._trial_id(experiment, name)))

    @property
    def _runs(self) -> RunServiceStub:
        return self._connection.stub(RunServiceStub)

    @cached_property
    def _senders(self) -> "weakref.WeakSet[Sender]":
        """A sender with work is kept alive by its thread."""
        senders: weakref.WeakSet[Sender] = weakref.WeakSet()

        def finish() -> None:
            since = time.monotonic()
            with ExitStack() as each_of:
                for sender in list(senders):
                    each_of.callback(sender.close, since)

        self._on_close.append(finish)
        return senders

    def _experiment(self, name: str) -> pb.Experiment:
        request = pb.GetExperimentRequest(name=check_name(name, "experiment"))
        return self._runs.GetExperiment(request).experiment

    def _trials(self, experiment: str = "", trial: str = "") -> Iterator[pb.Trial]:
        request = pb.ListTrialsRequest(experiment=experiment, trial=trial, page_size=1000)
        for page in pages(self._runs.ListTrials, request):
            yield from page.trials

    def _trial_id(self, experiment: str, name: str) -> int:
        return next(self._trials(**_names(experiment), trial=check_name(name, "trial"))).id


def _names(experiment: str, trial: str | None = None) -> dict[str, Any]:
    names = {"experiment": check_name(experiment, "experiment")}
    return names if trial is None else {**names, "trial": check_name(trial, "trial")}
