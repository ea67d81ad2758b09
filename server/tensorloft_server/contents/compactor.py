"""Encoding contents, and making them plain again. Which ones is for the caller to say.

An older content is a patch against a newer one, so the newest stays plain and the oldest can be
deleted with nothing left behind. Where a chain is full, the next patch begins another from the
same root. Where a root has its fill of chains, the next content is compressed alone, as a new root.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import sqlalchemy as sa

from tensorloft._values.blocks import pack_block_sizes
from tensorloft._values.chunks import ChunkReader
from tensorloft._values.codecs import Layout, compress_block, needs_base, patch_block
from tensorloft_server.contents import pieces
from tensorloft_server.contents.leases import Leases
from tensorloft_server.contents.pieces import MAX_CHAIN, Content, Encoding, Unreadable
from tensorloft_server.contents.rewriting import Chains, Copies, Rewriter
from tensorloft_server.runtime.context import Runtime

_CHAINS_PER_ROOT: Final = 10
"""More would save space, but while the root is the newest, each save has them all made anew."""


class Job(NamedTuple):
    """A content to encode, what its bytes hold, and the content that took its place, if any."""

    content: Content
    layout: Layout
    successor: Content | None


@dataclass
class Compacted:
    """What a compaction has done so far."""

    done_bytes: int = 0
    total_bytes: int = 0
    compacted_piece_count: int = 0
    before_bytes: int = 0
    after_bytes: int = 0
    expanded_piece_count: int = 0
    damaged_piece_count: int = 0
    paused: bool = False
    left_blob_ids: set[int] = field(default_factory=set)
    """The blobs that contents have moved out of."""


class Compactor:
    """Changes how contents are stored, a blob's worth at a time and a block at a time."""

    def __init__(self, runtime: Runtime, leases: Leases, rewriter: Rewriter) -> None:
        self._catalog = runtime.catalog
        self._blobs = runtime.blobs
        self._leases = leases
        self._rewriter = rewriter

    def encode(
        self,
        workspace_id: int,
        jobs: Sequence[Job],
        done: Compacted,
        stay: Callable[[sa.Connection], Collection[int]],
        check: Callable[[], None],
    ) -> None:
        """Encode the contents into one new blob, but for those whose ids `stay` gives at the end.

        `check` is called for every block, and may raise to give up.
        """
        ids = [each.id for job in jobs for each in (job.content, job.successor) if each]
        with self._catalog.read() as connection:
            chains = Chains(connection, ids)
            jobs = [
                job._replace(content=now)  # The collector may have moved it.
                for job in jobs
                if (now := chains.found.get(job.content.id))
                and now.stored_bytes == job.content.stored_bytes
            ]
            choices = [_choose_base(chains, job) for job in jobs]
            lifted = pieces.by_id(connection, [each for _, ids in choices for each in ids])
        if not jobs:
            return
        moves: list[tuple[Content, Content]] = []
        with self._leases.held(workspace_id) as lease:
            with self._rewriter.writing(lease, sum(j.content.size_bytes for j in jobs)) as copies:
                for (content, layout, _), (base, lifted_ids) in zip(jobs, choices, strict=True):
                    try:
                        new = self._encoded(copies, content, layout, base, check)
                        for old in map(lifted.__getitem__, lifted_ids if new.chain[1:] else ()):
                            moves.append((old, self._encoded(copies, old, layout, base, check)))
                        moves.append((content, new))
                    except Unreadable as error:
                        self._mark(error, done)
            moved = self._rewriter.move(lease, moves, stay)
        for old, new in moved:
            done.compacted_piece_count += 1
            done.before_bytes += old.stored_bytes
            done.after_bytes += new.stored_bytes
            done.left_blob_ids.add(old.blob_id)

    def expand(self, workspace_id: int, found: Sequence[Content], done: Compacted) -> None:
        """Make the contents plain, in one new blob."""
        moves = []
        with self._leases.held(workspace_id) as lease:
            with self._rewriter.writing(lease, sum(each.size_bytes for each in found)) as copies:
                for old in found:
                    try:
                        new = copies.add(old, pieces.read_whole(self._blobs, old))
                        moves.append((old, new._replace(encoding=None)))
                    except Unreadable as error:
                        self._mark(error, done)
            moved = self._rewriter.move(lease, moves)
        done.expanded_piece_count += len(moved)
        done.left_blob_ids.update(old.blob_id for old, _ in moved)

    def _encoded(
        self,
        copies: Copies,
        content: Content,
        layout: Layout,
        base: Content | None,
        check: Callable[[], None],
    ) -> Content:
        # The base's digest is checked too: a repair of it must bring back these very bytes.
        own = ChunkReader(pieces.read_whole(self._blobs, content))
        below = ChunkReader(pieces.read_whole(self._blobs, base) if base else ())
        sizes: list[int] = []
        is_patch = False

        def blocks() -> Iterator[bytes]:
            nonlocal is_patch
            while plain := b"".join(own.take(content.block_bytes)):
                check()
                old = b"".join(below.take(len(plain)))
                block = patch_block(plain, old, layout) if old else compress_block(plain, layout)
                is_patch |= needs_base(block)
                sizes.append(len(block))
                yield block
            below.at_end()

        new = copies.add(content, blocks())
        encoding = Encoding(sum(sizes), pack_block_sizes(sizes), base if is_patch else None)
        return new._replace(encoding=encoding)

    def _mark(self, error: Unreadable, done: Compacted) -> None:
        pieces.mark(self._catalog, [error.content], damaged=True)
        with self._catalog.read() as connection:  # It may only have been moved.
            now = pieces.by_id(connection, [error.content.id])
        done.damaged_piece_count += sum(each.damaged for each in now.values())


def _choose_base(chains: Chains, job: Job) -> tuple[Content | None, list[int]]:
    """Return a content's base, and those of its own patches that must move there to make room."""
    content, successor = job.content, job.successor and chains.found.get(job.successor.id)
    if not successor or any(each.damaged for each in successor.chain):
        return None, []
    if (successor.size_bytes, successor.block_bytes) != (content.size_bytes, content.block_bytes):
        return None, []
    if chains.allows(content.id, successor.id):
        return successor, []
    root = successor.chain[0]
    full = [each for each in chains.patches(content.id) if chains.height(each) == MAX_CHAIN - 1]
    if root.id == content.id or len(chains.patches(root.id)) + len(full) >= _CHAINS_PER_ROOT:
        return None, []
    return root, full
