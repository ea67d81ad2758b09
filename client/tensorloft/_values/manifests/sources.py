"""What passes between a tree and the transport: bytes to be saved, and tensors to be loaded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tensorloft._core.errors import NotFound
from tensorloft._values.tensors.memory import Bytes
from tensorloft.proto.v1 import manifest_pb2


class ByteSource(Protocol):
    """The bytes of one piece. They are read twice, to hash and to send, from any thread."""

    @property
    def size_bytes(self) -> int: ...

    def chunks(self) -> Iterator[memoryview]:
        """Yield the bytes in order, as flat views of any length. A view may not be reused."""
        ...


@dataclass(frozen=True, slots=True)
class MemorySource:
    """A `ByteSource` that is already in memory, in its stored layout."""

    data: Bytes

    @property
    def size_bytes(self) -> int:
        return self.data.size

    def chunks(self) -> Iterator[memoryview]:
        yield self.data.data


@dataclass(frozen=True, slots=True)
class StoredSource:
    """A `ByteSource` that the version `ref` has on the server, so that it is never sent."""

    digest: bytes
    size_bytes: int
    ref: str

    def chunks(self) -> Iterator[memoryview]:
        raise NotFound(
            f"a piece of {self.ref} has been deleted or is damaged; see `tensorloft fsck`"
        )


@dataclass(frozen=True)
class EncodedTree:
    """A tree that is ready to be saved: its manifest, and the bytes of its tensors."""

    manifest: manifest_pb2.Manifest
    """Whole but for its pieces' digests, which saving fills in."""
    sources: list[ByteSource]
    """One for each `Piece` of the manifest, in leaf order."""
    release_buffer: Callable[[], None] | None = None

    def release(self) -> None:
        """Give back the memory that the tree was copied into, if any. Nothing may read it after."""
        if self.release_buffer:
            self.release_buffer()


class Box(NamedTuple):
    """Part of a tensor's grid."""

    start: tuple[int, ...]
    shape: tuple[int, ...]


class LeafSelection(NamedTuple):
    """A tensor that a load asks for, or a box of it."""

    leaf_number: int
    box: Box | None = None
