"""An input as several files, and what holds for a checkpoint: it is refused, or reads as listed."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tensorloft import InvalidInput, NotFound
from tensorloft._formats.folders import read_folder
from tensorloft._formats.listing import list_folder
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.structure.outline import Outline
from tensorloft._values.table import table_of

NEXT_FILE = b"<|>"
_MOST_BYTES = 1 << 20
"""A few bytes can describe a vast tensor of one value, which is sound and takes long to read."""


@contextmanager
def folder_of(data: bytes, names: Sequence[str]) -> Iterator[Path]:
    """Yield a folder in which each part of `data` that has bytes is the file of the next name."""
    with tempfile.TemporaryDirectory() as folder:
        for name, part in zip(names, data.split(NEXT_FILE, len(names) - 1), strict=False):
            if part:
                (path := Path(folder, name)).parent.mkdir(exist_ok=True)
                path.write_bytes(part)
        yield Path(folder)


def check_tree(encoded: EncodedTree) -> None:
    table_of(Outline(encoded.manifest))
    for source in encoded.sources:
        if source.size_bytes <= _MOST_BYTES:
            assert sum(map(len, source.chunks())) == source.size_bytes


def check_folder(data: bytes, names: Sequence[str]) -> None:
    def ignore(notice: str) -> None:
        pass

    with folder_of(data, names) as folder, ExitStack() as stack, suppress(InvalidInput, NotFound):
        check_tree(read_folder(folder, list_folder(folder, (), ignore), stack, ignore))
