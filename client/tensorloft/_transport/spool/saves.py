"""A save as one file of a journal: writing it, and reading it to send or to resume from.

The file has three parts. First come the lengths and the checksum of the head. The head follows,
with the `CommitHeader`, the manifest, and each piece's digest and size. Last come the pieces, which
are verified by their digests.
"""

import copy
import math
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final, Self

from blake3 import blake3
from xxhash import xxh3_64_intdigest

from tensorloft._core.errors import CorruptData, InvalidInput, NotFound
from tensorloft._core.files import sync_folder, write_private
from tensorloft._formats.disk import FileRange, SourceFile
from tensorloft._transport.download import copy_overlap, overlap
from tensorloft._transport.upload import PreparedSave
from tensorloft._values.framing import copy_bytes
from tensorloft._values.manifests.joining import join
from tensorloft._values.manifests.pieces import box_of, whole
from tensorloft._values.manifests.sources import LeafSelection
from tensorloft._values.structure.outline import Outline
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.tensors.memory import Bytes, aligned_empty
from tensorloft._values.versions import Version, spooled_version
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft.proto.v1.trees_pb2 import CommitHeader

_LENGTHS: Final = struct.Struct("<QQQQ")
_PIECE: Final = struct.Struct("<32sQ")


def save_files(journal: Path) -> list[Path]:
    """Return a journal's saves. Across journals too, their names sort by age."""
    return sorted(journal.glob("*.save"))


def file_bytes(save: PreparedSave) -> int:
    pieces_bytes = sum(_PIECE.size + each.size_bytes for each in save.pieces.values())
    return _LENGTHS.size + save.header.ByteSize() + len(save.manifest) + pieces_bytes


def reserve_file(journal: Path, name: str, size_bytes: int) -> Path:
    """Create a `.part` file of the save's size, so that other processes count its space as used."""
    path = journal / f"{name}.part"
    with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
        file.truncate(size_bytes)
    return path


def write_save(reserved: Path, save: PreparedSave) -> Path:
    """Fill the reserved file, and return its final name once it is durable."""
    index = b"".join(_PIECE.pack(digest, each.size_bytes) for digest, each in save.pieces.items())
    head = save.header.SerializeToString(), save.manifest, index
    try:
        with reserved.open("rb+") as file:
            file.write(_LENGTHS.pack(*map(len, head), xxh3_64_intdigest(b"".join(head))))
            file.writelines(head)
            for source in save.pieces.values():
                file.writelines(source.chunks())
            file.flush()
            os.fsync(file.fileno())
        path = reserved.rename(reserved.with_suffix(".save"))
    except BaseException:
        reserved.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)
    return path


def read_save(path: Path) -> PreparedSave:
    """Return a save whose pieces are read when they are used, or raise `CorruptData`."""
    try:
        file = SourceFile.at(path)
        with file.open() as stream:
            *lengths, checksum = _LENGTHS.unpack(stream.read(_LENGTHS.size))
            head = [stream.read(min(length, file.size_bytes)) for length in lengths]
            offset = stream.tell()
    except (InvalidInput, NotFound, struct.error) as error:
        raise CorruptData(f"the spooled save {path} cannot be read: {error}") from None
    if xxh3_64_intdigest(b"".join(head)) != checksum:
        raise CorruptData(f"the spooled save {path} fails its checksum")
    pieces = {}
    for digest, size_bytes in _PIECE.iter_unpack(head[2]):
        pieces[digest] = FileRange(file, offset, size_bytes)
        offset += size_bytes
    if offset > file.size_bytes:
        raise CorruptData(f"the spooled save {path} is cut short")
    return PreparedSave(CommitHeader.FromString(head[0]), head[1], pieces)


def write_score(save: Path, score: float) -> None:
    """Store the score that was logged at a save's step, for choosing which saves to evict."""
    with suppress(OSError):
        write_private(save.with_suffix(".score"), repr(score))


