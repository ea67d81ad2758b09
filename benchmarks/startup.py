"""How long the library and the command take to start, in new processes."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Bound, Contestant, Row

COMMANDS = {
    "`import tensorloft`": (sys.executable, "-c", "import tensorloft"),
    "`from tensorloft import connect`": (sys.executable, "-c", "from tensorloft import connect"),
    "`tensorloft --help`": (Path(sys.executable).with_name("tensorloft"), "--help"),
}


def run(bench: Bench) -> Iterator[Row]:
    peer, *ours = bench.race(
        _starting("numpy and grpc", (sys.executable, "-c", "import numpy, grpc")),
        *(_starting(name, command) for name, command in COMMANDS.items()),
    )
    for each in ours:
        work = f"{each.name}, against importing numpy and grpc"
        yield Bound(work, each.median_s / peer.median_s, 2, "times")


def _starting(name: str, command: tuple[str | Path, ...]) -> Contestant:
    return Contestant(
        name,
        lambda: subprocess.run(command, capture_output=True),
        subprocess.CompletedProcess.check_returncode,
    )
