"""Parsing the header of a GGUF model with a large vocabulary."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.harness import Bench, Contestant, Ratio, Row
from tensorloft import GgufHeader, TensorTable

TOKENS = [f"Ġtoken{number}" for number in range(150_000)]
TENSORS = {
    f"blk.{n}.{name}.weight": np.ones((2, 8), np.float32)
    for n in range(32)
    for name in ("attn_q", "ffn_up")
}


def _write_model(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(32)
    writer.add_token_list(TOKENS)
    writer.add_token_types([1] * len(TOKENS))
    for name, values in TENSORS.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _has_tensors(parsed: Any) -> None:
    assert [tensor.name for tensor in parsed.tensors] == list(TENSORS)


def _has_tokens(metadata: dict[str, Any]) -> None:
    assert metadata["tokenizer.ggml.tokens"] == TOKENS


def run(bench: Bench) -> Iterator[Row]:
    path = bench.scratch / "model.gguf"
    _write_model(path)
    table, decoded, reader = bench.race(
        Contestant("TensorTable.of_gguf", lambda: TensorTable.of_gguf(path), _has_tensors),
        Contestant("GgufHeader.read", lambda: dict(GgufHeader.read(path).metadata), _has_tokens),
        Contestant("GGUFReader", lambda: gguf.GGUFReader(path), _has_tensors, most_rounds=1),
        warm_gib=0.1,
    )
    yield Ratio("Parse a GGUF header of 150,000 tokens", table, reader, target=20)
    yield Ratio("The same, and decode every token", decoded, reader, target=20)
