"""Manifests, checked and parsed. Those in recent use are kept, since a version never changes."""

import threading
from collections import OrderedDict
from typing import Final
from weakref import WeakValueDictionary

import sqlalchemy as sa
from blake3 import blake3
from google.protobuf.message import DecodeError

from tensorloft._core.errors import CorruptData, InvalidInput, NotFound
from tensorloft._core.limits import MANIFEST_BYTES, MIB
from tensorloft._values.manifests.pieces import checked_pieces
from tensorloft._values.structure.outline import Outline
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.contents.service import Contents
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.trees.tables import manifests
from tensorloft_server.trees.versions import CheckedManifest, StoredVersion

# Of serialised manifests, which take about ten times as much once parsed.
_KEPT_BYTES: Final = 4 * MIB
_MOST_KEPT: Final = 256


def parse_manifest(data: bytes) -> Manifest:
    try:
        return Manifest.FromString(data)
    except DecodeError:
        raise InvalidInput("the manifest is not a serialised tensorloft.v1.Manifest") from None


def check_manifest(manifest: Manifest, *, complete: bool = True) -> CheckedManifest:
    """Return an untrusted manifest as it is to be stored, or raise `InvalidInput`."""
    outline = Outline(manifest)
    piece_sizes, size_bytes = checked_pieces(outline, complete=complete)
    manifest.treedef.CopyFrom(outline.canonical_treedef())
    data = manifest.SerializeToString(deterministic=True)
    MANIFEST_BYTES.check(len(data), "the manifest")
    return CheckedManifest(data, piece_sizes, size_bytes, len(manifest.leaves))


class Outlines:
    """Reads versions' manifests, and caches their parsed form."""

    def __init__(self, runtime: Runtime, contents: Contents) -> None:
        self._catalog = runtime.catalog
        self._kept: OrderedDict[int, tuple[Outline, int]] = OrderedDict()
        self._in_use: WeakValueDictionary[int, Outline] = WeakValueDictionary()
        self._lock = threading.Lock()

    def of(self, version: StoredVersion) -> Outline:
        """Return the version's outline, which is shared and must not be changed."""
        with self._lock:
            if version.id in self._kept:
                self._kept.move_to_end(version.id)
            if outline := self._in_use.get(version.id):
                return outline
        data = self.stored_bytes(version)
        outline = Outline(Manifest.FromString(data))
        with self._lock:
            self._in_use[version.id] = outline
            self._kept[version.id] = outline, len(data)
            while len(self._kept) > _MOST_KEPT or (
                len(self._kept) > 1 and sum(size for _, size in self._kept.values()) > _KEPT_BYTES
            ):
                self._kept.popitem(last=False)
        return outline

    def stored_bytes(self, version: StoredVersion) -> bytes:
        with self._catalog.read() as connection:
            data: bytes | None = connection.scalar(
                sa.select(manifests.c.data).where(manifests.c.version_id == version.id)
            )
        if data is None:
            raise NotFound(f"{version.ref} has been deleted")
        if blake3(data).digest() != version.manifest_digest:
            raise CorruptData(
                f"the manifest of {version.ref} is damaged in the database; restore a backup, or "
                "delete that version"
            )
        return data
