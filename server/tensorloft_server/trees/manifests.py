"""A manifest on its way into the store, and the form that it has in a row of the catalog.

A row has a small manifest as it was sent. Any other is a header, and then the manifest with
stand-ins for its large leaves, which are contents. If even that is large, it is a content too.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from blake3 import blake3
from google.protobuf.message import DecodeError

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MANIFEST_BYTES, MIB
from tensorloft._values.blocks import View
from tensorloft._values.manifests.pieces import checked_pieces
from tensorloft._values.structure.outline import Outline
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.trees import large_leaves
from tensorloft_server.trees.large_leaves import LargeLeaf
from tensorloft_server.trees.versions import CheckedManifest

_LARGEST_ROW_BYTES: Final = MIB
_HEADER: Final = struct.Struct("<x32s32sQ")
"""A zero, which begins no message; the whole's digest; and the digest and size of the rest."""

LeafReader = Callable[[Sequence[LargeLeaf]], Iterator[Iterable[View]]]
"""Yields the chunks of each of the leaves in turn."""


@dataclass(frozen=True)
class Row:
    """A manifest as a row has it, with stand-ins even if the row has none."""

    digest: bytes
    """Of the whole manifest. Empty if the row contradicts itself."""
    data: bytes
    """Empty if it is the one content in `content_sizes`."""
    leaves: Mapping[bytes, View]
    """The large leaves that the row still has in it, by digest."""
    content_sizes: Mapping[bytes, int]

    @classmethod
    def decode(cls, stored: bytes) -> "Row":
        if stored[:1] != b"\0" or len(stored) < _HEADER.size:
            try:
                return cls(blake3(stored).digest(), *large_leaves.cut(stored), {})
            except InvalidInput:
                return cls(b"", b"", {}, {})
        digest, own_digest, size_bytes = _HEADER.unpack_from(stored)
        if data := stored[_HEADER.size :]:
            return cls(digest if blake3(data).digest() == own_digest else b"", data, {}, {})
        return cls(digest, b"", {}, {own_digest: size_bytes})


def check_sent(data: bytes | bytearray, *, complete: bool = True) -> CheckedManifest:
    """Return an untrusted manifest as it is to be stored, or raise `InvalidInput`.

    One rank's part of a version is not `complete`.
    """
    kept, leaves = large_leaves.cut(data)
    try:
        manifest = Manifest.FromString(kept)
    except DecodeError:
        raise InvalidInput(large_leaves.NOT_A_MANIFEST) from None
    del kept
    return check(manifest, leaves, held(leaves), complete=complete)


def check(
    manifest: Manifest, leaves: Mapping[bytes, View], read: LeafReader, *, complete: bool = True
) -> CheckedManifest:
    """Do the same for a manifest with stand-ins, of whose values `leaves` are not yet stored."""
    outline = Outline(manifest)
    sizes, size_bytes = checked_pieces(outline, complete=complete)
    manifest.treedef.CopyFrom(outline.canonical_treedef())
    data = manifest.SerializeToString(deterministic=True)
    row, digest, own_sizes, values = _encode_row(data, leaves, read, complete=complete)
    if any(sizes.setdefault(key, size) != size for key, size in own_sizes.items()):
        raise InvalidInput("a piece has the digest of one with another size")
    return CheckedManifest(row, digest, sizes, values, size_bytes, len(manifest.leaves))


def _encode_row(
    data: bytes, leaves: Mapping[bytes, View], read: LeafReader, *, complete: bool
) -> tuple[bytes, bytes, dict[bytes, int], list[View]]:
    """Return a row, the whole's digest, the sizes of its contents, and those still to be stored."""
    parts = large_leaves.parts(data)
    whole_bytes = sum(p.size_bytes if isinstance(p, LargeLeaf) else len(p) for p in parts)
    MANIFEST_BYTES.check(whole_bytes, "the manifest")
    hasher = blake3()
    for chunk in whole(parts, read):
        hasher.update(chunk)
    sizes = {part.digest: part.size_bytes for part in parts if isinstance(part, LargeLeaf)}
    values = [leaves[digest] for digest in sizes if digest in leaves]
    fits = len(data) <= _LARGEST_ROW_BYTES or not complete  # A part soon goes.
    if fits and not sizes:
        return data, hasher.digest(), {}, []
    own_digest = blake3(data).digest()
    header = _HEADER.pack(hasher.digest(), own_digest, len(data))
    if fits:
        return header + data, hasher.digest(), sizes, values
    return header, hasher.digest(), {**sizes, own_digest: len(data)}, [*values, data]


def whole(parts: Sequence[View | LargeLeaf], read: LeafReader) -> Iterator[View]:
    """Yield the serialised manifest that `large_leaves.parts` has listed."""
    leaves = read([part for part in parts if isinstance(part, LargeLeaf)])
    for part in parts:
        yield from next(leaves) if isinstance(part, LargeLeaf) else [part]


def held(leaves: Mapping[bytes, View]) -> LeafReader:
    """Return a reader of leaves that are in memory."""
    return lambda wanted: ([leaves[each.digest]] for each in wanted)
