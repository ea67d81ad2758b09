"""Joining the manifests that several ranks save into one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import Any, Final, TypeAlias

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MANIFEST_BYTES, TREE_NODES
from tensorloft._values.framing import field_prefix
from tensorloft._values.manifests.pieces import box_of, whole
from tensorloft._values.manifests.sources import Box
from tensorloft._values.structure import annotations as kinds
from tensorloft._values.structure.annotations import Annotation
from tensorloft._values.structure.containers import Container, mapping_container
from tensorloft._values.structure.flatten import flatten_tree
from tensorloft._values.structure.literals import encode_literal
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Key, format_path
from tensorloft._values.structure.treedefs import DICT, LEAF, NodeType
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.v1.manifest_pb2 import Folder, FolderFile, Leaf, Manifest, Piece, Tensor

_PLAIN_DICT: Final = Annotation(kinds.DICT)
_MAPPING_KINDS: Final = kinds.SORTED_KINDS | {kinds.ORDERED_DICT}
_REMEDY: Final = (
    "wrap each rank's own values in `tensorloft.PerRank`, save parts of one tensor as a `Shard`, "
    "or pass first_rank_wins=True to keep the lowest rank's value"
)


class _JoinedLeaf:
    """A leaf as its first rank gave it, and the piece that the ranks so far have for each box."""

    __slots__ = "description", "first", "first_rank", "grid", "pieces", "rank_count"

    def __init__(self, first_rank: int, first: bytes) -> None:
        self.first_rank = first_rank
        self.first = first
        self.rank_count = 0
        self.pieces: dict[Box, bytes] | None = None
        """None while every rank has given the same whole tensor, which needs no more work."""

    def take_apart(self) -> dict[Box, bytes]:
        """Return `pieces`, and from now on have a comparable `description` and a `grid`."""
        if self.pieces is None:
            leaf, self.pieces = Leaf.FromString(self.first), {}
            if leaf.HasField("tensor"):
                self.grid = dtype_named(leaf.tensor.dtype).grid(leaf.tensor.shape)
                if self.rank_count:
                    self.pieces[whole(self.grid)] = leaf.tensor.pieces[0].SerializeToString()
            self.description = _comparable(self.first)
        return self.pieces


@dataclass(slots=True)
class _JoinedContainer:
    """A container with the children that the ranks so far have given it."""

    first_rank: int
    node_type: NodeType
    annotation: Annotation | None
    is_per_rank: bool
    children: dict[Key, "_Joined"] = field(default_factory=dict)
    """In the order of insertion, and by rank if it `is_per_rank`."""


_Joined: TypeAlias = _JoinedLeaf | _JoinedContainer


def join(parts: Iterable[Manifest], *, first_rank_wins: bool = False) -> Manifest:
    """Return one manifest with all that the ranks hold, given their checked parts by rank.

    Dicts get the keys of every rank, tensors the boxes of every rank, a folder the files of every
    rank, and a `PerRank` an item from each. All else that several ranks hold must be equal, or
    `InvalidInput` is raised. With `first_rank_wins`, the lowest rank that holds it decides instead.
    """
    joiner = _Joiner(first_rank_wins)
    for part in parts:
        joiner.add(part)
    return joiner.manifest()


class _Joiner:
    """Merges parts one at a time, so that only one of them has to be in memory."""

    def __init__(self, first_rank_wins: bool) -> None:
        self._first_rank_wins = first_rank_wins
        self._rank = -1
        self._root: _Joined | None = None
        self._result = Manifest()
        self._node_count = 0
        self._leaf_bytes = 0
        self._files: dict[str, FolderFile] = {}
        self._empty_folders: set[str] = set()

    def add(self, part: Manifest) -> None:
        self._rank += 1
        if not self._rank:
            self._result.CopyFrom(part)
        self._outline = Outline(part)
        self._leaves = dict(zip(self._outline.leaf_nodes, part.leaves, strict=True))
        self._per_rank_nodes = set(part.per_rank_nodes)
        if part.HasField("folder"):
            self._merge_folder(part.folder)
            if self._root is not None and not part.leaves:
                return  # This rank's files hold no weights.
        self._root = self._merge(self._root, self._outline.root)
        TREE_NODES.check(self._node_count, "the tree of all the ranks")
        MANIFEST_BYTES.check(self._leaf_bytes, "the tree of all the ranks")

    def manifest(self) -> Manifest:
        assert self._root is not None
        structure, leaves = flatten_tree(self._as_tree(self._root), self._finish_leaf)
        for name in "treedef", "leaves", "annotations", "per_rank_nodes":
            self._result.ClearField(name)
        self._result.MergeFrom(structure)
        leaves = [each if type(each) is bytes else each.SerializeToString() for each in leaves]
        self._result.MergeFromString(_repeated(Manifest.LEAVES_FIELD_NUMBER, leaves))
        if self._files or self._empty_folders:
            self._result.folder.CopyFrom(self._folder())
        return self._result

    def _merge_folder(self, folder: Folder) -> None:
        self._empty_folders.update(folder.empty_folders)
        for file in folder.files:
            if file.path not in self._files:
                self._leaf_bytes += file.ByteSize()
                MANIFEST_BYTES.check(self._leaf_bytes, "the folder of all the ranks")
                self._files[file.path] = _copy(file)
            elif self._files[file.path].data != file.data and not self._first_rank_wins:
                raise InvalidInput(
                    f"rank {self._rank} and an earlier rank have different files at "
                    f"{file.path[:200]!r}; exclude it on all ranks but one, or pass "
                    "first_rank_wins=True to keep the lowest rank's file"
                )

    def _folder(self) -> Folder:
        # A folder that is empty on one disk may have files on another.
        paths = sorted(f"{path}/" for path in {*self._files, *self._empty_folders})
        filled = {outer[:-1] for outer, inner in pairwise(paths) if inner.startswith(outer)}
        return Folder(
            files=[self._files[path] for path in sorted(self._files)],
            empty_folders=sorted(self._empty_folders - filled),
        )

    def _merge(self, joined: _Joined | None, node: int) -> _Joined:
        if joined is None:
            self._node_count += 1
        if self._outline.types[node] == LEAF:
            return self._merge_leaf(joined, node)
        outline = self._outline
        annotation = outline.annotations.get(node)
        is_per_rank = node in self._per_rank_nodes
        given = _JoinedContainer(self._rank, outline.types[node], annotation, is_per_rank)
        keys = [self._rank] if is_per_rank else outline.keys(node)
        if joined is None:
            joined = given
        elif not isinstance(joined, _JoinedContainer) or not _fits(joined, given, keys):
            return self._conflict(joined, node, "have different structures")
        elif not _merge_attributes(joined, given):
            self._conflict(joined, node, "disagree")
        children = outline.children(node)
        for position in (annotation and annotation.order) or range(len(children)):
            key = keys[position]
            joined.children[key] = self._merge(joined.children.get(key), children[position])
        return joined

    def _merge_leaf(self, joined: _Joined | None, node: int) -> _Joined:
        leaf = self._leaves[node]
        data = leaf.SerializeToString(deterministic=True)
        if joined is None:
            joined, pieces = _JoinedLeaf(self._rank, data), leaf.tensor.pieces
            if len(pieces) != 1 or pieces[0].shape:
                joined.take_apart()
            self._leaf_bytes += len(data)
        if not isinstance(joined, _JoinedLeaf):
            return self._conflict(joined, node, "have different structures")
        if joined.pieces is None and data == joined.first:
            joined.rank_count += 1
            return joined
        held = joined.take_apart()
        joined.rank_count += 1
        if _comparable(data) != joined.description:
            return self._conflict(joined, node, "disagree")
        for piece in leaf.tensor.pieces[:]:
            own = piece.SerializeToString()
            other = held.setdefault(box_of(piece, joined.grid), own)
            if other != own and Piece.FromString(other).digest != piece.digest:
                self._conflict(joined, node, "disagree")
        return joined

    def _conflict(self, joined: _Joined, node: int, verb: str) -> _Joined:
        if self._first_rank_wins:
            return joined
        raise InvalidInput(
            f"rank {self._rank} and an earlier rank {verb} at "
            f"{format_path(self._outline.path_of(node))}, which rank {joined.first_rank} saved "
            f"first; {_REMEDY}"
        )

    def _as_tree(self, joined: _Joined | None) -> object:
        if not isinstance(joined, _JoinedContainer):
            return joined.first if joined and joined.pieces is None else joined
        if joined.is_per_rank:
            return [self._as_tree(joined.children.get(rank)) for rank in range(self._rank + 1)]
        children = {key: self._as_tree(child) for key, child in joined.children.items()}
        if _is_mapping(joined):
            annotation = joined.annotation or _PLAIN_DICT
            return mapping_container(children, annotation.kind, annotation.attributes)
        keys, values = list(children), list(children.values())
        return Container(joined.node_type, keys, values, list, joined.annotation)

    def _finish_leaf(self, joined: _JoinedLeaf | bytes) -> Leaf | bytes:
        """Return the leaf with all its pieces. A tensor is serialised."""
        if isinstance(joined, bytes):
            return joined
        leaf, pieces = Leaf.FromString(joined.first), joined.take_apart()
        if not leaf.HasField("tensor"):
            return leaf
        is_covered = sum(math.prod(box.shape) for box in pieces) >= math.prod(joined.grid)
        if not is_covered and joined.rank_count <= self._rank:
            raise InvalidInput(
                f"the ranks' trees have different structures: only {joined.rank_count} of "
                f"{self._rank + 1} have this tensor, and their shards leave a gap; give its "
                "shards the same key on every rank, outside any `PerRank`"
            )
        leaf.tensor.ClearField("pieces")
        leaf.tensor.MergeFromString(_repeated(Tensor.PIECES_FIELD_NUMBER, pieces.values()))
        return leaf.SerializeToString()


def _copy(message: Any) -> Any:
    """A part of a message keeps all of it in memory, and a copy does not."""
    return type(message).FromString(message.SerializeToString())


def _repeated(field_number: int, messages: Iterable[bytes]) -> bytes:
    """Return the bytes of a repeated field that holds these serialised messages."""
    prefix = cache(partial(field_prefix, field_number=field_number))  # Most sizes repeat.
    return b"".join([prefix(len(each)) + each for each in messages])


def _comparable(data: bytes) -> bytes:
    """Return a serialised leaf without its pieces. Bits are compared, so NaN equals itself."""
    leaf = Leaf.FromString(data)
    if not leaf.HasField("tensor"):
        return data
    leaf.tensor.ClearField("pieces")
    leaf.tensor.ClearField("torch_class")  # The same values agree, whichever library held them.
    return leaf.SerializeToString(deterministic=True)


def _is_mapping(container: _JoinedContainer) -> bool:
    annotation = container.annotation
    return container.node_type == DICT or bool(annotation and annotation.kind in _MAPPING_KINDS)


def _fits(joined: _JoinedContainer, given: _JoinedContainer, keys: Iterable[Key]) -> bool:
    """Whether a rank's container, which has `keys`, can be merged with the earlier ranks'."""
    if joined.is_per_rank or given.is_per_rank:
        return joined.is_per_rank and given.is_per_rank
    if _is_mapping(joined) and _is_mapping(given):
        return True
    classes = {
        (each.node_type, each.annotation and (each.annotation.kind, each.annotation.type_name))
        for each in (joined, given)
    }
    return len(classes) == 1 and list(joined.children) == list(keys)


def _merge_attributes(joined: _JoinedContainer, given: _JoinedContainer) -> bool:
    """Add the module versions of another pipeline stage, and say whether the rest is equal."""
    if joined.annotation is None or given.annotation is None:
        return True
    known, new = joined.annotation.attributes, given.annotation.attributes
    if not _is_mapping(joined):
        return _attribute_bytes(joined.annotation) == _attribute_bytes(given.annotation)
    if isinstance(known.get("_metadata"), dict) and isinstance(new.get("_metadata"), dict):
        versions = known["_metadata"] | new["_metadata"] | known["_metadata"]
        joined.annotation = joined.annotation._replace(attributes={**known, "_metadata": versions})
    return True


def _attribute_bytes(annotation: Annotation) -> dict[str, bytes]:
    items = annotation.attributes.items()
    return {name: encode_literal(value).SerializeToString() for name, value in items}
