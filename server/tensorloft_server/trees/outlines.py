"""Reading stored manifests. Those in recent use are kept parsed, since a version never changes."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Final
from weakref import WeakValueDictionary

import sqlalchemy as sa
from cachetools import LRUCache

from tensorloft._core.batches import size_batches
from tensorloft._core.errors import CorruptData, NotFound
from tensorloft._core.limits import MIB
from tensorloft._values.blocks import View
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import format_path
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.contents.pieces import Unreadable, locate
from tensorloft_server.contents.service import Contents
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.trees import large_leaves, manifests, tables, versions
from tensorloft_server.trees.large_leaves import LargeLeaf
from tensorloft_server.trees.manifests import Row
from tensorloft_server.trees.versions import StoredVersion

REPAIR: Final = (
    "Saving the same values again repairs the damage, and `tensorloft fsck --deep` finds all "
    "damaged data"
)
# Of serialised manifests, which take about ten times as much once parsed.
_KEPT_BYTES: Final = 4 * MIB
_MOST_KEPT: Final = 256
_OVERSIZE_IDLE_S: Final = 60.0
_READ_AT_ONCE_BYTES: Final = 4 * MIB


class OutlineCache:
    """Keeps recent outlines up to a size, and one past that size for as long as it is read."""

    def __init__(self, idle_s: float = _OVERSIZE_IDLE_S) -> None:
        self._idle_s = idle_s
        self._lock = threading.Lock()
        self._in_use: WeakValueDictionary[int, Outline] = WeakValueDictionary()
        self._kept = LRUCache[int, tuple[Outline, int]](_KEPT_BYTES, getsizeof=itemgetter(1))
        self._oversize: Outline | None = None
        self._oversize_read_at = 0.0

    def get(self, version_id: int) -> Outline | None:
        with self._lock:
            if kept := self._kept.get(version_id):
                return kept[0]
            if outline := self._in_use.get(version_id):
                self._hold(outline)
            return outline

    def add(self, version_id: int, outline: Outline, size_bytes: int) -> None:
        with self._lock:
            self._in_use[version_id] = outline
            if size_bytes > _KEPT_BYTES:
                self._hold(outline)
            else:
                self._kept[version_id] = outline, max(size_bytes, _KEPT_BYTES // _MOST_KEPT)

    def _hold(self, outline: Outline) -> None:
        if self._oversize is None:
            threading.Thread(target=self._let_go, name="outline cache", daemon=True).start()
        self._oversize, self._oversize_read_at = outline, time.monotonic()

    def _let_go(self) -> None:
        while True:
            with self._lock:
                left_s = self._oversize_read_at + self._idle_s - time.monotonic()
                if left_s <= 0:
                    self._oversize = None
                    return
            time.sleep(left_s)


class Outlines:
    """Reads versions' manifests. Each method raises `NotFound` or `CorruptData`."""

    def __init__(self, runtime: Runtime, contents: Contents) -> None:
        self._catalog = runtime.catalog
        self._values = contents.values
        self._cache = OutlineCache()

    def of(self, version: StoredVersion, stored: bytes = b"") -> Outline:
        """Return the version's outline, which is shared and must not be changed.

        It has stand-ins for large leaves. Whoever needs those values uses `whole` or `serialised`.
        Given what `stored` returned, it also has the outline of a version that has been deleted.
        """
        if outline := self._cache.get(version.id):
            return outline
        data = self.with_stand_ins(version, self.row(version, stored))
        outline = Outline(Manifest.FromString(data))
        self._cache.add(version.id, outline, len(data))
        return outline

    def whole(self, version: StoredVersion) -> Outline:
        """Return an outline that has every leaf's value."""
        outline = self.of(version)
        if not any(map(LargeLeaf.behind, outline.manifest.leaves)):
            return outline
        return Outline(Manifest.FromString(b"".join(self.serialised(version, outline.manifest))))

    def serialised(self, version: StoredVersion, manifest: Manifest) -> Iterator[View]:
        """Yield the manifest of an outline, or of a subtree of it, with every leaf's value."""
        parts = large_leaves.parts(manifest.SerializeToString())
        in_row = self.row(version).leaves if len(parts) > 1 else {}
        with self._naming_damage(version):
            yield from manifests.whole(parts, partial(self.leaves, version.workspace_id, in_row))

    def stored(self, version: StoredVersion) -> bytes:
        """Return the bytes that the catalog has of the version's manifest."""
        query = sa.select(tables.manifests.c.data).filter_by(version_id=version.id)
        with self._catalog.read() as connection:
            data: bytes | None = connection.scalar(query)
        if data is None:
            raise NotFound(f"{version.ref} has been deleted")
        return data

    def row(self, version: StoredVersion, stored: bytes = b"") -> Row:
        """Return what the catalog has now, or else `stored`, verified."""
        row = Row.decode(stored or self.stored(version))
        if row.digest != version.manifest_digest:
            raise CorruptData(
                f"the manifest of {version.ref} is damaged in the database; restore a backup, or "
                "delete that version"
            )
        return row

    def with_stand_ins(self, version: StoredVersion, row: Row) -> bytes:
        """Return the row's manifest, from the byte store if it is too large for the row."""
        if not row.content_sizes:
            return row.data
        with self._naming_damage(version, "the manifest"):
            return b"".join(next(self._read(version.workspace_id, [*row.content_sizes])))

    def leaves(
        self, workspace_id: int, in_memory: Mapping[bytes, View], wanted: Sequence[LargeLeaf]
    ) -> Iterator[Iterable[View]]:
        """Yield the chunks of each leaf. Raises `Unreadable`, or `NotFound` if one is not there."""
        stored = self._read(workspace_id, [e.digest for e in wanted if e.digest not in in_memory])
        for each in wanted:
            yield [in_memory[each.digest]] if each.digest in in_memory else next(stored)

    def _read(self, workspace_id: int, digests: Sequence[bytes]) -> Iterator[Iterable[View]]:
        with self._catalog.read() as connection:
            found = locate(connection, workspace_id, digests)
        if len(found) < len(set(digests)):
            raise NotFound("a large leaf is not stored")
        in_order = [found[digest] for digest in digests]
        for batch in size_batches(in_order, [c.size_bytes for c in in_order], _READ_AT_ONCE_BYTES):
            if len(batch) == 1:
                yield self._values.stream(batch[0])
            else:
                yield from ([data] for data in self._values.read([each.id for each in batch]))

    @contextmanager
    def _naming_damage(self, version: StoredVersion, what: str = "") -> Iterator[None]:
        try:
            yield
        except NotFound:
            with self._catalog.read() as connection:
                versions.check_exists(connection, version)
            raise CorruptData(
                f"the database has lost pieces of {version.ref}; restore a backup"
            ) from None
        except Unreadable as error:
            what = what or _leaf_named(self.of(version), error.content.digest)
            raise CorruptData(f"{what} of {version.ref} is damaged: {error}. {REPAIR}") from None


def _leaf_named(outline: Outline, digest: bytes) -> str:
    behind = map(LargeLeaf.behind, outline.manifest.leaves)
    number = next(n for n, large in enumerate(behind) if large and large.digest == digest)
    return f"the value at {format_path(outline.paths[number])}"
