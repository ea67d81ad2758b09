"""The computing and writing that take a step to a follower, in one process and with no link.

It uses Tensorloft's codec, so it shows what the calls, the catalog and the link add to that.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from blake3 import blake3
from safetensors.numpy import load_file

from benchmarks.harness import Contestant
from tensorloft._core.writeback import FileWriter
from tensorloft._values.blocks import PieceHasher, block_bytes_for
from tensorloft._values.codecs import decode_blocks, layout_of, patch_blocks
from tensorloft._values.inplace.edits import Edit
from tensorloft._values.tensors.memory import Bytes

BLOCK_BYTES = block_bytes_for(0)
RUN_BYTES = 8 * BLOCK_BYTES
THREADS = 2

_Patch = tuple[list[bytes], bytes]
"""Encoded blocks, and the checksums of what they give."""


def bare_patching(path: Path, snapshots: Sequence[Path]) -> Contestant:
    """Each round takes the next of the snapshots, whose tensors are bf16."""
    steps = map(_runs, snapshots)
    new = next(steps)
    kept, stored, followed = ([run.copy() for run in new] for _ in range(3))

    def prepare() -> None:
        nonlocal new
        new = next(steps)

    def work() -> None:
        with path.open("wb", buffering=0) as file, ThreadPoolExecutor(THREADS) as threads:
            writer, patches = FileWriter(file.fileno()), []
            for run, patch in zip(stored, threads.map(_save, new, kept, stored), strict=True):
                writer.write(run.data)
                patches.append(patch)
            os.fsync(file.fileno())
            list(threads.map(_follow, followed, patches))

    def check(_: None) -> None:
        assert all(map(np.array_equal, followed, new))
        assert path.read_bytes() == b"".join(run.data for run in followed)
        path.unlink()

    return Contestant("The same patches, with no server or link", work, check, prepare)


def _save(new: Bytes, kept: Bytes, stored: Bytes) -> _Patch:
    """The saver hashes and makes a patch, and the server applies it and hashes the result."""
    digest = blake3(new.data).digest()
    blocks = patch_blocks(zip(_blocks(new), _blocks(kept), strict=True), layout_of("bfloat16"))
    np.copyto(kept, new)
    decode_blocks((each, at, at) for each, at in zip(blocks, _blocks(stored), strict=True))
    hasher = PieceHasher(BLOCK_BYTES)
    hasher.update(stored.data)
    assert hasher.digest() == digest
    return blocks, hasher.checksums()


def _follow(held: Bytes, patch: _Patch) -> None:
    edit = Edit(held)
    edit.add(0, BLOCK_BYTES, *patch)
    for write in edit.writes:
        write()


def _runs(snapshot: Path) -> list[Bytes]:
    tensors = [each.reshape(-1).view(np.uint8) for each in load_file(snapshot).values()]
    return [each[at : at + RUN_BYTES] for each in tensors for at in range(0, each.size, RUN_BYTES)]


def _blocks(run: Bytes) -> list[Bytes]:
    return [run[at : at + BLOCK_BYTES] for at in range(0, run.size, BLOCK_BYTES)]
