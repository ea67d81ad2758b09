"""Choosing the lane of a save. gRPC, which always works, is behind every other."""

import logging
import time
from typing import TYPE_CHECKING, Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._transport.connection import Connection
from tensorloft._transport.lanes.base import LaneFailed
from tensorloft._transport.lanes.choice import SKIPPED_S
from tensorloft.proto.v1 import uploads_pb2 as pb
from tensorloft.proto.v1.trees_pb2 import PlanHeader
from tensorloft.proto.v1.uploads_pb2_grpc import UploadServiceStub

if TYPE_CHECKING:
    from tensorloft._transport.lanes.writers import PartWriter

log = logging.getLogger("tensorloft")

_LANES: Final = {
    "local": pb.WRITE_LANE_LOCAL,
    "http": pb.WRITE_LANE_HTTP,
    "grpc": pb.WRITE_LANE_GRPC,
}
_SMALL_BYTES: Final = MIB
"""Less goes faster in one call than in the three that a lane takes."""


class WriteLanes:
    """What a client knows of its server's write lanes. One that fails rests for five minutes."""

    def __init__(self, name: str = "auto") -> None:
        self._name = name
        self._offer: pb.GetWriteLanesResponse | None = None
        self._ask_again_at = 0.0
        self._skipped_until: dict[str, float] = {}

    def offer(self, connection: Connection) -> pb.GetWriteLanesResponse | None:
        """Return the server's lanes, or None if it is of a release that has no `UploadService`."""
        if not self._ask_again_at or self._ask_again_at <= time.monotonic():
            try:
                stub = connection.stub(UploadServiceStub)
                self._offer = stub.GetWriteLanes(pb.GetWriteLanesRequest())
            except InvalidInput:
                self._offer = None
            self._ask_again_at = time.monotonic() + SKIPPED_S
        return self._offer

    def candidates(self, connection: Connection, size_bytes: int, part_count: int) -> list[str]:
        """Return the lanes to try for a blob, before it goes whole in one call."""
        names = [
            name
            for name in ("local", "http")
            if name == self._name or (self._name == "auto" and size_bytes >= _SMALL_BYTES)
            if self._skipped_until.get(name, 0) <= time.monotonic()
        ]
        names += ["grpc"] * (part_count > 1)
        offer = self.offer(connection) if names else None
        return [name for name in names if offer and _LANES[name] in offer.lanes]

    def open(self, connection: Connection, name: str) -> "PartWriter":
        """Return a writer for one of the `candidates`, or raise `LaneFailed`."""
        from tensorloft._transport.lanes import writers  # A small save does not wait for these.

        offer = self._offer or pb.GetWriteLanesResponse()
        header = PlanHeader(
            blob_folder=offer.blob_folder,
            store_id=offer.store_id,
            url_host_is_guess=offer.url_host_is_guess,
        )
        if name == "local":
            return writers.LocalWriter(header)
        if name == "http":
            return writers.HttpWriter(connection, header, chosen=name == self._name)
        return writers.GrpcWriter(connection)

    def give_up(self, name: str, error: LaneFailed) -> None:
        """Skip a lane that has failed where a later one worked, and say so if it was asked for."""
        if self._skipped_until.get(name, 0) <= time.monotonic():
            self._skipped_until[name] = time.monotonic() + SKIPPED_S
            level = logging.WARNING if name == self._name else logging.DEBUG
            log.log(level, "saves leave the %s lane for five minutes: %s", name, error)
