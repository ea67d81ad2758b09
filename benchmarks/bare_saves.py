"""The least that a save must do if it stores each tensor once: hash it first, then write and sync.

There is no server, so nothing is asked before a write, and nothing is recorded after it.
"""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
from blake3 import blake3
from xxhash import xxh3_64_digest

from benchmarks.harness import Contestant
from benchmarks.workloads import Tree
from tensorloft._core.batches import size_batches
from tensorloft._core.writeback import FileWriter

FILE_BYTES = 56 << 20


def bare_saving(folder: Path, tree: Tree) -> Contestant:
    """One thread hashes the next file's tensors while another writes, and others sync."""
    # Backwards, since a model's first tensor is often its largest, and the disk would wait for it.
    views = [array.reshape(-1).view(np.uint8).data for array in reversed(tree.values())]
    groups = list(size_batches(views, [len(view) for view in views], FILE_BYTES))
    paths = [folder / str(number) for number in range(len(groups))]

    def prepare() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()

    def save() -> None:
        with ThreadPoolExecutor(1) as hashing, ThreadPoolExecutor(len(groups)) as syncing:
            files = map(_written, paths, hashing.map(_hashed, groups))
            list(syncing.map(_sync, files))

    def check(_: None) -> None:
        for path, group in zip(paths, groups, strict=True):
            assert path.read_bytes() == b"".join(group)

    return Contestant("Bare files, hashed first, with no server", save, check, prepare)


def _hashed(views: Sequence[memoryview]) -> Sequence[memoryview]:
    for view in views:
        xxh3_64_digest(view)
        blake3(view).digest()
    return views


def _written(path: Path, views: Sequence[memoryview]) -> BinaryIO:
    file = path.open("wb", buffering=0)
    writer = FileWriter(file.fileno())
    writer.reserve(0, sum(map(len, views)))
    for view in views:
        writer.write(view)
    return file


def _sync(file: BinaryIO) -> None:
    with file:
        os.fsync(file.fileno())
