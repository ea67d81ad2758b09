"""A load plan: a version's manifest, and where each of its pieces lies."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorloft._transport.connection import Connection
from tensorloft._values.blocks import CHECKSUM_BYTES
from tensorloft._values.structure.paths import Path, encode_path
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub


class Layer(NamedTuple):
    """The stored bytes of an encoded piece, or of one that it is patched against."""

    blob_number: int
    offset: int
    block_sizes: bytes
    """Of the encoded blocks. Empty for plain bytes."""


class Location(NamedTuple):
    """Equal for pieces with the same bytes, and sorted as they lie."""

    blob_number: int
    offset: int
    size_bytes: int
    block_bytes: int
    checksums: bytes
    layers: tuple[Layer, ...] = ()
    """What to decode, each over the one before, if the piece is not stored plain."""


@dataclass(frozen=True)
class Plan:
    header: pb.PlanHeader
    manifest: bytes
    blobs: list[pb.Blob]
    locations: list[Location]
    """One for each piece of the manifest, in leaf order."""


def fetch_plan(connection: Connection, ref: str, path: Path) -> Plan:
    request = pb.PlanLoadRequest(ref=ref, path=encode_path(path), encodings=[pb.ENCODING_BLOCKS])

    def attempt() -> Plan:
        responses = connection.stub(TreeServiceStub).PlanLoad(request)
        header = next(responses).header
        manifest, locations = [], []
        blobs: list[pb.Blob] = []
        for response in responses:
            manifest.append(response.manifest)
            blobs += response.pieces.new_blobs
            locations += _locations(response.pieces)
        return Plan(header, b"".join(manifest), blobs, locations)

    return connection.retrying(attempt)


def _locations(columns: pb.PieceLocations) -> list[Location]:
    checksums, end, found = columns.checksums, 0, []
    for blob, offset, size_bytes, block_bytes in zip(
        columns.blobs[:],
        columns.offsets[:],
        columns.sizes_bytes[:],
        columns.block_sizes_bytes[:],
        strict=True,
    ):
        start, end = end, end + -(-size_bytes // block_bytes) * CHECKSUM_BYTES
        found.append(Location(blob, offset, size_bytes, block_bytes, checksums[start:end]))
    for piece in columns.encoded:
        layers = tuple(Layer(each.blob, each.offset, each.block_sizes) for each in piece.layers)
        found[piece.position] = found[piece.position]._replace(layers=layers)
    return found
