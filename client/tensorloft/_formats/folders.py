"""A whole folder as a version: its weights as the tree, and every file beside that."""

import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._formats.archives import stored_members
from tensorloft._formats.dcp import is_dcp_folder, read_dcp
from tensorloft._formats.detect import NotWeights, main_files, may_be_other_data
from tensorloft._formats.disk import FileRange, SourceFile
from tensorloft._formats.listing import Listing, Notice
from tensorloft._formats.orbax import is_orbax_folder, read_orbax
from tensorloft._formats.readers import read_model
from tensorloft._formats.safetensors import read_safetensors
from tensorloft._formats.shards import ShardIndex
from tensorloft._values.manifests.sources import ByteSource, EncodedTree
from tensorloft._values.structure.flatten import flatten_tree
from tensorloft._values.structure.folders import check_folder
from tensorloft._values.structure.outline import Outline
from tensorloft.proto.v1.manifest_pb2 import Folder, Manifest

_PIECE_BYTES: Final = 16 * MIB
_SAFETENSORS: Final = ".safetensors"
_INDEX: Final = ".safetensors.index.json"


def read_folder(
    folder: Path, listing: Listing, stack: ExitStack, notice: Notice, *, is_first_rank: bool = True
) -> EncodedTree:
    """Return the listed files with their weights. The sources can be read until `stack` closes.

    What the later ranks of a job have to themselves, such as a generator's state, is no model.
    """
    if not listing.files and is_first_rank:
        raise InvalidInput(f"{folder} has no file to store; check the path and what is excluded")
    model = _read_main_model(folder, listing, stack, notice) if is_first_rank else None
    tree = model or _read_components(listing)
    tensors: dict[Path, list[FileRange]] = defaultdict(list)
    for source in tree.sources:
        if isinstance(source, FileRange):
            tensors[source.file.path].append(source)
    may_share_members = tree.manifest.origin.format in ("torch", "npz")
    stored, sources = read_files(listing, tensors, may_share_members)
    tree.manifest.folder.CopyFrom(stored)
    return EncodedTree(tree.manifest, [*tree.sources, *sources])


def read_files(
    listing: Listing, tensors: Mapping[Path, Sequence[FileRange]], may_share_members: bool = False
) -> tuple[Folder, list[ByteSource]]:
    """Return the listed files and their pieces, which are cut where the known `tensors` lie."""
    stored = Folder(empty_folders=listing.empty_folders)
    sources: list[ByteSource] = []
    for relative, file in listing.files.items():
        known = tensors.get(file.path) or _tensor_ranges(file, may_share_members)
        if known:
            file.check_same_as(known[0].file)
        ranges = list(_cut(file, known))
        data = stored.files.add(path=relative, executable=relative in listing.executables).data
        data.tensor.dtype = "uint8"
        data.tensor.shape.append(file.size_bytes)
        for each in ranges:
            data.tensor.pieces.add(start=[each.offset], shape=[each.size_bytes])
        sources += ranges
    check_folder(stored)
    return stored, sources


def _read_main_model(
    folder: Path, listing: Listing, stack: ExitStack, notice: Notice
) -> EncodedTree | None:
    """Return the one model at the top of the folder, if there is one that can be read safely."""
    paths = {file.path for file in listing.files.values()}
    found = main_files(path for path in paths if path.parent == folder)
    try:
        if all(map(may_be_other_data, found)):
            if any(path.suffix == ".distcp" for path in paths) and is_dcp_folder(folder):
                return read_dcp(folder, notice)
            if is_orbax_folder(folder):
                return read_orbax(folder, notice)
        return read_model(found[0], stack, paths) if len(found) == 1 else None
    except NotWeights as error:
        notice(f"stored as a plain file instead of as tensors: {error}")
        return None


def _read_components(listing: Listing) -> EncodedTree:
    """Return each safetensors model under its folder's path, or its own if it has neighbours."""
    paths = {file.path for file in listing.files.values()}
    models: dict[str, EncodedTree] = {}
    shards: set[Path] = set()
    for relative, file in listing.files.items():
        if relative.lower().endswith(_INDEX):
            with suppress(NotWeights):
                index = ShardIndex.read(SourceFile.at(file.path)).among(paths)
                models[relative] = read_safetensors(list(map(SourceFile.at, index.shards)), index)
                shards.update(index.shards)
    for relative, file in listing.files.items():
        if relative.lower().endswith(_SAFETENSORS) and file.path not in shards:
            models[relative] = read_safetensors([SourceFile.at(file.path)])
    by_folder = defaultdict(list)
    for relative in models:
        by_folder[str(PurePosixPath(relative).parent)].append(relative)
    return _nested(
        {
            parent if len(inside) == 1 and parent != "." else relative: models[relative]
            for parent, inside in by_folder.items()
            for relative in inside
        }
    )


def _nested(models: dict[str, EncodedTree]) -> EncodedTree:
    """Return one dict of flat dicts."""
    names = {key: Outline(models[key].manifest).flat_names() for key in sorted(models)}
    manifest: Manifest = flatten_tree({key: dict.fromkeys(names[key], 0) for key in names})[0]
    sources: list[ByteSource] = []
    for key in names:
        manifest.leaves.extend(models[key].manifest.leaves)
        sources += models[key].sources
    return EncodedTree(manifest, sources)


def _tensor_ranges(file: SourceFile, may_share_members: bool) -> Sequence[FileRange]:
    """Return where another file's tensors lie, so that those stored already are not sent again."""
    with suppress(InvalidInput, zipfile.BadZipFile, NotImplementedError, ValueError, struct.error):
        if file.path.name.lower().endswith(_SAFETENSORS):
            return [each for each in read_safetensors([file]).sources if type(each) is FileRange]
        if may_share_members and file.head.startswith(b"PK"):
            with file.open() as stream:
                return [FileRange(file, *place) for _, *place in stored_members(stream)]
    return ()


def _cut(file: SourceFile, known: Iterable[FileRange]) -> Iterator[FileRange]:
    """Cover the file with the `known` ranges, and with pieces of a bounded size between them."""
    done = 0
    for each in sorted(known, key=lambda each: each.offset):
        if done <= each.offset <= file.size_bytes - each.size_bytes:
            yield from _pieces_between(file, done, each.offset)
            yield each
            done = each.offset + each.size_bytes
    yield from _pieces_between(file, done, file.size_bytes)


def _pieces_between(file: SourceFile, start: int, end: int) -> Iterator[FileRange]:
    for at, until in pairwise([*range(start, end, _PIECE_BYTES), end]):
        yield FileRange(file, at, until - at)
