"""Running each suite in a process of its own."""

import multiprocessing
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.harness import Bench, Failed, Missing, Row, Skipped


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
