"""safetensors files."""

import json
import struct

from fuzz.weights import check_file


def _framed(header: bytes, data: bytes) -> bytes:
    return struct.pack("<Q", len(header)) + header + data


def seeds() -> list[bytes]:
    header = {
        "__metadata__": {"format": "pt"},
        "model.norm.weight": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]},
        "h.0.ln_1.bias": {"dtype": "F4", "shape": [4], "data_offsets": [8, 10]},
        "none": {"dtype": "F32", "shape": [0, 3], "data_offsets": [10, 10]},
    }
    text, data = json.dumps(header, separators=(",", ":")).encode(), bytes(range(10))
    return [_framed(text, data), _framed(b"{}", b""), text + b"\0" + data]


def check(data: bytes) -> None:
    # Few mutations would keep the length right, so JSON that ends at a NUL is given its own.
    if data.startswith(b"{"):
        header, _, rest = data.partition(b"\0")
        data = _framed(header, rest)
    check_file(data, "m.safetensors")
