"""A GGUF file's header, checked against itself, against the file and against its other parts."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple, Self

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import TENSOR_RANK, TREE_NODES
from tensorloft._formats.disk import NumberedName, PathName, SourceFile, as_local_path
from tensorloft._values.tensors.dtypes import BY_GGUF_ID, DType
from tensorloft._values.weights.gguf import MAGIC, SPLIT_KEYS, VERSIONS, alignment_of
from tensorloft._values.weights.gguf_metadata import Cursor, GgufMetadata
from tensorloft._values.weights.layouts import round_up

_SMALLEST_RECORD_BYTES: Final = 24


class GgufTensor(NamedTuple):
    """One row of a GGUF header's list of tensors."""

    name: str
    dims: tuple[int, ...]
    """Innermost first."""
    type_id: int
    offset: int
    """From the start of the data."""
    size_bytes: int


@dataclass(frozen=True)
class GgufHeader:
    """The metadata and tensor list of a GGUF file, which can be read without the tensors' data."""

    version: int
    metadata: GgufMetadata
    """A read-only mapping that decodes a value when you look it up."""
    tensors: tuple[GgufTensor, ...]
    data_offset: int

    @classmethod
    def read(cls, path: PathName) -> Self:
        """Read the header of the file at `path`. Raises `InvalidInput` if it is not valid."""
        return cls._of_file(SourceFile.at(as_local_path(path)))

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Parse `data`, the first bytes of a file, such as the answer to a range request.

        Raises `InvalidInput` if the header is damaged, or longer than `data`.
        """
        return cls._of_cursor(Cursor.over(bytes(data), "the GGUF data"))

    @classmethod
    def _of_file(cls, file: SourceFile) -> Self:
        with file.open() as stream:
            return cls._of_cursor(Cursor(stream, file.size_bytes, str(file.path)))

    @classmethod
    def _of_cursor(cls, cursor: Cursor) -> Self:
        version = _read_version(cursor)
        tensor_count, pair_count = cursor.numbers("Q", 2)
        TREE_NODES.check(tensor_count, cursor.too_large)
        metadata = GgufMetadata.read(cursor, pair_count)
        alignment = alignment_of(metadata, cursor.subject)
        cursor.require(cursor.at + tensor_count * _SMALLEST_RECORD_BYTES)
        tensors = tuple(_read_tensor(cursor) for _ in range(tensor_count))
        _check_layout(cursor, tensors, alignment)
        return cls(version, metadata, tensors, round_up(cursor.at, alignment))


def gguf_dtype(type_id: int, subject: str) -> DType:
    if type_id not in BY_GGUF_ID:
        raise InvalidInput(
            f"{subject} has the unknown GGUF type id {type_id}; the file is damaged, or the type "
            "is retired or too new, so quantise the model to another type"
        )
    return BY_GGUF_ID[type_id]


def _read_version(cursor: Cursor) -> int:
    if (magic := cursor.bytes_since(cursor.skip(4))) != MAGIC:
        raise InvalidInput(
            f"{cursor.subject} is not a GGUF file: its magic is {magic!r}, not {MAGIC!r}"
        )
    version: int = cursor.numbers("I")[0]
    if version >> 8 and version & 0xFFFFFF:
        raise cursor.damaged(f"it has no GGUF version, but the bytes {cursor.bytes_since(4)!r}")
    if version and not version & 0xFFFFFF:
        raise InvalidInput(
            f"{cursor.subject} is a big-endian GGUF file; convert a copy with "
            "`gguf-convert-endian FILE little`"
        )
    if version not in VERSIONS:
        raise InvalidInput(
            f"{cursor.subject} has GGUF version {version}, and only 2 and 3 can be read; convert "
            "the model again"
        )
    return version


def _read_tensor(cursor: Cursor) -> GgufTensor:
    name = cursor.name("tensor name")
    subject = f"the tensor {name!r} of {cursor.subject}"
    (rank,) = cursor.numbers("I")
    TENSOR_RANK.check(rank, f"{cursor.subject} is damaged: the tensor {name!r}")
    dims = cursor.numbers("Q", rank)
    (type_id,), (offset,) = cursor.numbers("I"), cursor.numbers("Q")
    return GgufTensor(name, dims, type_id, offset, stored_bytes(dims, type_id, subject))


def stored_bytes(dims: tuple[int, ...], type_id: int, subject: str) -> int:
    dtype = gguf_dtype(type_id, subject)
    if (dims[0] if dims else 1) % dtype.block_values:
        raise InvalidInput(
            f"{subject} has dims {list(dims)}, but a row of {dtype.name} must be whole blocks of "
            f"{dtype.block_values} values"
        )
    return dtype.checked_size_bytes(dims[::-1], subject)


def _check_layout(cursor: Cursor, tensors: tuple[GgufTensor, ...], alignment: int) -> None:
    seen = set()
    for tensor in tensors:
        if tensor.name in seen:
            raise cursor.damaged(f"it has the tensor {tensor.name!r} twice (a duplicate)")
        seen.add(tensor.name)
    filled = sorted((each for each in tensors if each.size_bytes), key=lambda each: each.offset)
    for first, second in itertools.pairwise(filled):
        if second.offset < first.offset + first.size_bytes:
            raise cursor.damaged(f"the tensors {first.name!r} and {second.name!r} overlap")
    for tensor in filled:
        if tensor.offset % alignment:
            raise cursor.damaged(
                f"the offset {tensor.offset:,} of {tensor.name!r} is not a multiple of its "
                f"alignment, {alignment}"
            )


class GgufPart(NamedTuple):
    """One file of a GGUF model, with its parsed header."""

    file: SourceFile
    header: GgufHeader


def read_parts(file: SourceFile) -> list[GgufPart]:
    """Return a whole model, in order, given its one file or any of its splits."""
    given = _read_part(file)
    count = given.header.metadata.get("split.count")
    if not isinstance(count, int) or count <= 1:  # Merging splits leaves the key, at 0.
        return [given]
    name = NumberedName.parse(file.path.name)
    if not name or name.total != count or not 1 <= name.number <= count:
        raise InvalidInput(
            f"{file.path} is one of {count} splits, which are found by their names; name them "
            f"NAME-00001-of-{count:05}.gguf and so on"
        )
    parts = [
        given if number == name.number else _read_part(SourceFile.at(path))
        for number, path in enumerate(name.find_all(file.path), 1)
    ]
    _check_splits(parts)
    return parts


def _read_part(file: SourceFile) -> GgufPart:
    header = GgufHeader._of_file(file)
    for tensor in header.tensors:
        end = header.data_offset + tensor.offset + tensor.size_bytes
        if tensor.size_bytes and end > file.size_bytes:
            raise InvalidInput(
                f"{file.path} is damaged or truncated: the tensor {tensor.name!r} ends at byte "
                f"{end:,}, past the end of the file at {file.size_bytes:,}; download it again"
            )
    _check_q8_1(file, header)
    return GgufPart(file, header)


def _check_q8_1(file: SourceFile, header: GgufHeader) -> None:
    """Refuse blocks of the size that ggml once had, as reading them would drop their last bytes."""
    filled = sorted((each for each in header.tensors if each.size_bytes), key=lambda t: t.offset)
    bounds = [*(each.offset for each in filled), file.size_bytes - header.data_offset]
    alignment = alignment_of(header.metadata, str(file.path))
    for tensor, end in zip(filled, bounds[1:], strict=True):
        room = end - tensor.offset
        padded = round_up(tensor.size_bytes, alignment)
        if BY_GGUF_ID[tensor.type_id].name == "Q8_1" and room > padded:
            raise InvalidInput(
                f"the Q8_1 tensor {tensor.name!r} of {file.path} takes {room:,} bytes, but ggml's "
                f"36-byte blocks make {tensor.size_bytes:,} (the gguf package assumes 40); "
                "quantise it to Q8_0"
            )


def _check_splits(parts: list[GgufPart]) -> None:
    total = sum(len(header.tensors) for _, header in parts)
    file_of: dict[str, Path] = {}
    for number, (file, header) in enumerate(parts):
        for key, expected in zip(SPLIT_KEYS, (number, len(parts), total), strict=True):
            if (found := header.metadata.get(key, expected)) != expected:
                raise InvalidInput(
                    f"{file.path} does not belong with the other splits: its {key} is "
                    f"{found!r:.40}, not {expected}; download them all again"
                )
        for tensor in header.tensors:
            if file_of.setdefault(tensor.name, file.path) != file.path:
                raise InvalidInput(
                    f"the tensor {tensor.name!r} is in both {file_of[tensor.name]} and "
                    f"{file.path}; download the splits again"
                )
