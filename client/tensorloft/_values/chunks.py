"""Reading a stream of chunks in other lengths."""

from collections.abc import Iterable, Iterator

from tensorloft._core.errors import InvalidInput
from tensorloft._values.blocks import View


class ChunkReader:
    """Hands out a stream of bytes in lengths of the reader's choosing."""

    def __init__(self, chunks: Iterable[View]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")

    def take(self, size_bytes: int) -> Iterator[memoryview]:
        """Yield the next `size_bytes`, or as many of them as there are."""
        while size_bytes > 0 and not self.at_end():
            part, self._rest = self._rest[:size_bytes], self._rest[size_bytes:]
            size_bytes -= len(part)
            yield part

    def read(self, size_bytes: int) -> memoryview:
        """Return what `take` would yield, which is copied only if it spans chunks."""
        parts = list(self.take(size_bytes))
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def skip(self, size_bytes: int) -> None:
        for _ in self.take(size_bytes):
            pass

    def at_end(self) -> bool:
        while not self._rest:
            chunk = next(self._chunks, None)
            if chunk is None:
                return True
            self._rest = memoryview(chunk)
        return False


def other_digest(digest: bytes) -> InvalidInput:
    """Return the error for a piece whose bytes are not those that were hashed."""
    return InvalidInput(
        f"the bytes sent for piece {digest.hex()} do not match that digest. If a tensor changed "
        "during the save, use `save_async`, which copies it first"
    )
