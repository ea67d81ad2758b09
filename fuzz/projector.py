"""The projector's files in a log folder: its configuration, a matrix, and the labels."""

import warnings
from contextlib import suppress

from fuzz.folders import NEXT_FILE, folder_of
from tensorloft._api.embeddings import read_labels, read_matrix
from tensorloft._api.logdir import _embeddings

_NAMES = ("projector_config.pbtxt", "t.tsv", "m.tsv")
_CONFIG = b"""embeddings { tensor_name: "w:1" tensor_path: "t.tsv" metadata_path: "m.tsv"
tensor_shape: [2, 1] sprite { image_path: "s.png" single_image_dim: [1, 1] } other { a: 1 } }"""


def seeds() -> list[bytes]:
    return [
        NEXT_FILE.join([_CONFIG, b'1\t-2e3\r\n"nan"\t.5\n', "a\tb\né\t1\n\t2\n".encode()]),
        NEXT_FILE.join([_CONFIG, b"8 bytes.", b"\xef\xbb\xbfa\n\n"]),
    ]


def check(data: bytes) -> None:
    with folder_of(data, _NAMES) as run, warnings.catch_warnings(action="ignore"):
        for found in _embeddings(run, run, lambda notice: None):
            files = {role: file.path.read_bytes() for role, file in found.files}
            with suppress(ValueError):
                row_count, _ = read_matrix(files["tensor"], found.shape).shape
                labels = read_labels(files.get("metadata", b""), row_count)
                assert labels.count(b"\n") - row_count in (0, 1)
