"""The `grpc` lane: ranges by `ReadBlob`, with one copy, from the message to its place."""

from google.protobuf.message import DecodeError

from tensorloft._core.errors import CorruptData, NotFound
from tensorloft._transport.connection import Connection
from tensorloft._transport.lanes.base import Lane, StalePlan
from tensorloft._values.framing import copy_bytes, unframed
from tensorloft.proto.v1 import trees_pb2 as pb


class GrpcLane(Lane):
    name = "grpc"
    threads = 2  # gRPC copies each message while it holds the GIL.

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._call = connection.unary_stream(
            "/tensorloft.v1.TreeService/ReadBlob",
            request_serializer=pb.ReadBlobRequest.SerializeToString,
        )

    def read(self, blob: pb.Blob, offset: int, into: memoryview) -> None:
        done = 0

        def read_rest() -> None:
            nonlocal done
            request = pb.ReadBlobRequest(
                ticket=blob.ticket, offset=offset + done, size_bytes=len(into) - done
            )
            for message in self._call(request):
                try:
                    data = unframed(message) or pb.ReadBlobResponse.FromString(message).data
                    copy_bytes(into[done : done + len(data)], data)
                except (DecodeError, ValueError):  # Checksums catch what still fits.
                    raise CorruptData(
                        "a message from the server was damaged on its way here; check the network "
                        "and this machine's memory"
                    ) from None
                done += len(data)

        try:
            self._connection.retrying(read_rest)
        except NotFound:
            raise StalePlan from None
        if done < len(into):
            raise StalePlan
