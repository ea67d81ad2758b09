"""Keeping a folder's bytes readable for a background push, even if the folder is deleted."""

import errno
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, Final

from tensorloft._core.errors import InvalidInput, StorageFull
from tensorloft._formats.disk import CHUNK_BYTES, FileRange, SourceFile, reading
from tensorloft._values.manifests.sources import ByteSource, EncodedTree

_MOST_OPEN_FILES: Final = 128  # Two pushes may be under way, and a process may often open 1,024.


@dataclass(frozen=True)
class _OpenFile:
    """A descriptor that threads share, and the file as it was, unless it is a private copy."""

    stream: IO[bytes]
    original: SourceFile | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def read(self, offset: int, size_bytes: int) -> bytes:
        with self.lock:
            self.stream.seek(offset)
            data = self.stream.read(size_bytes)
        if self.original:
            try:
                self.original.check_status(os.fstat(self.stream.fileno()))
            except InvalidInput:
                raise InvalidInput(
                    f"{self.original.path} was rewritten while `push_async` was still sending it, "
                    "so that checkpoint is not stored; delete the folder before you write the next "
                    "checkpoint into it, write each one to a new folder, or use `push`"
                ) from None
        return data


@dataclass(frozen=True, slots=True)
class _HeldRange:
    """A `ByteSource` in an open file."""

    file: _OpenFile
    offset: int
    size_bytes: int

    def chunks(self) -> Iterator[memoryview]:
        for done in range(0, self.size_bytes, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, self.size_bytes - done)
            yield memoryview(self.file.read(self.offset + done, wanted))


def held(encoded: EncodedTree) -> EncodedTree:
    """Return the tree with sources that need no path, until its `release`.

    The largest files are kept open. The rest, and tensors that a reader has to convert, are copied
    to a temporary file with no name.
    """
    distinct = {id(source): source for source in encoded.sources}
    sizes: Counter[SourceFile] = Counter()
    for source in distinct.values():
        if isinstance(source, FileRange):
            sizes[source.file] += source.size_bytes
    with ExitStack() as stack:
        opened = {}
        for file, _ in sizes.most_common(_MOST_OPEN_FILES):
            with reading(file.path):
                opened[file] = _OpenFile(stack.enter_context(file.path.open("rb")), file)
        kept: dict[int, ByteSource] = {}
        copies = None
        for key, source in distinct.items():
            if isinstance(source, FileRange) and source.file in opened:
                kept[key] = _HeldRange(opened[source.file], source.offset, source.size_bytes)
                continue
            try:
                copies = copies or _OpenFile(stack.enter_context(tempfile.TemporaryFile()))
                kept[key] = _HeldRange(copies, copies.stream.tell(), source.size_bytes)
                copies.stream.writelines(source.chunks())
                copies.stream.flush()
            except OSError as error:
                kind = StorageFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else InvalidInput
                raise kind(
                    f"cannot copy the files for a background push ({error.strerror}); name another "
                    "folder in TMPDIR, or use `push`"
                ) from None
        sources = [kept[id(source)] for source in encoded.sources]
        return EncodedTree(encoded.manifest, sources, stack.pop_all().close)
