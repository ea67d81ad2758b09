"""What capturing output and system metrics costs a loop that prints and logs."""

import itertools
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Bound, Contestant, Row
from tensorloft import Loft, Trial

STEPS = 1000
STEP_S = 0.001
BARE_STEPS = 20_000


def run(bench: Bench) -> Iterator[Row]:
    log = bench.scratch / "job.log"
    with bench.server() as server, server.connect() as loft:
        size = _size_that_takes(STEP_S)
        racers = [_loop(loft, log, STEPS, size, capture) for capture in (True, False)]
        with_it, without = bench.race(*racers, warm_gib=0)
        work = "a loop that prints and logs at each 1 ms step, with capture against without"
        yield Bound(work, with_it.median_s / without.median_s, 1.03, "times")

        racers = [_loop(loft, log, BARE_STEPS, 0, capture) for capture in (True, False)]
        with_it, without = bench.race(*racers, warm_gib=0)
        added_us = (with_it.median_s - without.median_s) / BARE_STEPS * 1e6
        yield Bound("what capture adds to a line, in a loop with no other work", added_us, 10, "us")


def _train(size: int) -> float:
    """Hold the interpreter as a step's Python does, so that the outbox's work is not free."""
    return sum(range(size)) / (size + 1)


def _size_that_takes(seconds: float) -> int:
    times = []
    for _ in range(20):
        began = time.perf_counter()
        _train(100_000)
        times.append(time.perf_counter() - began)
    return int(100_000 * seconds / np.median(times))


def _loop(loft: Loft, log: Path, steps: int, size: int, capture: bool) -> Contestant:
    """The time runs from opening the trial until the server has everything."""
    names = (f"{capture}-{steps}-{number}" for number in itertools.count())

    def work() -> Trial:
        with (
            log.open("w", buffering=1, encoding="utf-8") as file,
            redirect_stdout(file),
            loft.trial("capture", next(names), capture=capture) as trial,
        ):
            for step in range(steps):
                loss = _train(size)
                print(f"step {step:6d} | loss {loss:.4f} | lr 3.00e-04 | 41,200 tokens/s")
                trial.log({"loss": loss}, step)
        return trial

    def check(trial: Trial) -> None:
        assert (f"step {steps - 1:6d}" in trial.output(tail=1)) == capture

    return Contestant("with capture" if capture else "without", work, check)
