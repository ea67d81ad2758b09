"""Reports of the space that is used: by workspace, and by user, experiment and tree."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.tables import workspaces
from tensorloft_server.admin.holdings import (
    WORKSPACE_OF_TRIAL,
    Holdings,
    blob_bytes,
    is_in,
    totals_by,
    trash_bytes,
)
from tensorloft_server.admin.refusals import Refusals, last_refusals
from tensorloft_server.contents.tables import STORED_BYTES, WITH_ENCODINGS, contents
from tensorloft_server.runs.tables import experiments, trials
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.catalog import AnySelect
from tensorloft_server.trees.tables import trees, versions

_EXPERIMENT_OF_VERSION: Final = (
    sa.select(experiments.c.name)
    .join_from(trials, experiments)
    .where(trials.c.id == versions.c.trial_id)
    .correlate(versions)
)
# For each breakdown, the name that a version counts under, and the one that a trial does.
_NAMES: Final[dict[str, tuple[Any, Any]]] = {
    "user": (versions.c.created_by, trials.c.username),
    "experiment": (_EXPERIMENT_OF_VERSION.scalar_subquery(), experiments.c.name),
    "tree": (trees.c.name, None),
}


@dataclass(frozen=True)
class WorkspaceUsage:
    """The space that one workspace takes. The message of this name explains the fields."""

    workspace_id: int
    workspace: str
    tree_count: int
    version_count: int
    logical_bytes: int
    live_bytes: int
    stored_bytes: int
    plain_bytes: int
    base_bytes: int
    media_bytes: int
    catalog_bytes: int
    used_bytes: int
    trash_bytes: int
    garbage_bytes: int
    quota_bytes: int | None
    refused_us: int | None
    refusal_reason: str


@dataclass(frozen=True)
class UsageRow:
    """The space that one user, experiment or tree takes. What several share counts for each."""

    workspace: str
    name: str
    version_count: int
    version_bytes: int
    series_bytes: int

    @property
    def used_bytes(self) -> int:
        return self.version_bytes + self.series_bytes


@dataclass(frozen=True)
class DiskUsage:
    """What the database takes, and the room that is left for blobs, if that has an end."""

    database_bytes: int
    free_bytes: int | None


class Usage:
    """Reports on the caller's workspace, or for a server admin on each."""

    def __init__(self, runtime: Runtime, refusals: Refusals) -> None:
        self._refusals = refusals
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs

    def of_workspaces(self, caller: Caller) -> list[WorkspaceUsage]:
        self._refusals.flush()
        with self._catalog.read() as connection:
            return _of_workspaces(connection, _visible(caller))

    def breakdown(self, caller: Caller, by: str) -> list[UsageRow]:
        """Return a row for each "user", "experiment" or "tree", the largest first."""
        workspace_id = _visible(caller)
        if by not in _NAMES:
            raise InvalidInput(f"usage cannot be grouped by {by[:80]!r}; pass {', '.join(_NAMES)}")
        with self._catalog.read() as connection:
            rows = _breakdown(connection, workspace_id, *_NAMES[by])
        return sorted(rows, key=lambda row: (-row.used_bytes, row.workspace, row.name))

    def of_disk(self, caller: Caller) -> DiskUsage:
        caller.require_admin()
        return DiskUsage(self._catalog.size_bytes(), self._blobs.free_bytes())


def _visible(caller: Caller) -> int | None:
    """Return the id of the workspace to report on, or None for all of them."""
    return None if caller.is_admin else caller.require(Role.VIEWER)


def _workspaces(workspace_id: int | None) -> AnySelect:
    query = sa.select(*workspaces.c["id", "name", "quota_bytes"]).order_by(workspaces.c.id)
    return query.where(is_in(workspaces.c.id, workspace_id))


def _of_workspaces(connection: sa.Connection, workspace_id: int | None) -> list[WorkspaceUsage]:
    held = Holdings(workspace_id)
    of_versions = held.versions.with_only_columns(
        trees.c.workspace_id,
        sa.func.count(versions.c.tree_id.distinct()),
        sa.func.count(),
        sa.func.sum(versions.c.size_bytes),
    ).group_by(trees.c.workspace_id)
    counts = {key: figures for key, *figures in connection.execute(of_versions)}
    piece_bytes = held.content_bytes(connection, held.pieces)
    plain_bytes = held.content_bytes(connection, held.pieces, plain=True)
    live_bytes = held.content_bytes(connection, held.content_ids(media=False))
    needed_bytes = held.content_bytes(connection, held.content_ids())
    stored_bytes = blob_bytes(connection, workspace_id)
    catalog_bytes = held.catalog_bytes(connection)
    trash_in_blobs, trash_in_catalog = trash_bytes(connection, workspace_id)
    refusals = last_refusals(connection, workspace_id)

    def usage(key: int, name: str, quota_bytes: int | None) -> WorkspaceUsage:
        tree_count, version_count, logical_bytes = counts.get(key, (0, 0, 0))
        refused_us, refusal_reason = refusals.get(key, (None, ""))
        return WorkspaceUsage(
            workspace_id=key,
            workspace=name,
            tree_count=tree_count,
            version_count=version_count,
            logical_bytes=int(logical_bytes),
            live_bytes=live_bytes[key],
            stored_bytes=stored_bytes[key],
            plain_bytes=plain_bytes[key],
            base_bytes=live_bytes[key] - piece_bytes[key],
            media_bytes=needed_bytes[key] - live_bytes[key],
            catalog_bytes=catalog_bytes[key],
            used_bytes=needed_bytes[key] + catalog_bytes[key],
            trash_bytes=trash_in_blobs[key] + trash_in_catalog[key],
            garbage_bytes=max(0, stored_bytes[key] - needed_bytes[key] - trash_in_blobs[key]),
            quota_bytes=quota_bytes,
            refused_us=refused_us,
            refusal_reason=refusal_reason,
        )

    return [usage(*row) for row in connection.execute(_workspaces(workspace_id))]


def _breakdown(
    connection: sa.Connection, workspace_id: int | None, of_version: Any, of_trial: Any
) -> list[UsageRow]:
    def sums(workspace: Any, name: Any, *queries: AnySelect) -> Counter[tuple[int, str]]:
        found: Counter[tuple[int, str]] = Counter()
        for query in queries:
            for key, text, amount in totals_by(connection, query, workspace, name):
                found[key, text or ""] += amount
        return found

    def stored(name: Any, *queries: AnySelect) -> Counter[tuple[int, str]]:
        used = sa.union(*(each.add_columns(name.label("key")).distinct() for each in queries))
        content_id, key = (rows := used.subquery()).c
        joined = WITH_ENCODINGS.join(rows, contents.c.id == content_id)
        return sums(contents.c.workspace_id, key, sa.select(STORED_BYTES).select_from(joined))

    held = Holdings(workspace_id)
    ones = held.versions.with_only_columns(sa.literal(1, sa.Integer))
    counts = sums(trees.c.workspace_id, of_version, ones)
    of_versions = stored(of_version, held.pieces)
    of_versions += sums(trees.c.workspace_id, of_version, held.manifests)
    of_series: Counter[tuple[int, str]] = Counter()
    if of_trial is not None:
        of_series = stored(of_trial, *held.media) + sums(WORKSPACE_OF_TRIAL, of_trial, *held.series)
    names = {row.id: row.name for row in connection.execute(_workspaces(workspace_id))}
    return [
        UsageRow(names[key[0]], key[1], counts[key], of_versions[key], of_series[key])
        for key in counts.keys() | of_series.keys()
    ]
