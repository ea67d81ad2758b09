"""Run the suites and print their tables. Fail if a target is missed or a suite has an error."""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from typing import Final

from benchmarks import report
from benchmarks.harness import Bound, Ratio, Row, median_rows
from benchmarks.isolation import rows_of

SUITES: Final = (
    "trees",
    "buckets",
    "hub",
    "background",
    "following",
    "history",
    "scale",
    "ranks",
    "headers",
    "runs",
    "trackers",
    "wide",
    "launches",
    "capture",
    "search",
    "stalls",
    "console",
    "boards",
    "analysis",
    "findings",
    "startup",
)


def _run(suite: str, rounds: int, scratch: Path | None) -> list[Row]:
    print(report.heading(suite), flush=True)
    rows = []
    for row in rows_of(suite, rounds, scratch):
        print(report.line(row), flush=True)
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds of each race")
    parser.add_argument("--json", type=Path, help="also write every timing to this file")
    parser.add_argument("--update", type=Path, help="replace these suites' tables in this page")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.update and not report.has_results(arguments.update):
        parser.error(f"{arguments.update} is no page with the heading {report.RESULTS!r}")

    results: list[report.Result] = []
    for suite in arguments.suites or SUITES:
        started = time.monotonic()
        run = partial(_run, suite, arguments.rounds, arguments.scratch)
        rows, run_count = run(), 1
        if any(isinstance(row, Bound | Ratio) and not row.met for row in rows):
            print("\nA target was missed. Each row's median of three runs decides.\n", flush=True)
            rows, run_count = median_rows([rows, run(), run()]), 3
        took_s = time.monotonic() - started
        results.append(report.Result(suite, rows, arguments.rounds, took_s, run_count))
        print(report.footer(results[-1]), flush=True)
        # After each suite, so that an interrupted run keeps what it has measured.
        if arguments.json:
            arguments.json.write_text(report.as_json(results), encoding="utf-8")
        if arguments.update:
            report.update_page(arguments.update, results[-1], SUITES)
    print(report.verdict(results))
    sys.exit(not all(row.met for result in results for row in result.rows))


if __name__ == "__main__":
    main()
