"""The rules of runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft._core.errors import NotFound, QuotaExceeded, StorageFull
from tensorloft._core.kept_output import TRACEBACK_CHARACTERS
from tensorloft._core.limits import MIB
from tensorloft._core.names import check_name
from tensorloft._core.protocol import MOST_MORE_TAGS
from tensorloft._values.hparams import Hparam
from tensorloft.proto.v1.runs_pb2 import MediaPoint
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.service import Contents
from tensorloft_server.runs import forks
from tensorloft_server.runs.checking import find_damage
from tensorloft_server.runs.embeddings import Embeddings
from tensorloft_server.runs.event_files.files import EventFiles
from tensorloft_server.runs.logged import Logged, LoggedBatch, append_logged
from tensorloft_server.runs.search import language as search
from tensorloft_server.runs.series import (
    appending,
    media,
    queries,
    run_hparams,
    scalar_summaries,
    upkeep,
)
from tensorloft_server.runs.series.batch import SCALARS_PLUGIN
from tensorloft_server.runs.series.columns import Columns
from tensorloft_server.runs.series.curves import Curve, Curves
from tensorloft_server.runs.series.directory import Directory
from tensorloft_server.runs.series.items import ItemStore
from tensorloft_server.runs.series.queries import PointQuery
from tensorloft_server.runs.series.source import Selection, SeriesKind, SeriesSource
from tensorloft_server.runs.series.stored import StoredSeries, selected, up_to_date
from tensorloft_server.runs.tables import IS_UNCOUNTED, experiments, series, trials
from tensorloft_server.runs.trials import attempts, causes, registry, states
from tensorloft_server.runs.trials.attempts import Attempt, Cause, Report, State
from tensorloft_server.runs.trials.lineage import Line
from tensorloft_server.runs.trials.registry import Experiment as Experiment
from tensorloft_server.runs.trials.registry import Trial as Trial
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage import paging

_ATTEMPTS_PAGE_BYTES: Final = MIB


class ListedAttempt(NamedTuple):
    """One attempt in a listing."""

    attempt: Attempt
    abandoned: bool
    hparams: Mapping[str, Hparam]


@dataclass(frozen=True)
class SeriesEntry:
    """One series in a listing."""

    trial_id: int
    trial_name: str
    tag: str
    kind: SeriesKind
    plugin: str
    point_count: int
    hidden_count: int


class Runs(registry.TrialRegistry):
    """Trials' attempts and series: writing, reading and searching them."""

    def __init__(self, runtime: Runtime, contents: Contents) -> None:
        super().__init__(runtime.catalog)
        self._endpoints = runtime.endpoints
        self._leases = contents.leases
        self._items = ItemStore(runtime, contents)
        self._directory = Directory(runtime.catalog)
        self.files = EventFiles(runtime.catalog, self._items, self._directory)
        self.embeddings = Embeddings(runtime.catalog, self._items)
        self.source: SeriesSource = StoredSeries(runtime.catalog, self._items)

    def url_of(self, trial: Trial) -> str:
        return f"{self._endpoints.public_http}/w/{trial.workspace_id}/trials/{trial.id}"

    def hparams_of(self, trial: Trial) -> Mapping[str, Hparam]:
        with self._catalog.read() as connection:
            return run_hparams.shown(connection, trial.id)

    def report_attempt(self, caller: Caller, report: Report) -> None:
        """Begin an attempt, keep it alive or end it. Raises `PermissionDenied` for another's."""
        # A fork refers to its parent's contents, which the collector must see.
        transaction = self._leases.transaction if report.resumed.ref else self._catalog.write
        with transaction() as connection:
            trial = registry.trial_by_id(connection, caller, report.trial_id, Role.EDITOR)
            if not _lock(connection, trial.id):
                raise NotFound(
                    f"trial {trial.id} was deleted; open the trial again to start from scratch"
                )
            attempt = attempts.find(connection, caller, trial.id, report.key)
            if attempt is None or attempts.declares_anew(attempt, report):
                attempt = self._declare(connection, caller, trial, attempt, report)
            wrote_until = attempt.last_write_time
            attempts.record_report(connection, attempt, report)
            if attempt.last_write_time != wrote_until:
                scalar_summaries.follow_the_line(connection, attempt)
            elif report.state == State.FAILED and not attempt.has_written:
                scalar_summaries.mark_trial(connection, trial.id)  # Its hyperparameters may go.
            is_running = states.refresh(connection, attempt)
            is_copying = attempt.is_fork and forks.is_unfinished(connection, trial.id)
        if is_copying:
            forks.finish(self._catalog, self._leases.transaction, trial.id)
        if report.state != State.RUNNING and not is_running:
            upkeep.tidy(self._catalog, trial.id, is_idle=True)
            upkeep.refresh(self._catalog, trials.c.id == trial.id, None)

    def _declare(
        self,
        connection: sa.Connection,
        caller: Caller,
        trial: Trial,
        attempt: Attempt | None,
        report: Report,
    ) -> Attempt:
        resumed = report.resumed
        if self.trees:
            resumed = self.trees.resume_point(connection, trial, resumed)
        resumed = attempts.with_parent_trial(connection, trial.workspace_id, resumed)
        if attempt is None:
            attempt = attempts.begin(connection, caller, report, resumed)
        else:
            attempts.redeclare(connection, attempt, report, resumed)
            scalar_summaries.mark_trial(connection, trial.id)
            if attempt.has_written:
                scalar_summaries.follow_the_line(connection, attempt)
        if attempt.is_fork and resumed.trial_id and resumed.step is not None:
            forks.begin(connection, attempt, resumed.trial_id)
        return attempt

    def list_attempts(
        self, caller: Caller, trial_id: int, page_size: int = 0, page_token: str = ""
    ) -> tuple[list[ListedAttempt], str]:
        """Return a page of attempts, oldest first."""
        with self._catalog.read() as connection:
            line = Line(connection, registry.trial_by_id(connection, caller, trial_id).id)
            every = list(line.attempts.values())
            values = run_hparams.AttemptHparams(connection, trial_id, every)
        found = attempts.listed(every)
        if after := paging.after_key(page_token, int):
            last = line.attempts.get(after[0])
            found = [each for each in found if last and each.place > last.place]
        page: list[ListedAttempt] = []
        size_bytes = 0
        for each in found:
            if len(page) == paging.page_size(page_size) or size_bytes > _ATTEMPTS_PAGE_BYTES:
                return page, paging.page_token(page[-1].attempt.id)
            page.append(ListedAttempt(each, line.is_abandoned(each), values.of(each)))
            size_bytes += len(str(page[-1]).encode())
            size_bytes += TRACEBACK_CHARACTERS * (each.state == State.FAILED)
        return page, ""

    def causes_of(self, listed: Collection[ListedAttempt]) -> dict[int, Cause]:
        """Return, by id, why each of these attempts failed or crashed, if it did."""
        with self._catalog.read() as connection:
            return causes.of(connection, (each.attempt for each in listed))

    def log(self, caller: Caller, logged: LoggedBatch) -> tuple[int, list[str]]:
        """Store the batch unless it is a retry, and return the last sequence and any warnings.

        Raises `StorageFull` or `QuotaExceeded`, having stored none of it.
        """
        batch, workspace_id = logged.points, None
        if batch.items:  # Their bytes are written before the transaction.
            workspace_id, position, _ = self._find_writer(caller, logged)
            if logged.sequence <= position:
                return position, []

        def admit(size_bytes: int) -> None:
            found_id, *_ = self._find_writer(caller, logged)
            if size_bytes:
                self._items.require_in_catalog(size_bytes, found_id)

        def store(workspace_id: int | None) -> Logged:
            numbers = self._directory.numbers(logged.trial_id, batch.names, admit)
            ready = replace(batch, numbers=numbers)
            with self._items.storing(workspace_id, ready) as (connection, stored):
                trial = registry.trial_by_id(connection, caller, logged.trial_id, Role.EDITOR)
                appending.lock_trial(connection, trial.id)
                key = logged.attempt_key
                attempt = attempts.require(connection, caller, trial.id, key) if key else None
                return append_logged(connection, self.trees, trial, attempt, logged, stored)

        try:
            done = store(workspace_id)
        except (StorageFull, QuotaExceeded):
            found_id, position, _ = self._find_writer(caller, logged)
            if logged.sequence <= position:
                return position, []
            if workspace_id is not None:
                raise
            done = store(found_id)  # Its workspace's trash may yet make way.
        if done.needs_tidying:
            upkeep.tidy(self._catalog, logged.trial_id)
        return done.sequence, done.warnings

    def log_with_cursor(self, caller: Caller, logged: LoggedBatch) -> tuple[int, bytes]:
        """Like `log`, but return the last cursor. Asking for it by a repeat writes nothing."""
        _, position, cursor = self._find_writer(caller, logged)
        if logged.sequence > position:
            self.log(caller, logged)
            _, position, cursor = self._find_writer(caller, logged)
        return position, cursor

    def list_series(
        self,
        caller: Caller,
        experiment: str,
        trial: str,
        page_size: int,
        page_token: str,
        count_hidden: bool = False,
        only_hidden: bool = False,
    ) -> tuple[list[SeriesEntry], str]:
        """List the series of a trial, or of an experiment. Only scalars' hidden points count."""
        wanted = "id", "trial_id", "number", "tag", "kind", "plugin", "point_count"
        last = series.c.shown_count if count_hidden or only_hidden else sa.null().label("shown")
        query = sa.select(*series.c[wanted], last, trials.c.name).join(trials)
        if only_hidden:
            may_differ = series.c.shown_count != series.c.point_count
            query = query.where(may_differ | trials.c.summaries_stale | IS_UNCOUNTED)
        entries = []
        with self._catalog.read() as connection:
            query = query.where(registry.trials_named(connection, caller, experiment, trial))
            # Half the usual most, since a tag may have 4 KiB and a response 4 MiB.
            size = min(page_size, 500)
            rows, token = paging.page_by_id(connection, query, series.c.id, size, page_token)
            for _, trial_id, _, tag, kind, plugin, count, shown, name in up_to_date(
                connection, rows
            ):
                hidden = count - shown if kind == SeriesKind.SCALAR and shown is not None else 0
                if hidden if only_hidden else count:
                    described = trial_id, name, tag.decode(), SeriesKind(kind), plugin
                    entries.append(SeriesEntry(*described, count, hidden))
        return entries, token

    def read_scalars(
        self, caller: Caller, experiment: str, trial: str, tag: str, query: PointQuery
    ) -> tuple[Columns, str]:
        with self._catalog.read() as connection:
            place = experiment, trial, tag, SeriesKind.SCALAR, SCALARS_PLUGIN
            return queries.read_page(_curve(connection, caller, *place, query), query)

    def read_more_scalars(
        self,
        caller: Caller,
        experiment: str,
        trial: str,
        tags: Sequence[str],
        query: PointQuery,
        taken: int,
    ) -> list[Columns]:
        """Return whole curves of the first tags, until one is unknown or the page has no room."""
        with self._catalog.read() as connection:
            trial_id = registry.trial_id_of(connection, caller, experiment, trial)
            selection = Selection([trial_id], SCALARS_PLUGIN, tags[:MOST_MORE_TAGS])
            rows = {e.tag.decode(): e for e in selected(connection, SeriesKind.SCALAR, selection)}
            curves, known = Curves(connection), takewhile(rows.__contains__, tags[:MOST_MORE_TAGS])
            wanted = (curves.of(rows[tag], query.attempt_id) for tag in known)
            return queries.read_whole(wanted, query, taken)

    def read_media(
        self, caller: Caller, experiment: str, trial: str, tag: str, plugin: str, query: PointQuery
    ) -> tuple[list[MediaPoint], str]:
        with self._catalog.read() as connection:
            place = experiment, trial, tag, media.kind_of(plugin), plugin
            curve = _curve(connection, caller, *place, query)
            planned = media.plan_page(connection, curve, tag, query)
        return media.read_page(self._items, planned, tag, plugin, query)

    def summarize(
        self,
        caller: Caller,
        experiment: str | None,
        tags: Collection[str],
        page_size: int,
        page_token: str,
        *,
        where: str = "",
        order_by: str = "",
    ) -> tuple[list[queries.TrialSummary], str]:
        """Summarise a page of the trials that match `where`, sorted by `order_by` and then by age.

        Args:
            experiment: None for every experiment of the workspace.
            tags: Empty for every scalar of each trial.

        Raises:
            InvalidInput: An expression has a mistake, or a name that none of the trials has.
        """
        scope = experiments.c.workspace_id == caller.require(Role.VIEWER)
        matches, keys = search.condition(where), search.ordering(order_by)
        size = paging.page_size(page_size)
        (position,) = paging.after_key(page_token, int) or (0,)
        if experiment is not None:
            check_name(experiment, "experiment")
            with self._catalog.read() as connection:
                scope = registry.trials_named(connection, caller, experiment, "")
        upkeep.refresh(
            self._catalog, scope, {*tags, *search.tags_in(where, order_by)} if tags else None
        )
        query = sa.select(trials.c.id).join(experiments).where(scope, matches)
        query = query.order_by(*keys, trials.c.id).limit(size + 1)
        # A token holds how many sorted trials have been sent, or else the last one's id.
        start = sa.literal(max(0, position), sa.BigInteger)
        query = query.offset(start) if keys else query.where(trials.c.id > start)
        with self._catalog.read() as connection:
            search.check_names(connection, scope, where, order_by)
            ids = connection.scalars(query).all()
            rows = connection.execute(registry.ALL_TRIALS.where(trials.c.id.in_(ids)))
            by_id = {row[0]: Trial(*row) for row in rows}
            page = queries.summarize(connection, [by_id[each] for each in ids[:size]], tags or None)
        if len(page) == len(ids):
            return page, ""
        return page, paging.page_token(position + len(page) if keys else page[-1].trial.id)

    def check(self, deep: bool, trash: bool = False) -> list[str]:
        """Describe each damaged series or embedding. There is no access check."""
        return list(find_damage(self._catalog, deep, trash))

    def refresh_summaries(
        self, experiment_ids: Collection[int], tags: Collection[str] | None = None
    ) -> None:
        """Bring the summaries of these experiments' trials up to date. There is no access check."""
        upkeep.refresh(self._catalog, trials.c.experiment_id.in_(experiment_ids), tags)

    def _find_writer(self, caller: Caller, logged: LoggedBatch) -> tuple[int, int, bytes]:
        """Check access, and return the batch's workspace and its writer's position and cursor."""
        with self._catalog.read() as connection:
            trial = registry.trial_by_id(connection, caller, logged.trial_id, Role.EDITOR)
            key = logged.attempt_key
            attempt = attempts.require(connection, caller, trial.id, key) if key else None
            generation = appending.generation_of(attempt)
            writer = appending.find_writer(
                connection, trial.id, False, logged.writer_id, generation
            )
        position, cursor = (writer.position, writer.tail) if writer else (0, b"")
        return trial.workspace_id, position, cursor


def _lock(connection: sa.Connection, trial_id: int) -> bool:
    """Lock a trial until the transaction ends, and say whether it is still there."""
    query = sa.select(trials.c.id).filter_by(id=trial_id, deleted_us=None)
    return connection.scalar(query.with_for_update(key_share=True)) is not None


def _curve(
    connection: sa.Connection,
    caller: Caller,
    experiment: str,
    trial: str,
    tag: str,
    kind: SeriesKind,
    plugin: str,
    query: PointQuery,
) -> Curve:
    trial_id = registry.trial_id_of(connection, caller, experiment, trial)
    wanted = query.attempt_id
    if wanted and all(each.id != wanted for each in attempts.of_trial(connection, trial_id)):
        raise NotFound(
            f"trial {trial!r} has no attempt with id {wanted}; list the trial's attempts to see "
            "their ids"
        )
    for row in selected(connection, kind, Selection([trial_id], plugin, [tag])):
        return Curves(connection).of(row, wanted, plugin)
    tags = (row.tag.decode() for row in selected(connection, kind, Selection([trial_id], plugin)))
    raise registry.not_among(plugin.removesuffix("s"), tag, f"trial {trial!r}", tags)
