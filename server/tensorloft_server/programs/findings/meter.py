"""Measuring one checkpoint: a single pass over each tensor that has not been seen lately."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

import numpy as np
import xxhash
from cachetools import LRUCache

from tensorloft._core.errors import InvalidInput
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import Path, with_path
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.v1.manifest_pb2 import Tensor
from tensorloft_server.programs.blocks import Chunks, blocks_of, is_floating
from tensorloft_server.programs.cache import content_key
from tensorloft_server.programs.findings.figures import (
    FIGURES,
    SKETCH_DTYPE,
    Entry,
    Figures,
    Flaw,
    TensorList,
)
from tensorloft_server.programs.findings.sketches import BUCKETS, Sketch
from tensorloft_server.programs.grouping import WHOLE, group_names
from tensorloft_server.programs.model_parts import in_model_order
from tensorloft_server.programs.summaries import Summary, merge, summarise_blocks
from tensorloft_server.trees.loads import Loads
from tensorloft_server.trees.versions import StoredVersion

_TENSORS_REMEMBERED: Final = 20_000
"""About a kilobyte each. They spare a frozen base model from being read at every checkpoint."""


class Reading(NamedTuple):
    """All that one pass over a checkpoint gives."""

    figures: Figures
    groups: dict[str, Summary]
    """What a board shows."""


class _OfTensor(NamedTuple):
    """What one pass over a tensor gives."""

    summary: bytes
    hash: int
    sketch: bytes


class Meter:
    """Reads checkpoints. Safe to share between threads."""

    def __init__(self, loads: Loads) -> None:
        self._loads = loads
        self._lock = threading.Lock()
        self._recent = LRUCache[bytes, _OfTensor](_TENSORS_REMEMBERED)

    def read(self, version: StoredVersion, outline: Outline, pause: Callable[[], None]) -> Reading:
        """Measure a version. `pause` is called often, and may wait, or end the work by raising."""
        paths, leaves = list(outline.paths), outline.manifest.leaves
        tensors = {
            number: leaf.tensor
            for number, leaf in enumerate(leaves)
            if leaf.HasField("tensor") and is_floating(dtype_named(leaf.tensor.dtype))
        }
        found = self._of_each(version, paths, tensors, pause)
        summaries = {number: Summary.decode(found[number].summary) for number in tensors}
        order = [number for number in in_model_order(outline) if number in tensors]
        entries = [Entry(paths[n], tensors[n].dtype, tuple(tensors[n].shape)) for n in order]
        rows = [(found[n].hash, summaries[n].norm, _flaw(summaries[n])) for n in order]
        sketches = np.frombuffer(b"".join(found[n].sketch for n in order), SKETCH_DTYPE)
        return Reading(
            Figures(TensorList(entries), np.array(rows, FIGURES), sketches.reshape(-1, BUCKETS)),
            _grouped([paths[number] for number in tensors], list(summaries.values()), pause),
        )

    def _of_each(
        self,
        version: StoredVersion,
        paths: Sequence[Path],
        tensors: dict[int, Tensor],
        pause: Callable[[], None],
    ) -> dict[int, _OfTensor]:
        keys = {n: content_key("", version.workspace_id, each) for n, each in tensors.items()}
        with self._lock:
            known = {key: each for key in keys.values() if (each := self._recent.get(key))}
        unknown = {key: number for number, key in keys.items() if key not in known}
        reads = self._loads.read_each(version, list(unknown.values())) if unknown else ()
        for (key, number), chunks in zip(unknown.items(), reads, strict=True):
            try:
                known[key] = _of_tensor(tensors[number], chunks, pause)
            except InvalidInput as error:  # A quantised type that cannot be decoded.
                raise with_path(error, paths[number]) from None
            with self._lock:
                self._recent[key] = known[key]
        return {number: known[key] for number, key in keys.items()}


def _of_tensor(tensor: Tensor, chunks: Chunks, pause: Callable[[], None]) -> _OfTensor:
    hasher, sketch = xxhash.xxh3_64(tensor.dtype.encode()), Sketch()

    def hashed() -> Chunks:
        for chunk in chunks:
            pause()
            hasher.update(chunk)
            yield chunk

    summary = summarise_blocks(tensor, sketch.adding(blocks_of(tensor, hashed())))
    with np.errstate(all="ignore"):
        scaled = (sketch.sums / (summary.norm or 1)).astype(SKETCH_DTYPE)
    return _OfTensor(summary.encode(), hasher.intdigest(), scaled.tobytes())


def _flaw(summary: Summary) -> Flaw:
    return Flaw.NAN if summary.nan_count else Flaw.INFINITY if summary.inf_count else Flaw.NONE


def _grouped(
    paths: Sequence[Path], summaries: Sequence[Summary], pause: Callable[[], None]
) -> dict[str, Summary]:
    merged: dict[str, Summary] = defaultdict(Summary)
    for name, summary in zip(group_names(paths), summaries, strict=True):
        pause()
        merged[name] = merge([merged[name], summary])
    return {**merged, WHOLE: merge(merged.values())}
