"""From a path to the tree that `push` saves. Only headers are read here; the data is read later."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensorloft._core.errors import InvalidInput
from tensorloft._formats.detect import NotWeights, format_of, may_be_other_data
from tensorloft._formats.disk import NumberedName, PathName, SourceFile, as_local_path
from tensorloft._formats.gguf import read_gguf
from tensorloft._formats.npy import open_archive, read_npy, read_npz
from tensorloft._formats.pytorch import read_pytorch
from tensorloft._formats.safetensors import read_safetensors
from tensorloft._formats.shards import ShardIndex
from tensorloft._values.manifests.sources import EncodedTree


@contextmanager
def read_weights(path: PathName) -> Iterator[EncodedTree]:
    """Yield the tree of a file. Its sources can be read until the block ends."""
    with ExitStack() as stack:
        yield _read_file(SourceFile.at(as_local_path(path)), stack)


def read_model(path: Path, stack: ExitStack, listed: Collection[Path]) -> EncodedTree:
    """Return the model that `path` stands for in a folder whose `listed` files are pushed."""
    if may_be_other_data(path) and not SourceFile.of_any_kind(path).size_bytes:
        raise NotWeights(f"{path} is empty")
    file = SourceFile.at(path)
    numbered, found = NumberedName.parse(path.name), format_of(file)
    if numbered and numbered.total:
        parts = ShardIndex(numbered.find_all(path)).among(listed)
        if found != "gguf":
            return _read_shards(parts)
    if found == "index":
        return _read_shards(ShardIndex.read(file).among(listed))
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
