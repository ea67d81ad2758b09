"""GGUF files, and their headers alone."""

import struct
from contextlib import suppress

from fuzz.weights import check_file
from tensorloft import GgufHeader, InvalidInput, TensorTable
from tests.client.formats.files import gguf_bytes, gguf_pair, gguf_string


def seeds() -> list[bytes]:
    tokens = struct.pack("<IQ", 8, 2) + gguf_string("a") + gguf_string("é")
    pairs = [
        gguf_pair("general.architecture", 8, gguf_string("x")),
        gguf_pair("x.block_count", 4, struct.pack("<I", 2)),
        gguf_pair("general.alignment", 4, struct.pack("<I", 32)),
        gguf_pair("split.count", 2, struct.pack("<H", 1)),
        gguf_pair("tokens", 9, tokens),
        gguf_pair("nested", 9, struct.pack("<IQIQf", 9, 1, 6, 1, 0.5)),
    ]
    rows = [("blk.0.attn_q.weight", [32, 1], 8, 0), ("output.weight", [2, 2], 0, 64)]
    return [gguf_bytes(rows, pairs, bytes(range(80))), gguf_bytes(rows[:1], data=bytes(34))]


def check(data: bytes) -> None:
    with suppress(InvalidInput):
        header = GgufHeader.parse(data)
        dict(header.metadata)
        TensorTable.of_header(header)
    check_file(data, "m.gguf")
