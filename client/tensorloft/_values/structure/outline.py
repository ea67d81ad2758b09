"""A manifest's structure, checked and indexed. Malformed structure crashes JAX, so both the client
and the server pass every manifest through here."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Final, cast, overload

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._core.limits import KEY_BYTES, MANIFEST_BYTES, TREE_DEPTH, TREE_NODES
from tensorloft._values.structure.annotations import (
    NAMED_TUPLE,
    TYPED_VALUES,
    Annotation,
    decode_annotation,
)
from tensorloft._values.structure.folders import FILES, check_folder, files_manifest
from tensorloft._values.structure.literals import decode_literal
from tensorloft._values.structure.paths import (
    Key,
    Path,
    as_key,
    as_path,
    format_keys,
    format_path,
    with_path,
)
from tensorloft._values.structure.treedefs import (
    DICT,
    LEAF,
    LIST,
    NONE,
    TUPLE,
    NodeType,
    TreeDefWriter,
    is_strictly_sorted,
)
from tensorloft.proto.jax.pytree_pb2 import PyTreeDefProto, PyTreeNodeDefProto
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest

_CONTAINER_TYPES: Final = frozenset({LIST, NONE, TUPLE, DICT})


class Outline:
    """A manifest whose structure has been checked, with an index of its nodes, keys and paths.

    Nodes are known by their position in the treedef, where children precede their parent. Making
    one takes linear time and raises `InvalidInput` or `LimitExceeded`. It checks everything but
    the tensors' dtypes, shapes and pieces.

    A pushed folder's files are no nodes. They are at the path `(FILES,)`, and their leaf numbers
    follow the tree's.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.types: list[NodeType] = []
        self.annotations: dict[int, Annotation] = {}
        self.leaf_nodes: list[int] = []
        self.typed_nodes: set[int] = set()
        self._children: dict[int, list[int]] = {}
        self._keys: dict[int, tuple[Key, ...]] = {}
        self._child_by_key: dict[int, dict[Key, int]] = {}
        self._read_nodes()
        self._read_annotations()
        self._check_leaves()
        self._check_per_rank_nodes()
        check_folder(manifest.folder)

    @property
    def root(self) -> int:
        return len(self.types) - 1

    @property
    def paths(self) -> Sequence[Path]:
        """Each leaf's path, made when it is asked for."""
        return _Paths(self)

    def children(self, node: int) -> Sequence[int]:
        return self._children.get(node, ())

    def keys(self, node: int) -> Sequence[Key]:
        """The key of each of the node's children."""
        return self._keys.get(node) or range(len(self.children(node)))

    def path_of(self, node: int) -> Path:
        keys = []
        while node != self.root:
            node, key = self._parents[node]
            keys.append(key)
        return tuple(reversed(keys))

    def leaf(self, number: int) -> Leaf:
        if number < (count := len(self.leaf_nodes)):
            return self.manifest.leaves[number]
        return self.manifest.folder.files[number - count].data

    def leaf_number(self, path: object) -> int:
        """Raise `NotFound` if nothing is at `path`, and `InvalidInput` if it is no leaf."""
        if as_path(path)[:1] == (FILES,):
            return len(self.leaf_nodes) + self._files.leaf_number(as_path(path)[1:])
        node = self._find(as_path(path))
        if self.types[node] != LEAF:
            raise InvalidInput(
                f"{format_path(as_path(path))} is not a leaf: it holds "
                f"{format_keys(self.keys(node))}; pass the path of a leaf"
            )
        return self.leaves_in(node)[0]

    def subtree(self, path: object) -> tuple[Manifest, Sequence[int]]:
        """Return the manifest of what is at `path`, and its leaves' numbers in the whole tree."""
        if as_path(path)[:1] == (FILES,):
            files, among_files = self._files.subtree(as_path(path)[1:])
            return files, [len(self.leaf_nodes) + number for number in among_files]
        top = self._find(as_path(path))
        numbers = self.leaves_in(top)
        if top == self.root:
            return self.manifest, numbers
        first = self._first_node(top)
        part = Manifest(leaves=self.manifest.leaves[numbers.start : numbers.stop])
        self._treedef_between(first, top).write(part.treedef)
        for annotation in self.manifest.annotations:
            if nodes := [node - first for node in annotation.nodes if first <= node <= top]:
                part.annotations.append(annotation)
                part.annotations[-1].nodes[:] = nodes
        part.annotations.sort(key=lambda annotation: annotation.nodes[0])
        return part, numbers

    def flat_names(self) -> list[str]:
        """Return each leaf's path joined by ".", or raise `InvalidInput` if two are the same."""
        numbers: dict[str, int] = {}
        total = 0
        for number, path in enumerate(self.paths):
            name = ".".join(map(str, path))
            if numbers.setdefault(name, number) != number:
                raise InvalidInput(
                    f"{format_path(self.paths[numbers[name]])} and {format_path(path)} would both "
                    f"be named {name[:200]!r}; rename one of them"
                )
            total += len(name)  # Keys are stored once, so names can be far larger than the tree.
            MANIFEST_BYTES.check(total, "the list of the tree's flat names")
        return list(numbers)

    def canonical_treedef(self) -> PyTreeDefProto:
        """The treedef as JAX would write it, however its sender numbered the strings."""
        treedef = PyTreeDefProto()
        self._treedef_between(0, self.root).write(treedef)
        return treedef

    def _read_nodes(self) -> None:
        treedef = self.manifest.treedef
        TREE_NODES.check(len(treedef.nodes), "the treedef")
        strings = treedef.interned_strings[:]
        for string in strings:
            if 4 * len(string) > KEY_BYTES.maximum:
                as_key(string)
        roots: list[int] = []
        heights: list[int] = []
        for number, node in enumerate(treedef.nodes):
            node_type, arity = node.type, node.arity
            self.types.append(node_type)
            height = 0
            if node_type == LEAF:
                self.leaf_nodes.append(number)
            elif node_type not in _CONTAINER_TYPES:
                raise _malformed(f"node {number} has the unknown type {node_type}")
            if node_type == DICT:
                self._keys[number] = _dict_keys(number, node, strings)
            elif node.HasField("dict_keys"):
                raise _malformed(f"node {number} has keys but is not a dict")
            if arity:
                if node_type in (LEAF, NONE):
                    raise _malformed(f"node {number} is a leaf or None but has arity {arity}")
                if arity > len(roots):
                    raise _malformed(
                        f"node {number} has arity {arity} but only {len(roots)} subtrees precede it"
                    )
                height = 1 + max(heights[-arity:])
                TREE_DEPTH.check(height, "the treedef")
                self._children[number] = roots[-arity:]
                del roots[-arity:], heights[-arity:]
            roots.append(number)
            heights.append(height)
        if len(roots) != 1:
            raise _malformed(f"it has {len(roots)} roots where a tree has one")

    def _read_annotations(self) -> None:
        for message in self.manifest.annotations:
            nodes = message.nodes[:]
            if not nodes or max(nodes) > self.root:
                raise _malformed("an annotation has no node, or one that is not there")
            if message.kind == TYPED_VALUES:
                self.typed_nodes.update(nodes)
                continue
            forms = {(self.types[node], len(self.children(node))) for node in nodes}
            try:
                if len(forms) > 1:
                    raise InvalidInput("its nodes differ in type or arity")
                annotation = decode_annotation(message, *forms.pop())
            except InvalidInput as error:
                raise type(error)(
                    f"the annotation of node {nodes[0]} is malformed: {error}"
                ) from None
            for node in nodes:
                if node in self.annotations:
                    raise _malformed(f"node {node} is annotated twice")
                self.annotations[node] = annotation
                if annotation.keys:
                    self._keys[node] = annotation.keys

    def _check_leaves(self) -> None:
        leaves = self.manifest.leaves
        if len(leaves) != len(self.leaf_nodes):
            raise InvalidInput(
                f"the treedef has {len(self.leaf_nodes)} leaves but the manifest lists "
                f"{len(leaves)}; give one value for each LEAF node"
            )
        for node, leaf in zip(self.leaf_nodes, leaves, strict=True):
            field = leaf.WhichOneof("value")
            try:
                if field is None:
                    raise InvalidInput(
                        "the leaf has no value, or a kind of value that this release does not know"
                    )
                if field == "literal":
                    decode_literal(leaf.literal)
            except InvalidInput as error:
                raise with_path(error, self.path_of(node)) from None

    def _check_per_rank_nodes(self) -> None:
        for node in self.manifest.per_rank_nodes:
            if node > self.root or self.types[node] != LIST or len(self.children(node)) != 1:
                raise _malformed(f"the per-rank node {node} is not a list of one item")

    @cached_property
    def _files(self) -> "Outline":
        return Outline(files_manifest(self.manifest.folder))

    @cached_property
    def _parents(self) -> dict[int, tuple[int, Key]]:
        return {
            child: (node, key)
            for node, children in self._children.items()
            for key, child in zip(self.keys(node), children, strict=True)
        }

    def _find(self, path: Path) -> int:
        node = self.root
        for depth, key in enumerate(path):
            child = self._child(node, key)
            if child is None:
                there = "is a leaf" if self.types[node] == LEAF else "holds"
                held = "" if self.types[node] == LEAF else f" {format_keys(self.keys(node))}"
                raise NotFound(
                    f"the tree has nothing at {format_path(path)}: "
                    f"{format_path(path[:depth])} {there}{held}"
                )
            node = child
        return node

    def _child(self, node: int, key: Key) -> int | None:
        children = self.children(node)
        annotation = self.annotations.get(node)
        by_position = node not in self._keys or (annotation and annotation.kind == NAMED_TUPLE)
        if by_position and type(key) is int:
            return children[key] if -len(children) <= key < len(children) else None
        if node not in self._keys:
            return None
        if node not in self._child_by_key:
            self._child_by_key[node] = dict(zip(self._keys[node], children, strict=True))
        return self._child_by_key[node].get(key)

    def _first_node(self, node: int) -> int:
        while node in self._children:
            node = self._children[node][0]
        return node

    def leaves_in(self, node: int) -> range:
        """Return the numbers of the leaves at and below `node`."""
        first = bisect_left(self.leaf_nodes, self._first_node(node))
        return range(first, bisect_right(self.leaf_nodes, node))

    def _treedef_between(self, first: int, last: int) -> TreeDefWriter:
        writer = TreeDefWriter()
        for node in range(first, last + 1):
            if (node_type := self.types[node]) == LEAF:
                writer.add_leaf()
                continue
            keys = cast("tuple[str, ...]", self._keys[node]) if node_type == DICT else ()
            writer.add(node_type, len(self.children(node)), keys)
        return writer


