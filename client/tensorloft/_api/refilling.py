"""Bringing a target to a version: all is fetched and checked before any of it is written."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np

from tensorloft._core.limits import MIB
from tensorloft._core.parallel import CORES, run_in_parallel
from tensorloft._transport.connection import Connection
from tensorloft._transport.download import Download
from tensorloft._values.blocks import DIGESTS_PER_CALL, block_bytes_for, blocks_match
from tensorloft._values.inplace.edits import Edit, Write, checksums_of
from tensorloft._values.inplace.regions import Region, regions_of
from tensorloft._values.inplace.targets import Leaves, pair_leaves
from tensorloft._values.tensors.memory import Bytes, aligned_copy
from tensorloft._values.versions import ref_text
from tensorloft.proto.v1 import watch_pb2 as pb
from tensorloft.proto.v1.watch_pb2_grpc import WatchServiceStub

_THREADS: Final = min(CORES, 8)
_STREAMS: Final = min(CORES, 4)
_COPY_BYTES: Final = 8 * MIB
_SMALLEST_PATCHED_BYTES: Final = 128


class _Held(NamedTuple):
    """What was last written to a region."""

    digests: bytes
    block_bytes: int = 0
    checksums: bytes = b""
    copy: Bytes | None = None
    """Its stored bytes, where the target's own are not those: the base of the next patch."""


@dataclass
class _Writes:
    """What is ready to be written, which can no longer fail."""

    to_memory: list[Write] = field(default_factory=list)
    """These may run on any thread."""
    by_library: list[Write] = field(default_factory=list)
    """These run on the caller's, whose device and stream they use."""

    def run(self) -> None:
        try:
            self._run()
        except KeyboardInterrupt:  # It must not leave a mix of two versions.
            self._run()
            raise

    def _run(self) -> None:
        run_in_parallel(lambda write: write(), self.to_memory, _THREADS)
        for write in self.by_library:
            write()


class Refiller:
    """Fills a target. One that `remembers` what it wrote fetches only the changes next time."""

    def __init__(self, connection: Connection, cast: bool, remembers: bool) -> None:
        self.received_bytes = 0
        self._connection = connection
        self._cast = cast
        self._remembers = remembers
        self._held: dict[object, _Held] = {}

    def forget(self) -> None:
        self._held = {}

    def fill(
        self,
        leaves: Leaves,
        download: Download,
        lock: AbstractContextManager[Any],
        only_if_changed: bool = False,
    ) -> None:
        """Make the target equal to the version. If fetching fails, the target is as it was.

        With `only_if_changed`, the lock is not taken when there is nothing to write.
        """
        outline = download.outline
        pairing = pair_leaves(leaves, outline)
        regions = [
            region
            for number, array in pairing.arrays.items()
            for region in regions_of(
                array, outline.leaf(number).tensor, number, outline.paths[number], self._cast
            )
        ]
        earlier = self._held
        held = {each: earlier[each.place] for each in regions if _has_base(each, earlier)}
        current = _still_current(held)
        edits = self._fetch_patches(ref_text(download.version), held)
        missing = [each for each in regions if each not in current and each not in edits]
        arrived = download.fetch([each.selection for each in missing]) if missing else []
        self.received_bytes += sum(data.size for data in arrived)

        self._held = {}  # The copies are about to be ahead of the target.
        writes, written = _Writes(), []
        for region, edit in edits.items():
            held[region] = _stage_edit(region, held[region], edit, writes)
        for region, data in zip(missing, arrived, strict=True):
            held[region] = self._stage_whole(region, data, writes)
        for region in regions:
            if region.memory is None:
                _stage_copy(region, held[region], region in current, writes)
            elif region not in current:
                written.append(region.target)
        for value in pairing.values:
            writes.by_library.append(partial(value.parent.__setitem__, value.key, value.value))
        if writes.to_memory or writes.by_library or not only_if_changed:
            with lock:
                writes.run()
        for target in written:
            target.mark_written()
        self._held = {each.place: held[each] for each in regions}

    def _stage_whole(self, region: Region, data: Bytes, writes: _Writes) -> _Held:
        if region.memory is None:  # What arrived may map a blob, or share its neighbours' memory.
            return _Held(region.digests, copy=aligned_copy(data) if self._remembers else data)
        for at in range(0, data.size, _COPY_BYTES):
            part = slice(at, at + _COPY_BYTES)
            writes.to_memory.append(partial(np.copyto, region.memory[part], data[part]))
        block_bytes = block_bytes_for(data.size)
        checksums = checksums_of(data, block_bytes) if self._remembers else b""
        return _Held(region.digests, block_bytes, checksums)

    def _fetch_patches(self, ref: str, held: dict[Region, _Held]) -> dict[Region, Edit]:
        """Return a checked edit for each changed region that the server has a patch for."""
        wanted = [
            region
            for region, old in held.items()
            if region.is_piece
            and len(old.digests) == len(region.digests)
            and old.digests != region.digests
            and _base(region, old).size >= _SMALLEST_PATCHED_BYTES
        ]
        wanted.sort(key=lambda region: -_base(region, held[region]).size)
        edits: dict[Region, Edit] = {}
        sizes: list[int] = []

        def fetch(group: Sequence[Region]) -> None:
            if not (group := [each for each in group if each not in edits]):
                return
            request = pb.ReadPatchesRequest(
                ref=ref,
                digests=b"".join(each.digests for each in group),
                base_digests=b"".join(held[each].digests for each in group),
            )
            begun = [Edit(_base(each, held[each])) for each in group]
            for response in self._connection.stub(WatchServiceStub).ReadPatches(request):
                sizes.append(response.ByteSize())
                for run in response.runs:
                    edit = begun[run.piece_number]
                    edit.add(run.offset, run.block_bytes, run.blocks, run.checksums)
                    if edit.is_complete:
                        edits[group[run.piece_number]] = edit

        count = max(_STREAMS, -(-len(wanted) // DIGESTS_PER_CALL))
        groups = [wanted[first::count] for first in range(min(count, len(wanted)))]
        try:
            run_in_parallel(
                lambda group: self._connection.retrying(partial(fetch, group)), groups, _STREAMS
            )
        finally:
            self.received_bytes += sum(sizes)
        return edits


def _has_base(region: Region, held: dict[object, _Held]) -> bool:
    old = held.get(region.place)
    return old is not None and (old.copy is None) != (region.memory is None)


def _base(region: Region, held: _Held) -> Bytes:
    base = held.copy if region.memory is None else region.memory
    assert base is not None
    return base


def _still_current(held: dict[Region, _Held]) -> set[Region]:
    """Return the regions whose stored bytes have not changed, and are still here."""
    current: set[Region] = set()

    def check(region: Region) -> None:
        old, memory = held[region], region.memory
        if memory is None or blocks_match(memory.data, old.block_bytes, old.checksums):
            current.add(region)

    run_in_parallel(check, [each for each in held if held[each].digests == each.digests], _THREADS)
    return current


def _stage_edit(region: Region, old: _Held, edit: Edit, writes: _Writes) -> _Held:
    if region.memory is None:
        for write in edit.writes:
            write()
    else:
        writes.to_memory += edit.writes
    return _Held(region.digests, edit.block_bytes, edit.checksums, old.copy)


def _stage_copy(region: Region, held: _Held, is_current: bool, writes: _Writes) -> None:
    values = region.values(_base(region, held))
    if not (is_current and region.target.equals(values)):
        writes.by_library.append(partial(region.target.write, values))
