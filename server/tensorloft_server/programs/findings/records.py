"""The rows of measured checkpoints, which outlast the checkpoints themselves."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np
import sqlalchemy as sa
from blake3 import blake3
from cachetools import LRUCache

from tensorloft._core.errors import NotFound
from tensorloft._core.limits import MIB
from tensorloft_server.programs.blocks import Values
from tensorloft_server.programs.findings.figures import (
    FIGURES,
    SKETCH_DTYPE,
    UPDATES,
    Figures,
    TensorList,
)
from tensorloft_server.programs.findings.meter import Reading
from tensorloft_server.programs.findings.sketches import BUCKETS
from tensorloft_server.programs.tables import (
    checkpoint_figures,
    checkpoint_groups,
    checkpoint_sketches,
    measured_checkpoints,
    tensor_lists,
)
from tensorloft_server.runs.trials.lineage import Line
from tensorloft_server.storage.catalog import Catalog, batches
from tensorloft_server.trees import tables as tree_tables
from tensorloft_server.trees import versions
from tensorloft_server.trees.versions import StoredVersion

_MEASURED: Final = measured_checkpoints.c
_FIGURES: Final = checkpoint_figures.c
_SKETCHES: Final = checkpoint_sketches.c
_SKETCH_BYTES: Final = 8 * MIB
"""How much a trial keeps of the sketches of its deleted checkpoints, the newest first."""
_LEAST_SKETCHES: Final = 4
_TENSORS_CACHED: Final = 100_000


class Measured(NamedTuple):
    """A row of `measured_checkpoints`. Its id is its version's, which may have been deleted."""

    id: int
    trial_id: int
    step: int
    attempt_id: int | None
    saved_at: float
    created_us: int
    list_digest: bytes
    is_finite: bool
    parent_id: int | None


class Checkpoints(NamedTuple):
    """The checkpoints of one trial's line, oldest first, with the last one of each step."""

    measured: list[Measured]
    unmeasured: list[StoredVersion]
    stored: dict[int, StoredVersion]
    """By id, those of either list that can still be loaded."""


def on_lines(
    connection: sa.Connection, trial_ids: Sequence[int], as_drawn: bool = False
) -> dict[int, Checkpoints]:
    """Return the checkpoints that each trial's training led through.

    With `as_drawn`, return those that a board draws instead.
    """
    stored: dict[int, dict[int, StoredVersion]] = defaultdict(dict)
    every: dict[int, dict[int, Measured | StoredVersion]] = defaultdict(dict)
    row = tree_tables.versions.c
    for ids in batches(trial_ids):
        query = versions.ALL_VERSIONS.where(row.trial_id.in_(ids), row.step.is_not(None))
        for version in versions.select(connection, query):
            stored[version.trial_id or 0][version.id] = version
            every[version.trial_id or 0][version.id] = version
        rows = connection.execute(
            sa.select(measured_checkpoints).where(_MEASURED.trial_id.in_(ids))
        )
        for each in map(Measured._make, rows):
            every[each.trial_id][each.id] = each
    found = {trial_id: Checkpoints([], [], {}) for trial_id in trial_ids}
    for trial_id, by_id in every.items():
        line, own = Line(connection, trial_id), list(by_id.values())
        trained = by_id if as_drawn else {each.id for each in line.to_resume(own)}
        shown = {e.step: e for e in line.on_line(own, as_drawn) if e.id in trained}.values()
        found[trial_id] = Checkpoints(
            [each for each in shown if isinstance(each, Measured)],
            [each for each in shown if isinstance(each, StoredVersion)],
            {each.id: stored[trial_id][each.id] for each in shown if each.id in stored[trial_id]},
        )
    return found


def are_finite(connection: sa.Connection, version_ids: Sequence[int]) -> dict[int, bool]:
    """Say of each version that has been measured whether all of its values are finite."""
    query = sa.select(*_MEASURED["version_id", "is_finite"])
    queries = (query.where(_MEASURED.version_id.in_(ids)) for ids in batches(version_ids))
    return {row.version_id: row.is_finite for each in queries for row in connection.execute(each)}


