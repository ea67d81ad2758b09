"""What every lane offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, TypeAlias

from tensorloft._core.parallel import CORES
from tensorloft._transport.lanes.parts import Part
from tensorloft._values.blocks import View
from tensorloft._values.tensors.memory import Bytes
from tensorloft.proto.v1.trees_pb2 import Blob
from tensorloft.proto.v1.uploads_pb2 import BeginBlobResponse

Watch: TypeAlias = Callable[[Iterable[View]], Iterator[View]]
"""Passes on the bytes that are being written, and takes note of them."""


class StalePlan(Exception):
    """The blob is gone, short or no longer open to us. A new plan may lead somewhere else."""


class LaneFailed(Exception):
    """The lane does not work from here, or not now. The text says why."""


class Unreachable(LaneFailed):
    """No connection could be made. The host may be restarting, or a new plan may name another."""


class RetriesSpent(LaneFailed):
    """A request has been tried for as long as the caller allows."""


class Lane(ABC):
    """Safe to share between threads. Its methods raise `StalePlan` and `LaneFailed`."""

    name: ClassVar[str]
    threads: ClassVar[int] = min(max(CORES, 4), 8)
    """How many ranges to fetch at once."""

    @abstractmethod
    def read(self, blob: Blob, offset: int, into: memoryview) -> None:
        """Fill `into` with the blob's bytes from `offset` on."""

    def map(self, blob: Blob, offset: int, size_bytes: int) -> Bytes | None:
        """Return a range as private, writable memory without copying it, if this lane can."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of what the lane holds open."""


class PartLane(Lane):
    """A lane that also writes blobs, in parts. gRPC takes a whole pack in one call instead."""

    @abstractmethod
    def write(self, blob: BeginBlobResponse, part: Part, watch: Watch) -> str:
        """Write a part, and return its receipt."""