class _Paths(Sequence[Path]):
    """The leaves' paths, made on demand: a million of 200 keys each would fill the memory."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline

    def __len__(self) -> int:
        return len(self._outline.leaf_nodes)

    @overload
    def __getitem__(self, index: int) -> Path: ...
    @overload
    def __getitem__(self, index: slice) -> list[Path]: ...
    def __getitem__(self, index: int | slice) -> Path | list[Path]:
        outline = self._outline
        if isinstance(index, slice):
            return [outline.path_of(node) for node in outline.leaf_nodes[index]]
        if index >= len(self):
            return FILES, outline.manifest.folder.files[index - len(self)].path
        return outline.path_of(outline.leaf_nodes[index])

    def __iter__(self) -> Iterator[Path]:
        outline = self._outline
        if outline.types[outline.root] == LEAF:
            yield ()
        stack: list[tuple[Path, Iterator[tuple[Key, int]]]] = [
            ((), self._keyed_children(outline.root))
        ]
        while stack:
            prefix = stack[-1][0]
            for key, node in stack[-1][1]:
                if outline.types[node] == LEAF:
                    yield (*prefix, key)
                elif outline.children(node):
                    stack.append(((*prefix, key), self._keyed_children(node)))
                    break
            else:
                stack.pop()

    def _keyed_children(self, node: int) -> Iterator[tuple[Key, int]]:
        return zip(self._outline.keys(node), self._outline.children(node), strict=True)


def _dict_keys(number: int, node: PyTreeNodeDefProto, strings: list[str]) -> tuple[str, ...]:
    ids = node.dict_keys.str_id[:]
    if len(ids) != node.arity:
        raise _malformed(f"node {number} is a dict of arity {node.arity} with {len(ids)} keys")
    if ids and max(ids) >= len(strings):
        raise _malformed(f"node {number} names string {max(ids)} of only {len(strings)}")
    keys = tuple([strings[string_id] for string_id in ids])
    if not is_strictly_sorted(keys):
        raise _malformed(f"the keys of node {number} repeat or are not sorted by code point")
    return keys


def _malformed(cause: str) -> InvalidInput:
    return InvalidInput(f"the treedef is malformed: {cause}")
