"""Encoding a safetensors file: a length, a JSON header, and the tensors' bytes with no gaps."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import HEADER_BYTES
from tensorloft._values.table import TensorRow
from tensorloft._values.tensors.dtypes import DTYPES, DType
from tensorloft._values.weights.export import Export

DTYPE_NAMES: Final = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn_packed",
    "F6_E3M2": "float6_e3m2fn_packed",
    "F4": "float4_e2m1fn_packed",
}
_CODES: Final = {name: code for code, name in DTYPE_NAMES.items()}
METADATA: Final = "__metadata__"
LENGTH_BYTES: Final = 8


def supports_dtype(dtype: DType) -> bool:
    return dtype.name in _CODES


def _metadata(export: Export) -> dict[str, str] | None:
    pairs = export.file_metadata()
    if export.is_from_torch:  # transformers and huggingface_hub refuse a file without this.
        pairs = {"format": "pt", **pairs}
    if not pairs and not export.origin.safetensors_metadata_json:
        return None
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in pairs.items()}


def encode_safetensors(
    export: Export, rows: Sequence[TensorRow]
) -> tuple[int, Iterator[bytes | memoryview]]:
    """Return a file's size and its chunks. What it cannot hold is refused before any is read."""
    for row in rows:
        if row.name == METADATA:
            raise InvalidInput(f"safetensors keeps the name {METADATA} for itself; use .npz")
        if math.prod(row.dims) % DTYPES[row.dtype].block_values:
            raise InvalidInput(
                f"the tensor {row.name!r} does not end on a byte, as safetensors requires; pad it"
            )
    metadata = _metadata(export)
    # Widest first, so that each tensor is aligned and readers can map it.
    laid_out = sorted(rows, key=lambda row: -DTYPES[row.dtype].cell_bytes)
    offsets, end = {}, 0
    for row in laid_out:
        offsets[row.name] = (end, end := end + row.size_bytes)
    header: dict[str, Any] = {} if metadata is None else {METADATA: metadata}
    for row in rows:
        entry = {"dtype": _CODES[row.dtype], "shape": row.shape, "data_offsets": offsets[row.name]}
        header[row.name] = entry
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    text += b" " * (-len(text) % 8)
    HEADER_BYTES.check(len(text), f"the safetensors header of {export.ref}")
    head = len(text).to_bytes(LENGTH_BYTES, "little") + text
    data = (chunk for _, chunks in export.data(laid_out) for chunk in chunks)
    return len(head) + end, chain([head], data)
