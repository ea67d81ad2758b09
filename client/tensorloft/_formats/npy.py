"""NumPy's `.npy` files, and the `.npz` archives of them."""

import io
import math
import struct
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Final

import numpy as np
from numpy.lib import format as npy_format

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MANIFEST_BYTES, TREE_NODES
from tensorloft._formats import fortran
from tensorloft._formats.contents import Entry, FileTensor, flat_tree, single_leaf
from tensorloft._formats.detect import NotWeights
from tensorloft._formats.disk import SourceFile, read_chunks
from tensorloft._formats.staging import Staging
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.table import TensorRow
from tensorloft._values.tensors.dtypes import DTYPES, DType
from tensorloft._values.weights.export import Export
from tensorloft.proto.v1.manifest_pb2 import FileOrigin

_SUFFIX: Final = ".npy"
_MAX_HEADER_BYTES: Final = 10_000  # As in `numpy.load`.
_ZIP_ERRORS: Final = (
    *(zipfile.BadZipFile, zlib.error, struct.error, EOFError),
    *(RuntimeError, ValueError, OverflowError),
)

_Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def supports_dtype(dtype: DType) -> bool:
    """NumPy would write the types of ml_dtypes as nameless bytes."""
    return dtype.kind == "plain" and dtype.numpy.type.__module__ == "numpy"


@dataclass(frozen=True)
class _ArraySource:
    """An array's bytes, turned little-endian and into C order as they are read."""

    open: _Opener
    subject: str
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def chunks(self) -> Iterator[memoryview]:
        for chunk in self._in_c_order():
            if self.dtype.byteorder == ">":
                chunk = np.frombuffer(chunk, self.dtype).byteswap().view(np.uint8).data
            yield chunk

    def _in_c_order(self) -> Iterator[memoryview]:
        with self.open() as stream:
            stream.read(self.offset)
            chunks = read_chunks(stream, self.size_bytes, self.subject)
            layout = (self.dtype.itemsize, self.shape)
            if not self.fortran_order:
                yield from chunks
            elif self.size_bytes <= fortran.WINDOW_BYTES:
                yield from fortran.to_c_order(b"".join(chunks), 0, *layout)
            elif not isinstance(stream, zipfile.ZipExtFile):
                yield from fortran.file_to_c_order(stream, self.offset, *layout)
            else:  # A member of an archive can only be read from its start.
                with tempfile.TemporaryFile() as copy:
                    copy.writelines(chunks)
                    copy.flush()
                    yield from fortran.file_to_c_order(copy, 0, *layout)


def read_npy(file: SourceFile) -> EncodedTree:
    entry = _read_array(file.open, file.size_bytes, str(file.path))
    return single_leaf(entry, FileOrigin(format="npy"))


def open_archive(file: SourceFile) -> zipfile.ZipFile:
    """Each member has a checksum, which also shows a change to the file while it is open."""
    with _unzipping(str(file.path)):
        return zipfile.ZipFile(file.path)


@contextmanager
def _unzipping(subject: str) -> Iterator[None]:
    try:
        yield
    except (*_ZIP_ERRORS, OSError) as error:
        raise InvalidInput(
            f"{subject} is truncated or damaged ({error}); download or save it again"
        ) from None


@contextmanager
def _open_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, subject: str
) -> Iterator[IO[bytes]]:
    with _unzipping(subject), archive.open(member) as stream:
        yield stream


def read_npz(file: SourceFile, archive: zipfile.ZipFile) -> EncodedTree:
    """Return the archive's arrays. It must stay open until they have been sent."""
    members = [member for member in archive.infolist() if not member.filename.endswith("/")]
    TREE_NODES.check(len(members), str(file.path))
    entries: dict[str, Entry] = {}
    text_bytes = 0
    for member in members:
        name, subject = member.filename, f"{member.filename[:200]!r} in {file.path}"
        if not name.lower().endswith(_SUFFIX):
            raise NotWeights(
                f"{file.path} is a zip archive, but not an .npz: it holds {name[:200]!r}; unpack "
                "it and push the weights inside"
            )
        # The other methods decompress without bound in one step.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidInput(
                f"{subject} uses a compression method that NumPy does not use; save it again"
            )
        if (name := name[: -len(_SUFFIX)]) in entries:
            raise InvalidInput(f"{subject} appears twice; save it again without the duplicate")
        opener = partial(_open_member, archive, member, subject)
        entry = entries[name] = _read_array(opener, member.file_size, subject)
        text_bytes += 0 if isinstance(entry, FileTensor) else len(entry)
        MANIFEST_BYTES.check(text_bytes, str(file.path))
    return flat_tree(entries, FileOrigin(format="npz"))


