"""Run the suites, print a table and JSON, and fail if a target is missed."""

import argparse
import dataclasses
import json
import os
import platform
import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Final

from benchmarks.harness import Bench, Bound, Ratio, Row

SUITES: Final = (
    "trees",
    "background",
    "following",
    "history",
    "scale",
    "headers",
    "runs",
    "launches",
    "search",
    "stalls",
    "console",
    "boards",
    "analysis",
    "startup",
)


def line(row: Row) -> str:
    verdict = "" if row.met else " **missed**"
    if isinstance(row, Bound):
        value = f"{row.value:{'.0f' if row.value >= 100 else '.3g'}} {row.unit}{verdict}"
        return f"| {row.work} | | | | {value} | at most {row.most:.4g} | |"
    goals = " | ".join("" if goal is None else f"{goal:g}" for goal in (row.target, row.aim))
    times = f"{row.ours} | {row.peer.name} | {row.peer}"
    return f"| {row.work} | {times} | {row.value:.3g} times{verdict} | {goals} |"


def as_json(rows: Sequence[Row]) -> str:
    return json.dumps(
        {
            "machine": {
                "platform": platform.platform(),
                "python": platform.python_version(),
                "cores": os.cpu_count(),
            },
            "rows": [
                {**dataclasses.asdict(row), "value": row.value, "met": row.met} for row in rows
            ],
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds of each race")
    parser.add_argument("--json", type=Path, help="write the JSON here instead of printing it")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")

    print("| Work | Tensorloft | Peer | Its time | Result | Target | Aim |\n" + "|---" * 7 + "|")
    rows: list[Ratio | Bound] = []
    for name in arguments.suites or SUITES:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.scratch) as scratch:
            bench = Bench(Path(scratch), arguments.rounds)
            for row in import_module(f"benchmarks.{name}").run(bench):
                print(line(row), flush=True)
                rows.append(row)
    if arguments.json:
        arguments.json.write_text(as_json(rows) + "\n", encoding="utf-8")
    else:
        print(f"\n{as_json(rows)}")
    sys.exit(not all(row.met for row in rows))


if __name__ == "__main__":
    main()
