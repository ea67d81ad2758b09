"""Loading: plans that say where pieces lie, ranges of blobs, and tensors that the server cuts."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Final

from tensorloft._core.errors import Conflict, CorruptData, NotFound, Unauthenticated
from tensorloft._values.blocks import View
from tensorloft._values.framing import MESSAGE_BYTES, field_prefix, framed
from tensorloft._values.manifests.pieces import box_of
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import format_path
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.pieces import Content, Unreadable, locate
from tensorloft_server.contents.service import Contents
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.blobs import MissingBlob
from tensorloft_server.storage.catalog import batches
from tensorloft_server.storage.folder import FolderBlobs
from tensorloft_server.trees import versions
from tensorloft_server.trees.outlines import REPAIR, Outlines
from tensorloft_server.trees.slicing import Selection, StoredPiece, cut
from tensorloft_server.trees.versions import StoredVersion

BLOB_ROUTE: Final = "/blobs"
_TICKET: Final = "blob ticket"
_TICKET_LIFETIME_S: Final = 900
_LARGEST_OFFSET: Final = 1 << 62


@dataclass(frozen=True)
class BlobAccess:
    """What lets a client fetch one blob."""

    key: str
    ticket: str
    url: str


class Loads:
    """Says where a version's pieces lie, and reads them."""

    def __init__(self, runtime: Runtime, outlines: Outlines, byte_store: Contents) -> None:
        self._runtime = runtime
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._outlines = outlines
        self._values = byte_store.values
        self.last_read_at = time.monotonic()
        self.store_id = runtime.store.id
        self.blob_folder = self._blobs.local_path("")
        self.url_host_is_guess = bool(self.blob_folder) and not runtime.settings.public_url

    def plan(
        self, version: StoredVersion, manifest: Manifest, *, can_decode: bool
    ) -> Iterator[list[Content]]:
        """Yield where each piece of the version's `manifest` lies, in leaf order.

        Raises `Conflict` at a compacted piece, unless the caller `can_decode`.
        """
        digests = [piece.digest for leaf in manifest.leaves for piece in leaf.tensor.pieces[:]]
        for batch in batches(digests):
            found = self.locate(version, batch)
            if not can_decode and any(each.encoding for each in found):
                raise Conflict(
                    f"{version.ref} is compacted, and this client cannot decode it; upgrade the "
                    "client, or call ReadTensor, which sends plain bytes"
                )
            yield found

    def access(self, version: StoredVersion, key: str) -> BlobAccess:
        """Return the ways to read a blob. All that it holds is of the version's workspace."""
        claim = [version.workspace_id, key]
        ticket = self._runtime.signer.sign(_TICKET, claim, _TICKET_LIFETIME_S)
        url = self._blobs.signed_url(key, _TICKET_LIFETIME_S)
        return BlobAccess(
            key, ticket, url or f"{self._runtime.endpoints.public_http}{BLOB_ROUTE}/{ticket}"
        )

    def file_of(self, ticket: str) -> Path:
        _, key = self._runtime.signer.verify(_TICKET, ticket)
        self.last_read_at = time.monotonic()
        path = self._blobs.local_path(key)
        if path is None:
            raise NotFound("this server keeps no blobs as files; use the URL in the plan")
        return path

    def read_blob(
        self, caller: Caller, ticket: str, offset: int, size_bytes: int
    ) -> Iterator[bytes]:
        """Yield a range of a blob, already framed as messages, since that saves a copy."""
        caller.require(Role.VIEWER)
        try:
            workspace_id, key = self._runtime.signer.verify(_TICKET, ticket)
        except Unauthenticated as error:  # The caller's own token is good.
            raise NotFound(str(error)) from None
        caller.require(Role.VIEWER, workspace_id)
        self.last_read_at = time.monotonic()
        offset, size_bytes = (min(each, _LARGEST_OFFSET - 1) for each in (offset, size_bytes))
        try:
            if isinstance(self._blobs, FolderBlobs):
                yield from self._blobs.read(key, offset, size_bytes, MESSAGE_BYTES, field_prefix)
            else:
                yield from framed(self._blobs.read(key, offset, size_bytes, MESSAGE_BYTES))
        except MissingBlob:
            raise NotFound("the blob has gone; plan the load again") from None

    def read(
        self, version: StoredVersion, leaf_number: int, selection: Selection | None
    ) -> Iterator[View]:
        """Yield the verified bytes of a tensor, or of a selection of it."""
        outline = self._outlines.of(version)
        pieces = outline.leaf(leaf_number).tensor.pieces
        found = self.locate(version, [piece.digest for piece in pieces])
        return self._cut(version, outline, leaf_number, found, selection)

    def read_each(
        self, version: StoredVersion, leaf_numbers: Sequence[int]
    ) -> Iterator[Iterator[View]]:
        outline = self._outlines.of(version)
        for batch in batches(leaf_numbers):
            tensors = [outline.leaf(number).tensor for number in batch]
            found = iter(self.locate(version, [p.digest for each in tensors for p in each.pieces]))
            for number, tensor in zip(batch, tensors, strict=True):
                own = list(islice(found, len(tensor.pieces)))
                yield self._cut(version, outline, number, own, None)

    def _cut(
        self,
        version: StoredVersion,
        outline: Outline,
        leaf_number: int,
        found: Sequence[Content],
        selection: Selection | None,
    ) -> Iterator[View]:
        tensor = outline.leaf(leaf_number).tensor
        dtype = dtype_named(tensor.dtype)
        grid = dtype.grid(tensor.shape)
        pieces = [
            StoredPiece(box_of(piece, grid), each.block_bytes, partial(self._values.stream, each))
            for piece, each in zip(tensor.pieces, found, strict=True)
        ]
        try:
            yield from cut(pieces, dtype.cell_bytes, selection or tuple(map(range, grid)))
        except NotFound:
            raise NotFound(f"{version.ref} has been deleted") from None
        except Unreadable as error:
            raise CorruptData(
                f"the tensor {format_path(outline.paths[leaf_number])} of {version.ref} is "
                f"damaged: {error}. {REPAIR}"
            ) from None

    def locate(self, version: StoredVersion, digests: Sequence[bytes]) -> list[Content]:
        """Return where these pieces of the version lie now."""
        self.last_read_at = time.monotonic()
        with self._catalog.read() as connection:
            found = locate(connection, version.workspace_id, digests)
            if not all(digest in found for digest in digests):
                versions.check_exists(connection, version)
                raise CorruptData(
                    f"the database has lost pieces of {version.ref}; restore a backup"
                )
        return [found[digest] for digest in digests]
