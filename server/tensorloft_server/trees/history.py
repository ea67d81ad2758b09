"""Compacting history: which contents are encoded against which, and when.

What a newest or aliased version uses is plain. Any other piece is encoded against the piece that
has its place in the tree's next version.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Final

import sqlalchemy as sa

from tensorloft._core.batches import size_batches
from tensorloft._core.errors import CorruptData, NotFound, StorageFull, TensorloftError, Unavailable
from tensorloft._core.limits import KIB
from tensorloft._core.units import human_bytes
from tensorloft._values.blocks import PACK_BYTES
from tensorloft._values.codecs import Layout, layout_of
from tensorloft._values.structure.folders import all_leaves
from tensorloft._values.structure.paths import format_path
from tensorloft_server.contents import pieces
from tensorloft_server.contents.compactor import Compacted, Job
from tensorloft_server.contents.pieces import Content
from tensorloft_server.contents.service import Contents
from tensorloft_server.contents.tables import WITH_ENCODINGS, contents, encodings, leases
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.catalog import AnySelect, batches
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees import tables, versions
from tensorloft_server.trees.large_leaves import LargeLeaf
from tensorloft_server.trees.loads import Loads
from tensorloft_server.trees.outlines import Outlines
from tensorloft_server.trees.versions import ALL_VERSIONS, IS_LIVE, StoredVersion

log = logging.getLogger(__name__)

_SMALLEST_BYTES: Final = 4 * KIB
"""A smaller piece would save less than its row in the catalog takes."""
_PIECES_PER_BLOB: Final = 2000
_BYTES: Final = layout_of("uint8")

_VERSION: Final = tables.versions.c
_USES: Final = tables.version_contents
_USED: Final = (
    WITH_ENCODINGS.join(_USES, _USES.c.content_id == contents.c.id)
    .join(tables.versions, (_VERSION.id == _USES.c.version_id) & IS_LIVE)
    .join(tables.trees, tables.trees.c.id == _VERSION.tree_id)
)
_BASE_USES: Final = _USES.alias()
# A patch against what no version has any more is made anew, so that its base can go.
_IS_ORPHAN: Final = encodings.c.base_id.is_not(None) & ~sa.exists().where(
    _BASE_USES.c.content_id == encodings.c.base_id
)

Condition = sa.ColumnElement[bool]


class _Busy(Exception):
    """The server has real work again, or is stopping."""


class History:
    """Compacts trees' history on request, and by itself while the store is idle."""

    def __init__(
        self, runtime: Runtime, byte_store: Contents, outlines: Outlines, loads: Loads
    ) -> None:
        self._catalog = runtime.catalog
        self._settings = runtime.settings
        self._stopping = runtime.stopping
        self._compactor = byte_store.compactor
        self._collector = byte_store.collector
        self._outlines = outlines
        self._loads = loads
        self._working = threading.Lock()
        self._expanded_state: object = None
        self._compacted_state: object = None

    def compact(self, workspace_id: int | None, name: str | None) -> Iterator[Compacted]:
        """Compact a tree, a workspace's trees or all, whatever their age, and yield the totals."""
        check = self._check_running
        given = (tables.trees.c.workspace_id, workspace_id), (tables.trees.c.name, name)
        scope = sa.and_(sa.true(), *(column == value for column, value in given if value))
        done = Compacted()
        try:
            yield from self._expand(scope, done, check)
            yield from self._encode(scope, None, done, check)
        finally:
            self._reclaim(done)
        yield done

    def release_deleted_bases(self) -> None:
        """Store anew each patch whose base no version has, so that the collector can remove it."""
        done = Compacted()
        with suppress(StorageFull):  # The bases then stay until the next call.
            deque(self._expand(_IS_ORPHAN, done, self._check_running), 0)
            deque(self._encode(_IS_ORPHAN, None, done, self._check_running), 0)
            # What is left is only in the trash, where no next version gives a new base.
            left = sa.select(contents.c.workspace_id, contents.c.id).select_from(WITH_ENCODINGS)
            left = left.where(_IS_ORPHAN, sa.exists().where(_USES.c.content_id == contents.c.id))
            deque(self._make_plain(left, done, self._check_running), 0)

    def maintain(self) -> None:
        """Make plain what is in use again, and compact what is old enough if the store is idle."""
        cutoff_us = now_us() - int(self._settings.compact_after_s * 1e6)
        state, done = self._state(cutoff_us), Compacted()

        def check_stopping() -> None:
            if self._stopping.is_set():
                raise _Busy

        def check() -> None:
            check_stopping()
            if time.monotonic() - self._loads.last_read_at < self._settings.compact_idle_s:
                raise _Busy

        try:
            if state != self._expanded_state:
                with suppress(StorageFull):  # Compacting may make the room.
                    for _ in self._expand(sa.true(), done, check_stopping):
                        pass
                    self._expanded_state = state
            if state != self._compacted_state and not self._is_being_written():
                for _ in self._encode(sa.true(), cutoff_us, done, check):
                    if self._is_being_written():
                        return
                self._compacted_state = state
        except _Busy:
            pass
        finally:
            self._reclaim(done)
            if done.compacted_piece_count:
                sizes = map(human_bytes, (done.before_bytes, done.after_bytes))
                log.info("compacted %s of history to %s", *sizes)

    def _check_running(self) -> None:
        if self._stopping.is_set():
            raise Unavailable(
                "the server is stopping; try again, and compaction will continue where it stopped"
            )

    def _state(self, cutoff_us: int) -> object:
        """Return a value that changes whenever there may be new work."""
        figures = sa.select(
            sa.func.count(),
            sa.func.max(_VERSION.id),
            sa.func.sum(_VERSION.id),
            sa.func.count().filter(_VERSION.created_us <= cutoff_us),
            sa.select(sa.func.max(tables.alias_changes.c.id)).scalar_subquery(),
        ).where(IS_LIVE)
        with self._catalog.read() as connection:
            return tuple(connection.execute(figures).one())

    def _is_being_written(self) -> bool:
        """Say whether any replica has an upload or a backup under way, or has just had a save."""
        quiet_since_us = now_us() - int(self._settings.compact_idle_s * 1e6)
        last_save = sa.select(_VERSION.created_us).order_by(_VERSION.id.desc()).limit(1)
        is_leased = sa.exists().where(leases.c.expires_us > now_us())
        with self._catalog.read() as connection:
            has_saved = (connection.scalar(last_save) or 0) > quiet_since_us
            return has_saved or bool(connection.scalar(sa.select(is_leased)))

    def _expand(
        self, scope: Condition, done: Compacted, check: Callable[[], None]
    ) -> Iterator[Compacted]:
        query = (
            sa.select(contents.c.workspace_id, contents.c.id)
            .select_from(_USED)
            .where(scope, encodings.c.content_id.is_not(None), _is_current(tables.versions))
        )
        return self._make_plain(query, done, check)

    def _make_plain(
        self, query: AnySelect, done: Compacted, check: Callable[[], None]
    ) -> Iterator[Compacted]:
        """`query` gives the workspace and the id of each content."""
        query = query.where(~contents.c.damaged).distinct().order_by(*query.selected_columns)
        with self._catalog.read() as connection:
            rows = connection.execute(query).all()
        for workspace_id, own in groupby(rows, lambda row: row.workspace_id):
            for ids in batches([row.id for row in own]):
                with self._catalog.read() as connection:
                    found = pieces.by_id(connection, ids)
                for group in _blobs_worth(list(found.values())):
                    check()
                    with self._working:
                        self._compactor.expand(workspace_id, group, done)
                    yield done

    def _encode(
        self, scope: Condition, cutoff_us: int | None, done: Compacted, check: Callable[[], None]
    ) -> Iterator[Compacted]:
        """Go through each tree from its newest version back, so that bases are settled first."""
        stays_plain = _stays_plain(cutoff_us)
        is_due = sa.and_(
            contents.c.size_bytes >= _SMALLEST_BYTES,
            ~contents.c.damaged,
            encodings.c.content_id.is_(None) | _IS_ORPHAN,
            ~stays_plain,
        )
        due_versions = (
            sa.select(_VERSION.id, sa.func.sum(contents.c.size_bytes))
            .select_from(_USED)
            .where(scope, is_due)
            .group_by(_VERSION.id, _VERSION.tree_id, _VERSION.number)
            .order_by(_VERSION.tree_id, _VERSION.number.desc())
        )

        def stay(ids: Sequence[int], connection: sa.Connection) -> Sequence[int]:
            query = sa.select(contents.c.id).where(contents.c.id.in_(ids), stays_plain)
            return connection.scalars(query).all()

        check()
        with self._catalog.read() as connection:
            rows = [(row[0], int(row[1])) for row in connection.execute(due_versions)]
        done.total_bytes = sum(size_bytes for _, size_bytes in rows)
        for version_id, size_bytes in rows:
            end_bytes = done.done_bytes + size_bytes
            workspace_id, jobs = self._jobs(version_id, is_due)
            for group in _blobs_worth([job.content for job in jobs.values()]):
                ids = [each.id for each in group]
                with self._working:
                    own = [jobs[each] for each in ids]
                    self._compactor.encode(workspace_id, own, done, partial(stay, ids), check)
                    self._collector.reclaim((), thorough=False)
                done.done_bytes += sum(each.size_bytes for each in group)
                yield done
            self._collector.reclaim({job.content.blob_id for job in jobs.values()}, thorough=False)
            done.done_bytes = end_bytes

    def _jobs(self, version_id: int, is_due: Condition) -> tuple[int, dict[int, Job]]:
        """Return a version's workspace, and by id its due contents, in the order of its leaves."""
        due = sa.select(contents.c.digest).select_from(_USED)
        with self._catalog.read() as connection:
            digests = set(connection.scalars(due.where(_VERSION.id == version_id, is_due)))
            if not digests:
                return 0, {}
            [version] = versions.select(connection, ALL_VERSIONS.where(_VERSION.id == version_id))
            later = versions.named(version.workspace_id, version.name).where(
                _VERSION.number > version.number
            )
            following = versions.select(connection, later.order_by(_VERSION.number).limit(1))
        successors = {
            place: digest for each in following for place, digest, _ in self._pieces(each)
        }
        wanted: dict[bytes, tuple[Layout, bytes]] = {}
        for place, digest, layout in self._pieces(version):
            if digest in digests:
                wanted.setdefault(digest, (layout, successors.get(place, b"")))
        with self._catalog.read() as connection:
            named = [*wanted, *(successor for _, successor in wanted.values())]
            found = pieces.locate(connection, version.workspace_id, named)
        return version.workspace_id, {
            found[digest].id: Job(found[digest], layout, found.get(successor))
            for digest, (layout, successor) in wanted.items()
            if digest in found
        }

    def _pieces(self, version: StoredVersion) -> Iterator[tuple[object, bytes, Layout]]:
        """Yield each piece's place in the tree, its digest, and what its bytes hold."""
        try:
            outline, row = self._outlines.of(version), self._outlines.row(version)
        except (NotFound, CorruptData):  # Deleted meanwhile, or for `fsck` to report.
            return
        for digest in row.content_sizes:
            yield "the manifest", digest, _BYTES
        for number, leaf in enumerate(all_leaves(outline.manifest)):
            tensor, path = leaf.tensor, format_path(outline.paths[number])
            if large := LargeLeaf.behind(leaf):
                yield path, large.digest, _BYTES
            for piece in tensor.pieces:
                place = path, tensor.dtype, tuple(piece.start), tuple(piece.shape)
                yield place, piece.digest, layout_of(tensor.dtype)

    def _reclaim(self, done: Compacted) -> None:
        if done.left_blob_ids:
            with suppress(TensorloftError):  # The next collection does it.
                done.paused = self._collector.reclaim(done.left_blob_ids, thorough=True).paused


def _is_current(version: sa.FromClause) -> Condition:
    """Say whether a version is its tree's newest, or has an alias. The trash does not count."""
    later = tables.versions.alias()
    has_later = sa.exists().where(
        later.c.tree_id == version.c.tree_id,
        later.c.number > version.c.number,
        later.c.deleted_us.is_(None),
    )
    has_alias = sa.exists().where(tables.aliases.c.version_id == version.c.id)
    is_live = version.c.deleted_us.is_(None)
    return is_live & (~has_later.correlate(version) | has_alias.correlate(version))


def _stays_plain(cutoff_us: int | None) -> Condition:
    """Say whether a content is used by a current version, or by one made after `cutoff_us`."""
    uses, user = _USES.alias(), tables.versions.alias()
    is_young = sa.false() if cutoff_us is None else user.c.created_us > cutoff_us
    return (
        sa.exists()
        .where(uses.c.content_id == contents.c.id, user.c.id == uses.c.version_id)
        .where(_is_current(user) | is_young)
        .correlate(contents)
    )


def _blobs_worth(found: Sequence[Content]) -> Iterator[list[Content]]:
    return size_batches(found, [each.size_bytes for each in found], PACK_BYTES, _PIECES_PER_BLOB)
