"""Reports of the space that is used: by workspace, and by user, experiment and tree."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Final

import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.access.tables import workspaces
from tensorloft_server.admin.holdings import Holdings, blob_bytes, content_bytes, total, trash_bytes
from tensorloft_server.admin.refusals import Refusals, last_refusal
from tensorloft_server.contents.tables import STORED_BYTES, WITH_ENCODINGS, contents
from tensorloft_server.runs.tables import experiments, trials
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.catalog import AnyRow, AnySelect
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
            return [_of_workspace(connection, each) for each in _visible(connection, caller)]

    def breakdown(self, caller: Caller, by: str) -> list[UsageRow]:
        """Return a row for each "user", "experiment" or "tree", the largest first."""
        with self._catalog.read() as connection:
            visible = _visible(connection, caller)
            if by not in _NAMES:
                raise InvalidInput(f"usage cannot be by {by[:80]!r}; give {', '.join(_NAMES)}")
            rows = [row for each in visible for row in _breakdown(connection, each, *_NAMES[by])]
        return sorted(rows, key=lambda row: (-row.used_bytes, row.workspace, row.name))

    def of_disk(self, caller: Caller) -> DiskUsage:
        caller.require_admin()
        return DiskUsage(self._catalog.size_bytes(), self._blobs.free_bytes())


def _visible(connection: sa.Connection, caller: Caller) -> list[AnyRow]:
    query = sa.select(*workspaces.c["id", "name", "quota_bytes"]).order_by(workspaces.c.id)
    if not caller.is_admin:
        query = query.filter_by(id=caller.require(Role.VIEWER))
    return list(connection.execute(query))


def _of_workspace(connection: sa.Connection, workspace: AnyRow) -> WorkspaceUsage:
    held = Holdings(workspace.id)
    counts = sa.func.count(versions.c.tree_id.distinct()), sa.func.count()
    tree_count, version_count = connection.execute(held.versions.with_only_columns(*counts)).one()
    is_piece = contents.c.id.in_(held.pieces)
    live_bytes = content_bytes(connection, held.content_ids(media=False))
    needed_bytes = content_bytes(connection, held.content_ids())
    stored_bytes = blob_bytes(connection, workspace.id)
    catalog_bytes = held.catalog_bytes(connection)
    trash_in_blobs, trash_in_catalog = trash_bytes(connection, workspace.id)
    refused_us, refusal_reason = last_refusal(connection, workspace.id)
    return WorkspaceUsage(
        workspace_id=workspace.id,
        workspace=workspace.name,
        tree_count=tree_count,
        version_count=version_count,
        logical_bytes=total(connection, held.versions.with_only_columns(versions.c.size_bytes)),
        live_bytes=live_bytes,
        stored_bytes=stored_bytes,
        plain_bytes=total(connection, sa.select(contents.c.size_bytes).where(is_piece)),
        base_bytes=live_bytes - content_bytes(connection, held.pieces),
        media_bytes=needed_bytes - live_bytes,
        catalog_bytes=catalog_bytes,
        used_bytes=needed_bytes + catalog_bytes,
        trash_bytes=trash_in_blobs + trash_in_catalog,
        garbage_bytes=max(0, stored_bytes - needed_bytes - trash_in_blobs),
        quota_bytes=workspace.quota_bytes,
        refused_us=refused_us,
        refusal_reason=refusal_reason,
    )


def _breakdown(
    connection: sa.Connection, workspace: AnyRow, of_version: Any, of_trial: Any
) -> list[UsageRow]:
    def sums(name: Any, *queries: AnySelect) -> Counter[str]:
        found: Counter[str] = Counter()
        for query in queries:
            figure, key = query.add_columns(name.label("key")).subquery().c
            for text, amount in connection.execute(
                sa.select(key, sa.func.sum(figure)).group_by(key)
            ):
                found[text or ""] += int(amount)
        return found

    def stored(name: Any, *queries: AnySelect) -> Counter[str]:
        used = sa.union(*(each.add_columns(name.label("key")).distinct() for each in queries))
        content_id, key = (rows := used.subquery()).c
        joined = WITH_ENCODINGS.join(rows, contents.c.id == content_id)
        return sums(key, sa.select(STORED_BYTES).select_from(joined))

    held = Holdings(workspace.id)
    counts = sums(of_version, held.versions.with_only_columns(sa.literal(1, sa.Integer)))
    of_versions = stored(of_version, held.pieces) + sums(of_version, held.manifests)
    of_series: Counter[str] = Counter()
    if of_trial is not None:
        of_series = stored(of_trial, *held.media) + sums(of_trial, *held.series)
    return [
        UsageRow(workspace.name, name, counts[name], of_versions[name], of_series[name])
        for name in counts.keys() | of_series.keys()
    ]
