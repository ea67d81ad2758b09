"""Cutting large strings, bytes and the like out of a serialised manifest, and putting them back.

A stand-in takes each one's place: a small leaf that names it by its digest, so that two stand-ins
are equal exactly when their values are. Protobuf copies whatever it parses or serialises, several
times over, so this works on the bytes.
"""

import codecs
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Final, NamedTuple

from blake3 import blake3
from google.protobuf.message import DecodeError

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import KIB
from tensorloft._core.units import human_bytes
from tensorloft._values.blocks import View
from tensorloft._values.framing import field_prefix
from tensorloft._values.structure.literals import decode_literal, has_typed_value
from tensorloft.proto.v1.manifest_pb2 import Leaf, Literal, Manifest
from tensorloft_server.contents.values import in_chunks

LARGE_BYTES: Final = 16 * KIB
NOT_A_MANIFEST: Final = "the manifest is not a serialised tensorloft.v1.Manifest"

_MARK: Final = b"\xfftensorloft large leaf\0"
"""Begins a stand-in's bytes. A caller's value that begins so is cut out, whatever its size."""
_STAND_IN: Final = struct.Struct(f"<{len(_MARK)}s32sQB")
_HEAD_BYTES: Final = 24
_LEAF_TAG: Final = Manifest.LEAVES_FIELD_NUMBER << 3 | 2
_CALLBACK: Final = 0
_STRINGS: Final = {
    (Leaf.LITERAL_FIELD_NUMBER, Literal.TEXT_FIELD_NUMBER),
    (Leaf.LITERAL_FIELD_NUMBER, Literal.DATA_FIELD_NUMBER),
    (Leaf.LITERAL_FIELD_NUMBER, Literal.BIG_INTEGER_FIELD_NUMBER),
    (Leaf.CALLBACK_FIELD_NUMBER, 1),
}
"""The fields of a leaf, and of its value, that are one run of bytes."""


class LargeLeaf(NamedTuple):
    """What a stand-in says of the serialised `Leaf` that it stands for."""

    digest: bytes
    size_bytes: int
    kind: int
    """The number of the `Literal`'s field, or 0 for a callback."""
    head: bytes

    @classmethod
    def behind(cls, leaf: Leaf) -> "LargeLeaf | None":
        """Return None unless `leaf`, of a manifest that has been through `cut`, is a stand-in."""
        data = leaf.literal.data
        if not data.startswith(_MARK):
            return None
        _, digest, size_bytes, kind = _STAND_IN.unpack_from(data)
        return cls(digest, size_bytes, kind, data[_STAND_IN.size :])

    def describe(self) -> str:
        size = human_bytes(self.size_bytes)
        match self.kind:
            case Literal.TEXT_FIELD_NUMBER:
                return f"{self.head.decode(errors='ignore')!r}... ({size})"
            case Literal.DATA_FIELD_NUMBER:
                return f"{self.head!r}... ({size})"
            case Literal.BIG_INTEGER_FIELD_NUMBER:
                return "a very large integer"
        return "a host callback" if self.kind == _CALLBACK else f"a collection ({size})"


def cut(data: bytes | bytearray) -> tuple[bytes, dict[bytes, View]]:
    """Return an untrusted manifest with stand-ins, and by digest the leaves that they stand for.

    Those are valid and canonical, and mostly views of `data`. An invalid leaf stays where it is,
    for `Outline` to name. Raises `InvalidInput` if `data` is no message.
    """
    view, at = memoryview(data), 0
    kept: list[View] = []
    leaves: dict[bytes, View] = {}
    for start, body, end in _candidates(data):
        leaf, sample = _as_string(view[body:end]) or _parsed(view[body:end])
        if sample and (len(leaf) >= LARGE_BYTES or sample.literal.data.startswith(_MARK)):
            digest = blake3(leaf).digest()
            leaves[digest] = leaf
            stand_in = Manifest(leaves=[_stand_in(digest, len(leaf), sample)])
            kept += view[at:start], stand_in.SerializeToString()
            at = end
    return (b"".join([*kept, view[at:]]) if kept else bytes(data)), leaves


