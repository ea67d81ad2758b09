"""Versions that change as in fine-tuning, and a look at how a server has stored them."""

import ml_dtypes
import numpy as np

from tensorloft._transport.plans import fetch_plan
from tests.support.trees import noise, same


def history(count, values=200_000, seed=0):
    """Return trees in which each step changes 2% of the weights by one unit in the last place."""
    random = np.random.default_rng(seed)
    weights = (random.normal(size=(values // 100, 100)) / 50).astype(ml_dtypes.bfloat16)
    trees = []
    for step in range(count):
        weights = weights.copy()
        weights.view(np.uint16)[random.random(weights.shape) < 0.02] += 1
        trees.append({"frozen": noise([seed, 1], 8192), "step": np.array(step), "w": weights})
    return trees


def save_all(loft, trees, name="t"):
    return {loft.save(name, tree).ref: tree for tree in trees}


def all_load(loft, saved):
    return all(same(loft.load(ref), tree) for ref, tree in saved.items())


def layers(loft, ref, key="w"):
    """Return how a tensor is stored, from its first base up, or nothing if it is plain."""
    [location] = fetch_plan(loft._session.connection, ref, (key,)).locations
    return ["encoded" if layer.block_sizes else "plain" for layer in location.layers]


def stored_at(server, loft, ref, key="w"):
    """Return the file that has a tensor's own stored bytes, and their offset."""
    plan = fetch_plan(loft._session.connection, ref, (key,))
    [location] = plan.locations
    return server.data / "blobs" / plan.blobs[location.blob_number].key, location.offset
