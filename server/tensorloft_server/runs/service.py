"""The rules of runs."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft._core.names import check_name
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.runs import appending, hparams, names, queries
from tensorloft_server.runs.batch import SCALARS_PLUGIN, Batch
from tensorloft_server.runs.checking import find_damage
from tensorloft_server.runs.columns import Columns
from tensorloft_server.runs.files import EventFiles
from tensorloft_server.runs.gathering import Gathering
from tensorloft_server.runs.names import Experiment as Experiment
from tensorloft_server.runs.names import Trial as Trial
from tensorloft_server.runs.source import Selection, SeriesKind, SeriesSource
from tensorloft_server.runs.stored import StoredSeries, selected
from tensorloft_server.runs.tables import series, trials
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage import paging


@dataclass(frozen=True)
class LoggedBatch:
    """One batch of a logging client."""

    trial_id: int
    writer_id: str
    sequence: int
    begin_time: float
    """0 for the time of its first point."""
    points: Gathering
    hparams: Mapping[str, hparams.Hparam]

    def __post_init__(self) -> None:
        check_name(self.writer_id, "writer")
        if self.sequence < 1:
            raise InvalidInput(f"sequence is {self.sequence}; count a writer's batches from 1")
        if not math.isfinite(self.begin_time):
            raise InvalidInput(f"begin_time is {self.begin_time}; give seconds since the epoch")


@dataclass(frozen=True)
class SeriesEntry:
    trial_id: int
    trial_name: str
    tag: str
    kind: SeriesKind
    plugin: str
    point_count: int


class Runs(names.Names):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.catalog)
        self.files = EventFiles(runtime.catalog)
        self.source: SeriesSource = StoredSeries(runtime.catalog)

    def log(self, caller: Caller, logged: LoggedBatch) -> None:
        """Store the batch, unless it is a retry of one that is stored."""
        new = logged.points.series()
        first_times = (float(each.points.wall_times[0]) for each in new)
        begin_time = logged.begin_time or min(
            filter(math.isfinite, first_times), default=time.time()
        )
        with self._catalog.write() as connection:
            names.trial_by_id(connection, caller, logged.trial_id, Role.EDITOR)
            writer = appending.take_writer(connection, logged.trial_id, False, logged.writer_id)
            if logged.sequence <= writer.position:
                return
            if logged.hparams:
                marker = Gathering()
                datum = hparams.update(connection, logged.trial_id, logged.hparams, begin_time)
                marker.add(datum, step=0, wall_time=begin_time, place=0)
                new += marker.series()
            appending.append(connection, writer, Batch(new, begin_time), position=logged.sequence)

    def list_series(
        self, caller: Caller, experiment: str, trial: str, page_size: int, page_token: str
    ) -> tuple[list[SeriesEntry], str]:
        query = sa.select(
            *series.c["id", "trial_id", "tag", "kind", "plugin", "point_count"], trials.c.name
        ).join(trials)
        with self._catalog.read() as connection:
            query = query.where(names.trials_named(connection, caller, experiment, trial))
            # Half the usual most, since a tag may have 4 KiB and a response 4 MiB.
            size = min(page_size, 500)
            rows, token = paging.page_by_id(connection, query, series.c.id, size, page_token)
        entries = [
            SeriesEntry(trial_id, name, tag.decode(), SeriesKind(kind), plugin, count)
            for _, trial_id, tag, kind, plugin, count, name in rows
        ]
        return entries, token

    def read_scalars(
        self, caller: Caller, experiment: str, trial: str, tag: str, query: queries.ScalarQuery
    ) -> tuple[Columns, str]:
        with self._catalog.read() as connection:
            trial_id = names.trial_id_of(connection, caller, experiment, trial)
            for _, curve in queries.scalar_curves(connection, trial_id, [tag]):
                return queries.read_page(curve, query)
            others = selected(connection, SeriesKind.SCALAR, Selection([trial_id], SCALARS_PLUGIN))
        tags = (row.tag.decode() for row in others)
        raise names.not_among("scalar", tag, f"trial {trial!r}", tags)

    def summarize(
        self,
        caller: Caller,
        experiment: str,
        tags: Collection[str],
        page_size: int,
        page_token: str,
    ) -> tuple[list[queries.TrialSummary], str]:
        """Summarise a page of trials; with no `tags`, every scalar of each."""
        check_name(experiment, "experiment")
        page, token = self.list_trials(caller, experiment, "", page_size, page_token)
        with self._catalog.read() as connection:
            summaries = queries.summarize(connection, page, tags or None)
        if len(summaries) < len(page):
            token = paging.page_token(summaries[-1].trial.id)
        return summaries, token

    def values_at(self, trial_id: int, tag: str, steps: Collection[int]) -> dict[int, float]:
        """Return the scalar shown at each of `steps` that has one. There is no access check."""
        with self._catalog.read() as connection:
            for _, curve in queries.scalar_curves(connection, trial_id, [tag] if steps else []):
                return queries.values_at(curve, steps)
        return {}

    def check(self, deep: bool) -> list[str]:
        """Describe each damaged series of any workspace. There is no access check."""
        return list(find_damage(self._catalog, deep))
