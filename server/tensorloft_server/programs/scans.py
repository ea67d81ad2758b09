"""Statistics and diffs of versions: what is known already, and reading for what is not."""

import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final, TypeVar

import numpy as np

from tensorloft._core.errors import InvalidInput
from tensorloft._values.statistics import LeafDiff
from tensorloft._values.structure.literals import decode_literal
from tensorloft._values.structure.paths import Path, with_path
from tensorloft.proto.v1.manifest_pb2 import Leaf, Tensor
from tensorloft_server.programs import cache
from tensorloft_server.programs.blocks import Chunks, blocks_of
from tensorloft_server.programs.distances import Distance, measure
from tensorloft_server.programs.summaries import Summary, summarise
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.trees.large_leaves import LargeLeaf
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import StoredVersion

T = TypeVar("T")

# One transaction each, and so short that a save behind it hardly waits.
_LEAVES_AT_ONCE: Final = 512


class Scans:
    """The work of one call. `check` is called between chunks, and ends it by raising."""

    def __init__(self, catalog: Catalog, trees: Trees, check: Callable[[], None]) -> None:
        self._catalog = catalog
        self._trees = trees
        self._check = check

    def summaries(
        self, version: StoredVersion, path: Path = ()
    ) -> Iterator[tuple[Path, Tensor, Summary]]:
        outline = self._trees.outline(version)
        leaves, under = outline.manifest.leaves, outline.subtree(path)[1]
        paths = itertools.islice(outline.paths, under[0], under[-1] + 1) if under else ()
        tensors = (
            (each, number, leaves[number].tensor)
            for each, number in zip(paths, under, strict=True)
            if leaves[number].HasField("tensor")
        )
        for batch in _batched(tensors):
            keys = [cache.content_key("stats", version.workspace_id, row[2]) for row in batch]
            known = cache.look_up(self._catalog, keys)
            unknown = {key: row for key, row in zip(keys, batch, strict=True) if key not in known}
            reads = self._read_each(version, [row[1] for row in unknown.values()])
            found = {}
            try:
                for (key, (each, _, tensor)), chunks in zip(unknown.items(), reads, strict=True):
                    with _at(each):
                        found[key] = summarise(tensor, chunks).encode()
            finally:  # A caller who gives up and asks again does not begin again.
                cache.remember(self._catalog, found, version)
            known |= found
            for key, (each, _, tensor) in zip(keys, batch, strict=True):
                yield each, tensor, Summary.decode(known[key])

    def is_finite(self, version: StoredVersion) -> bool:
        return not any(each.nan_count + each.inf_count for *_, each in self.summaries(version))

    def differences(
        self, a: StoredVersion, b: StoredVersion, wanted: Callable[[Path], bool]
    ) -> Iterator[LeafDiff]:
        """Yield the wanted leaves that differ: those of `a`, and then those that only `b` has."""
        outline_a, outline_b = self._trees.outline(a), self._trees.outline(b)
        leaves_a, leaves_b = outline_a.manifest.leaves, outline_b.manifest.leaves
        unmatched = {path: number for number, path in enumerate(outline_b.paths) if wanted(path)}
        pairs = ((path, n, unmatched.pop(path, None)) for n, path in enumerate(outline_a.paths))
        unequal = (
            (path, n, m)
            for path, n, m in pairs
            if (wanted(path) if m is None else not _equal(leaves_a[n], leaves_b[m]))
        )
        for batch in _batched(unequal):
            comparable = [
                (path, n, m)
                for path, n, m in batch
                if m is not None and _same_shape(leaves_a[n], leaves_b[m])
            ]
            distances = self.distances(a, b, comparable)
            for path, n, m in batch:
                if m is None:
                    yield LeafDiff(path, "removed", describe_leaf(leaves_a[n]), "")
                    continue
                before, after = leaves_a[n], leaves_b[m]
                distance = distances.get(n) or _between_numbers(before, after)
                if n in distances and distances[n].same_bits and _same_dtype(before, after):
                    continue
                figures = distance[:-1] if distance else ()
                yield LeafDiff(
                    path, "changed", describe_leaf(before), describe_leaf(after), *figures
                )
        for path, number in unmatched.items():
            yield LeafDiff(path, "added", "", describe_leaf(leaves_b[number]))

    def distances(
        self, a: StoredVersion, b: StoredVersion, pairs: Sequence[tuple[Path, int, int]]
    ) -> dict[int, Distance]:
        """Return the distance of each pair of tensors, by its leaf number in `a`."""
        leaf_a, leaf_b = (self._trees.outline(each).leaf for each in (a, b))
        keys = [
            cache.content_key("distance", a.workspace_id, leaf_a(n).tensor, leaf_b(m).tensor)
            for _, n, m in pairs
        ]
        known = cache.look_up(self._catalog, keys)
        unknown = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in known}
        reads_a = self._read_each(a, [n for _, n, _ in unknown.values()])
        reads_b = self._read_each(b, [m for _, _, m in unknown.values()])
        found = {}
        try:
            for key, (path, n, m) in unknown.items():
                blocks_a = blocks_of(leaf_a(n).tensor, next(reads_a))
                blocks_b = blocks_of(leaf_b(m).tensor, next(reads_b))
                with _at(path):
                    found[key] = measure(zip(blocks_a, blocks_b, strict=True)).encode()
        finally:
            cache.remember(self._catalog, found, a, b)
        known |= found
        return {n: Distance.decode(known[key]) for key, (_, n, _) in zip(keys, pairs, strict=True)}

    def _read_each(self, version: StoredVersion, numbers: Sequence[int]) -> Iterator[Chunks]:
        return map(self._checked, self._trees.read_each(version, numbers) if numbers else ())

    def _checked(self, chunks: Chunks) -> Chunks:
        for chunk in chunks:
            self._check()
            yield chunk


@contextmanager
def _at(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:  # A quantised type that cannot be decoded.
        raise with_path(error, path) from None


def _batched(items: Iterator[T]) -> Iterable[list[T]]:
    return iter(lambda: list(itertools.islice(items, _LEAVES_AT_ONCE)), [])


def _equal(a: Leaf, b: Leaf) -> bool:
    if _same_shape(a, b):
        return _same_dtype(a, b) and a.tensor.pieces == b.tensor.pieces
    return a.SerializeToString() == b.SerializeToString()  # By bits, so NaN equals itself.


def _same_shape(a: Leaf, b: Leaf) -> bool:
    return a.HasField("tensor") and b.HasField("tensor") and a.tensor.shape == b.tensor.shape


def _same_dtype(a: Leaf, b: Leaf) -> bool:
    return (a.tensor.dtype, a.tensor.prng_impl) == (b.tensor.dtype, b.tensor.prng_impl)


def _between_numbers(a: Leaf, b: Leaf) -> Distance | None:
    kinds = {leaf.literal.WhichOneof("value") for leaf in (a, b)}
    if not kinds <= {"boolean", "integer", "real", "complex"}:
        return None
    return measure([(np.array([decode_literal(a.literal)]), np.array([decode_literal(b.literal)]))])


def describe_leaf(leaf: Leaf) -> str:
    if leaf.HasField("tensor"):
        return f"{leaf.tensor.dtype}{leaf.tensor.shape[:]}"
    if large := LargeLeaf.behind(leaf):
        return large.describe()
    if leaf.HasField("callback"):
        return "a host callback"
    try:
        return reprlib.repr(decode_literal(leaf.literal))
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a very large integer"
