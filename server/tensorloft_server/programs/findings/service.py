"""The rules of findings: when checkpoints are measured, and who may see the results."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, StorageFull, TensorloftError
from tensorloft._core.refs import Ref
from tensorloft._values.findings import Finding, RunDifference
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.service import Contents
from tensorloft_server.contents.tables import leases
from tensorloft_server.programs.differences import Differences
from tensorloft_server.programs.findings import records
from tensorloft_server.programs.findings.backlog import Backlog, Pause
from tensorloft_server.programs.findings.figures import Figures
from tensorloft_server.programs.findings.first_difference import Changes, Run, first_difference
from tensorloft_server.programs.findings.history import History
from tensorloft_server.programs.findings.meter import Meter
from tensorloft_server.programs.findings.records import Checkpoints, Measured, Records
from tensorloft_server.programs.findings.review import Reviewer, stored_findings
from tensorloft_server.programs.scans import Scans
from tensorloft_server.runs.service import Runs
from tensorloft_server.runs.trials import registry
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees import tables, versions
from tensorloft_server.trees.loads import Loads
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import StoredVersion

_QUIET_S: Final = 0.25
"""For how long after a save, or the start of a load, the server counts as busy."""
_PAGE_PATIENCE_S: Final = 1
_BOARD_PATIENCE_S: Final = 2
_COLLECTOR_PATIENCE_S: Final = 2


class Overview(NamedTuple):
    """What is known of a trial's checkpoints without waiting for more."""

    line: Checkpoints
    findings: list[tuple[Measured, Finding]]
    history: History | None
    """None if no checkpoint has been measured."""


