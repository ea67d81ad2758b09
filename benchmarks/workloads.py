"""The trees that are saved and loaded, and Tensorloft's contestants for both."""

from collections.abc import Callable, Collection
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy the model's dtype.)
import numpy as np
from safetensors.numpy import load_file

from benchmarks.harness import Contestant
from tensorloft import Loft, Version
from tests.support import needs

Tree = dict[str, np.ndarray]


def model() -> Tree:
    return load_file(needs.model_folder() / "model.safetensors")


def small_leaves(count: int) -> Tree:
    random = np.random.default_rng(count)
    return {f"leaf{number:05}": random.random(256, np.float32) for number in range(count)}


def size_bytes(tree: Tree) -> int:
    return sum(array.nbytes for array in tree.values())


def assert_equal(found: Tree, expected: Tree) -> None:
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert np.array_equal(_words(found[name]), _words(array)), name


def loading(name: str, load: Callable[[], Tree], expected: Tree) -> Contestant:
    """A load ends when every byte has been read, so that mapping alone wins nothing."""

    def work() -> Tree:
        tree = load()
        for array in tree.values():
            np.bitwise_xor.reduce(_words(array))
        return tree

    return Contestant(name, work, lambda found: assert_equal(found, expected))


def saving(loft: Loft, name: str, tree: Tree, changed: Collection[str]) -> Contestant:
    """Each round changes the tensors `changed`. As for the peers, old rounds' files are removed."""

    def prepare() -> None:
        loft.prune(name, keep_last=1)
        loft.gc()
        for key in changed:
            _words(tree[key])[0] += 1

    def check(version: Version) -> None:
        assert version.sent_bytes == sum(tree[key].nbytes for key in changed)
        assert_equal(loft.load(version), tree)

    loft.save(name, tree)
    return Contestant("tensorloft", lambda: loft.save(name, tree), check, prepare)


def _words(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint64)
