"""How long the library and the command take to start, in new processes."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row

# All that `connect` imports beside its own modules and Python's, which is the least it can take.
DEPENDENCIES = "numpy, grpc, google.protobuf.json_format, blake3, xxhash, zstandard, platformdirs"


def run(bench: Bench) -> Iterator[Row]:
    usual, dependencies, package, connect, command = bench.race(
        _importing("import numpy, grpc"),
        _importing(f"import {DEPENDENCIES}"),
        _importing("import tensorloft"),
        _importing("from tensorloft import connect"),
        _starting("`tensorloft --help`", (Path(sys.executable).with_name("tensorloft"), "--help")),
        warm_gib=0,
        least_s=5,
    )
    for each in package, command:
        work = f"{each.name}, against importing numpy and grpc"
        yield Bound(work, each.median_s / usual.median_s, 2, "times")
    yield Ratio(connect.name, connect, replace(dependencies, name="Its dependencies"), target=0.5)
    yield Ratio(connect.name, connect, usual, aim=0.5)


def _importing(statement: str) -> Contestant:
    return _starting(f"`{statement}`", (sys.executable, "-c", statement))


def _starting(name: str, command: tuple[str | Path, ...]) -> Contestant:
    return Contestant(
        name,
        lambda: subprocess.run(command, capture_output=True),
        subprocess.CompletedProcess.check_returncode,
    )
