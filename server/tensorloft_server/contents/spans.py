"""Checking a plain content where it lies, so that the kernel can send it with no further copy."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from tensorloft._values.blocks import blocks_match
from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft_server.contents.pieces import Content


@dataclass(frozen=True, slots=True)
class FileSpan:
    """Verified bytes, and their place in an open file. Both last only until the next span."""

    data: memoryview
    file: IO[bytes]
    offset: int

    def __len__(self) -> int:
        return len(self.data)


def sound_spans(path: Path, content: Content, start: int, end: int) -> Iterator[FileSpan]:
    """Yield a content's bytes between two offsets, from its blob's file, as far as they are right.

    `Values.stream` knows what to do about the rest, which has moved or is damaged.
    """
    block_bytes = content.block_bytes
    last = min(end + -end % block_bytes, content.size_bytes)
    buffer = np.empty(max(block_bytes, MESSAGE_BYTES), np.uint8).data
    with suppress(OSError), path.open("rb", buffering=0) as file:
        for at in range(start - start % block_bytes, last, len(buffer)):
            blocks = buffer[: last - at]
            file.seek(content.blob_offset + at)
            if file.readinto(blocks) < len(blocks):
                return
            if not blocks_match(blocks, block_bytes, content.checksums, at):
                return
            skipped = max(start - at, 0)
            yield FileSpan(blocks[skipped : end - at], file, content.blob_offset + at + skipped)
