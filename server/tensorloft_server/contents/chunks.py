"""Reading a stream of chunks in other lengths."""

from tensorloft._values.chunks import ChunkReader

__all__ = ["ChunkReader"]