def _read_array(opener: _Opener, size_bytes: int, subject: str) -> Entry:
    with opener() as stream:
        head = io.BytesIO(stream.read(_MAX_HEADER_BYTES + 12))
    shape, fortran_order, stored = _parse_header(head, subject)
    source = _ArraySource(opener, subject, head.tell(), stored, shape, fortran_order)
    is_text = stored.kind in "SU" and not shape
    dtype = None if is_text else _dtype_of(stored, subject)
    if dtype:
        dtype.checked_size_bytes(shape, subject)
    end = source.offset + source.size_bytes
    if end != size_bytes:
        cause = "is truncated" if end > size_bytes else "has trailing bytes, or several arrays"
        raise InvalidInput(
            f"{subject} {cause}: {stored.name} of shape {shape} ends at byte {end:,} and there "
            f"are {size_bytes:,}; save it again"
        )
    return FileTensor(dtype, shape, source) if dtype else _read_text(source)


def _parse_header(head: IO[bytes], subject: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            version = npy_format.read_magic(head)
            if version not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"unknown version {version}")
            # Version 3 differs from 2 only in how it encodes the field names of records.
            first = version == (1, 0)
            parse = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
            shape, fortran_order, dtype = parse(head)
    except Exception as error:  # It is parsed as a Python literal, which fails in many ways.
        raise InvalidInput(
            f"the .npy header of {subject} is truncated or damaged ({str(error)[:200]}); save it "
            "again"
        ) from None
    if not all(type(extent) is int and 0 <= extent < 1 << 64 for extent in shape):
        raise InvalidInput(f"the shape in the header of {subject} is not a tuple of counts")
    return shape, fortran_order, dtype


def _dtype_of(stored: np.dtype[Any], subject: str) -> DType:
    if stored.hasobject:
        raise InvalidInput(
            f"{subject} is an array of Python objects, which NumPy pickles, and a pickle can run "
            "any code; if you trust it, load it yourself and pass its contents to `loft.save`"
        )
    if stored.name not in DTYPES:
        nameless = stored.kind == "V" and not stored.names
        advice = (
            "NumPy writes bfloat16 and float8 like that, without their names, so use safetensors"
            if nameless
            else "only numbers, booleans and single strings can be stored"
        )
        raise InvalidInput(f"{subject} has the unsupported dtype {str(stored)[:200]}; {advice}")
    return DTYPES[stored.name]


def _read_text(source: _ArraySource) -> str | bytes:
    MANIFEST_BYTES.check(source.size_bytes, source.subject)
    with source.open() as stream:
        raw = stream.read()[source.offset :]
    if source.dtype.kind == "S":
        return raw.rstrip(b"\0")
    encoding = "utf-32-be" if source.dtype.byteorder == ">" else "utf-32-le"
    try:
        return raw.decode(encoding).rstrip("\0")
    except UnicodeDecodeError:
        raise InvalidInput(f"the string {source.subject} is not valid Unicode") from None


def write_npy(
    export: Export, parts: Sequence[Sequence[TensorRow]], staging: Staging, name: str
) -> None:
    if (count := len(export.rows) + len(export.values)) != 1:
        raise InvalidInput(
            f"an .npy file holds one array, but {export.ref} has {count:,} leaves; use .npz, or "
            "pass the path of a single leaf"
        )
    with staging.create(name) as file:
        for key, value in export.values.items():
            npy_format.write_array(file, _scalar(key, value))
        for row, chunks in export.data(export.rows):
            _write_array(file, row, chunks)


def write_npz(
    export: Export, parts: Sequence[Sequence[TensorRow]], staging: Staging, name: str
) -> None:
    scalars = {key: _scalar(key, value) for key, value in export.values.items()}
    members = {key: _member(key) for key in (*(row.name for row in export.rows), *scalars)}
    with staging.create(name) as file, zipfile.ZipFile(file, "w") as archive:
        for row, chunks in export.data(export.rows):
            with archive.open(members[row.name], "w", force_zip64=True) as member:
                _write_array(member, row, chunks)
        for key, scalar in scalars.items():
            with archive.open(members[key], "w", force_zip64=True) as member:
                npy_format.write_array(member, scalar)


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name + _SUFFIX)
    if member.filename != name + _SUFFIX or len(member.filename.encode()) >= 1 << 16:
        raise InvalidInput(f"{name[:200]!r} cannot be a name in an .npz file; use .safetensors")
    return member


def _scalar(name: str, value: object) -> np.ndarray[Any, Any]:
    array = np.array(value)
    # NumPy pickles a set or a huge integer, and drops a string's final NULs.
    if array.ndim or array.dtype.hasobject or (array.dtype.kind in "SU" and array.item() != value):
        raise InvalidInput(
            f"NumPy's files cannot hold the {type(value).__name__} at {name!r} as it is; pass the "
            "path of the part to export"
        )
    return array


def _write_array(file: IO[bytes], row: TensorRow, chunks: Iterator[memoryview]) -> None:
    descr = npy_format.dtype_to_descr(DTYPES[row.dtype].numpy)
    header = {"descr": descr, "fortran_order": False, "shape": row.shape}
    npy_format.write_array_header_1_0(file, header)
    file.writelines(chunks)
