"""Sending a log folder. All that lasts is on the server, so either side may restart at any time."""

import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Final

from tensorloft._api.embeddings import EmbeddingSender
from tensorloft._api.logdir import LogFile, Run, escape_name, find_runs
from tensorloft._api.run_records import Experiment, decode_experiment, decode_trial
from tensorloft._api.trackers.finding import TrackerFiles, is_tracker_file
from tensorloft._api.trackers.syncing import TrackerSync
from tensorloft._core.errors import Conflict, InvalidInput, NotFound, Unavailable
from tensorloft._core.limits import MIB
from tensorloft._core.names import check_name
from tensorloft._transport.connection import Connection
from tensorloft._transport.paging import items
from tensorloft._transport.upload import NO_ROOM
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub

_POLL_S: Final = 1.0
_POLL_FOR_ROOM_S: Final = 5.0
"""Each try sends the server bytes that it refuses."""
_RUNS_AT_ONCE: Final = 3
_LOOKED_FOR: Final = (
    "TensorBoard's event files (*tfevents*), W&B's runs (run-*.wandb), MLflow's runs (a folder "
    "with a meta.yaml) or an mlflow.db"
)


class Sync:
    """Sends what one log folder has that one experiment lacks, once or continuously."""

    def __init__(
        self,
        connection: Connection,
        logdir: Path,
        wanted: pb.OpenExperimentRequest,
        stop: threading.Event,
        notice: Callable[[str], object],
        progress: Callable[[int, int], object],
    ) -> None:
        self._connection = connection
        self._stub = connection.stub(RunServiceStub)
        self._logdir = logdir
        self._wanted = wanted
        self._experiment = wanted.name
        self._stop = stop
        self._failed = threading.Event()
        self._tell = notice
        self._progress = progress
        self._lock = threading.Lock()
        self._told: set[str] = set()
        self._opened: pb.Experiment | None = None
        self._trials: dict[str, pb.Trial] = {}
        self._sent: dict[str, Run] = {}
        self._embeddings = EmbeddingSender(connection, self._notice)
        self._hiding: set[int] = set()
        self._has_found_runs = False
        self._trackers = TrackerSync(
            connection,
            None if wanted.folder else wanted.name,
            self._notice,
            self._report_hidden,
            self._is_cut_short,
        )
        self._done_bytes = self._total_bytes = 0

    def experiment(self) -> Experiment:
        """Return the experiment as last seen, since the server may be stopping as well."""
        if not self._sent and (copied := list(self._trackers.trials.values())):
            last = copied[-1]
            own = [
                decode_trial(each) for each in copied if each.experiment_id == last.experiment_id
            ]
            created = min(each.created for each in own)
            return Experiment(last.experiment_id, last.experiment_name, created, own)
        opened = self._opened or self._open()
        trials = sorted(self._trials.values(), key=lambda trial: trial.id)
        return decode_experiment(opened, list(map(decode_trial, trials)))

    def send_changes(self) -> None:
        """Send the changes, or raise `NotFound` or `InvalidInput` if nothing can be read."""
        problems = self._send_found()
        if self._opened is None and not self._trackers.trials:
            if problems:
                raise InvalidInput(
                    problems[0] + ", and no other run can be read" * bool(problems[1:])
                )
            raise NotFound(f"{self._logdir} has no runs to send; looked for {_LOOKED_FOR}")
        for each in problems:
            self._notice(each)

    def _send_found(self) -> Sequence[str]:
        """Return why each of another tracker's runs that could not be read was not."""
        trackers, runs = TrackerFiles(), []
        if self._logdir.is_file() and is_tracker_file(self._logdir):
            trackers.paths.append(self._logdir)
        else:
            runs = list(find_runs(self._logdir, self._notice, trackers.claim))
        self._has_found_runs = bool(runs or trackers.paths)
        if not runs:
            self._failed.clear()
            problems = self._trackers.send_changes(trackers)
            names = sorted({each.experiment_name for each in self._trackers.trials.values()})
            if names[1:]:
                self._notice(
                    f"the runs are sent to one experiment for each project: {', '.join(names)}"
                )
            return problems
        for path in trackers.paths[:1]:  # The two are often copies of the same runs.
            self._notice(
                f"only the event files of {self._logdir} are sent. It also has runs of W&B or "
                f"MLflow, such as {path}; to send those, sync their own folder or file"
            )
        self._send_event_files([run for run in runs if self._is_nameable(run.name)])
        return []

    def _send_event_files(self, runs: Sequence[Run]) -> None:
        if self._opened is None:
            self._open()
        changed = [run for run in runs if self._sent.get(run.name) != run]
        for run in changed:
            self._trial(run.name)  # Here, so that ids follow the order of the names.
        self._done_bytes = 0
        self._total_bytes = sum(file.size_bytes for run in changed for file in run.files)
        self._failed.clear()
        with ThreadPoolExecutor(_RUNS_AT_ONCE, "tensorloft-sync") as threads:
            try:
                for sending in [threads.submit(self._send_run, run) for run in changed]:
                    sending.result()
            except BaseException:
                self._failed.set()
                raise

    def follow(self) -> None:
        """Send changes until stopped, through any outage or lack of room."""
        awaited = ""
        while not self._stop.is_set():
            try:
                if self._opened is None and not self._wanted.folder:
                    self._open()
                for each in self._send_found():
                    self._notice(each)
                if not self._has_found_runs:
                    self._notice(f"{self._logdir} has no runs yet; waiting for {_LOOKED_FOR}")
                awaited = ""
            except (Unavailable, *NO_ROOM) as error:
                before = awaited
                awaited = "storage space" if isinstance(error, NO_ROOM) else "the server"
                if awaited != before and not self._stop.is_set():
                    self._tell(f"waiting for {awaited}: {error}")
            self._stop.wait(_POLL_FOR_ROOM_S if awaited == "storage space" else _POLL_S)

    def _open(self) -> pb.Experiment:
        """Make the experiment, and learn which trials it has."""
        opened = self._stub.OpenExperiment(self._wanted)
        self._experiment = opened.experiment.name
        if self._experiment != self._wanted.name:
            self._notice(
                f"{self._logdir} is sent to the experiment {self._experiment!r}, because an "
                "experiment that is named after a folder belongs to that folder alone; to choose "
                "another name, pass --experiment"
            )
        request = pb.ListTrialsRequest(experiment=self._experiment)
        listed = items(self._stub.ListTrials, request, "trials")
        self._trials = {trial.name: trial for trial in listed}
        self._embeddings.forget()
        self._opened = opened.experiment
        return opened.experiment

    def _trial(self, name: str) -> pb.Trial:
        if (trial := self._trials.get(name)) is None:
            request = pb.OpenTrialRequest(experiment=self._experiment, name=name)
            trial = self._trials[name] = self._stub.OpenTrial(request).trial
        return trial

    def _send_run(self, run: Run) -> None:
        if self._is_cut_short():
            return None
        # If the trial was deleted, or the store restored from a backup, ask for it afresh.
        with suppress(NotFound, Conflict):
            return self._connection.retrying(partial(self._send_files, run))
        self._open()
        return self._connection.retrying(partial(self._send_files, run))

    def _send_files(self, run: Run) -> None:
        name, files = run.name, run.files
        trial = self._trial(name)
        now = self._stub.GetTrial(pb.GetTrialRequest(trial_id=trial.id)).trial
        if now.create_time != trial.create_time:
            raise NotFound(
                f"after the store was restored, the id of trial {name!r} belongs to another trial"
            )
        request = pb.ListEventFilesRequest(experiment_id=trial.experiment_id, trial_id=trial.id)
        stored = list(items(self._stub.ListEventFiles, request, "files"))
        if (
            files
            and stored
            and not {each.name for each in stored} & {escape_name(f.path.name) for f in files}
        ):
            self._notice(
                f"the trial {name!r} of {self._experiment!r} already has event files from another "
                f"folder, and the files in {self._logdir} are added after them. If this is a "
                "different project, give it its own experiment with `tensorloft sync "
                "--experiment`, or its own store with `serve --data`"
            )
        unchanged, whole = self._sent[name].files if name in self._sent else [], True
        for file in files:
            file_name = escape_name(file.path.name)
            namesakes = [each for each in stored if each.name == file_name]
            if namesakes and file in unchanged:
                self._advance(file.size_bytes)
                continue
            try:
                with file.path.open("rb") as source:
                    known = _recognised(source, namesakes) or pb.EventFile(
                        trial_id=trial.id, name=file_name, generation=len(namesakes)
                    )
                    self._send_file(source, file, known)
            except OSError as error:
                self._notice(f"{file.path} is not sent: {error.strerror}")
                whole = False
        self._embeddings.send(trial.id, run.embeddings, self._is_cut_short)
        if whole and not self._is_cut_short():
            self._sent[name] = run
            self._report_hidden(trial)

    def _report_hidden(self, trial: pb.Trial) -> None:
        """Say, once for each run, how many of its scalar points are stored and not shown."""
        if trial.id in self._hiding:
            return
        experiment, name = trial.experiment_name, trial.name
        request = pb.ListSeriesRequest(experiment=experiment, trial=name, only_hidden=True)
        series = list(items(self._stub.ListSeries, request, "series"))
        if hidden := sum(each.hidden_count for each in series):
            self._hiding.add(trial.id)
            most = max(series, key=lambda each: each.hidden_count)
            command = ["tensorloft", "scalars", experiment, "--trial", name, "--tag", most.tag]
            self._notice(
                f"{hidden:,} {'point' if hidden == 1 else 'points'} of the trial {name!r} "
                f"{'is' if hidden == 1 else 'are'} hidden, because later points repeat a step: the "
                "run was restarted, or logs without a step. To see every point, run "
                f"`{shlex.join(command)} --raw`"
            )

    def _send_file(self, source: BinaryIO, file: LogFile, known: pb.EventFile) -> None:
        self._advance(min(known.stored_bytes, file.size_bytes))
        damage = []
        if file.size_bytes > known.stored_bytes:
            response = self._stub.AppendEvents(self._pieces(source, known, file.size_bytes))
            known = response.file
            damage = [response.unreadable_end] if response.HasField("unreadable_end") else []
        for each in *known.damage, *damage:
            self._notice(f"{file.path} is damaged at offset {each.offset}: {each.reason}")
        if more := known.damage_count - len(known.damage):
            self._notice(f"{file.path} is damaged in {more} more places")

    def _pieces(
        self, source: BinaryIO, known: pb.EventFile, size_bytes: int
    ) -> Iterator[pb.AppendEventsRequest]:
        yield pb.AppendEventsRequest(
            trial_id=known.trial_id,
            name=known.name,
            generation=known.generation,
            offset=source.seek(known.stored_bytes),
        )
        while not self._is_cut_short():
            if not (data := source.read(min(MIB, size_bytes - source.tell()))):
                return
            self._advance(len(data))
            yield pb.AppendEventsRequest(data=data)

    def _is_cut_short(self) -> bool:
        return self._stop.is_set() or self._failed.is_set()

    def _is_nameable(self, name: str) -> bool:
        try:
            check_name(name, "trial")
        except InvalidInput as error:
            self._notice(f"{self._logdir / name} is not sent: {error}")
            return False
        return True

    def _advance(self, size_bytes: int) -> None:
        with self._lock:
            self._done_bytes = min(self._done_bytes + size_bytes, self._total_bytes)
            self._progress(self._done_bytes, self._total_bytes)

    def _notice(self, text: str) -> None:
        with self._lock:
            if text not in self._told:
                self._told.add(text)
                self._tell(text)


def _recognised(source: BinaryIO, namesakes: Sequence[pb.EventFile]) -> pb.EventFile | None:
    """Return the stored file that this one continues, or is an older and shorter copy of."""
    for known in reversed(namesakes):
        edges = (0, known.head), (known.stored_bytes - len(known.tail), known.tail)
        if all(edge.startswith(_read_at(source, at, len(edge))) for at, edge in edges):
            return known
    return None


def _read_at(source: BinaryIO, offset: int, size_bytes: int) -> bytes:
    source.seek(offset)
    return source.read(size_bytes)
