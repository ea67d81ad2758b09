"""What differs between two versions, with the model's largest changes first."""

import math
from collections.abc import Iterator, Mapping
from typing import Final

from tensorloft._core.errors import NotFound
from tensorloft._core.units import human_bytes
from tensorloft._values.statistics import LeafDiff
from tensorloft._values.structure.folders import FILES
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Path, dotted
from tensorloft.proto.v1.manifest_pb2 import Tensor
from tensorloft_server.programs.model_parts import Part, parts_of
from tensorloft_server.programs.scans import Scans
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import StoredVersion

CHANGES: Final = ("added", "removed", "reshaped", "not finite", "changed")
"""What `change_of` gives, in the order of a diff."""


def change_of(diff: LeafDiff) -> str:
    if diff.status != "changed":
        return diff.status
    if diff.nonfinite_count:
        return "not finite"
    shapes = [each.partition("[")[2] for each in (diff.before, diff.after) if _is_tensor(each)]
    return "reshaped" if len(set(shapes)) == 2 else "changed"


class Differences:
    """The diff of two versions. Equal digests are not read."""

    def __init__(self, trees: Trees, scans: Scans, a: StoredVersion, b: StoredVersion) -> None:
        self._scans = scans
        self._versions = a, b
        self._outlines = trees.outline(a), trees.outline(b)

    def everything(self, path: Path = ()) -> list[LeafDiff]:
        """Return the leaves and then the files that differ, of those at or under `path`."""
        if path and not any(_is_under(path, each) for each in self._all_paths()):
            a, b = self._versions
            raise NotFound(
                f"neither {a.ref} nor {b.ref} has anything at {dotted(path)[:200]!r}; "
                f"`tensorloft show {b.ref}` lists the paths that exist"
            )
        leaves = self._scans.differences(*self._versions, lambda each: _is_under(path, each))
        return [*self._ranked(list(leaves), self._parts()), *self._files(path)]

    def tensors(self) -> list[LeafDiff]:
        """Return the tensors that differ, without plain values and files."""
        parts = self._parts()
        return self._ranked(
            list(self._scans.differences(*self._versions, parts.__contains__)), parts
        )

    def _ranked(self, found: list[LeafDiff], parts: Mapping[Path, Part]) -> list[LeafDiff]:
        def place(diff: LeafDiff) -> tuple[int, int, float, float]:
            sizes = (math.inf if x != x else x or 0 for x in (diff.relative_norm, diff.norm))
            relative_norm, norm = sizes
            part = parts.get(diff.path, Part.OTHER)
            return part, CHANGES.index(change_of(diff)), -relative_norm, -norm

        return sorted(found, key=place)

    def _parts(self) -> dict[Path, Part]:
        shapes = {
            path: leaf.tensor.shape
            for outline in self._outlines
            for path, leaf in zip(outline.paths, outline.manifest.leaves, strict=True)
            if leaf.HasField("tensor")
        }
        return dict(zip(shapes, parts_of(list(shapes), list(shapes.values())), strict=True))

    def _all_paths(self) -> Iterator[Path]:
        for outline in self._outlines:
            yield from outline.paths
            yield from ((FILES, each.path) for each in outline.manifest.folder.files)

    def _files(self, path: Path) -> Iterator[LeafDiff]:
        """A weights file is left out if its tensors differ, since those are listed themselves."""
        old, new = (
            {each.path: each.data.tensor for each in outline.manifest.folder.files}
            for outline in self._outlines
        )
        if not (old or new):
            return
        new_weights = _digests(self._outlines[1]) - _digests(self._outlines[0])
        for name in sorted(old.keys() | new.keys()):
            where, before, after = (FILES, name), old.get(name), new.get(name)
            if not _is_under(path, where):
                continue
            words = _described(before), _described(after)
            if before is None or after is None:
                yield LeafDiff(where, "added" if before is None else "removed", *words)
                continue
            has_new_weights = any(each.digest in new_weights for each in after.pieces)
            if not has_new_weights and self._file_differs(where, before, after):
                yield LeafDiff(where, "changed", *words)

    def _file_differs(self, path: Path, a: Tensor, b: Tensor) -> bool:
        cuts = [[each.start[:] for each in tensor.pieces] for tensor in (a, b)]
        if a.shape != b.shape or cuts[0] == cuts[1]:
            return a != b
        n, m = (outline.leaf_number(path) for outline in self._outlines)
        return not self._scans.distances(*self._versions, [(path, n, m)])[n].same_bits


def _is_under(wanted: Path, path: Path) -> bool:
    """One text may also be the beginning of a dotted name, or a folder of files."""
    if path[: len(wanted)] == wanted:
        return True
    if len(wanted) > 1 or not isinstance(text := wanted[0], str):
        return False
    if path[:1] == (FILES,):
        return f"{path[1]!s}/".startswith(f"{text.rstrip('/')}/")
    return f"{dotted(path)}.".startswith(f"{text.rstrip('.')}.")


def _is_tensor(description: str) -> bool:
    return description.endswith("]") and description[:1].isalpha()


def _described(file: Tensor | None) -> str:
    return "" if file is None else f"a file of {human_bytes(file.shape[0])}"


def _digests(outline: Outline) -> set[bytes]:
    return {each.digest for leaf in outline.manifest.leaves for each in leaf.tensor.pieces}
