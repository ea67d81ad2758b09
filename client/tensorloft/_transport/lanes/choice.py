"""Choosing a lane, and falling back to the next."""

import logging
import time
from typing import Final

from tensorloft._core.errors import CorruptData, InvalidInput, Unavailable
from tensorloft._core.text import trimmed
from tensorloft._transport.connection import Connection
from tensorloft._transport.lanes.base import Lane, LaneFailed
from tensorloft._transport.lanes.grpc import GrpcLane
from tensorloft.proto.v1.trees_pb2 import PlanHeader

log = logging.getLogger("tensorloft")

LANES: Final = ("local", "http", "grpc")
"""Fastest first."""

SKIPPED_S: Final = 300


class LaneChoice:
    """A connection's lane. With "auto", one that fails is passed over for five minutes."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self.name = trimmed(name).lower() if isinstance(name, str) else name
        if self.name not in ("auto", *LANES):
            raise InvalidInput(f"there is no lane {name!r}; use auto, {', '.join(LANES)}")
        self._skipped_until: dict[str, float] = {}

    @property
    def is_automatic(self) -> bool:
        return self.name == "auto"

    def open(self, header: PlanHeader) -> Lane:
        for name in LANES[:-1]:
            is_next = self.is_automatic and self._skipped_until.get(name, 0) <= time.monotonic()
            if is_next or name == self.name:
                try:
                    return self._make(name, header)
                except LaneFailed as error:
                    self.give_up(name, error)
        return GrpcLane(self._connection)

    def give_up(self, name: str, error: LaneFailed) -> None:
        """Pass the lane over, or raise if there is no other or the caller asked for that one."""
        if name == LANES[-1]:
            raise CorruptData(
                "bytes that are sound on the server keep arriving damaged; check the network and "
                "this machine's memory"
            ) from None
        if not self.is_automatic:
            raise Unavailable(
                f'the {name} lane does not work from here: {error}; connect with lane="auto"'
            ) from None
        log.debug("leaving the %s lane: %s", name, error)
        self._skipped_until[name] = time.monotonic() + SKIPPED_S

    def _make(self, name: str, header: PlanHeader) -> Lane:
        # Imported late, so that a client that never loads does not wait for them.
        if name == "local":
            from tensorloft._transport.lanes.local import LocalLane

            return LocalLane(header)
        from tensorloft._transport.lanes.http import HttpLane

        return HttpLane(self._connection, header, chosen=not self.is_automatic)
