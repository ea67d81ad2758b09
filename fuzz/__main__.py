"""Runs each target in a process of its own, since libFuzzer ends the one that it runs in."""

import argparse
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from fuzz import TARGETS

ROOT = Path(__file__).resolve().parents[1]


def fuzz(name: str, seconds: int, folder: Path) -> bool:
    corpus = folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(import_module(f"fuzz.{name}").seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [
        *(f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1024"),
        *("-print_final_stats=1", f"-artifact_prefix={corpus}-"),
    ]
    command = [sys.executable, "-m", "fuzz.driver", name, str(corpus), *options]
    done = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if done.returncode:
        print(f"{name}: FAILED", *done.stdout.splitlines()[-60:], sep="\n", flush=True)
        return False
    executions = int(re.findall(r"number_of_executed_units: *(\d+)", done.stdout)[-1])
    edges = int(re.findall(r"cov: (\d+)", done.stdout)[-1])
    print(f"{name}: {executions:,} inputs, {edges:,} edges, nothing found", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description="Fuzz the parsers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument(
        "--corpus", type=Path, default=ROOT / ".fuzz", help="keeps inputs, and finds, between runs"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no target is named {min(unknown)}; choose from {', '.join(TARGETS)}")
    folder = arguments.corpus.resolve()
    passed = [fuzz(name, arguments.seconds, folder) for name in arguments.targets or TARGETS]
    sys.exit(not all(passed))


main()
