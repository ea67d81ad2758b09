"""Folders of `torch.distributed.checkpoint`, whose pickles only restricted unpicklers read."""

import io
import pickle
import pickletools
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import zstandard

from tensorloft._core.errors import InvalidInput
from tensorloft._formats.archives import Window, stored_members
from tensorloft._formats.detect import NotWeights
from tensorloft._formats.disk import FileRange, SourceFile
from tensorloft._formats.listing import Notice
from tensorloft._formats.nested import UnreadTensor, encode_nested, nest
from tensorloft._formats.pytorch import OLDEST_SAFE_TORCH, allowing_plain_values
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.manifests.sources import Box, ByteSource, EncodedTree
from tensorloft._values.tensors.dtypes import DTYPES, dtype_named
from tensorloft.proto.v1.manifest_pb2 import TORCH_CLASS_TENSOR, Tensor

_RANK_METADATA: Final = re.compile(r"__([0-9]+)\.metadata")
_RANK_DATA: Final = re.compile(r"__([0-9]+)_[0-9]+\.distcp")
_RECORDS: Final = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem|planner)\.\w+"
    r"|torch\.serialization\._get_layout|pathlib(\._local)?\.\w*Path"
)
_ZSTD: Final = "stream.zstd/1"
_FRAME_OPCODE_BYTES: Final = 9


def is_dcp_folder(folder: Path) -> bool:
    """Whether it has the files of a distributed checkpoint, even of one that was not finished."""
    return any(folder.glob("*.distcp"))


def read_dcp(folder: Path, notice: Notice) -> EncodedTree:
    """Return the state dict under its nested keys. Each chunk is read only while it is sent.

    A value that only an unrestricted unpickler reads is left out, and `notice` is told.
    """
    entries: dict[str, _Entry] = {}
    files: dict[str, SourceFile] = {}
    for path in _metadata_files(folder):
        with SourceFile.at(path).open() as stream:
            try:
                _add_entries(entries, _MetadataUnpickler(stream.read(), path).load(), folder, files)
            except (InvalidInput, OSError):
                raise
            except Exception as error:  # A damaged pickle can raise nearly anything.
                raise InvalidInput(
                    f"{path} is incomplete or damaged ({error!s:.200}); copy the whole folder again"
                ) from None
    leaves = []
    for entry in entries.values():
        try:
            leaves.append((entry.path, entry.leaf()))
        except NotWeights as error:
            if entry.description or isinstance(entry.path[-1], int):  # A list can have no gap.
                raise
            notice(f"kept as a file, and not loaded into the tree: {error}")
    return encode_nested(nest(leaves), "dcp")


def _metadata_files(folder: Path) -> list[Path]:
    if (folder / ".metadata").exists():
        return [folder / ".metadata"]
    names = [each.name for each in folder.iterdir()]
    finished = {int(found[1]) for name in names if (found := _RANK_METADATA.fullmatch(name))}
    begun = {int(found[1]) for name in names if (found := _RANK_DATA.fullmatch(name))}
    if not finished or finished | begun != set(range(len(finished))):
        raise InvalidInput(
            f"{folder} has .distcp files without their .metadata, so its save did not finish or "
            "hidden files were not copied; copy the whole folder again"
        )
    return [folder / f"__{rank}.metadata" for rank in sorted(finished)]


class _MetadataUnpickler(pickle.Unpickler):
    """Imports nothing: each class of the format becomes a record that only holds its state."""

    def __init__(self, data: bytes, path: Path) -> None:
        # The unpickler allocates whatever a length or a memo's index says, before it checks them.
        # A wrong frame would make it see other opcodes than are checked here, and it needs none.
        unframed, start = io.BytesIO(), 0
        for opcode, argument, at in pickletools.genops(data):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError("it numbers more objects than it has")
            if opcode.name == "FRAME" and at is not None:
                unframed.write(data[start:at])
                start = at + _FRAME_OPCODE_BYTES
        super().__init__(io.BytesIO(unframed.getvalue() + data[start:]))
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in DTYPES:
            return name
        if (module, name) == ("torch", "Size"):
            return tuple
        if not _RECORDS.fullmatch(f"{module}.{name}"):
            raise NotWeights(
                f"{self._path} names {module:.80}.{name:.80}, which is not part of the format and "
                "could run code; if you trust it, load it with dcp.load and save it with "
                "TensorloftWriter"
            )

        class Record:
            """The state of a pickled object, as attributes if it has names."""

            def __init__(self, *arguments: object) -> None:
                pass

            def __setstate__(self, state: Any) -> None:
                vars(self).update(state if isinstance(state, dict) else {"state": state})

        return Record


