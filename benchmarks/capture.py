"""What capturing output and system metrics costs a loop that prints and logs."""

import itertools
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.harness import Bench, Bound, Contestant, Row
from tensorloft import Loft, Trial

STEPS = 2000
STEP_S = 0.001
BARE_STEPS = 20_000


def run(bench: Bench) -> Iterator[Row]:
    log = bench.scratch / "job.log"
    with bench.server() as server, server.connect() as loft:
        racers = [_loop(loft, log, STEPS, STEP_S, capture) for capture in (True, False)]
        with_it, without = bench.race(*racers, warm_gib=0)
        work = "a loop that prints and logs at each 1 ms step, with capture against without"
        yield Bound(work, with_it.median_s / without.median_s, 1.03, "times")

        racers = [_loop(loft, log, BARE_STEPS, 0, capture) for capture in (True, False)]
        with_it, without = bench.race(*racers, warm_gib=0)
        added_us = (with_it.median_s - without.median_s) / BARE_STEPS * 1e6
        yield Bound("what capture adds to a line, in a loop with no other work", added_us, 10, "us")


def _train(step_s: float) -> float:
    """Hold the interpreter for so much of this thread's own CPU time.

    A step then takes the same in every round, and the work of the outbox's threads adds to it.
    """
    until = time.thread_time() + step_s
    while time.thread_time() < until:
        pass
    return until


def _loop(loft: Loft, log: Path, steps: int, step_s: float, capture: bool) -> Contestant:
    """The time runs from opening the trial until the server has everything."""
    names = (f"{capture}-{steps}-{number}" for number in itertools.count())

    def work() -> Trial:
        with (
            log.open("w", buffering=1, encoding="utf-8") as file,
            redirect_stdout(file),
            loft.trial("capture", next(names), capture=capture) as trial,
        ):
            for step in range(steps):
                loss = _train(step_s)
                print(f"step {step:6d} | loss {loss:.4f} | lr 3.00e-04 | 41,200 tokens/s")
                trial.log({"loss": loss}, step)
        return trial

    def check(trial: Trial) -> None:
        assert (f"step {steps - 1:6d}" in trial.output(tail=1)) == capture

    return Contestant("with capture" if capture else "without", work, check)
