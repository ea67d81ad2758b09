"""The trees that are saved and loaded, and Tensorloft's contestants for both."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy the model's dtype.)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.harness import Contestant, Missing
from tensorloft import Loft, Version

Tree = dict[str, np.ndarray]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model_file() -> Path:
    """Return the model's weights from Hugging Face's cache, downloading them the first time."""
    try:
        return Path(hf_hub_download(MODEL, "model.safetensors"))
    except Exception as error:  # The hub's, its HTTP library's or the disk's, with no common base.
        raise Missing(
            f"{MODEL} (269 MB) cannot be downloaded. Check the network, set HF_ENDPOINT to a "
            f"mirror, or set HF_HOME to a cache that has it ({error})"
        ) from None


def model() -> Tree:
    return load_file(model_file())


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
        loft.gc(empty_trash=True)
        for key in changed:
            _words(tree[key])[0] += 1

    def check(version: Version) -> None:
        assert version.sent_bytes == sum(tree[key].nbytes for key in changed)
        assert_equal(loft.load(version), tree)

    loft.save(name, {key: array for key, array in tree.items() if key not in changed})
    return Contestant("tensorloft", lambda: loft.save(name, tree), check, prepare)


def changed_values(one: Tree, other: Tree) -> int:
    """Count the values whose bits differ."""
    kinds = {name: f"u{array.itemsize}" for name, array in one.items()}
    return sum(int(np.count_nonzero(one[n].view(k) != other[n].view(k))) for n, k in kinds.items())


def _words(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint64)
