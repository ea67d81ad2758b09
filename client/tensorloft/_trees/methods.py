"""Saving, loading, listing and deleting trees."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from tensorloft._base import LoftBase
from tensorloft._connection import new_request_id
from tensorloft._errors import InvalidInput
from tensorloft._limits import RANKS, utf8
from tensorloft._trees.background import SaveQueue
from tensorloft._trees.decode import decode_tree
from tensorloft._trees.download import Download
from tensorloft._trees.encode import encode_tree
from tensorloft._trees.lanes.choice import LaneChoice
from tensorloft._trees.lazy import LazyTensor
from tensorloft._trees.outline import Outline
from tensorloft._trees.paths import as_path
from tensorloft._trees.refs import tree_name
from tensorloft._trees.sources import EncodedTree
from tensorloft._trees.treedefs import LEAF
from tensorloft._trees.upload import Progress, Ranks, Upload
from tensorloft._trees.versions import (
    Version,
    decode_version,
    describe_version,
    ref_text,
    whole_number,
)
from tensorloft.proto.jax.pytree_pb2 import PyTreeDefProto
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Leaf, Literal, Manifest
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub

_PAGE_SIZE = 1000


class TreeMethods(LoftBase):
    _lanes: LaneChoice
    _saves: SaveQueue

    def save(
        self,
        name: str,
        tree: Any,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
    ) -> Version:
        """Store `tree` as the newest version of `name`, and return once that is durable.

        The version appears whole or not at all. Tensors that the workspace has are not sent.

        Args:
            metadata: Anything that JSON can hold.
            rank, world_size: For a version that several processes save, each its own shards. All
                of them return when the last has saved.
            save_id: Needed then: text that they share, and that no other attempt at this name and
                step has, so that the shards of a run that crashed are never mixed in.
            timeout_s: How long a rank waits for the others.

        Raises:
            InvalidInput: A leaf or key cannot be stored. The text gives its path.
            StorageFull: The server has no room.
        """
        new = describe_version(name, step, metadata)
        return self._save(new, tree, describe_ranks(rank, world_size, save_id, timeout_s))

    def save_async(
        self,
        name: str,
        tree: Any,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
    ) -> Future[Version]:
        """Copy the tree's values, and `save` them in the background, after any earlier saves.

        With two saves pending it first waits for one. `close` and the end of the process wait for
        them all. A failure is logged, and raised by the future's `result()`.
        """
        new = describe_version(name, step, metadata)
        return self._save_async(new, tree, describe_ranks(rank, world_size, save_id, timeout_s))

    def load(
        self,
        ref: str | Version,
        path: Any = (),
        like: Any = None,
        framework: str = "numpy",
        trust_callbacks: bool = False,
        *,
        dequantize: bool = False,
    ) -> Any:
        """Return a version's tree, as writable arrays that share memory with nothing else.

        Args:
            path: Keys and indices of a subtree or leaf, which alone is read.
            like: A tree of the same structure, whose classes and shardings the result takes.
            framework: "numpy", "torch" or "jax".
            trust_callbacks: Unpickle `HostCallback` leaves, which runs their author's code.
            dequantize: Return quantised tensors as float32 and not as their raw blocks.

        Raises:
            NotFound: The ref or the path names nothing.
            CorruptData: A tensor is damaged. The text names it.
        """
        download = Download(self._connection, self._lanes, ref_text(ref), as_path(path))
        return decode_tree(
            download.outline,
            download.fetch,
            like=like,
            framework=framework,
            trust_callbacks=trust_callbacks,
            dequantize=dequantize,
        )

    def tensor(self, ref: str | Version, path: Any = (), *, dequantize: bool = False) -> LazyTensor:
        """Return one tensor without reading it. It stays with the version that `ref` names now."""
        return LazyTensor(self._connection, self._lanes, ref_text(ref), as_path(path), dequantize)

    def stream(
        self, ref: str | Version, framework: str = "numpy", *, dequantize: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """Yield each tensor's flat name and array, in read order, as soon as it has arrived."""
        from tensorloft._trees.streaming import stream_tensors

        return stream_tensors(self._open(ref), framework, dequantize)

    def treedef(self, ref: str | Version) -> PyTreeDefProto:
        """Return the version's structure: JAX's own bytes, for any tree that JAX can write."""
        treedef = self._trees.GetTreeDef(pb.GetTreeDefRequest(ref=ref_text(ref))).treedef
        leaves = [Leaf(literal=Literal())] * sum(node.type == LEAF for node in treedef.nodes)
        Outline(Manifest(treedef=treedef, leaves=leaves))  # JAX crashes on a malformed one.
        return treedef

    def trees(self, prefix: str = "") -> list[Version]:
        """Return the newest version of each tree whose name begins with `prefix`, by name."""
        utf8(prefix, "the prefix")
        request = pb.ListTreesRequest(prefix=prefix, page_size=_PAGE_SIZE)
        return _all_pages(self._trees.ListTrees, request, "newest")

    def versions(self, name: str) -> list[Version]:
        """Return a tree's versions, oldest first, or raise `NotFound` if it has none."""
        return self._versions(pb.ListVersionsRequest(name=tree_name(name)))

    def version(self, ref: str | Version) -> Version:
        """Return the version that `ref` names now."""
        return decode_version(
            self._trees.GetVersion(pb.GetVersionRequest(ref=ref_text(ref))).version
        )

    def delete(self, ref: str | Version, all_versions: bool = False) -> int:
        """Delete `name@N`, or with `all_versions` a bare name, and return how many went."""
        request = pb.DeleteVersionsRequest(
            ref=ref_text(ref), all_versions=bool(all_versions), request_id=new_request_id()
        )
        return self._trees.DeleteVersions(request).deleted_count

    def prune(self, name: str, keep_last: int) -> int:
        """Delete all but a tree's newest versions, and return how many went."""
        request = pb.PruneVersionsRequest(
            name=tree_name(name), keep_last=whole_number(keep_last, "keep_last", range(1, 2**32))
        )
        return self._trees.PruneVersions(request).deleted_count

    @property
    def _trees(self) -> TreeServiceStub:
        return self._connection.stub(TreeServiceStub)

    def _open(self, ref: str | Version) -> Download:
        return Download(self._connection, self._lanes, ref_text(ref))

    def _versions(self, request: pb.ListVersionsRequest) -> list[Version]:
        request.page_size = _PAGE_SIZE
        return _all_pages(self._trees.ListVersions, request, "versions")

    def _save(self, new: pb.NewVersion, tree: Any, ranks: Ranks | None) -> Version:
        self._saves.finish()  # Or an earlier state could become the newest version.
        return Upload(self._connection, new, encode_tree(tree), ranks=ranks).run()

    def _save_async(
        self,
        new: pb.NewVersion,
        tree: Any,
        ranks: Ranks | None,
        then: Callable[[Version], Version] = lambda version: version,
    ) -> Future[Version]:
        def capture() -> Callable[[], Version]:
            upload = Upload(self._connection, new, encode_tree(tree, capture=True), ranks=ranks)
            return lambda: then(upload.run())

        return self._saves.submit(new.name, capture)

    def _save_encoded(
        self,
        name: str,
        encoded: EncodedTree,
        *,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        unless_stored: bool = False,
    ) -> Version:
        new = describe_version(name, step, metadata)
        self._saves.finish()
        return Upload(
            self._connection, new, encoded, progress=progress, unless_stored=unless_stored
        ).run()


def describe_ranks(
    rank: int, world_size: int, save_id: str | None, timeout_s: float
) -> Ranks | None:
    count = whole_number(world_size, "world_size", range(1, RANKS.maximum + 1))
    index = whole_number(rank, "rank", range(count))
    if count == 1:
        return None
    if not save_id:
        raise InvalidInput(
            "a save by several ranks needs a save_id that they share, such as a random string that "
            "rank 0 sends to the others when the job starts"
        )
    utf8(save_id, "the save_id")
    return Ranks(pb.Rank(save_id=save_id, index=index, count=count), timeout_s)


def _all_pages(call: Callable[[Any], Any], request: Any, field: str) -> list[Version]:
    found: list[Version] = []
    while True:
        page = call(request)
        found += map(decode_version, getattr(page, field))
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token
