"""Timing contestants fairly, and the rows that a suite reports.

A suite is a module of this package with `def run(bench: Bench) -> Iterator[Row]`.
"""

import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.servers import Server, serving


@dataclass(frozen=True)
class Contestant:
    """One way of doing the work that a race times."""

    name: str
    work: Callable[[], Any]
    """The part that is timed."""
    check: Callable[[Any], object]
    """Given what `work` returned; raises if that is wrong. It may also clean up."""
    prepare: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Timing:
    """What each counted round took one contestant."""

    name: str
    seconds: Sequence[float]

    @property
    def median_s(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        scale, unit = next(
            (pair for pair in ((1, "s"), (1e3, "ms")) if self.median_s * pair[0] >= 1), (1e6, "us")
        )
        low, middle, high = (
            f"{value * scale:.4g}" if value * scale >= 100 else f"{value * scale:.3g}"
            for value in (min(self.seconds), self.median_s, max(self.seconds))
        )
        return f"{middle} {unit} ({low} to {high})"


@dataclass(frozen=True)
class Ratio:
    """How many times faster we are than a peer. With no `target`, it is only for comparison."""

    work: str
    ours: Timing
    peer: Timing
    target: float | None = None
    aim: float | None = None

    @property
    def value(self) -> float:
        return self.peer.median_s / self.ours.median_s

    @property
    def met(self) -> bool:
        return self.target is None or self.value >= self.target


@dataclass(frozen=True)
class Bound:
    """A figure that must not pass `most`."""

    work: str
    value: float
    most: float
    unit: str

    @property
    def met(self) -> bool:
        return self.value <= self.most


Row = Ratio | Bound


class Bench:
    """What a suite is given: a scratch folder, new servers, and races."""

    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch = scratch
        """An empty folder, removed after the suite."""
        self.rounds = rounds
        self._servers = itertools.count()

    def server(self, *arguments: object) -> AbstractContextManager[Server]:
        """Run `tensorloft serve` on a new store, with checksums, tokens and fsync as always."""
        return serving(self.scratch / f"store{next(self._servers)}", *arguments)

    def race(
        self, *contestants: Contestant, rounds: int | None = None, warm_gib: int = 1
    ) -> list[Timing]:
        """Time each in turn, round after round, after a round that is not counted.

        The order turns from round to round, so that nobody always follows the same contestant.
        """
        seconds: list[list[float]] = [[] for _ in contestants]
        for number in range((rounds or self.rounds) + 1):
            order = list(enumerate(contestants))
            for index, contestant in order if number % 2 else reversed(order):
                seconds[index].append(_time(contestant, warm_gib))
        return [
            Timing(each.name, taken[1:]) for each, taken in zip(contestants, seconds, strict=True)
        ]


def _time(contestant: Contestant, warm_gib: int) -> float:
    contestant.prepare()
    os.sync()  # Or its first fsync would pay for what was written and deleted before it.
    gc.collect()
    # On a virtual machine, memory that has lain free can take many times longer to touch than the
    # work itself, and chance decides who gets it. So every contestant finds some just freed.
    np.empty(warm_gib << 30, np.uint8)[::4096] = 1
    started = time.perf_counter()
    result = contestant.work()
    taken = time.perf_counter() - started
    contestant.check(result)
    return taken


def fastest(timings: list[Timing]) -> Timing:
    return min(timings, key=lambda timing: timing.median_s)


def peak_mb(pid: int | str = "self") -> float:
    """Return the most memory that a process has had resident. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text(encoding="utf-8")
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
