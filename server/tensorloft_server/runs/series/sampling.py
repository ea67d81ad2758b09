"""Choosing the points that stand for a long series."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


def evenly(count: int, most: int) -> Indices:
    """Return at most `most` ascending indices, with the last and, room allowing, the first."""
    kept = max(0, min(count, most))
    return np.linspace(count - 1, 0, kept).round().astype(np.intp)[::-1]


def keeping_extremes(values: NDArray[np.float64], most: int) -> Indices:
    """Return at most `most` ascending indices that draw nearly the same curve as all do.

    They are the first and last points and each bucket's least and greatest. Up to a quarter of
    the room goes to NaN and infinities, and a tenth to the sharpest corners, which keeps spikes
    that share a bucket with a taller one.
    """
    count = len(values)
    if count <= most or most <= 2:
        return evenly(count, most)
    kept = [evenly(count, 2)]
    room = most - 2
    finite = np.isfinite(values)
    if not (is_all_finite := finite.all()):
        kept.append(_not_finite(values, max(min(room, 3), room // 4)))
        room -= len(kept[-1])
    if corners := room // 10:
        with np.errstate(all="ignore"):
            bend = np.abs(np.diff(values, 2))
        bend[~np.isfinite(bend)] = 0
        sharpest = np.argpartition(bend, -corners)[-corners:]
        kept.append(sharpest[bend[sharpest] > 0] + 1)
        room -= len(kept[-1])
    if buckets := room // 2:
        edges = np.arange(buckets + 1) * count // buckets
        starts, widths = edges[:-1], np.diff(edges)
        for best, worst in (np.minimum, np.inf), (np.maximum, -np.inf):
            usable = values if is_all_finite else np.where(finite, values, worst)
            hits = np.flatnonzero(usable == best.reduceat(usable, starts).repeat(widths))
            kept.append(hits[hits.searchsorted(starts)])
    chosen = np.sort(np.concatenate(kept))
    return chosen[np.diff(chosen, prepend=-1) > 0]


def _not_finite(values: NDArray[np.float64], most: int) -> Indices:
    """Share `most` between NaN and the two infinities, so that a rare one is not crowded out."""
    masks = np.isnan(values), values == np.inf, values == -np.inf
    kept = []
    for done, found in enumerate(sorted(map(np.flatnonzero, masks), key=len)):
        share = -(-most // (len(masks) - done))
        # From the first, which is where a run went wrong.
        kept.append(found[::-1][evenly(len(found), share)])
        most -= len(kept[-1])
    return np.concatenate(kept)