class Findings:
    """Measures trials' checkpoints, and answers from the figures.

    A `check` is called often, and ends the call by raising.
    """

    def __init__(self, runtime: Runtime, contents: Contents, runs: Runs, trees: Trees) -> None:
        self._catalog = runtime.catalog
        self._room = contents.room
        self._runs = runs
        self._trees = trees
        # Its own `Loads`, so that its reading does not count as a user's.
        self._meter = Meter(Loads(runtime, trees.outlines, contents))
        self._records = Records(runtime.catalog)
        self._reviewer = Reviewer(runtime.catalog, self._records)
        self._backlog = Backlog(
            runtime.stopping, self._measure, self._reviewer.review, self._is_busy
        )
        self._saved_at = 0.0
        if not runtime.settings.no_measuring:
            trees.saves.on_checkpoint = self._on_checkpoint
            contents.collector.before_deleting = partial(self._backlog.hurry, _COLLECTOR_PATIENCE_S)

    def stop(self) -> None:
        self._backlog.stop()

    def of_trial(self, caller: Caller, trial_id: int, check: Pause) -> list[Finding]:
        """Measure what has not been, and return the findings of the trial's line."""
        trial_id = self._runs.trial(caller, trial_id).id
        self._backlog.finish(trial_id, self._line(trial_id).unmeasured, check)
        line = self._reviewer.review(trial_id)
        with self._catalog.read() as connection:
            return [finding for _, finding in stored_findings(connection, line.measured)]

    def overview(self, caller: Caller, trial_id: int) -> Overview:
        """Return what a page shows. What is not measured in a moment is left to the background."""
        trial_id = self._runs.trial(caller, trial_id).id
        line = self._line(trial_id)
        self._backlog.wait_briefly([trial_id], line.unmeasured, _PAGE_PATIENCE_S)
        with suppress(StorageFull):  # A page still opens on a full disk.
            line = self._reviewer.review(trial_id)
        with self._catalog.read() as connection:
            history = History(connection, self._records, line.measured) if line.measured else None
            return Overview(line, stored_findings(connection, line.measured), history)

    def drawn(self, trial_ids: Sequence[int]) -> list[Measured]:
        """Return the measured checkpoints that a board draws for these trials, to anyone."""

        def lines() -> list[Checkpoints]:
            with self._catalog.read() as connection:
                return list(records.on_lines(connection, trial_ids, as_drawn=True).values())

        found = lines()
        if unmeasured := [version for each in found for version in each.unmeasured]:
            self._backlog.wait_briefly(trial_ids, unmeasured, _BOARD_PATIENCE_S)
            found = lines()
        return [measured for each in found for measured in each.measured]

    def are_finite(self, version_ids: Sequence[int]) -> dict[int, bool]:
        with self._catalog.read() as connection:
            return records.are_finite(connection, version_ids)

    def first_difference(
        self, caller: Caller, name_a: str, name_b: str, check: Pause
    ) -> RunDifference | None:
        """Compare two trials, or two plain trees, at each step at which both have a checkpoint."""
        scans = Scans(self._catalog, self._trees, check)

        def diff(a: StoredVersion, b: StoredVersion) -> Changes:
            found = Differences(self._trees, scans, a, b).tensors()
            return {e.path: None if e.nonfinite_count else e.relative_norm for e in found}

        def figures_at(run: Run, step: int) -> Figures:
            if measured := run.measured.get(step):
                with self._catalog.read() as connection:
                    return self._records.figures(connection, measured)
            version = run.stored[step]
            return self._meter.read(version, self._trees.outline(version), check).figures

        a, b = (self._run(caller, name, check) for name in (name_a, name_b))
        return first_difference(a, b, diff, figures_at)

    def _run(self, caller: Caller, name: str, check: Pause) -> Run:
        workspace_id, ref = caller.require(Role.VIEWER), Ref.parse(name)
        if ref != Ref(ref.name):
            raise InvalidInput(
                f"{name!r} names one version; pass the name of the whole run, as in {ref.name!r}, "
                "or compare two versions with `tensorloft diff`"
            )
        with self._catalog.read() as connection:
            if not (trial := registry.trial_of_tree(connection, workspace_id, ref.name)):
                ref = Ref(
                    versions.resolve(connection, workspace_id, ref).name
                )  # If it was renamed.
                trial = registry.trial_of_tree(connection, workspace_id, ref.name)
            if trial is None:
                query = versions.named(workspace_id, ref.name).order_by(tables.versions.c.number)
                every = versions.select(connection, query)
                return Run(ref.name, {e.step: e for e in every if e.step is not None}, {}, {})
        stored = self._line(trial.id).stored
        self._backlog.finish(trial.id, [], check, wanted=lambda each: each.id not in stored)
        line = self._line(trial.id)
        return Run(
            ref.name,
            {each.step or 0: each for each in line.stored.values()},
            {each.step: each for each in line.measured},
            self._runs.hparams_of(trial),
        )

    def _line(self, trial_id: int) -> Checkpoints:
        with self._catalog.read() as connection:
            return records.on_lines(connection, [trial_id])[trial_id]

    def _on_checkpoint(self, version: StoredVersion, manifest_row: Callable[[], bytes]) -> None:
        self._saved_at = time.monotonic()
        with suppress(TensorloftError):  # The save stands.
            self._backlog.add_saved(version, manifest_row())

    def _measure(self, version: StoredVersion, manifest_row: bytes, pause: Pause) -> None:
        if self.are_finite([version.id]):
            return
        outline = self._trees.outlines.of(version, manifest_row)
        reading = self._meter.read(version, outline, pause)
        sketches = reading.figures.sketches
        if self._room.lacking_bytes("catalog", 0 if sketches is None else 2 * sketches.nbytes):
            raise StorageFull(
                "the server does not have enough disk space to store the checkpoint's statistics; "
                "add disk space"
            )
        self._records.add(version, reading)

    def _is_busy(self) -> bool:
        if time.monotonic() - max(self._saved_at, self._trees.loads.last_read_at) < _QUIET_S:
            return True
        with self._catalog.read() as connection:
            is_leased = sa.exists().where(leases.c.expires_us > now_us())
            return bool(connection.scalar(sa.select(is_leased)))
