"""Asking the server about SmolLM2, beside loading its file and using NumPy."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

import tensorloft
from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row
from benchmarks.servers import metered
from benchmarks.workloads import model_file

TENSOR = "model.layers.7.mlp.down_proj.weight"


def _load(path: Path) -> dict[str, np.ndarray]:
    with safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _numpy_stats(path: Path) -> dict[str, tuple[float, ...]]:
    """In float32, which favours NumPy: the server works in float64."""
    found = {}
    for name, stored in _load(path).items():
        values = stored.astype(np.float32)
        figures = values.min(), values.max(), values.mean(), values.std(), np.linalg.norm(values)
        found[name] = (*figures, values.size - np.count_nonzero(np.isfinite(values)))
    return found


def _collatz(n: int) -> int:
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def run(bench: Bench) -> Iterator[Row]:
    path = model_file()
    weights = _load(path)
    assert weights[TENSOR].dtype == ml_dtypes.bfloat16
    expected_std, tensor_count = weights[TENSOR].astype(np.float64).std(), len(weights)
    del weights

    def is_right(std: float, tensors: int = tensor_count) -> None:
        assert tensors == tensor_count
        assert np.isclose(std, expected_std, rtol=1e-4)

    def has_stats(found: Any) -> None:
        is_right(found[TENSOR].std, len(found))

    with bench.server() as server, server.connect() as loft:
        version = loft.push(path, "smollm2")
        with metered(server) as client:
            result = client.loft.compute(f"m[{TENSOR!r}].astype(float).std()", {"m": version})
        is_right(result.value)
        assert result.tensors_read == 1
        share = 100 * client.moved_bytes / version.size_bytes
        yield Bound("Moved by a question about one tensor of SmolLM2", share, 0.1, "% of it")

        loft.access.add_workspace("cold")
        with server.connect(workspace="cold") as cold:
            cold.push(path, "smollm2")
            copies = count()

            def copy_again() -> None:
                """What was kept of a version goes with it."""
                if next(copies):
                    cold.delete("copy", all_versions=True, permanent=True)
                cold.compute("m", {"m": "smollm2"}, save_as="copy")

            repeated, first, peer = bench.race(
                Contestant("stats, repeated", lambda: loft.stats(version), has_stats),
                Contestant("stats, first", lambda: cold.stats("copy"), has_stats, copy_again),
                Contestant(
                    "safetensors and NumPy",
                    lambda: _numpy_stats(path),
                    lambda found: is_right(found[TENSOR][3], len(found)),
                ),
                warm_gib=0.5,
            )
        yield Ratio("Statistics of SmolLM2, repeated", repeated, peer, target=20)
        yield Ratio("Statistics of SmolLM2, the first time", first, peer)

        numbers = range(1, 201)

        def has_steps(found: list[int]) -> None:
            assert found == [_collatz(n) for n in numbers]

        together, apart = bench.race(
            Contestant(
                "one Batch",
                lambda: loft.compute(_collatz, {"n": tensorloft.Batch(numbers)}).value,
                has_steps,
            ),
            Contestant(
                "a call each",
                lambda: [loft.compute(_collatz, {"n": n}).value for n in numbers],
                has_steps,
                most_rounds=1,
            ),
            warm_gib=0,
        )
        yield Ratio("A data-dependent loop for 200 members", together, apart)
