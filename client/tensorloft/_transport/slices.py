"""Parts of a tensor, which the server cuts so that nothing else has to travel."""

from collections.abc import Iterable, Iterator

from xxhash import xxh3_64_intdigest

from tensorloft._core.errors import CorruptData, Unavailable
from tensorloft._transport.connection import Connection
from tensorloft._values.framing import copy_bytes
from tensorloft._values.manifests.sources import Box
from tensorloft._values.structure.paths import Path, encode_path, format_path
from tensorloft._values.tensors.memory import Bytes, aligned_empty
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub


def slices_of(box: Box) -> list[pb.Slice]:
    return [pb.Slice(start=at, stop=at + extent) for at, extent in zip(*box, strict=True)]


def describe_tensor(connection: Connection, ref: str, path: Path) -> pb.TensorHeader:
    request = pb.ReadTensorRequest(ref=ref, path=encode_path(path), header_only=True)
    [response] = connection.whole(connection.stub(TreeServiceStub).ReadTensor, request)
    return response.header


def read_slice(
    connection: Connection, ref: str, path: Path, slices: Iterable[pb.Slice], size_bytes: int
) -> Bytes:
    data, done = aligned_empty(size_bytes), 0
    for chunk in stream_slice(connection, ref, path, slices, size_bytes):
        copy_bytes(data.data[done : done + len(chunk)], chunk)
        done += len(chunk)
    return data


def stream_slice(
    connection: Connection, ref: str, path: Path, slices: Iterable[pb.Slice], size_bytes: int
) -> Iterator[memoryview]:
    """Yield the verified bytes of part of the tensor of an exact version.

    If the stream breaks, it is asked for again, and what has already been yielded is passed over.
    """
    request = pb.ReadTensorRequest(ref=ref, path=encode_path(path), slices=slices)
    done = 0

    def chunks() -> Iterator[memoryview]:
        seen = 0
        for response in connection.stub(TreeServiceStub).ReadTensor(request):
            data = response.data
            if data and xxh3_64_intdigest(data) != response.checksum:
                raise CorruptData(
                    f"the tensor {format_path(path)} of {ref} was damaged in transit; try again, "
                    "and check the network and this machine's memory"
                )
            seen += len(data)
            if seen > done:
                yield memoryview(data)[done - seen :]
        if seen != size_bytes:
            raise Unavailable(f"the server sent {seen:,} of {size_bytes:,} bytes; try again")

    stream: Iterator[memoryview] | None = None

    def advance() -> memoryview | None:
        nonlocal stream
        current, stream = stream or chunks(), None
        chunk = next(current, None)
        stream = current
        return chunk

    while (chunk := connection.retrying(advance)) is not None:
        done += len(chunk)
        yield chunk
