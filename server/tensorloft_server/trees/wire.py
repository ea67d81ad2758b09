"""Trees as messages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Final, TypeVar

from google.protobuf.message import DecodeError, Message

from tensorloft._core.errors import InvalidInput
from tensorloft._values.blocks import DIGEST_BYTES, DIGESTS_PER_CALL, View
from tensorloft._values.framing import MESSAGE_BYTES, unframed
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import encode_path
from tensorloft._values.table import table_leaves, table_of
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft_server.access.handlers import timestamp
from tensorloft_server.contents.pieces import Content
from tensorloft_server.trees.aliases import AliasChange
from tensorloft_server.trees.loads import BlobAccess
from tensorloft_server.trees.slicing import Selection
from tensorloft_server.trees.versions import StoredVersion

M = TypeVar("M", bound=Message)

_ROW_OVERHEAD_BYTES: Final = 32
_BLOB_OVERHEAD_BYTES: Final = 1000


def encode_version(version: StoredVersion, abandoned: bool = False) -> pb.Version:
    return pb.Version(
        name=version.name,
        number=version.number,
        step=version.step,
        size_bytes=version.size_bytes,
        sent_bytes=version.sent_bytes,
        leaf_count=version.leaf_count,
        metadata_json=version.metadata_json,
        create_time=timestamp(version.created_us),
        trial_id=version.trial_id,
        metrics=version.metrics,
        aliases=version.aliases,
        created_by=version.created_by,
        attempt_id=version.attempt_id if version.attempt_key else None,
        attempt_key=version.attempt_key or "",
        inputs=version.inputs,
        abandoned=abandoned,
        save_time=version.saved_at,
    )


def encode_alias_change(change: AliasChange) -> pb.AliasChange:
    return pb.AliasChange(
        alias=change.alias,
        ref=change.ref,
        user=change.username,
        change_time=timestamp(change.changed_us),
    )


def encode_table(version: StoredVersion, outline: Outline) -> Iterator[pb.GetTensorTableResponse]:
    table = table_of(outline)
    positions = {row: position for position, row in enumerate(table.read_order())}
    message = pb.GetTensorTableResponse(version=encode_version(version), blocks=table.blocks)
    size_bytes = 0
    for number, (row, leaf) in enumerate(zip(table.tensors, table_leaves(outline), strict=True)):
        if size_bytes > MESSAGE_BYTES:
            yield message
            message, size_bytes = pb.GetTensorTableResponse(), 0
        size_bytes += message.rows.add(
            name=row.name,
            path=encode_path(outline.paths[leaf]),
            dtype=row.dtype,
            dims=row.dims,
            type_id=row.type_id,
            read_position=positions[number],
        ).ByteSize()
    yield message


def encode_locations(
    batches: Iterable[Sequence[Content]], access: Callable[[str], BlobAccess]
) -> Iterator[pb.PieceLocations]:
    numbers: dict[str, int] = {}

    def encode(found: Sequence[Content]) -> pb.PieceLocations:
        message = pb.PieceLocations()
        chains = {position: each.chain for position, each in enumerate(found) if each.encoding}
        for key in dict.fromkeys(each.blob_key for each in chain(found, *chains.values())):
            if key not in numbers:
                numbers[key] = len(numbers)
                blob = access(key)
                message.new_blobs.add(key=key, ticket=blob.ticket, url=blob.url)
        message.blobs.extend([numbers[each.blob_key] for each in found])
        message.offsets.extend([each.blob_offset for each in found])
        message.sizes_bytes.extend([each.size_bytes for each in found])
        message.block_sizes_bytes.extend([each.block_bytes for each in found])
        message.checksums = b"".join([each.checksums for each in found])
        for position, layers in chains.items():
            add_layer = message.encoded.add(position=position).layers.add
            for each in layers:
                block_sizes = each.encoding.block_sizes if each.encoding else b""
                add_layer(
                    blob=numbers[each.blob_key], offset=each.blob_offset, block_sizes=block_sizes
                )
        return message

    for batch in batches:
        first, size_bytes, blob_id = 0, 0, None
        for number, each in enumerate(batch, 1):
            size_bytes += len(each.checksums) + _ROW_OVERHEAD_BYTES
            size_bytes += _BLOB_OVERHEAD_BYTES * (each.blob_id != blob_id)
            if each.encoding:
                size_bytes += len(each.chain) * (len(each.checksums) + _BLOB_OVERHEAD_BYTES)
            blob_id = each.blob_id
            if size_bytes > MESSAGE_BYTES or number == len(batch):
                yield encode(batch[first:number])
                first, size_bytes = number, 0


def decode_digests(data: bytes) -> list[bytes]:
    if len(data) % DIGEST_BYTES or len(data) > DIGESTS_PER_CALL * DIGEST_BYTES:
        raise InvalidInput(
            f"`digests` has {len(data):,} bytes; pass up to {DIGESTS_PER_CALL:,} digests of "
            f"{DIGEST_BYTES} bytes each"
        )
    return [data[at : at + DIGEST_BYTES] for at in range(0, len(data), DIGEST_BYTES)]


def decode_slices(slices: Sequence[pb.Slice], grid: Sequence[int]) -> tuple[Selection, list[int]]:
    """Return what the slices select of the grid, and the shape of that."""
    if len(slices) > len(grid):
        raise InvalidInput(f"{len(slices)} slices are too many for a tensor of {len(grid)} axes")
    selection, shape = [], []
    for axis, extent in enumerate(grid):
        each = slices[axis] if axis < len(slices) else pb.Slice()
        if each.HasField("index"):
            if not -extent <= each.index < extent:
                raise InvalidInput(
                    f"index {each.index} is outside axis {axis}, which has size {extent}"
                )
            selection.append(range(each.index % extent, each.index % extent + 1))
            continue
        if each.step < 0:
            raise InvalidInput(
                f"the step of axis {axis} is negative; read with a positive step, and then reverse "
                "the result"
            )
        start = each.start if each.HasField("start") else None
        stop = each.stop if each.HasField("stop") else None
        selection.append(range(extent)[start : stop : each.step or 1])
        shape.append(len(selection[-1]))
    return tuple(selection), shape


def header_and_data(kind: type[M], requests: Iterator[bytes]) -> tuple[M, Iterator[View]]:
    """Split unparsed requests into the first, which has a `header`, and the bytes of field 1."""
    field = kind.DESCRIPTOR.fields_by_number[1].name

    def parse(data: bytes) -> M:
        try:
            return kind.FromString(data)
        except DecodeError:
            raise InvalidInput(f"a request is not a valid {kind.DESCRIPTOR.full_name}") from None

    def chunks() -> Iterator[View]:
        yield getattr(first, field)
        for request in requests:
            yield unframed(request) or getattr(parse(request), field)

    first = parse(next(requests, b""))
    if not first.HasField("header"):
        raise InvalidInput("the first message of the call has no `header`")
    return first, chunks()
