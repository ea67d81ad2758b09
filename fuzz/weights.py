"""What holds for a weights file of any format: it is refused, or it survives a round trip."""

import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from tensorloft import InvalidInput
from tensorloft._formats.readers import read_weights
from tensorloft._formats.writers import write_weights
from tensorloft._values.structure.outline import Outline
from tensorloft._values.table import table_of
from tensorloft._values.weights.export import Export


def _read(path: Path) -> tuple[Outline, dict[int, bytes]]:
    with read_weights(path) as encoded:
        outline = Outline(encoded.manifest)
        filled = [n for n, leaf in enumerate(encoded.manifest.leaves) if leaf.tensor.pieces]
        data = [b"".join(source.chunks()) for source in encoded.sources]
    return outline, dict(zip(filled, data, strict=True))


def check_file(data: bytes, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(data)
        try:
            outline, tensors = _read(path)
        except InvalidInput:
            return
        table = table_of(outline)
        assert sorted(table.read_order()) == list(range(len(table.tensors)))
        assert sum(row.size_bytes for row in table.tensors) == sum(map(len, tensors.values()))

        export = Export(
            "m@1", outline, lambda ns: (memoryview(tensors[n]) for n in ns if n in tensors)
        )
        written = []
        # Syncing would take nearly all of the time.
        with mock.patch("os.fsync", lambda _: None), suppress(InvalidInput):
            written = write_weights(export, Path(folder, f"out.{outline.manifest.origin.format}"))
        for copy in written:
            again, copied = _read(copy)
            assert (again.manifest.leaves, copied) == (outline.manifest.leaves, tensors)
