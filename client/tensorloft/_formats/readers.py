"""From a path to the tree that `push` saves. Only headers are read here; the data is read later."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensorloft._core.errors import InvalidInput
from tensorloft._formats.detect import format_of, main_file
from tensorloft._formats.disk import NumberedName, PathName, SourceFile, as_local_path
from tensorloft._formats.gguf import read_gguf
from tensorloft._formats.npy import open_archive, read_npy, read_npz
from tensorloft._formats.pytorch import read_pytorch
from tensorloft._formats.safetensors import read_safetensors
from tensorloft._formats.shards import ShardIndex
from tensorloft._values.manifests.sources import EncodedTree


@contextmanager
def read_weights(path: PathName) -> Iterator[EncodedTree]:
    """Yield the tree of a file or a folder. Its sources can be read until the block ends."""
    local = as_local_path(path)
    with ExitStack() as stack:
        if os.path.isdir(local):
            yield _read_folder(local, stack)
        else:
            yield _read_file(SourceFile.at(local), stack)


def _read_folder(folder: Path, stack: ExitStack) -> EncodedTree:
    file = SourceFile.at(main_file(folder))
    numbered = NumberedName.parse(file.path.name)
    if numbered and numbered.total and format_of(file) != "gguf":
        return _read_shards(ShardIndex(numbered.find_all(file.path)))
    return _read_file(file, stack)


def _read_file(file: SourceFile, stack: ExitStack) -> EncodedTree:
    match format_of(file):
        case "index":
            return _read_shards(ShardIndex.read(file))
        case "safetensors":
            return read_safetensors([file])
        case "gguf":
            return read_gguf(file)
        case "npy":
            return read_npy(file)
        case "torch":
            return read_pytorch([file])
        case "zip":
            archive = stack.enter_context(open_archive(file))
            if any(name.endswith("/data.pkl") for name in archive.namelist()):
                return read_pytorch([file])
            return read_npz(file, archive)


def _read_shards(index: ShardIndex) -> EncodedTree:
    files = [SourceFile.at(shard) for shard in index.shards]
    formats = set(map(format_of, files))
    if formats == {"safetensors"}:
        return read_safetensors(files, index)
    if formats <= {"zip", "torch"}:
        return read_pytorch(files, index)
    raise InvalidInput(
        f"the shards in {files[0].path.parent} must be all safetensors or all PyTorch files; "
        "download them again"
    )
