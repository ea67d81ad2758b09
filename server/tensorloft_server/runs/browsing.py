"""What the console asks of runs: pages by position, an experiment's names, curves and forks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tensorloft_server.access.caller import Caller
from tensorloft_server.runs.search import language as search
from tensorloft_server.runs.series import queries, run_hparams
from tensorloft_server.runs.series.batch import SCALARS_PLUGIN
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.curves import Curves
from tensorloft_server.runs.series.queries import TrialSummary
from tensorloft_server.runs.series.source import Selection, SeriesKind
from tensorloft_server.runs.series.stored import selected
from tensorloft_server.runs.service import Runs
from tensorloft_server.runs.tables import (
    attempts,
    experiments,
    series,
    trial_hparams,
    trial_saves,
    trials,
)
from tensorloft_server.runs.trials import registry
from tensorloft_server.runs.trials.registry import ALL_TRIALS, Experiment, Trial
from tensorloft_server.storage import paging
from tensorloft_server.storage.catalog import Catalog


@dataclass(frozen=True)
class Names:
    """What an experiment's trials have logged, each list sorted."""

    tags: Sequence[str]
    hparams: Sequence[str]
    varied: Sequence[str]
    """The hyperparameters in which the trials differ."""


@dataclass(frozen=True)
class Fork:
    """A trial that began from another's checkpoint."""

    parent: Trial | None
    """None if it has been deleted, or the checkpoint was no trial's."""
    child: Trial
    ref: str
    step: int | None


class TrialBrowser:
    """Read-only questions about trials. What the caller may not see is `NotFound`."""

    def __init__(self, catalog: Catalog, runs: Runs) -> None:
        self._catalog = catalog
        self._runs = runs

    def names(self, caller: Caller, experiment_id: int, newest: int | None = None) -> Names:
        """Return the names that the `newest` trials use, or that any does."""
        among = sa.select(trials.c.id).filter_by(experiment_id=experiment_id)
        among = among.order_by(trials.c.id.desc()).limit(newest)
        tags = sa.select(series.c.tag).distinct().where(series.c.trial_id.in_(among))
        tags = tags.filter_by(kind=int(SeriesKind.SCALAR), plugin=SCALARS_PLUGIN)
        own = trial_hparams.c
        differ = sa.func.min(own.value_json) != sa.func.max(own.value_json)
        values = sa.select(own.name, differ, sa.func.count()).where(own.trial_id.in_(among))
        with self._catalog.read() as connection:
            registry.experiment_by_id(connection, caller, experiment_id)
            found = connection.execute(values.group_by(own.name)).all()
            tag_names = sorted(tag.decode() for tag in connection.scalars(tags))
        most = max((count for *_, count in found), default=0)
        varied = (name for name, differs, count in found if differs or count < most)
        return Names(
            tag_names,
            sorted(name.decode() for name, *_ in found),
            sorted(name.decode() for name in varied),
        )

    def check_search(
        self, caller: Caller, experiment_id: int, where: str, order_by: str = ""
    ) -> None:
        """Raise `InvalidInput` for a mistake in either, or a name that none of its trials has."""
        with self._catalog.read() as connection:
            registry.experiment_by_id(connection, caller, experiment_id)
        self._runs.refresh_summaries([experiment_id], tags=())
        with self._catalog.read() as connection:
            search.check_names(connection, trials.c.experiment_id == experiment_id, where, order_by)

    def page(
        self,
        caller: Caller,
        experiment: Experiment,
        tags: Collection[str],
        where: str,
        order_by: str,
        start: int,
        size: int,
    ) -> tuple[list[TrialSummary], int]:
        """Return the sorted trials from position `start`, and how many match `where` in all."""
        token, order_by = paging.page_token(start), order_by.strip() or "name"
        found, more = self._runs.summarize(
            caller, experiment.name, tags, size, token, where=where, order_by=order_by
        )
        if found and not more:
            return found, start + len(found)
        count = sa.select(sa.func.count()).select_from(trials.join(experiments))
        count = count.where(trials.c.experiment_id == experiment.id, search.condition(where))
        with self._catalog.read() as connection:
            return found, connection.execute(count).scalar_one()

    def summary(self, caller: Caller, trial_id: int) -> TrialSummary:
        with self._catalog.read() as connection:
            trial = registry.trial_by_id(connection, caller, trial_id)
            [found] = queries.summarize(connection, [trial], None)
            values = dict(sorted(run_hparams.shown(connection, trial.id).items()))
        return TrialSummary(trial, values, found.scalars)

    def curves(
        self, caller: Caller, trial_ids: Sequence[int], tags: Collection[str], most_points: int
    ) -> dict[tuple[int, str], Columns]:
        """Return a sample of each curve that there is, by trial id and tag."""
        with self._catalog.read() as connection:
            for trial_id in trial_ids:
                registry.trial_by_id(connection, caller, trial_id)
            curves, selection = Curves(connection), Selection(trial_ids, SCALARS_PLUGIN, tags)
            return {
                (row.trial_id, row.tag.decode()): curves.of(row).sample(most_points)
                for row in selected(connection, SeriesKind.SCALAR, selection)
            }

    def forks(self, caller: Caller, trial_id: int) -> list[Fork]:
        """Return the forks that the trial is either side of, oldest first."""
        saved = trial_saves.c.version_id == attempts.c.resumed_version_id
        sides = trial_saves.c.trial_id, attempts.c.trial_id
        links = sa.select(*sides, *attempts.c["resumed_ref", "resumed_step"])
        links = links.select_from(attempts.outerjoin(trial_saves, saved)).where(attempts.c.is_fork)
        with self._catalog.read() as connection:
            trial = registry.trial_by_id(connection, caller, trial_id)
            rows = dict.fromkeys(
                tuple(row)
                for side in sides
                for row in connection.execute(links.where(side == trial.id).order_by(attempts.c.id))
            )
            related = ALL_TRIALS.where(
                experiments.c.workspace_id == trial.workspace_id,
                trials.c.id.in_({each for row in rows for each in row[:2] if each}),
            )
            known = {row[0]: Trial(*row) for row in connection.execute(related)}
        return [
            Fork(known.get(parent), known[child], ref, step)
            for parent, child, ref, step in rows
            if child in known
        ]