def read_score(save: Path) -> float | None:
    try:
        return float(save.with_suffix(".score").read_bytes())
    except (OSError, ValueError):
        return None


def remove_save(save: Path) -> None:
    for path in save, save.with_suffix(".score"):
        with suppress(OSError):
            path.unlink()


class SpooledTree:
    """A checkpoint that is read from the spool, with the parts of all its ranks."""

    def __init__(self, parts: Sequence[PreparedSave], tree_name: str) -> None:
        self.header = parts[0].header
        manifests = [Manifest.FromString(part.manifest) for part in parts]
        first_rank_wins = self.header.rank.first_rank_wins
        self.outline = self._whole = Outline(
            join(manifests, first_rank_wins=first_rank_wins) if len(parts) > 1 else manifests[0]
        )
        self._pieces = {digest: each for part in parts for digest, each in part.pieces.items()}
        self._tree_name = tree_name
        self._leaf_numbers: Sequence[int] | None = None

    @property
    def manifest(self) -> Manifest:
        return self.outline.manifest

    @property
    def version(self) -> Version:
        return spooled_version(self.header.version, self._tree_name, self._whole.manifest)

    def at(self, path: object) -> Self:
        """Return the subtree at `path`, whose leaves are numbered from 0."""
        part = copy.copy(self)
        manifest, part._leaf_numbers = self._whole.subtree(path)
        part.outline = Outline(manifest)
        return part

    def fetch(self, wanted: Sequence[LeafSelection]) -> list[Bytes]:
        return [self._read_box(each) for each in wanted]

    def chunks(self, leaf_numbers: Iterable[int]) -> Iterator[memoryview]:
        tensors = (self._read_box(LeafSelection(number)) for number in leaf_numbers)
        return (each.data for each in tensors if each.size)

    def _read_box(self, wanted: LeafSelection) -> Bytes:
        numbers, number = self._leaf_numbers, wanted.leaf_number
        tensor = self._whole.leaf(number if numbers is None else numbers[number]).tensor
        dtype = dtype_named(tensor.dtype)
        grid = dtype.grid(tensor.shape)
        box = wanted.box or whole(grid)
        pieces = [(box_of(piece, grid), piece.digest) for piece in tensor.pieces]
        if [each for each, _ in pieces] == [box]:
            return self._read_piece(pieces[0][1])
        data = aligned_empty(math.prod(box.shape) * dtype.cell_bytes)
        for each, digest in pieces:
            if overlap(each, box):
                copy_overlap(data, box, each, self._read_piece(digest))
        return data

    def _read_piece(self, digest: bytes) -> Bytes:
        data, done = aligned_empty(self._pieces[digest].size_bytes), 0
        for chunk in self._pieces[digest].chunks():
            copy_bytes(data.data[done : done + len(chunk)], chunk)
            done += len(chunk)
        if blake3(data.data).digest() != digest:
            raise CorruptData(
                f"the spooled checkpoint at step {self.header.version.step} is damaged; resume "
                "once the server is back, from the server's newest checkpoint"
            )
        return data


def newest_checkpoint(
    journals: Iterable[Path], tree_name: str, step: int | None = None
) -> SpooledTree | None:
    """Return the newest save whose ranks' parts are all in `journals`, optionally at `step`."""
    parts: dict[object, dict[int, PreparedSave]] = defaultdict(dict)
    paths = [path for journal in journals for path in save_files(journal)]
    for path in sorted(paths, key=lambda path: path.name, reverse=True):
        with suppress(CorruptData):  # It is reported when it is sent.
            save = read_save(path)
            rank, new = save.header.rank, save.header.version
            is_at_step = step is None or (new.HasField("step") and new.step == step)
            if not is_at_step or new.name not in ("", tree_name):
                continue
            found = parts[(rank.save_id, new.step) if rank.count else path]
            found[rank.index] = save
            if len(found) >= rank.count:
                return SpooledTree([found[index] for index in sorted(found)], tree_name)
    return None