def parts(data: bytes) -> list[View | LargeLeaf]:
    """Return what makes up the whole manifest, in order, given the one with stand-ins."""
    view, at = memoryview(data), 0
    found: list[View | LargeLeaf] = []
    for start, body, end in _candidates(data) if _MARK in data else ():
        if large := LargeLeaf.behind(Leaf.FromString(data[body:end])):
            found += view[at:start], field_prefix(large.size_bytes, _LEAF_TAG >> 3), large
            at = end
    return [*found, view[at:]]


def _stand_in(digest: bytes, size_bytes: int, sample: Leaf) -> Leaf:
    kind, head = _CALLBACK, b""
    if name := sample.literal.WhichOneof("value"):
        kind = Literal.DESCRIPTOR.fields_by_name[name].number
        head = (sample.literal.data or sample.literal.text.encode())[:_HEAD_BYTES]
    # Joining ranks' parts looks at the type, to annotate the leaves that have typed values.
    type_name = "typed" if has_typed_value(sample.literal) else ""
    data = _STAND_IN.pack(_MARK, digest, size_bytes, kind) + head
    return Leaf(literal=Literal(data=data, type=type_name))


def _as_string(leaf: memoryview) -> tuple[View, Leaf] | None:
    """If `leaf` is canonical and one run of bytes, return it and a copy with that run shortened."""
    with suppress(IndexError, DecodeError, UnicodeDecodeError):
        _, value_at = _varint(leaf, 1)
        size_bytes, at = _varint(leaf, value_at + 1)
        outer, inner = fields = leaf[0] >> 3, leaf[value_at] >> 3
        run, rest = leaf[at : at + size_bytes], leaf[at + size_bytes :]
        prefix = field_prefix(len(leaf) - value_at, outer) + field_prefix(len(run), inner)
        if fields not in _STRINGS or leaf[:at] != prefix or size_bytes < LARGE_BYTES // 2:
            return None
        head = bytes(run[: 2 * _HEAD_BYTES])
        if inner == Literal.TEXT_FIELD_NUMBER:
            decoder = codecs.getincrementaldecoder("utf-8")()
            for chunk in in_chunks(run):
                decoder.decode(chunk)
            decoder.decode(b"", final=True)
            head = head.decode(errors="ignore").encode()
        value = field_prefix(len(head), inner) + head + rest
        short = field_prefix(len(value), outer) + value
        sample = Leaf.FromString(short)
        sample.DiscardUnknownFields()
        plain = Leaf(literal=Literal(type=sample.literal.type)).literal.SerializeToString()
        if rest == plain and sample.SerializeToString() == short:
            return leaf, sample
    return None


def _parsed(leaf: memoryview) -> tuple[View, Leaf | None]:
    """Return any leaf in its canonical form and parsed, unless it is a tensor or is invalid."""
    with suppress(DecodeError, InvalidInput):
        parsed = Leaf.FromString(bytes(leaf))
        if parsed.WhichOneof("value") in ("literal", "callback"):
            decode_literal(parsed.literal)
            return parsed.SerializeToString(deterministic=True), parsed
    return b"", None


def _candidates(data: bytes | bytearray) -> Iterator[tuple[int, int, int]]:
    """Yield where each large or marked leaf begins, where its own bytes do, and where it ends."""
    has_mark, size_bytes = _MARK in data, len(data)
    at = groups = 0
    try:
        while at < size_bytes and (has_mark or size_bytes - at > LARGE_BYTES):
            start = at
            if data[at] == _LEAF_TAG and data[at + 1] < 0x80 and not has_mark:  # Nearly all.
                at += 2 + data[at + 1]
                continue
            tag, at = _varint(data, at)
            if tag & 7 == 0:
                _, at = _varint(data, at)
            elif tag & 7 == 2:
                length, body = _varint(data, at)
                at = body + length
                if at > size_bytes:
                    raise IndexError
                is_leaf = tag == _LEAF_TAG and not groups
                if is_leaf and (length >= LARGE_BYTES or data.find(_MARK, body, at) >= 0):
                    yield start, body, at
            else:  # No field that we know is of a fixed size, or is a group.
                at += {1: 8, 3: 0, 4: 0, 5: 4}[tag & 7]
                groups += {3: 1, 4: -1}.get(tag & 7, 0)
    except LookupError:
        raise InvalidInput(NOT_A_MANIFEST) from None


def _varint(data: View | bytearray, at: int) -> tuple[int, int]:
    """Return the number at `at`, and where it ends. Raises `IndexError` if it does not."""
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise IndexError
