"""Runs each target in a process of its own, since libFuzzer ends the one that it runs in."""

import argparse
import math
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from fuzz import TARGETS

ROOT = Path(__file__).resolve().parents[1]
OWN_OPTIONS = {
    # Atheris leaks the result of every comparison, which for NumPy is a whole array.
    "events": ["-runs=8000"],
    # Or it would copy the right checksum from a comparison, which damage cannot do.
    "spool": ["-use_cmp=0"],
}


def seed_corpus(name: str, corpus: Path) -> None:
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(import_module(f"fuzz.{name}").seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)


def fuzz(name: str, seconds: int, corpus: Path) -> bool:
    options = [
        *("-timeout=10", "-rss_limit_mb=1024", *OWN_OPTIONS.get(name, ())),
        *("-print_final_stats=1", f"-artifact_prefix={corpus}-"),
    ]
    executions, edges, ends_at = 0, 0, time.monotonic() + seconds
    while (left_s := math.ceil(ends_at - time.monotonic())) > 0:
        command = [sys.executable, "-m", "fuzz.driver", name, str(corpus), *options]
        command.append(f"-max_total_time={left_s}")
        done = subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
        if done.returncode:
            print(f"{name}: FAILED", *done.stdout.splitlines()[-60:], sep="\n", flush=True)
            return False
        executions += int(re.findall(r"number_of_executed_units: *(\d+)", done.stdout)[-1])
        edges = int(re.findall(r"cov: (\d+)", done.stdout)[-1])
    print(f"{name}: {executions:,} inputs, {edges:,} edges, nothing found", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description="Fuzz the parsers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--jobs", type=int, default=1, help="targets to run at once")
    parser.add_argument(
        "--corpus", type=Path, default=ROOT / ".fuzz", help="keeps inputs, and finds, between runs"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no target is named {min(unknown)}; choose from {', '.join(TARGETS)}")
    folder, names = arguments.corpus.resolve(), arguments.targets or TARGETS
    for name in names:
        seed_corpus(name, folder / name)
    with ThreadPoolExecutor(arguments.jobs) as threads:
        passed = list(threads.map(lambda name: fuzz(name, arguments.seconds, folder / name), names))
    sys.exit(not all(passed))


main()