@dataclass(frozen=True)
class _Item:
    """What one `torch.save` wrote into a data file: a chunk of a tensor, or any other value."""

    key: str
    file: SourceFile
    offset: int
    length: int
    is_compressed: bool

    def __post_init__(self) -> None:
        if not 0 <= self.offset <= self.offset + self.length <= self.file.size_bytes:
            raise InvalidInput(f"{self.file.path} is truncated: it ends inside {self.key!r}")

    def read(self) -> bytes:
        with self.file.open() as stream:
            stream.seek(self.offset)
            return stream.read(self.length)

    def source(self, dtype_name: str, shape: tuple[int, ...]) -> ByteSource:
        """Return a chunk's bytes: where they lie as they are, those that the file has too."""
        torch, unpickled = _import_torch(), _ChunkSource(self, dtype_name, shape)
        if self.is_compressed:
            return unpickled
        with suppress(Exception), self.file.open() as stream:  # Unpickling will name any damage.
            archive = Window(stream, self.offset, self.length)
            found = torch.load(archive, "meta", weights_only=True)
            is_plain = type(found) is torch.Tensor and not (found.is_conj() or found.is_neg())
            described = str(found.dtype), tuple(found.shape), found.is_contiguous()
            members = {name.partition("/")[2]: at for name, *at in stored_members(archive)}
            archive.seek(members["byteorder"][0])
            start, size_bytes = members["data/0"]
            if (
                is_plain
                and described == (f"torch.{dtype_name}", shape, True)
                and archive.read(members["byteorder"][1]) == b"little"
                and size_bytes == unpickled.size_bytes
                and start + size_bytes <= self.length
            ):
                return FileRange(self.file, self.offset + start, size_bytes)
        return unpickled

    def load(self) -> Any:
        torch, data = _import_torch(), self.read()
        try:
            if self.is_compressed:
                data = zstandard.ZstdDecompressor().stream_reader(data).read()
            return torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except Exception as error:  # PyTorch's own text advises turning the protection off.
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise NotWeights(
                    f"{self.key!r} in {self.file.path} is a pickle that names {named[1]}, which "
                    "weights_only=True refuses; if you trust it, load it with dcp.load and save it "
                    "with TensorloftWriter"
                ) from None
            raise InvalidInput(
                f"{self.key!r} in {self.file.path} is damaged, or holds more than weights; copy "
                "the folder again, or load it with dcp.load and save it with TensorloftWriter"
            ) from None


@dataclass(frozen=True)
class _ChunkSource:
    """A `ByteSource` that unpickles its chunk each time that it is read."""

    item: _Item
    dtype_name: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return dtype_named(self.dtype_name).size_bytes(self.shape)

    def chunks(self) -> Iterator[memoryview]:
        encoded = encode_tree(self.item.load())
        found = [(each.tensor.dtype, tuple(each.tensor.shape)) for each in encoded.manifest.leaves]
        if found != [(self.dtype_name, self.shape)]:
            raise InvalidInput(
                f"{self.item.key!r} in {self.item.file.path} is not the dense tensor that the "
                "metadata lists; check that the folder holds the files of one save"
            )
        yield from encoded.sources[0].chunks()


@dataclass
class _Entry:
    """One key of the flattened state dict. Unless it is a tensor, its one item has no box."""

    path: tuple[str | int, ...]
    description: Tensor | None
    items: dict[Box | None, _Item] = field(default_factory=dict)

    def add(self, box: Box | None, item: _Item) -> None:
        first = self.items.setdefault(box, item)
        if first is not item and first.read() != item.read():
            raise InvalidInput(
                f"the ranks saved different values of {item.key!r}; load the checkpoint with "
                "dcp.load, and save each rank's value under a key of its own"
            )

    def leaf(self) -> Any:
        if (tensor := self.description) is None:
            with warnings.catch_warnings(action="ignore"), allowing_plain_values(_import_torch()):
                return self.items[None].load()
        sources = []
        for box, item in self.items.items():
            if box:
                if box.shape == tuple(tensor.shape):
                    tensor.pieces.add()
                else:
                    tensor.pieces.add(start=box.start, shape=box.shape)
                sources.append(item.source(tensor.dtype, box.shape))
        return UnreadTensor(tensor, sources)


def _add_entries(
    entries: dict[str, _Entry], metadata: Any, folder: Path, files: dict[str, SourceFile]
) -> None:
    places = {
        (index.fqn, getattr(index, "offset", None)): place
        for index, place in metadata.storage_data.items()
    }

    def item(key: str, start: tuple[int, ...] | None) -> _Item:
        place = places[key, start]
        if (name := place.relative_path) not in files:
            if Path(name).name != name:
                raise InvalidInput(
                    f"the metadata of {folder} names {name!r:.200}, which is outside that folder"
                )
            files[name] = SourceFile.at(folder / name)
        transforms = list(getattr(place, "transform_descriptors", None) or ())
        if transforms not in ([], [_ZSTD]):
            raise NotWeights(
                f"{folder} was written through the extensions {transforms!r:.200}; load it with "
                "dcp.load and save it with TensorloftWriter"
            )
        return _Item(key, files[name], int(place.offset), int(place.length), bool(transforms))

    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    for key, stored in metadata.state_dict_metadata.items():
        path = tuple(paths.get(key, [key]))
        if not hasattr(stored, "chunks"):
            entries.setdefault(key, _Entry(path, None)).add(None, item(key, None))
            continue
        dtype = dtype_named(stored.properties.state[0])
        dtype.checked_size_bytes(stored.size, f"the tensor {key!r:.200}")
        tensor = Tensor(dtype=dtype.name, shape=stored.size, torch_class=TORCH_CLASS_TENSOR)
        entry = entries.setdefault(key, _Entry(path, tensor))
        if entry.description != tensor:
            raise InvalidInput(f"the ranks saved {key!r} with different shapes or dtypes")
        for chunk in stored.chunks:
            if all(chunk.sizes):
                entry.add(Box(chunk.offsets, chunk.sizes), item(key, chunk.offsets))


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        torch = None
    if torch is None or torch.__version__ < OLDEST_SAFE_TORCH:
        raise NotWeights(
            f"only PyTorch {OLDEST_SAFE_TORCH} or later can read a distributed checkpoint safely; "
            "install tensorloft[dcp]"
        )
    return torch
