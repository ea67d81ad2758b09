"""Trains a step for each line of its input, and runs out of memory at a line that says so."""

import sys

import tensorloft
from tensorloft._transport.outbox import reports

reports.HEARTBEAT_S = 1

with tensorloft.connect(*sys.argv[1:]) as loft, loft.trial("sweep", "a") as trial:
    _, done = trial.resume()
    for step, line in enumerate(sys.stdin, (done or 0) + 1):
        if line == "too large\n":
            print("doubling the batch")
            raise MemoryError("tried to allocate 20 GiB")
        trial.log({"loss": 100 - step}, step=step)
        trial.save([step], step)
        print(f"step {step} is done")