class Records:
    """Stores and reads the figures of checkpoints. Safe to share between threads."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._lists = LRUCache[bytes, TensorList](_TENSORS_CACHED, lambda each: len(each) + 100)

    def add(self, version: StoredVersion, reading: Reading) -> None:
        """Store what was read of a checkpoint, unless it is stored already.

        Raises `NotFound` if its trial has been removed.
        """
        tensors, values, sketches = reading.figures
        assert sketches is not None
        listed, own = tensors.encode(), {"version_id": version.id}
        digest = blake3(listed).digest(16)
        measured = {
            **own,
            **{name: getattr(version, name) for name in Measured._fields[1:6]},
            "list_digest": digest,
            "is_finite": not values["flaw"].any(),
        }
        groups = [{**own, "name": k, "summary": v.encode()} for k, v in reading.groups.items()]
        try:
            with self._catalog.write() as connection:
                insert = self._catalog.insert(measured_checkpoints).on_conflict_do_nothing()
                if not connection.scalar(insert.returning(_MEASURED.version_id), measured):
                    return
                connection.execute(
                    self._catalog.insert(tensor_lists).on_conflict_do_nothing(),
                    {"trial_id": version.trial_id, "digest": digest, "data": listed},
                )
                connection.execute(checkpoint_groups.insert(), groups)
                connection.execute(checkpoint_figures.insert(), {**own, "data": values.tobytes()})
                connection.execute(
                    checkpoint_sketches.insert(), {**own, "data": sketches.tobytes()}
                )
        except sa.exc.IntegrityError:
            raise NotFound(f"the trial of {version.ref} has been deleted") from None

    def set_updates(
        self, connection: sa.Connection, child: Measured, parent_id: int, updates: Values
    ) -> bool:
        """Store a checkpoint's updates since a parent, and say whether that parent is news."""
        is_news = _MEASURED.version_id == child.id, _MEASURED.parent_id.is_distinct_from(parent_id)
        update = measured_checkpoints.update().where(*is_news).values(parent_id=parent_id)
        if not connection.execute(update).rowcount:
            return False
        update = checkpoint_figures.update().where(_FIGURES.version_id == child.id)
        connection.execute(update.values(updates=updates.tobytes()))
        return True

    def drop_old_sketches(
        self, connection: sa.Connection, reviewed: Sequence[Measured], tensors: int
    ) -> None:
        """A launch can only resume from a stored checkpoint, so only those keep theirs for good.

        Checkpoints that are newer than the `reviewed` line have yet to be compared, and are left.
        """
        trial_id, newest_id = reviewed[0].trial_id, max(each.id for each in reviewed)
        kept = max(
            _LEAST_SKETCHES, _SKETCH_BYTES // (BUCKETS * SKETCH_DTYPE.itemsize * tensors + 1)
        )
        old = (
            sa.select(_MEASURED.version_id)
            .join(checkpoint_sketches)
            .where(_MEASURED.trial_id == trial_id, _MEASURED.version_id <= newest_id)
            .where(~sa.exists().where(tree_tables.versions.c.id == _MEASURED.version_id))
            .order_by(_MEASURED.version_id.desc())
        )
        for ids in batches(connection.scalars(old.offset(kept)).all()):
            connection.execute(checkpoint_sketches.delete().where(_SKETCHES.version_id.in_(ids)))

    def tensors(self, connection: sa.Connection, measured: Measured) -> TensorList:
        with self._lock:
            found = self._lists.get(measured.list_digest)
        if found is None:
            key = {"trial_id": measured.trial_id, "digest": measured.list_digest}
            found = TensorList.decode(_one(connection, tensor_lists.c.data, key))
            with self._lock:
                if len(found) + 100 <= _TENSORS_CACHED:
                    self._lists[measured.list_digest] = found
        return found

    def figures(self, connection: sa.Connection, measured: Measured) -> Figures:
        key = {"version_id": measured.id}
        values = np.frombuffer(_one(connection, _FIGURES.data, key), FIGURES)
        data = connection.scalar(sa.select(_SKETCHES.data).filter_by(**key))
        sketches = None if data is None else np.frombuffer(data, SKETCH_DTYPE).reshape(-1, BUCKETS)
        return Figures(self.tensors(connection, measured), values, sketches)

    def updates(self, connection: sa.Connection, line: Sequence[Measured]) -> dict[int, Values]:
        """Return, by id, the `UPDATES` of the checkpoints that have been given a parent."""
        query = sa.select(*_FIGURES["version_id", "updates"]).where(_FIGURES.updates.is_not(None))
        return {
            version_id: np.frombuffer(data, UPDATES)
            for ids in batches([each.id for each in line])
            for version_id, data in connection.execute(query.where(_FIGURES.version_id.in_(ids)))
        }

    def norms(self, connection: sa.Connection, line: Sequence[Measured]) -> dict[int, Values]:
        query = sa.select(*_FIGURES["version_id", "data"])
        return {
            version_id: np.frombuffer(data, FIGURES)["norm"]
            for ids in batches([each.id for each in line])
            for version_id, data in connection.execute(query.where(_FIGURES.version_id.in_(ids)))
        }


def _one(connection: sa.Connection, column: sa.Column[bytes], key: Mapping[str, object]) -> bytes:
    if (data := connection.scalar(sa.select(column).filter_by(**key))) is None:
        raise NotFound("the trial has been deleted")
    return bytes(data)
