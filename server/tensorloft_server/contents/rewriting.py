"""Giving contents that are already stored new bytes: in another encoding, or in another blob.

The new blob is durable, and has been decoded and checked, before a row points at it. The old bytes
are then garbage like any other, so a crash at any moment loses nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from tensorloft._values.blocks import View
from tensorloft._values.tensors.memory import aligned
from tensorloft_server.contents import pieces
from tensorloft_server.contents.leases import Lease, Leases
from tensorloft_server.contents.packs import Packs
from tensorloft_server.contents.pieces import MAX_CHAIN, Content
from tensorloft_server.contents.tables import contents, encodings, pins
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.storage.blobs import BlobWriter
from tensorloft_server.storage.catalog import batches


class Copies:
    """A blob that is being written, with copies of contents that no row points at yet."""

    def __init__(self, blob_id: int, key: str, writer: BlobWriter) -> None:
        self.size_bytes = 0
        self._blob_id = blob_id
        self._key = key
        self._writer = writer

    def add(self, content: Content, chunks: Iterable[View]) -> Content:
        """Append `chunks`, and return `content` as if it lay there."""
        self._write(bytes(aligned(self.size_bytes) - self.size_bytes))
        offset = self.size_bytes
        for chunk in chunks:
            self._write(chunk)
        return content._replace(blob_id=self._blob_id, blob_key=self._key, blob_offset=offset)

    def _write(self, chunk: View) -> None:
        if chunk:
            self._writer.write(chunk)
            self.size_bytes += len(chunk)


class Rewriter:
    """Writes copies of contents, and moves their rows to them."""

    def __init__(self, runtime: Runtime, leases: Leases, packs: Packs) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._packs = packs
        self._leases = leases

    @contextmanager
    def writing(self, lease: Lease, most_bytes: int) -> Iterator[Copies]:
        """Yield a new blob, which is durable and held by `lease` when the block ends."""
        blob_id, key = self._packs.add_blob(lease, most_bytes)
        with self._blobs.create(key, most_bytes) as writer:
            yield (copies := Copies(blob_id, key, writer))
        self._packs.record(lease, blob_id, copies.size_bytes, {})

    def move(
        self,
        lease: Lease,
        moves: Sequence[tuple[Content, Content]],
        stay: Callable[[sa.Connection], Collection[int]] = lambda connection: (),
    ) -> list[tuple[Content, Content]]:
        """Point contents at their copies, in order, and return the (old, new) pairs that moved.

        One stays if its copy does not read back right, if it has changed since it was read, if
        its chain would be too long or a circle, or if `stay` gives its id.
        """
        sound = [(old, new) for old, new in moves if not pieces.problem_of(self._blobs, new)]
        moved = []
        # Alone, so that chains are judged as they are, whoever else is compacting.
        with self._leases.transaction(collecting=True) as connection:
            self._leases.renew(connection, lease)
            staying = set(stay(connection))
            chains = Chains(connection, [each.id for _, new in sound for each in new.chain[-2:]])
            for old, new in sound:
                now, base_id = chains.found.get(old.id), _base_id(new)
                is_same = now and now.blob_id == old.blob_id and not now.damaged
                if is_same and old.id not in staying and chains.allows(old.id, base_id):
                    chains.link(old.id, base_id)
                    staying.add(old.id)
                    moved.append((old, new))
            self._record(connection, moved)
        return moved

    def _record(self, connection: sa.Connection, moved: Sequence[tuple[Content, Content]]) -> None:
        if not moved:
            return
        places = [{"content": c.id, "blob": c.blob_id, "at": c.blob_offset} for _, c in moved]
        update = contents.update().where(contents.c.id == sa.bindparam("content"))
        connection.execute(
            update.values(blob_id=sa.bindparam("blob"), blob_offset=sa.bindparam("at")), places
        )
        for batch in batches([new.id for _, new in moved]):
            connection.execute(encodings.delete().where(encodings.c.content_id.in_(batch)))
        rows = [
            {
                "content_id": new.id,
                "blob_id": new.blob_id,
                "base_id": _base_id(new),
                "stored_bytes": new.encoding.stored_bytes,
                "block_sizes": new.encoding.block_sizes,
            }
            for _, new in moved
            if new.encoding
        ]
        if rows:
            connection.execute(encodings.insert(), rows)
        # A save that was told that the store has a piece holds it by its blob.
        for old_id, new_id in {(old.blob_id, new.blob_id) for old, new in moved}:
            holders = sa.select(pins.c.lease_id).where(pins.c.blob_id == old_id)
            for lease_id in connection.scalars(holders).all():
                self._leases.pin(connection, Lease(lease_id, None), [new_id])


class Chains:
    """Which contents are patches against which, above and below some of them."""

    def __init__(self, connection: sa.Connection, ids: Collection[int]) -> None:
        asked = pieces.by_id(connection, set(ids)).values()
        self.found = {each.id: each for content in asked for each in content.chain}
        self._bases: dict[int, int | None] = {}
        self._patches: dict[int | None, set[int]] = defaultdict(set)
        for each in self.found.values():
            self.link(each.id, _base_id(each))
        level: Collection[int] = self.found
        for _ in range(MAX_CHAIN):
            level = links = pieces.patches_of(connection, level)
            for content_id, base_id in links.items():
                self.link(content_id, base_id)

    def link(self, content_id: int, base_id: int | None) -> None:
        self._patches[self._bases.get(content_id)].discard(content_id)
        self._patches[base_id].add(content_id)
        self._bases[content_id] = base_id

    def patches(self, content_id: int) -> list[int]:
        return sorted(self._patches[content_id])

    def height(self, content_id: int) -> int:
        """Return the length of the longest chain of patches that rests on a content."""
        return max((1 + self.height(each) for each in self._patches[content_id]), default=0)

    def below(self, content_id: int | None) -> list[int]:
        """Return a content, its base, the base of that, and so on."""
        return [] if content_id is None else [content_id, *self.below(self._bases[content_id])]

    def allows(self, content_id: int, base_id: int | None) -> bool:
        """Say whether a content may become a patch against `base_id`."""
        if base_id is not None and (base_id not in self.found or self.found[base_id].damaged):
            return False
        below = self.below(base_id)
        return content_id not in below and len(below) + self.height(content_id) <= MAX_CHAIN


def _base_id(content: Content) -> int | None:
    return content.encoding.base.id if content.encoding and content.encoding.base else None
