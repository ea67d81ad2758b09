"""Choosing the lane of a load or a save, and falling back to the next. gRPC is behind them all."""

import logging
import time
from typing import Final, Literal

from tensorloft._core.errors import CorruptData, InvalidInput, Unavailable
from tensorloft._core.limits import MIB
from tensorloft._core.text import trimmed
from tensorloft._transport.connection import Connection
from tensorloft._transport.forks import importing
from tensorloft._transport.lanes.base import Lane, LaneFailed, PartLane
from tensorloft._transport.lanes.grpc import GrpcLane
from tensorloft.proto.v1 import uploads_pb2 as pb
from tensorloft.proto.v1.trees_pb2 import PlanHeader
from tensorloft.proto.v1.uploads_pb2_grpc import UploadServiceStub

log = logging.getLogger("tensorloft")

Direction = Literal["load", "save"]

LANES: Final = ("local", "http", "grpc")
"""Fastest first."""

_SKIPPED_S: Final = 300
_SMALL_SAVE_BYTES: Final = MIB
"""Less goes faster in gRPC's one call than in the three that another lane takes."""
_WRITE_LANES: Final = {
    pb.WRITE_LANE_LOCAL: "local",
    pb.WRITE_LANE_HTTP: "http",
    pb.WRITE_LANE_BUCKET: "http",
}


class LaneChoice:
    """A client's lanes. One that fails is passed over for five minutes, in that direction."""

    def __init__(self, name: str = "auto") -> None:
        self.name = trimmed(name).lower() if isinstance(name, str) else name
        if self.name not in ("auto", *LANES):
            raise InvalidInput(f"there is no lane {name!r}; use auto, {', '.join(LANES)}")
        self._skipped_until: dict[tuple[Direction, str], float] = {}
        self._offer = pb.GetWriteLanesResponse()
        self._ask_again_at = 0.0

    @property
    def is_automatic(self) -> bool:
        return self.name == "auto"

    def open_for_load(self, connection: Connection, header: PlanHeader) -> Lane:
        for name in self._candidates("load"):
            try:
                return self._open(connection, name, header)
            except LaneFailed as error:
                self.give_up("load", name, error)
        return GrpcLane(connection)

    def for_save(
        self, connection: Connection, size_bytes: int
    ) -> dict[str, "pb.WriteLane.ValueType"]:
        """Return the lanes to try for a pack before gRPC, each with the server's name for it."""
        names = self._candidates("save")
        if not names or (self.is_automatic and size_bytes < _SMALL_SAVE_BYTES):
            return {}
        if self._ask_again_at <= time.monotonic():
            self._offer = connection.stub(UploadServiceStub).GetWriteLanes(
                pb.GetWriteLanesRequest()
            )
            self._ask_again_at = time.monotonic() + _SKIPPED_S
        offered = (lane for lane in _WRITE_LANES if lane in self._offer.lanes)
        return {_WRITE_LANES[lane]: lane for lane in offered if _WRITE_LANES[lane] in names}

    def open_for_save(self, connection: Connection, name: str) -> PartLane:
        """Return a lane that `for_save` has named, or raise `LaneFailed`."""
        return self._open(connection, name, self._offer)

    def give_up(self, direction: Direction, name: str, error: LaneFailed) -> None:
        """Pass the lane over. A load raises instead if it has no other, or was told to use it."""
        if name == LANES[-1]:
            raise CorruptData(
                "data that is intact on the server keeps arriving damaged; check the network and "
                "this machine's memory"
            ) from None
        if direction == "load" and not self.is_automatic:
            raise Unavailable(
                f'the {name} lane does not work from here: {error}; connect with lane="auto"'
            ) from None
        if name in self._candidates(direction):
            self._skipped_until[direction, name] = time.monotonic() + _SKIPPED_S
            level = logging.DEBUG if self.is_automatic else logging.WARNING
            log.log(level, "%ss avoid the %s lane for five minutes: %s", direction, name, error)

    def _candidates(self, direction: Direction) -> list[str]:
        return [
            name
            for name in LANES[:-1]
            if self.name in ("auto", name)
            and self._skipped_until.get((direction, name), 0) <= time.monotonic()
        ]

    def _open(
        self, connection: Connection, name: str, store: PlanHeader | pb.GetWriteLanesResponse
    ) -> PartLane:
        # Imported late, so that a client that only logs does not wait for them.
        if name == "local":
            with importing():
                from tensorloft._transport.lanes.local import LocalLane
            return LocalLane(store.blob_folder, store.store_id)
        with importing():
            from tensorloft._transport.lanes.http import HttpLane
        chosen = not self.is_automatic
        return HttpLane(connection, host_is_guess=store.url_host_is_guess, chosen=chosen)
