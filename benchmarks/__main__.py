"""Run the suites and print their tables. Fail if a target is missed or a suite has an error."""

import argparse
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Final

from benchmarks import report
from benchmarks.harness import Bench, Failed, Missing, Row, Skipped

SUITES: Final = (
    "trees",
    "buckets",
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


def rows_of(suite: str, rounds: int, scratch: Path | None) -> Iterator[Row]:
    """Run a suite in a new process, so that its imports, memory and errors affect no other."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=scratch) as folder, receiver:
        with sender:
            process = context.Process(target=_send_rows, args=(suite, Path(folder), rounds, sender))
            process.start()
        try:
            with suppress(EOFError):
                while True:
                    yield receiver.recv()
        finally:
            process.join()
    if process.exitcode:
        yield Failed("The rest of this suite", f"its process ended with {process.exitcode}")


def _send_rows(suite: str, scratch: Path, rounds: int, sender: Connection) -> None:
    try:
        for row in import_module(f"benchmarks.{suite}").run(Bench(scratch, rounds)):
            sender.send(row)
    except Missing as error:
        sender.send(Skipped("The rest of this suite", str(error)))
    except Exception as error:
        traceback.print_exc()
        sender.send(Failed("The rest of this suite", repr(error)))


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
        print(report.heading(suite), flush=True)
        started, rows = time.monotonic(), []
        for row in rows_of(suite, arguments.rounds, arguments.scratch):
            print(report.line(row), flush=True)
            rows.append(row)
        results.append(report.Result(suite, rows, arguments.rounds, time.monotonic() - started))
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
