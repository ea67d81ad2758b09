"""A version that the server makes itself, a piece at a time."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

from tensorloft._values.blocks import DIGESTS_PER_CALL, PACK_BYTES, View
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.contents.leases import Lease
from tensorloft_server.contents.packs import Pack, Packs
from tensorloft_server.trees.checkpoints import Committed


class Draft(ExitStack):
    """Holds the pack that is being filled. A failure inside `with` discards that."""

    def __init__(
        self,
        packs: Packs,
        lease: Lease,
        publish: Callable[[Manifest], Committed],
    ) -> None:
        super().__init__()
        self._packs = packs
        self._lease = lease
        self._publish = publish
        self._pack: Pack | None = None

    def add(self, chunks: Iterable[View]) -> bytes:
        """Store a piece, and return its digest."""
        if self._pack is None:
            self._pack = self.enter_context(self._packs.writing(self._lease, 0))
        digest, _ = self._pack.add(chunks)
        if self._pack.size_bytes >= PACK_BYTES or len(self._pack.rows) >= DIGESTS_PER_CALL:
            self._finish_pack()
        return digest

    def commit(self, manifest: Manifest) -> Committed:
        self._finish_pack()
        return self._publish(manifest)

    def _finish_pack(self) -> None:
        self._pack = None
        self.close()
