"""Checking a plain content where it lies, so that the kernel can send it with no further copy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from tensorloft._values.blocks import blocks_match
from tensorloft_server.contents.pieces import Content


@dataclass(frozen=True, slots=True)
class FileSpan:
    """Bytes of an open file that have just been verified."""

    file: IO[bytes]
    offset: int
    size_bytes: int

    def __len__(self) -> int:
        return self.size_bytes

    def __bytes__(self) -> bytes:
        return os.pread(self.file.fileno(), self.size_bytes, self.offset)


def sound_span(path: Path, content: Content, start: int, end: int) -> Iterator[FileSpan]:
    """Yield a content's bytes between two offsets, as far as its blob's file has them right.

    The file is open until the iterator ends. `Values.stream` knows what to do about the remaining
    bytes, which have moved or are damaged.
    """
    buffer = np.empty(content.block_bytes, np.uint8).data
    at = start - start % len(buffer)
    with suppress(OSError), path.open("rb", buffering=0) as file:
        file.seek(content.blob_offset + at)
        while at < end:
            block = buffer[: content.size_bytes - at]
            is_whole = file.readinto(block) == len(block)
            if not (is_whole and blocks_match(block, len(buffer), content.checksums, at)):
                break
            at += len(block)
        if at > start:
            yield FileSpan(file, content.blob_offset + start, min(at, end) - start)
