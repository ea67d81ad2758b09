"""Joining the manifests that several ranks save into one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Final, TypeAlias

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MANIFEST_BYTES, TREE_NODES
from tensorloft._values.manifests.pieces import box_of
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
from tensorloft.proto.v1.manifest_pb2 import Folder, FolderFile, Leaf, Manifest, Piece

_PLAIN_DICT: Final = Annotation(kinds.DICT)
_MAPPING_KINDS: Final = kinds.SORTED_KINDS | {kinds.ORDERED_DICT}
_REMEDY: Final = (
    "wrap what each rank has for itself in `tensorloft.PerRank`, save parts of one tensor as a "
    "`Shard`, or pass first_rank_wins=True to keep the lowest rank's value"
)


class _JoinedLeaf:
    """A leaf without its pieces, and the piece that the ranks so far have given for each box."""

    def __init__(self, first_rank: int, description: Leaf) -> None:
        self.first_rank = first_rank
        self.description = description
        self.pieces: dict[Box, Piece] = {}
        self.rank_count = 0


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

    def manifest(self) -> Manifest:
        assert self._root is not None
        structure, leaves = flatten_tree(self._as_tree(self._root), self._finish_leaf)
        for name in "treedef", "leaves", "annotations", "per_rank_nodes":
            self._result.ClearField(name)
        self._result.MergeFrom(structure)
        self._result.leaves.extend(leaves)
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
                    f"rank {self._rank} and an earlier one have different files at "
                    f"{file.path[:200]!r}; exclude it on all ranks but one, or pass "
                    "first_rank_wins=True to keep the lowest rank's"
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
            TREE_NODES.check(self._node_count, "the tree of all the ranks")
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
        description = _copy(self._leaves[node])
        if description.HasField("tensor"):
            description.tensor.ClearField("pieces")
        if joined is None:
            self._leaf_bytes += description.ByteSize()
            MANIFEST_BYTES.check(self._leaf_bytes, "the tree of all the ranks")
            joined = _JoinedLeaf(self._rank, description)
        if not isinstance(joined, _JoinedLeaf):
            return self._conflict(joined, node, "have different structures")
        joined.rank_count += 1
        if _comparable(description) != _comparable(joined.description):
            return self._conflict(joined, node, "disagree")
        tensor = self._leaves[node].tensor
        for piece in tensor.pieces:
            box = box_of(piece, dtype_named(tensor.dtype).grid(tensor.shape))
            if box not in joined.pieces:
                joined.pieces[box] = _copy(piece)
            elif joined.pieces[box].digest != piece.digest:
                self._conflict(joined, node, "disagree")
        return joined

    def _conflict(self, joined: _Joined, node: int, verb: str) -> _Joined:
        if self._first_rank_wins:
            return joined
        raise InvalidInput(
            f"rank {self._rank} and an earlier one {verb} at "
            f"{format_path(self._outline.path_of(node))}, which rank {joined.first_rank} gave "
            f"first; {_REMEDY}"
        )

    def _as_tree(self, joined: _Joined | None) -> object:
        if not isinstance(joined, _JoinedContainer):
            return joined
        if joined.is_per_rank:
            return [self._as_tree(joined.children.get(rank)) for rank in range(self._rank + 1)]
        children = {key: self._as_tree(child) for key, child in joined.children.items()}
        if _is_mapping(joined):
            annotation = joined.annotation or _PLAIN_DICT
            return mapping_container(children, annotation.kind, annotation.attributes)
        keys, values = list(children), list(children.values())
        return Container(joined.node_type, keys, values, list, joined.annotation)

    def _finish_leaf(self, joined: _JoinedLeaf) -> Leaf:
        leaf = joined.description
        if not leaf.HasField("tensor"):
            return leaf
        cells = math.prod(dtype_named(leaf.tensor.dtype).grid(leaf.tensor.shape))
        is_covered = sum(math.prod(box.shape) for box in joined.pieces) >= cells
        if not is_covered and joined.rank_count <= self._rank:
            raise InvalidInput(
                f"the ranks' trees have different structures: only {joined.rank_count} of "
                f"{self._rank + 1} have this tensor, and their shards leave a gap; give its "
                "shards the same key on every rank, outside any `PerRank`"
            )
        leaf.tensor.pieces.extend(joined.pieces.values())
        return leaf


def _copy(message: Any) -> Any:
    """A part of a message keeps all of it in memory, and a copy does not."""
    return type(message).FromString(message.SerializeToString())


def _comparable(description: Leaf) -> bytes:
    if description.tensor.torch_class:  # The same values agree, whichever library held them.
        description = _copy(description)
        description.tensor.ClearField("torch_class")
    return description.SerializeToString(deterministic=True)  # By bits, so NaN equals itself.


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
