"""Storing pieces that a caller streams, each held to the digest that was given for it."""

from collections.abc import Iterable, Sequence

from tensorloft._core.errors import InvalidInput
from tensorloft._values.blocks import View
from tensorloft._values.chunks import ChunkReader, other_digest
from tensorloft._values.tensors.memory import aligned
from tensorloft_server.contents.leases import Lease
from tensorloft_server.contents.packs import Packs, check_piece_list


def receive(
    packs: Packs,
    lease: Lease,
    digests: Sequence[bytes],
    sizes: Sequence[int],
    chunks: Iterable[View],
) -> None:
    """Store the pieces whose bytes `chunks` has back to back, all or none."""
    check_piece_list(digests, sizes)
    reader = ChunkReader(chunks)
    with packs.writing(lease, sum(map(aligned, sizes))) as pack:
        for digest, size_bytes in zip(digests, sizes, strict=True):
            found, arrived_bytes = pack.add(reader.take(size_bytes), size_bytes)
            if arrived_bytes < size_bytes:
                raise InvalidInput(
                    f"the upload was cut short, {arrived_bytes:,} bytes into a piece of "
                    f"{size_bytes:,} bytes; nothing from this upload was stored, so send the "
                    "upload again"
                )
            if found != digest:
                raise other_digest(digest)
        if not reader.at_end():
            raise InvalidInput("the upload has more bytes than the sum of the sizes in its header")
