"""How long a point that a program logs to W&B, offline, takes to reach a server that follows it."""

import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import tensorloft
from benchmarks.harness import Bench, Bound, Row, Skipped

_SECONDS = 17
_JOB = f"""
import time, wandb
run = wandb.init(settings=wandb.Settings(x_disable_stats=True, x_disable_machine_info=True))
for _ in range({_SECONDS * 5}):
    run.log({{"logged_at": time.time()}})
    time.sleep(0.2)
run.finish()
"""
_FLUSH_INTERVALS = {"default": ({}, 15), "1s": ({"WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "1"}, 1)}


def run(bench: Bench) -> Iterator[Row]:
    if not find_spec("wandb"):
        yield Skipped("Following W&B", "wandb is not installed; run `make peers`")
        return
    with bench.server() as server, server.connect() as loft, ThreadPoolExecutor() as threads:
        measured = {
            name: threads.submit(_delays, loft, bench.scratch / name, settings)
            for name, (settings, _) in _FLUSH_INTERVALS.items()
        }
        for name, (_, interval_s) in _FLUSH_INTERVALS.items():
            delays = measured[name].result()
            work = f"Delay of `sync --follow`, as W&B writes its file every {interval_s} s"
            yield Bound(f"{work}: median", statistics.median(delays), interval_s + 2, "s")
            yield Bound(f"{work}: longest", max(delays), interval_s + 2, "s")


def _delays(loft: tensorloft.Loft, folder: Path, settings: dict[str, str]) -> list[float]:
    folder.mkdir()
    homes = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(folder))
    env = {**os.environ, **homes, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    __import__("wandb")  # A follower that has been running has done so already.
    stop, delays = threading.Event(), list[float]()
    options = {"follow": True, "stop": stop, "notice": lambda text: None}
    follower = threading.Thread(target=loft.sync, args=(folder, folder.name), kwargs=options)
    follower.start()
    deadline = time.monotonic() + 4 * _SECONDS
    try:
        command = [sys.executable, "-c", _JOB]
        with subprocess.Popen(command, cwd=folder, env=env | settings, stderr=subprocess.DEVNULL):
            while len(delays) < _SECONDS * 5:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"only {len(delays)} points arrived")
                time.sleep(0.05)
                with suppress(tensorloft.NotFound):
                    for trial in loft.experiment(folder.name).trials:
                        times = loft.scalars(folder.name, trial.name, "logged_at").values
                        delays += (time.time() - times[len(delays) :]).tolist()
    finally:
        stop.set()
        follower.join()
    return delays
