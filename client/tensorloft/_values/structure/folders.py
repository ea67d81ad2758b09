"""The files of a pushed folder, which a manifest keeps beside its tree."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import KEY_BYTES, TREE_DEPTH, TREE_NODES
from tensorloft._values.structure.treedefs import DICT, LEAF, TreeDefWriter, is_strictly_sorted
from tensorloft._values.structure.typed_values import TypedValue
from tensorloft.proto.v1.manifest_pb2 import Folder, Leaf, Manifest

FILES: Final = TypedValue("folder", "files")
"""The first key of a path that leads to the files. No value of a caller's is stored as this."""

# By the rules of any system, since a folder is pushed on one and pulled on another.
_ESCAPE: Final = re.compile(r"^[/\\]|^[A-Za-z]:([/\\]|\Z)|(^|[/\\])\.\.([/\\]|\Z)|\0")


def all_leaves(manifest: Manifest) -> Iterator[Leaf]:
    """Yield the leaves of the tree, and then each file's bytes as one more."""
    yield from manifest.leaves
    yield from (file.data for file in manifest.folder.files)


def file_sizes(folder: Folder) -> dict[str, int]:
    return {file.path: file.data.tensor.shape[0] for file in folder.files}


def files_manifest(folder: Folder) -> Manifest:
    """Return the files as a flat dict of their bytes, by path."""
    manifest = Manifest(leaves=[file.data for file in folder.files])
    treedef = TreeDefWriter()
    for _ in folder.files:
        treedef.add(LEAF)
    treedef.add(DICT, len(folder.files), tuple(file.path for file in folder.files))
    treedef.write(manifest.treedef)
    return manifest


def check_folder(folder: Folder) -> None:
    """Raise `InvalidInput` unless all of it can be written inside one folder."""
    TREE_NODES.check(len(folder.files) + len(folder.empty_folders) + 1, "the folder")
    paths = tuple(file.path for file in folder.files)
    if not is_strictly_sorted(paths):
        raise InvalidInput("the paths of the folder's files repeat or are not sorted by code point")
    for file in folder.files:
        if file.data.tensor.dtype != "uint8" or len(file.data.tensor.shape) != 1:
            raise InvalidInput(f"the file {file.path[:200]!r} is not a uint8 tensor of one axis")
    for path in *paths, *folder.empty_folders:
        KEY_BYTES.check(len(path.encode()), f"the path {path[:40]!r}...")
        parts = path.split("/")
        TREE_DEPTH.check(len(parts), f"the path {path[:40]!r}...")
        if _ESCAPE.search(path) or "" in parts or "." in parts:
            raise InvalidInput(
                f"{path[:200]!r} is not a plain path inside its folder on every system; rename or "
                "exclude it"
            )
    # In this order, whatever lies inside a path comes right after it.
    ordered = sorted(f"{path}/" for path in (*paths, *folder.empty_folders))
    for outer, inner in pairwise(ordered):
        if inner.startswith(outer):
            raise InvalidInput(
                f"{outer[:-1][:200]!r} is a file or an empty folder, so there cannot also be "
                f"{inner[:-1][:200]!r}"
            )
