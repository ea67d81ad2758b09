"""A tree of Python containers as a structure and a list of leaves, and back, without recursion."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from tensorloft._core.errors import InvalidInput, LimitExceeded
from tensorloft._core.limits import TREE_DEPTH, TREE_NODES
from tensorloft._values.structure.annotations import AnnotationWriter
from tensorloft._values.structure.containers import Container, split
from tensorloft._values.structure.literals import has_typed_value
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Key, format_path, with_path
from tensorloft._values.structure.standins import stand_in
from tensorloft._values.structure.treedefs import DICT, LEAF, LIST, NONE, TreeDefWriter
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest


def flatten_tree(
    tree: object, convert: Callable[[Any], Any] = lambda leaf: leaf
) -> tuple[Manifest, list[Any]]:
    """Return a manifest with no leaves, and each leaf as `convert` made it.

    Whatever is no container is a leaf. An `InvalidInput` from `convert` is given the leaf's path.
    """
    flattener = _Flattener(convert)
    try:
        flattener.run(tree)
    except InvalidInput as error:
        raise with_path(error, flattener.path) from error.__cause__
    if flattener.path:
        raise LimitExceeded(
            f"the tree is past the limit on {TREE_DEPTH.what}, {TREE_DEPTH.maximum}, below "
            f"{format_path(flattener.path[:10])}; flatten it, or check whether it contains itself"
        )
    manifest = Manifest(per_rank_nodes=flattener.per_rank_nodes)
    flattener.treedef.write(manifest.treedef)
    flattener.annotations.write(manifest)
    return manifest, flattener.leaves


class _Flattener:
    """Collects a tree's nodes and leaves, and knows the path of the one that it is at."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self.treedef = TreeDefWriter()
        self.annotations = AnnotationWriter()
        self.leaves: list[Any] = []
        self.per_rank_nodes: list[int] = []
        self.path: list[Key] = []
        self._convert = convert
        self._open: list[tuple[Container, Iterator[tuple[Key, Any]]]] = []
        self._node_count = 1

    def run(self, tree: object) -> None:
        """Visit children before their parent. In a tree that is too deep, stop with `path` set."""
        self._visit(tree)
        while 0 < len(self._open) <= TREE_DEPTH.maximum:
            container, remaining = self._open[-1]
            for key, child in remaining:
                self.path[-1] = key
                if self._visit(child):
                    break
            else:
                del self._open[-1], self.path[-1]
                self._add(container)

    def _visit(self, value: object) -> bool:
        """Add `value`, or return True if it has children that must be added first."""
        container = split(value)
        if container is None:
            leaf = self._convert(value)
            if type(leaf) is Leaf and has_typed_value(leaf.literal):
                self.annotations.typed_leaves.append(len(self.treedef))
            self.leaves.append(leaf)
            self.treedef.add_leaf()
            return False
        if not container.children:
            self._add(container)
            return False
        self._node_count += len(container.children)
        TREE_NODES.check(self._node_count, "the tree")
        self._open.append((container, zip(container.keys, container.children, strict=True)))
        self.path.append(None)
        return True

    def _add(self, container: Container) -> None:
        node_type, arity = container.node_type, len(container.children)
        if container.annotation is not None:
            self.annotations.add(len(self.treedef), node_type, arity, container.annotation)
        if container.is_per_rank:
            self.per_rank_nodes.append(len(self.treedef))
        keys: Any = tuple(container.keys) if node_type == DICT else ()
        self.treedef.add(node_type, arity, keys)


def build_tree(
    outline: Outline,
    leaves: Iterable[Any],
    builders: Mapping[int, Callable[[list[Any]], Any]] = MappingProxyType({}),
    restore: Callable[[Any], Any] | None = None,
) -> Any:
    """Put `leaves` in built-in containers and stand-ins, or in what a node's builder makes.

    Keys and attributes that hold typed values are passed through `restore`, if it is given.
    """
    remaining = iter(leaves)
    stack: list[Any] = []
    for node, node_type in enumerate(outline.types):
        if node_type == LEAF:
            stack.append(next(remaining))
            continue
        first = len(stack) - len(outline.children(node))
        children = stack[first:]
        del stack[first:]
        if node in builders:
            stack.append(builders[node](children))
        elif node in outline.annotations:
            stack.append(_annotated(outline, node, children, restore))
        elif node_type == DICT:
            stack.append(dict(zip(outline.keys(node), children, strict=True)))
        elif node_type == LIST:
            stack.append(children)
        else:
            stack.append(None if node_type == NONE else tuple(children))
    return stack[0]


def _annotated(
    outline: Outline, node: int, children: list[Any], restore: Callable[[Any], Any] | None
) -> Any:
    annotation, keys = outline.annotations[node], outline.keys(node)
    try:
        if restore and node in outline.typed_nodes:
            keys = restore(tuple(keys))
            annotation = annotation._replace(attributes=restore(dict(annotation.attributes)))
        return stand_in(annotation, keys, children)
    except InvalidInput as error:
        raise with_path(error, outline.path_of(node)) from None
